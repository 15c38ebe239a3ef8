"""What a selector is given and what it returns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.codecs.uplink import Update
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.class_cover import with_every_class
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment

# Each selected client's weight in the round's sum of updates.
Cohort = dict[int, float]

_MOST_BYTES_HELD = 8 * 10**9


class Probe(Protocol):
    """Asks clients about the current model, at a cost. Those that fail are left out."""

    def objectives(self, clients: Clients) -> dict[int, float]:
        """Costs a download each."""

    def updates(self, clients: Clients) -> dict[int, Update]:
        """Costs a download and an upload each; a client that is then selected pays no more."""

    def bytes_if_selected(self, clients: Clients) -> NDArray[np.float64]:
        """About what selecting each would add to this round's traffic. Free."""

    def loss_after(self, step: Vector) -> float:
        """The loss of the model plus `step` on the server's own samples. Free.

        Only for a selector whose class sets `needs_held_out`.
        """


class Demand(NamedTuple):
    """The most clients that a round can ask to download and to upload, probes included."""

    downloads: int
    uploads: int


class Selector:
    """Chooses the pool once and a cohort each round."""

    # What each training client measures besides, for `observe`.
    signals = Work(0)
    # True if the server must keep samples of its own, for `Probe.loss_after`.
    needs_held_out = False
    # True if it only draws n_sc clients a round, as a plan assumes: no probes, no feedback.
    draws_plainly = False

    def __init__(self, enrolment: Enrolment) -> None:
        self.enrolment = enrolment
        self.pool: Clients = np.sort(self.enrol())

    def enrol(self) -> Clients:
        candidates = self.candidates()
        return with_every_class(self.enrolment, candidates[: self.enrolment.n_ac], candidates)

    def candidates(self) -> Clients:
        """The required clients, then the others in a random order that n_ac does not change."""
        admission = self.enrolment.admission
        order = generator(self.enrolment.seed, "pool").permutation(len(self.enrolment.roster))
        order = order[admission.eligible[order]]
        return order[np.argsort(~admission.required[order], kind="stable")]

    def demand(self, server_round: int) -> Demand:
        return Demand(self.enrolment.n_sc, self.enrolment.n_sc)

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        """`present` is the part of the pool that can be reached: sorted, and never empty."""
        raise NotImplementedError

    def observe(self, client: int, delta: Vector, metrics: Mapping[str, float]) -> None:
        """Called for each usable update of the cohort, in client order."""

    def conclude(self, server_round: int, failed: Sequence[int]) -> None:
        """Called at the end of each round."""

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        pass

    def rng(self, server_round: int) -> np.random.Generator:
        return generator(self.enrolment.seed, "cohort", server_round)

    def drawn_uniformly(self, clients: Clients, count: int, server_round: int) -> Cohort:
        rng = self.rng(server_round)
        return self.averaged(rng.choice(clients, min(count, len(clients)), replace=False))

    def averaged(self, clients: Clients) -> Cohort:
        """FedAvg's weights: each client's share of the cohort's data."""
        importance = self.enrolment.roster.importance[clients]
        return dict(zip(clients.tolist(), (importance / importance.sum()).tolist(), strict=True))

    def check_pool_fits(self, name: str, most_clients: int) -> None:
        """For selectors that hold an update from everyone."""
        update_bytes = self.enrolment.update_path.exact_nbytes
        most = max(1, min(most_clients, _MOST_BYTES_HELD // update_bytes))
        if self.enrolment.n_ac > most:
            problem = f"is too many for selector={name}, which holds every client's update"
            raise SettingError("n-ac", self.enrolment.n_ac, problem, most)
