"""Aggregators that a minority of hostile clients cannot steer. They ignore the weights."""

from collections.abc import Sequence

import numpy as np

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.strategies.aggregators.base import Aggregator, Contribution, Shapes
from fedmoo_app.strategies.vectors import add_scaled, inner_products

_VALUES_AT_ONCE = 2**22


class Robust(Aggregator):
    # The smallest cohort in which it can outvote anyone.
    least_cohort = 3


class Median(Robust):
    """Of each parameter (Yin et al., 2018)."""

    def reduce(self, contributions: Sequence[Contribution]) -> Vector:
        return median([each.delta for each in contributions])


class Trimmed(Robust):
    """Each parameter's mean, without that share of its values at either end (Yin et al., 2018)."""

    def __init__(self, shapes: Shapes, share: float) -> None:
        super().__init__(shapes)
        self._share = share
        self.least_cohort = max(3, int(np.ceil(1 / share - 1e-9)))

    def reduce(self, contributions: Sequence[Contribution]) -> Vector:
        cut = int(self._share * len(contributions) + 1e-9)
        return _trimmed([each.delta for each in contributions], cut)


class Krum(Robust):
    """Multi-Krum (Blanchard et al., 2017): the mean of the n - f updates that lie closest to their
    n - f - 2 nearest neighbours. Where few answer, it keeps more than half.
    """

    def __init__(self, shapes: Shapes, hostile: float) -> None:
        super().__init__(shapes)
        self._hostile = int(hostile)
        self.least_cohort = 2 * self._hostile + 3

    def reduce(self, contributions: Sequence[Contribution]) -> Vector:
        deltas = [each.delta for each in contributions]
        kept = len(deltas) - max(0, min(self._hostile, (len(deltas) - 1) // 2))
        products = inner_products(deltas, deltas)
        distances = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products
        # The nearest of each is itself.
        scores = np.sort(distances, axis=1)[:, 1 : max(2, kept - 1)].sum(axis=1)
        total = np.zeros(self.size, np.float32)
        for row in np.sort(np.argsort(scores, kind="stable")[:kept]):
            add_scaled(total, 1 / kept, deltas[row])
        return total


def median(vectors: Sequence[Vector]) -> Vector:
    return _trimmed(vectors, (len(vectors) - 1) // 2)


def _trimmed(vectors: Sequence[Vector], cut: int) -> Vector:
    count, result = len(vectors), np.empty_like(vectors[0])
    cut, width = min(cut, (count - 1) // 2), max(256, _VALUES_AT_ONCE // count)
    for start in range(0, len(result), width):
        block = np.stack([each[start : start + width] for each in vectors], axis=1)
        block.sort(axis=1)
        result[start : start + width] = block[:, cut : count - cut].mean(axis=1, dtype=np.float64)
    return result
