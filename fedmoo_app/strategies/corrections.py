"""Corrections for the drift of clients towards their own optima."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.registry import Method, Number, build_method, is_none
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.client_steps import ClientStep, Point, Training
from fedmoo_app.strategies.vectors import as_vector

# The entry of a client's state.
MEMORY = "memory"


class Correction(ClientStep):
    """A client step that acts last. With `change`, each client has a memory, at first zeros.

    A client and the server both compute the change from the update that was delivered. So the
    server knows the mean of the memories, weighted by the clients' data, with no further upload.
    """

    # True if clients get that mean with each model that they train, as `Training.mean`.
    sends_mean = False
    # True if it reads an update as the learning rate times a sum of gradients.
    needs_sgd = False

    def change(self, contribution: Contribution, mean: Vector) -> Vector:
        """What the client's memory grows by. `mean` is as the client got it, or else zeros.

        A client knows neither its `weight` nor its `objective`, so both are NaN.
        """
        raise NotImplementedError

    def step(self, update: Vector, mean: Vector) -> Vector:
        """On the server, from the reduced update and the new mean to the aggregator's update."""
        return update

    @property
    def has_memory(self) -> bool:
        return type(self).change is not Correction.change


class Scaffold(Correction):
    """Karimireddy et al. (2020), option II. The memories are the control variates c_i:

    gradient += c - c_i;   c_i += -delta / (steps rate) - c
    """

    sends_mean = needs_sgd = True

    def correct(self, training: Training, loss: Tensor | float, gradient: Tensor) -> None:
        gradient.add_(training.mean).sub_(training.memory)

    def change(self, contribution: Contribution, mean: Vector) -> Vector:
        return -contribution.delta / (contribution.steps * contribution.rate) - mean


class FedDyn(Correction):
    """Acar et al. (2021). A memory h_i is the sum of the client's updates, as in their code:

    gradient += alpha (theta - anchor + h_i);   the server's update += mean h
    """

    def __init__(self, alpha: float) -> None:
        self._alpha = alpha

    def correct(self, training: Training, loss: Tensor | float, gradient: Tensor) -> None:
        point = training.point
        gradient.add_((point.theta - point.anchor).add_(training.memory), alpha=self._alpha)

    def change(self, contribution: Contribution, mean: Vector) -> Vector:
        return contribution.delta

    def step(self, update: Vector, mean: Vector) -> Vector:
        return update + mean


CORRECTIONS: dict[str, Method[Callable[..., Correction]]] = {
    "scaffold": Method(Scaffold),
    "feddyn": Method(
        FedDyn, Number("an alpha above 0 and up to 1000", 0.1, lambda alpha: 0 < alpha <= 1000)
    ),
}


def build_correction(spec: str) -> Correction | None:
    return None if is_none(spec) else build_method("correction", spec, CORRECTIONS, Correction)


def try_correction(correction: Correction, point: Point) -> None:
    """So that a user's faults are named before training."""
    zeros = torch.zeros_like(point.theta)
    training, size = Training(point, 0.01, {}, {}, zeros.clone(), zeros.clone()), len(zeros)
    correction.correct(training, 1.0, zeros)
    correction.finish(training)
    if unnamed := training.state.keys() - set(correction.keeps):
        raise FedmooError(f"it writes {min(unnamed)!r} into the state, which `keeps` must list")
    for name, values in training.state.items():
        if as_vector(values, size, f"the state's {name!r}") is not values:
            raise FedmooError(f"the state's {name!r} must be float32")
    update = np.zeros(size, np.float32)
    if correction.has_memory:
        as_vector(correction.change(Contribution(0, math.nan, update), update), size, "change")
    as_vector(correction.step(update, update), size, "step")
