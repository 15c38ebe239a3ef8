"""Reducers turn a round's updates, in client order, into one. Each serves a single round."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Vector

_BLOCK = 2**16


@dataclass(frozen=True)
class Contribution:
    """`delta` is the client's parameters minus the global ones; `objective` is C_i before it."""

    client: int
    weight: float
    delta: Vector
    objective: float = float("nan")


def add_scaled(total: Vector, scale: float, vector: Vector) -> None:
    """total += scale * vector, in blocks that stay in cache, rounded alike on every machine."""
    factor = np.float32(scale)
    for start in range(0, len(total), _BLOCK):
        total[start : start + _BLOCK] += factor * vector[start : start + _BLOCK]


class Reducer:
    # True if the weighted sum is all that it uses: then it may be taken anywhere, or under masks.
    needs_only_sum = False
    # True if clients must report their objective before they train.
    needs_objective = False

    def __init__(self, size: int) -> None:
        self._total = np.zeros(size, np.float32)

    def add(self, contribution: Contribution) -> None:
        raise NotImplementedError

    def result(self, rescale: float) -> Vector:
        """Called once. `rescale` multiplies every weight, to make up for failed clients."""
        raise NotImplementedError


class Mean(Reducer):
    """The sum of weight * delta: FedAvg (McMahan et al., 2017)."""

    needs_only_sum = True

    def add(self, contribution: Contribution) -> None:
        add_scaled(self._total, contribution.weight, contribution.delta)

    def result(self, rescale: float) -> Vector:
        if rescale != 1:
            self._total *= np.float32(rescale)
        return self._total


class QFFL(Reducer):
    """q-FedAvg (Li et al., 2020), with L = 1 / learning rate and F_k the client's objective:

    step = sum w_k F_k^q delta_k / sum w_k (F_k^q + q F_k^(q-1) L |delta_k|^2)
    """

    needs_objective = True

    def __init__(self, size: int, q: float, learning_rate: float) -> None:
        super().__init__(size)
        self._q, self._lipschitz = q, 1 / learning_rate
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
        curvature = self._q * self._lipschitz * _squared_norm(contribution.delta) / loss
        self._denominator += weight * (1 + curvature)

    def result(self, rescale: float) -> Vector:
        return self._total * np.float32(1 / self._denominator)


class MGDA(Reducer):
    """FedMGDA+ (Hu et al., 2022): the shortest convex combination of the normalised updates whose
    weights lie within epsilon of the data shares.

    The paper leaves the step length to a tuned global rate; here it is the mean update length.
    It keeps every update until the round ends.
    """

    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__(size)
        self._epsilon = epsilon
        self._held: list[Contribution] = []

    def add(self, contribution: Contribution) -> None:
        self._held.append(contribution)

    def result(self, rescale: float) -> Vector:
        held = self._held
        shares = np.array([each.weight for each in held]) / sum(each.weight for each in held)
        products = np.zeros((len(held), len(held)))
        for start in range(0, len(self._total), _BLOCK):
            block = np.stack([each.delta[start : start + _BLOCK] for each in held]).astype(float)
            products += np.einsum("ik,jk->ij", block, block)
        lengths = np.sqrt(products.diagonal()).clip(min=1e-20)
        weights = minimum_norm_weights(products / np.outer(lengths, lengths), shares, self._epsilon)
        mean_length = (shares * lengths).sum()
        for each, weight, length in zip(held, weights, lengths, strict=True):
            add_scaled(self._total, weight * mean_length / length, each.delta)
        return self._total


def minimum_norm_weights(
    gram: NDArray[np.float64], shares: NDArray[np.float64], epsilon: float
) -> NDArray[np.float64]:
    """Minimise w' gram w over the simplex, with |w - shares| <= epsilon in every entry."""
    from scipy.optimize import Bounds, LinearConstraint, minimize
    from threadpoolctl import threadpool_limits

    if epsilon == 0 or len(shares) == 1:
        return shares
    # One BLAS thread, so that the weights do not depend on the machine's core count.
    with threadpool_limits(1, user_api="blas"):
        solution = minimize(
            lambda w: (w @ gram @ w, 2 * gram @ w),
            shares,
            jac=True,
            method="SLSQP",
            bounds=Bounds((shares - epsilon).clip(min=0), (shares + epsilon).clip(max=1)),
            constraints=LinearConstraint(np.ones(len(shares)), 1, 1),
            options={"ftol": 1e-12, "maxiter": 500},
        )
    return np.asarray(solution.x)


def _squared_norm(vector: Vector) -> float:
    return float(np.einsum("k,k->", vector, vector, dtype=np.float64))
