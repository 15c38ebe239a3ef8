"""FilFL (Fourati et al., 2024), with the deterministic filter and uniform sampling after it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.seeds import generator
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Cohort, Demand, Probe, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment

# The authors' reward is 10 minus the loss, and 0 for the empty set.
_LOSS_OF_NOBODY = 10.0
_MOST_CLIENTS = 10_000


class FilFL(Selector):
    """Every `period` rounds everyone trains, and those whose updates work well together stay."""

    needs_held_out = True

    def __init__(self, enrolment: Enrolment, period: float) -> None:
        super().__init__(enrolment)
        self.check_pool_fits("filfl", _MOST_CLIENTS)
        self._period = int(period)
        self.kept = self.pool

    def demand(self, server_round: int) -> Demand:
        most = len(self.pool) if self._filters(server_round) else self.enrolment.n_sc
        return Demand(most, most)

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        if self._filters(server_round):
            steps = {
                each: np.concatenate(update) for each, update in probe.updates(present).items()
            }
            if not steps:
                return {}
            present = np.array(list(steps))
            order = generator(self.enrolment.seed, "filter", server_round).permutation(present)
            kept = double_greedy(order.tolist(), steps, probe.loss_after)
            self.kept = np.array(sorted(kept), np.int64)
        reachable = np.intersect1d(self.kept, present)
        clients = reachable if len(reachable) else present
        return self.drawn_uniformly(clients, self.enrolment.n_sc, server_round)

    def conclude(self, server_round: int, failed: Sequence[int]) -> None:
        # The kept set may be one client, whose death would stall every round to the next filter.
        self.kept = np.setdiff1d(self.kept, np.array(failed, np.int64))

    def state(self) -> State:
        return {"kept": self.kept}

    def restore(self, state: State) -> None:
        self.kept = state["kept"]

    def _filters(self, server_round: int) -> bool:
        return (server_round - 1) % self._period == 0


def double_greedy(
    order: Sequence[int], steps: Mapping[int, Vector], loss_after: Callable[[Vector], float]
) -> list[int]:
    """Grow one set from nobody and shrink one from everybody until they meet. A client joins the
    first if that lowers the loss of its mean step as much as leaving the second would.
    """

    def loss(total: NDArray[np.floating], members: int) -> float:
        return loss_after((total / members).astype(np.float32)) if members else _LOSS_OF_NOBODY

    kept: list[int] = []
    grown = np.zeros(len(steps[order[0]]))
    shrunk, remaining = sum((steps[client] for client in order), grown), len(order)
    grown_loss, shrunk_loss = loss(grown, 0), loss(shrunk, remaining)
    for client in order:
        joined, left = grown + steps[client], shrunk - steps[client]
        joined_loss, left_loss = loss(joined, len(kept) + 1), loss(left, remaining - 1)
        if grown_loss - joined_loss >= shrunk_loss - left_loss:
            kept.append(client)
            grown, grown_loss = joined, joined_loss
        else:
            shrunk, shrunk_loss, remaining = left, left_loss, remaining - 1
    return kept
