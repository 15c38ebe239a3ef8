"""DivFL (Balakrishnan et al., 2022), in its form that refreshes only the selected clients."""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.norms import squared_norm
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Cohort, Demand, Probe, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment
from fedmoo_app.strategies.vectors import inner_products

_MOST_CLIENTS = 2000
# A squared distance below this share of the squared lengths is rounding.
_ALIKE = 1e-12


class DivFL(Selector):
    """Selects the clients whose latest updates stand in best for everyone's."""

    def __init__(self, enrolment: Enrolment) -> None:
        super().__init__(enrolment)
        self.check_pool_fits("divfl", _MOST_CLIENTS)
        self._squares: dict[int, float] = {}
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
        if not self._changed:
            return
        changed, known = sorted(self._changed), sorted(self._updates)
        self._squares |= {client: squared_norm(self._updates[client]) for client in changed}
        products = inner_products(*([self._updates[c] for c in each] for each in (changed, known)))
        squares = np.add.outer(*([self._squares[c] for c in each] for each in (changed, known)))
        # Rounded, so that they do not depend on which were computed together, as after a resume.
        is_apart = squares - 2 * products > _ALIKE * squares
        distances = np.sqrt((squares - 2 * products) * is_apart).astype(np.float32)
        rows, columns = (np.searchsorted(self.pool, each) for each in (changed, known))
        self._distances[np.ix_(rows, columns)] = distances
        self._distances[np.ix_(columns, rows)] = distances.T
        self._changed = set()


def greedy_facilities(distances: NDArray[np.float64], count: int) -> list[int]:
    """Rows that, one by one, most lower the sum over the columns of the nearest row's distance.

    A row's gain only shrinks, so few need be computed anew for each pick (Minoux, 1978).
    """
    if not len(distances):
        return []
    chosen = [int(distances.sum(axis=1).argmin())]
    nearest = distances[chosen[0]]
    bounds = [(-np.inf, row) for row in range(len(distances)) if row != chosen[0]]
    while bounds and len(chosen) < count:
        _, row = heapq.heappop(bounds)
        entry = float(np.minimum(distances[row] - nearest, 0).sum()), row
        if bounds and entry > bounds[0]:
            heapq.heappush(bounds, entry)
        else:
            chosen.append(row)
            nearest = np.minimum(nearest, distances[row])
    return chosen
