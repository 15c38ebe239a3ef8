"""A running average of the global model, which evens out the noise of small cohorts."""

import numpy as np

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State


class WeightAverage:
    """The model of k rounds ago has the weight decay^k, and the untrained one has none."""

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._average: Vector | None = None
        self._total = 0.0

    def add(self, weights: Vector) -> None:
        if self._decay:
            self._total = self._decay * self._total + 1
            earlier = self.or_else(weights)
            self._average = earlier + (weights - earlier) / np.float32(self._total)

    def or_else(self, weights: Vector) -> Vector:
        return weights if self._average is None else self._average

    def state(self) -> State:
        return {"average": self._average, "total": self._total}

    def restore(self, state: State) -> None:
        self._average, self._total = state.get("average"), state.get("total", 0.0)
