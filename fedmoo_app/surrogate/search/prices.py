"""The money and the time that a run's transfers and training are expected to take."""

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.clients.costs import ClientCosts
from fedmoo_app.strategies.selectors.cost_aware import FLOOR
from fedmoo_app.surrogate.arrays import Floats

_COHORTS, _LARGEST_COHORT = 48, 24


class Prices:
    def __init__(
        self,
        costs: ClientCosts,
        sizes: NDArray[np.int64],
        eligible: NDArray[np.bool_],
        works_by_size: bool,
    ) -> None:
        """`works_by_size` is true under local epochs, with which a larger client takes longer."""
        work = sizes / sizes[eligible].mean() if works_by_size else 1
        self._byte_seconds, self._sample_seconds = 8e-6 / costs.bandwidth, work / costs.speed
        price, sizes = costs.price[eligible].clip(min=1e-12), sizes[eligible]
        self.mean, self.differ = float(price.mean()), bool(np.ptp(price) > 0)
        # `cost-aware` enrols the cheapest for their data, and draws each by 1 / sqrt(price).
        order = np.argsort(price / sizes, kind="stable")
        price, sizes = price[order], sizes[order]
        draws = sizes / np.sqrt(price)
        self._of_drawn = np.cumsum(draws * price) / np.cumsum(draws)
        self._of_pool = np.cumsum(price) / np.arange(1, len(price) + 1)
        rarest = np.sqrt(np.maximum.accumulate(price)) * np.cumsum(draws) / np.cumsum(sizes)
        self._heaviest = rarest.clip(max=1 / FLOOR)
        # The cohorts rotate through one order, so a straggler counts as often as it is drawn.
        clients = generator(0, "planned-cohorts").permutation(np.flatnonzero(eligible))
        turns = np.arange(min(len(clients), _COHORTS))[:, None]
        self._cohorts = clients.take(turns + np.arange(_LARGEST_COHORT), mode="wrap")
        self._slowest = self._byte_seconds[clients].max(), self._sample_seconds[clients].max()

    def per_byte(self, n_ac: Floats, n_sc: Floats, is_aware: NDArray[np.bool_]) -> Floats:
        rows, everyone = n_ac.astype(int) - 1, (n_sc / n_ac).clip(min=FLOOR)
        aware = (1 - everyone) * self._of_drawn[rows] + everyone * self._of_pool[rows]
        return np.where(is_aware, aware, self.mean) / MEGABYTE

    def steady_cohort(self, n_ac: Floats) -> Floats:
        """The smallest cohort that absorbs the large weight of an expensive client's update."""
        return np.asarray(np.rint(2 * self._heaviest[n_ac.astype(int) - 1] - 1))

    def stage_seconds(self, count: Floats, nbytes: Floats, samples: Floats) -> Floats:
        """The time until the slowest of `count` clients has moved its bytes and trained."""
        slowest = np.zeros((len(self._cohorts), len(count)))
        for place, clients in enumerate(self._cohorts.T[: int(count.max(initial=1))]):
            # Most cohorts are small, so few of them have a client in a late place.
            rows = np.flatnonzero(count.clip(min=1) >= place + 1)
            each = self._byte_seconds[clients, None] * nbytes[rows]
            each += self._sample_seconds[clients, None] * samples[rows]
            slowest[:, rows] = np.maximum(slowest[:, rows], each)
        among, many = slowest.mean(axis=0), self.slowest(nbytes, samples)
        return np.asarray(np.where(count > _LARGEST_COHORT, many, among) * (count > 0))

    def slowest(self, nbytes: Floats, samples: Floats) -> Floats:
        return np.asarray(nbytes * self._slowest[0] + samples * self._slowest[1])
