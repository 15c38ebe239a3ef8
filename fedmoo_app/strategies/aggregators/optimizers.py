"""Aggregators that take the mean update for a gradient, and step as an optimiser would."""

import math

import numpy as np
from threadpoolctl import threadpool_limits

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.aggregators.base import Aggregator, Shapes

# Those of Reddi et al. (2021), and of Flower's strategies.
_BETA_1, _BETA_2, _TAU = 0.9, 0.99, 1e-3


class Momentum(Aggregator):
    """v = beta v + update; the step is v. FedAvgM (Hsu et al., 2019)."""

    def __init__(self, shapes: Shapes, beta: float) -> None:
        super().__init__(shapes)
        self.beta = beta
        self._velocity = np.zeros(self.size, np.float32)

    def step(self, update: Vector, decay: float) -> Vector:
        self._velocity = np.float32(self.beta) * self._velocity + update
        return self._velocity

    def state(self) -> State:
        return {"velocity": self._velocity}

    def restore(self, state: State) -> None:
        self._velocity = state["velocity"]


class Nesterov(Momentum):
    """The step is beta v + update, which damps the swings of plain momentum."""

    def step(self, update: Vector, decay: float) -> Vector:
        before, beta = self._velocity, np.float32(self.beta)
        return (1 + beta) * super().step(update, decay) - beta * before


class Adagrad(Aggregator):
    """v += update^2; the step is rate m / (sqrt(v) + tau), with m the update (Reddi et al.)."""

    _beta = 0.0

    def __init__(self, shapes: Shapes, rate: float) -> None:
        super().__init__(shapes)
        self._rate, self._rounds = rate, 0
        self._mean = self._square = np.zeros(self.size, np.float32)

    def step(self, update: Vector, decay: float) -> Vector:
        self._rounds += 1
        self._mean = self._beta * self._mean + (1 - self._beta) * update
        self._square = self._next_square(update * update)
        return self._rate_now() * self._mean / (np.sqrt(self._square) + _TAU)

    def state(self) -> State:
        return {"mean": self._mean, "square": self._square, "rounds": self._rounds}

    def restore(self, state: State) -> None:
        self._mean, self._square, self._rounds = state["mean"], state["square"], state["rounds"]

    def _next_square(self, squares: Vector) -> Vector:
        return self._square + squares

    def _rate_now(self) -> float:
        return self._rate


class Yogi(Adagrad):
    """m is a running mean, and v moves towards update^2 by (1 - beta_2) update^2."""

    _beta = _BETA_1

    def _next_square(self, squares: Vector) -> Vector:
        return np.asarray(self._square - (1 - _BETA_2) * squares * np.sign(self._square - squares))


class Adam(Adagrad):
    """m and v are running means. The bias is corrected as in Flower, which counts from 2."""

    _beta = _BETA_1

    def _next_square(self, squares: Vector) -> Vector:
        return _BETA_2 * self._square + (1 - _BETA_2) * squares

    def _rate_now(self) -> float:
        count = self._rounds + 1
        return self._rate * math.sqrt(1 - _BETA_2**count) / (1 - _BETA_1**count)


# Lower than its authors' 0.95, since a federated run has few steps.
_MUON_MOMENTUM = 0.8
# The authors' iteration. It takes every singular value but the smallest to between 0.7 and 1.2.
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.7750, 2.0315)
_VECTOR_LENGTH = 0.3


class Muon(Nesterov):
    """Jordan et al. (2024): each layer's step with momentum is made orthogonal, and then has the
    size rate * decay.

    Clients with different classes pull against each other along a few strong directions. What they
    agree on lies in the many weak ones, which now move as far.
    """

    def __init__(self, shapes: Shapes, rate: float) -> None:
        super().__init__(shapes, _MUON_MOMENTUM)
        self._rate = rate

    def step(self, update: Vector, decay: float) -> Vector:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        parts = zip(np.split(super().step(update, decay), ends[:-1]), self.shapes, strict=True)
        # One thread, so that the digits do not depend on the core count.
        with threadpool_limits(1, user_api="blas"):
            directions = [_direction(part, shape).ravel() for part, shape in parts]
        return np.concatenate(directions) * np.float32(self._rate * decay)


def _direction(values: Vector, shape: tuple[int, ...]) -> Vector:
    unit = values / np.float32(max(float(np.linalg.norm(values)), 1e-30))
    if len(shape) < 2 or not len(values):
        return _VECTOR_LENGTH * unit
    matrix = unit.reshape(shape[0], -1)
    return orthogonal(matrix.T).T if len(matrix) > matrix.shape[1] else orthogonal(matrix)


def orthogonal(matrix: Vector) -> Vector:
    """Nearly. It is no taller than wide, and its singular values are at most 1."""
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix
