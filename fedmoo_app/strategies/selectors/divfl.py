"""DivFL (Balakrishnan et al., 2022), in its form that refreshes only the selected clients."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Cohort, Demand, Probe, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment

_MOST_CLIENTS = 2000


class DivFL(Selector):
    """Selects the clients whose latest updates stand in best for everyone's."""

    def __init__(self, enrolment: Enrolment) -> None:
        super().__init__(enrolment)
        self.check_pool_fits("divfl", _MOST_CLIENTS)
        self._row = {client: row for row, client in enumerate(self.pool.tolist())}
        self._updates: dict[int, Vector] = {}
        self._changed: set[int] = set()
        self._distances = np.zeros((len(self.pool), len(self.pool)))

    def demand(self, server_round: int) -> Demand:
        unknown = len(self.pool) - len(self._updates)
        most = min(len(self.pool), unknown + self.enrolment.n_sc)
        return Demand(most, most)

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        unknown = present[~np.isin(present, list(self._updates))]
        for client, update in probe.updates(unknown).items():
            self.observe(client, update.parameters, {})
        self._refresh_distances()
        known = np.array(sorted(self._updates), np.int64)
        reachable = known[np.isin(known, present)]
        rows = np.ix_(np.searchsorted(self.pool, reachable), np.searchsorted(self.pool, known))
        chosen = greedy_facilities(self._distances[rows], self.enrolment.n_sc)
        return self.averaged(reachable[chosen])

    def observe(self, client: int, delta: Vector, metrics: Mapping[str, float]) -> None:
        self._updates[client] = delta
        self._changed.add(client)

    def conclude(self, server_round: int, failed: Sequence[int]) -> None:
        # With its old update, a client that has died would be selected for ever.
        for client in failed:
            self._updates.pop(client, None)
            self._changed.discard(client)

    def state(self) -> State:
        return {str(client): update for client, update in self._updates.items()}

    def restore(self, state: State) -> None:
        self._updates = {int(client): update for client, update in state.items()}
        self._changed = set(self._updates)

    def _refresh_distances(self) -> None:
        while self._changed:
            client = self._changed.pop()
            for other in self._updates.keys() - self._changed:
                gap = self._updates[client] - self._updates[other]
                pair = self._row[client], self._row[other]
                distance = np.sqrt(np.einsum("k,k->", gap, gap))
                self._distances[pair] = self._distances[pair[::-1]] = distance


def greedy_facilities(distances: NDArray[np.float64], count: int) -> list[int]:
    """Rows that, one by one, most lower the sum over the columns of the nearest row's distance."""
    nearest = np.full(distances.shape[1], np.inf)
    chosen: list[int] = []
    for _ in range(min(count, len(distances))):
        totals = np.minimum(distances, nearest).sum(axis=1)
        totals[chosen] = np.inf
        chosen.append(int(totals.argmin()))
        nearest = np.minimum(nearest, distances[chosen[-1]])
    return chosen
