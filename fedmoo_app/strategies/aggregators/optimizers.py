"""Aggregators that take the mean update for a gradient, and step as an optimiser would."""

import math

import numpy as np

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
