"""Server optimisers turn a round's reduced update into the step that the global model takes."""

import numpy as np

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State


class ServerOptimizer:
    """The step is the update itself."""

    def step(self, update: Vector) -> Vector:
        return update

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        pass


class Momentum(ServerOptimizer):
    """v = beta v + update; the step is v. FedAvgM (Hsu et al., 2019)."""

    def __init__(self, size: int, beta: float) -> None:
        self._beta = np.float32(beta)
        self._velocity = np.zeros(size, np.float32)

    def step(self, update: Vector) -> Vector:
        self._velocity = self._beta * self._velocity + update
        return self._velocity

    def state(self) -> State:
        return {"velocity": self._velocity}

    def restore(self, state: State) -> None:
        self._velocity = state["velocity"]


class Nesterov(Momentum):
    """The step is beta v + update, which damps the swings of plain momentum."""

    def step(self, update: Vector) -> Vector:
        before = self._velocity
        return (1 + self._beta) * super().step(update) - self._beta * before
