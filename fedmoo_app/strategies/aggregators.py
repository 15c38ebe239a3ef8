"""Aggregators turn a round's updates, in client order, into one step of the global parameters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.registry import Method, Number, look_up
from fedmoo_app.protocol.exchange import State, Vector
from fedmoo_app.records.settings import Settings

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


class Mean:
    """The sum of weight * delta: FedAvg (McMahan et al., 2017)."""

    needs_objective = False

    def __init__(self, size: int) -> None:
        self._total = np.zeros(size, np.float32)

    def add(self, contribution: Contribution) -> None:
        add_scaled(self._total, contribution.weight, contribution.delta)

    def step(self, rescale: float = 1.0) -> Vector:
        """End the round. `rescale` multiplies every weight, to make up for failed clients."""
        total, self._total = self._total, np.zeros(len(self._total), np.float32)
        if rescale != 1:
            total *= np.float32(rescale)
        return total

    def discard(self) -> None:
        """End the round as if it had never been."""
        self._total = np.zeros(len(self._total), np.float32)

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        self.discard()


class Momentum(Mean):
    """v = beta v + mean delta; the step is v. FedAvgM (Hsu et al., 2019)."""

    def __init__(self, size: int, beta: float) -> None:
        super().__init__(size)
        self._beta = np.float32(beta)
        self.velocity = np.zeros(size, np.float32)

    def step(self, rescale: float = 1.0) -> Vector:
        self.velocity = self._beta * self.velocity + super().step(rescale)
        return self.velocity

    def state(self) -> State:
        return {"velocity": self.velocity}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.velocity = state["velocity"]


class Nesterov(Momentum):
    """The step is beta v + mean delta, which damps the swings of plain momentum."""

    def step(self, rescale: float = 1.0) -> Vector:
        before = self.velocity
        return (1 + self._beta) * super().step(rescale) - self._beta * before


class QFFL(Mean):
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

    def step(self, rescale: float = 1.0) -> Vector:
        denominator, self._denominator, self._largest = self._denominator, 0.0, 0.0
        return super().step(1 / denominator)

    def discard(self) -> None:
        super().discard()
        self._denominator = self._largest = 0.0


class MGDA(Mean):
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

    def step(self, rescale: float = 1.0) -> Vector:
        held, self._held = self._held, []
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
        return super().step()

    def discard(self) -> None:
        self._held = []
        super().discard()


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


Aggregator = Mean

AGGREGATORS: dict[str, Method[Callable[[int, float, Settings], Aggregator]]] = {
    "mean": Method(lambda size, _, __: Mean(size)),
    "momentum": Method(
        lambda size, beta, _: Momentum(size, beta),
        Number("a momentum in [0, 1)", 0.8, lambda beta: 0 <= beta < 1),
    ),
    "nesterov": Method(
        lambda size, beta, _: Nesterov(size, beta),
        Number("a momentum in [0, 1)", 0.9, lambda beta: 0 <= beta < 1),
    ),
    "mgda": Method(
        lambda size, epsilon, _: MGDA(size, epsilon),
        Number("an epsilon in [0, 1]", 0.1, lambda epsilon: 0 <= epsilon <= 1),
    ),
    "qffl": Method(
        lambda size, q, settings: QFFL(size, q, settings.learning_rate),
        Number("a q of 0 or more", 1, lambda q: q >= 0),
    ),
}


def build_aggregator(settings: Settings, size: int) -> Aggregator:
    factory, number = look_up("aggregator", settings.aggregator, AGGREGATORS)
    return factory(size, number, settings)
