"""Who may join the pool, who must, and who is there in a round."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.base.text import listed
from fedmoo_app.data.clients.costs import ClientCosts, Values
from fedmoo_app.data.clients.federation import Roster
from fedmoo_app.data.tables.spellings import matched
from fedmoo_app.protocol.exchange import Closing
from fedmoo_app.strategies.selectors.measured import Measured
from fedmoo_app.strategies.update_path import UpdatePath

Clients = NDArray[np.int64]


@dataclass(frozen=True)
class Admission:
    """Masks over the roster."""

    required: NDArray[np.bool_]
    eligible: NDArray[np.bool_]

    @classmethod
    def of(cls, roster: Roster, required_clients: str, excluded_clients: str) -> "Admission":
        required = _named("required-clients", required_clients, roster)
        excluded = _named("excluded-clients", excluded_clients, roster)
        if (both := required & excluded).any():
            problem = f"client {roster.names[both.argmax()]} is in required-clients too"
            raise SettingError("excluded-clients", excluded_clients, problem, "")
        if excluded.all():
            raise SettingError("excluded-clients", excluded_clients, "leaves no client", "")
        return cls(required, ~excluded)

    def check_counts(self, n_ac: int | None, n_sc: int | None) -> None:
        """Require n_sc <= n_ac <= P, and room for who must join, of the counts that are given."""
        clients, left = len(self.eligible), int(self.eligible.sum())
        for key, count in (("n-ac", n_ac), ("n-sc", n_sc)):
            if count and count > clients:
                problem = f"is more than the {clients} clients there are (num-partitions)"
                raise SettingError(key, count, problem, clients)
        if n_ac and n_sc and n_sc > n_ac:
            problem = f"is above n-ac={n_ac}, the pool that each round selects from"
            raise SettingError("n-sc", n_sc, problem, math.ceil(n_ac / 2))
        for key, count in (("n-sc", n_sc), ("n-ac", n_ac)):
            if count and count > left:
                problem = f"is more than the {left} that excluded-clients leaves"
                raise SettingError(key, count, problem, left)
        if n_ac and n_ac < (least := int(self.required.sum())):
            problem = f"is fewer than the {least} in required-clients"
            raise SettingError("n-ac", n_ac, problem, least)


def _named(key: str, text: str, roster: Roster) -> NDArray[np.bool_]:
    names = set(matched(filter(None, map(str.strip, text.split(","))), roster.names))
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
    update_path: UpdatePath
    resumed_pool: Clients | None = None
    # With over-selection, `n_sc` is how many are asked, and this says how many are needed.
    closing: Closing | None = None
    measured: Measured | None = None
    # The default speed and bandwidth are true of simulated clients, and say nothing of real sites.
    knows_times: bool = True
    # Of a correction's mean, where a round that closes early must wait for it.
    extra_bytes: int = 0

    @property
    def holds(self) -> NDArray[np.bool_]:
        """Clients x classes. Where no classes are known, as under privacy, there is one column."""
        return self.roster.label_counts > 0

    def present(self, pool: Clients, server_round: int) -> Clients:
        """The draws do not depend on the pool, so every selector meets the same absences."""
        if self.presence.min() == 1:
            return pool
        draws = generator(self.seed, "presence", server_round).random(len(self.roster))
        return pool[(draws < self.presence)[pool]]

    def round_seconds(self) -> Values:
        """The modelled time that each client needs to download, train and upload."""
        nbytes = self.update_path.usual_download_nbytes + self.update_path.usual_nbytes
        nbytes += self.extra_bytes
        if self.measured:
            return self.measured.round_seconds(nbytes)
        everyone = np.arange(len(self.roster))
        return self.training_seconds + self.costs.transfer_seconds(everyone, nbytes)
