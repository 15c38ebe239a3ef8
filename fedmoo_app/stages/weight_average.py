"""`weight-average`: a running average of the global model, which evens out small cohorts' noise."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import numpy as np

from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.stages.base import Run, Stage

if TYPE_CHECKING:
    from fedmoo_app.server.round import Round


class WeightAverageKeys(Keys):
    topic = Topic.TRAINING

    weight_average: float = key(
        0.0,
        "The saved model is a [moving average](methods.md#the-weight-average) of the global "
        "model, with this decay. 0 means that the last model is saved.",
        ge=0,
        lt=1,
        planned=True,
    )


class WeightAverage(Stage):
    """The model of k rounds ago has the weight decay^k, and the untrained one has none."""

    name, Config = "average", WeightAverageKeys

    def __init__(self, decay: float) -> None:
        self._decay, self._total = decay, 0.0
        self._average: Vector | None = None

    @classmethod
    def build(cls, config: WeightAverageKeys, run: Run) -> Self | None:
        return cls(config.weight_average) if config.weight_average else None

    def on_model(self, current: Round, weights: Vector, previous: Vector) -> None:
        self.add(weights)

    def add(self, weights: Vector) -> None:
        self._total = self._decay * self._total + 1
        earlier = self.to_save(weights)
        self._average = earlier + (weights - earlier) / np.float32(self._total)

    def to_save(self, weights: Vector) -> Vector:
        return weights if self._average is None else self._average

    def state(self) -> State:
        return {"average": self._average, "total": self._total}

    def restore(self, state: State) -> None:
        self._average, self._total = state.get("average"), state.get("total", 0.0)
