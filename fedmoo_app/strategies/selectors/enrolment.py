"""Who may join the pool, who must, and who is there in a round."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.client_costs import ClientCosts, Values, load_costs
from fedmoo_app.data.federation import Roster
from fedmoo_app.data.readers.delimited import listed
from fedmoo_app.records.settings import Settings
from fedmoo_app.strategies.update_path import UpdateFormat

Clients = NDArray[np.int64]


@dataclass(frozen=True)
class Admission:
    """Masks over the roster."""

    required: NDArray[np.bool_]
    eligible: NDArray[np.bool_]

    @classmethod
    def of(cls, settings: Settings, roster: Roster) -> "Admission":
        required = _named("required-clients", settings.required_clients, roster)
        excluded = _named("excluded-clients", settings.excluded_clients, roster)
        if (both := required & excluded).any():
            problem = f"client {roster.names[both.argmax()]} is in required-clients too"
            raise SettingError("excluded-clients", settings.excluded_clients, problem, "")
        if excluded.all():
            problem = "leaves no client"
            raise SettingError("excluded-clients", settings.excluded_clients, problem, "")
        left = len(roster) - int(excluded.sum())
        if excluded.any() and settings.n_sc != "auto" and settings.n_sc > left:
            problem = f"is more than the {left} that excluded-clients leaves"
            raise SettingError("n-sc", settings.n_sc, problem, left)
        return cls(required, ~excluded)

    def check_pool_size(self, n_ac: int) -> None:
        nearest = int(np.clip(n_ac, self.required.sum(), self.eligible.sum()))
        if n_ac < nearest:
            problem = f"is fewer than the {nearest} in required-clients"
            raise SettingError("n-ac", n_ac, problem, nearest)
        if n_ac > nearest:
            problem = f"is more than the {nearest} clients that excluded-clients leaves"
            raise SettingError("n-ac", n_ac, problem, nearest)


def _named(key: str, text: str, roster: Roster) -> NDArray[np.bool_]:
    names = {name.strip() for name in text.split(",")} - {""}
    if unknown := names.difference(roster.names):
        problem = f"there is no client {min(unknown)}; the clients are {listed(roster.names)}"
        raise SettingError(key, text, problem, ",".join(roster.names[:2]))
    return np.array([name in names for name in roster.names])


@dataclass(frozen=True)
class Enrolment:
    """All that a selector knows without asking a client."""

    roster: Roster
    costs: ClientCosts
    admission: Admission
    n_ac: int
    n_sc: int
    seed: int
    # Whether the clients are known to hold the same mix of classes.
    iid: bool
    # The chance that a round finds a client there. Real sites show absence by not answering.
    presence: Values
    training_seconds: Values
    update_format: UpdateFormat

    @classmethod
    def of(
        cls,
        settings: Settings,
        roster: Roster,
        update_format: UpdateFormat,
        counts: tuple[int, int],
        simulated: bool = True,
    ) -> "Enrolment":
        admission = Admission.of(settings, roster)
        admission.check_pool_size(counts[0])
        costs = load_costs(settings.client_costs, roster, settings.seed)
        return cls(
            roster,
            costs,
            admission,
            *counts,
            settings.seed,
            iid=simulated and settings.partition.strip() == "iid",
            presence=costs.availability if simulated else np.ones(len(roster)),
            training_seconds=settings.local_epochs * roster.sizes / costs.speed,
            update_format=update_format,
        )

    def present(self, pool: Clients, server_round: int) -> Clients:
        """The draws do not depend on the pool, so every selector meets the same absences."""
        if self.presence.min() == 1:
            return pool
        draws = generator(self.seed, "presence", server_round).random(len(self.roster))
        return pool[(draws < self.presence)[pool]]

    def round_seconds(self) -> Values:
        """The modelled time that each client needs to download, train and upload."""
        nbytes = self.update_format.download_nbytes + self.update_format.nbytes
        everyone = np.arange(len(self.roster))
        return self.training_seconds + self.costs.transfer_seconds(everyone, nbytes)
