"""Aggregators that weigh a round's updates otherwise than by their clients' data."""

import math
from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from fedmoo_app.base.norms import squared_norm
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.strategies.aggregators.base import Aggregator, Contribution, Reducer, Shapes
from fedmoo_app.strategies.vectors import Floats, add_scaled, inner_products, nearest_with_sum

_MOST_ITERATIONS, _TOLERANCE = 2000, 1e-6


class FedNova(Aggregator):
    """Wang et al. (2020): no client pulls harder for taking more local steps a_k.

    step = (sum w_k a_k / sum w_k) sum w_k delta_k / a_k
    """

    def new_reducer(self) -> Reducer:
        return _NormalisedMean(self.size)


class _NormalisedMean(Reducer):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._weight = self._steps = 0.0

    def add(self, contribution: Contribution) -> None:
        add_scaled(self._total, contribution.weight / contribution.steps, contribution.delta)
        self._weight += contribution.weight
        self._steps += contribution.weight * contribution.steps

    def result(self, rescale: float) -> Vector:
        return self._total * np.float32(rescale * self._steps / self._weight)


class QFFL(Aggregator):
    """q-FedAvg (Li et al., 2020), with L = 1 / the round's rate and F_k the client's objective:

    step = sum w_k F_k^q delta_k / sum w_k (F_k^q + q F_k^(q-1) L |delta_k|^2)
    """

    needs_objective = True

    def __init__(self, shapes: Shapes, q: float) -> None:
        super().__init__(shapes)
        self._q = q

    def new_reducer(self) -> Reducer:
        return _LossWeighted(self.size, self._q)


class _LossWeighted(Reducer):
    def __init__(self, size: int, q: float) -> None:
        super().__init__(size)
        self._q = q
        self._denominator = 0.0
        self._largest = 0.0

    def add(self, contribution: Contribution) -> None:
        loss = max(contribution.objective, 0.0) + 1e-10
        # Powers are relative to the largest loss so far, or a large q would overflow.
        if loss > self._largest:
            shrink = (self._largest / loss) ** self._q
            self._total *= np.float32(shrink)
            self._denominator *= shrink
            self._largest = loss
        weight = contribution.weight * (loss / self._largest) ** self._q
        add_scaled(self._total, weight, contribution.delta)
        curvature = self._q * (1 / contribution.rate) * squared_norm(contribution.delta) / loss
        self._denominator += weight * (1 + curvature)

    def result(self, rescale: float) -> Vector:
        return self._total * np.float32(1 / self._denominator)


class MGDA(Aggregator):
    """FedMGDA+ (Hu et al., 2022): the shortest convex combination of the normalised updates whose
    weights lie within epsilon of the data shares.

    The paper leaves the step length to a tuned global rate; here it is the mean update length.
    """

    def __init__(self, shapes: Shapes, epsilon: float) -> None:
        super().__init__(shapes)
        self._epsilon = epsilon

    def reduce(self, contributions: Sequence[Contribution]) -> Vector:
        deltas = [each.delta for each in contributions]
        shares = np.array([each.weight for each in contributions])
        shares /= shares.sum()
        products = inner_products(deltas, deltas)
        lengths = np.sqrt(products.diagonal()).clip(min=1e-20)
        weights = minimum_norm_weights(products / np.outer(lengths, lengths), shares, self._epsilon)
        mean_length, total = (shares * lengths).sum(), np.zeros(self.size, np.float32)
        for delta, weight, length in zip(deltas, weights, lengths, strict=True):
            add_scaled(total, weight * mean_length / length, delta)
        return total


def minimum_norm_weights(gram: Floats, shares: Floats, epsilon: float) -> Floats:
    """Minimise w' gram w over the simplex, with |w - shares| <= epsilon in every entry.

    By projected gradients with momentum, which restarts when it leads uphill.
    """
    if epsilon == 0 or len(shares) == 1:
        return shares
    lowest, highest = (shares - epsilon).clip(min=0), (shares + epsilon).clip(max=1)
    # What all updates have in common bends nothing along the simplex.
    centred = gram - gram.mean(axis=0) - gram.mean(axis=1, keepdims=True) + gram.mean()
    curvature = max(math.sqrt(np.square(centred).sum()), 1e-9)
    weights, ahead, streak = shares, shares, 0
    with threadpool_limits(1, user_api="blas"):
        for _ in range(_MOST_ITERATIONS):
            moved = nearest_with_sum(ahead - gram @ ahead / curvature, 1, lowest, highest)
            if curvature * abs(moved - ahead).max() < _TOLERANCE:
                break
            streak = 0 if (ahead - moved) @ (moved - weights) > 0 else streak + 1
            weights, ahead = moved, moved + streak / (streak + 3) * (moved - weights)
    return moved
