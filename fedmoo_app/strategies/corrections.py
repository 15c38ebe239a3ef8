"""Corrections for the drift of clients towards their own optima."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.plugins import require_override
from fedmoo_app.base.registry import Method, Number, build_method, is_none
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.client_steps import ClientStep, Point, Training
from fedmoo_app.strategies.vectors import as_vector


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
    def steps_by_mean(self) -> bool:
        return type(self).step is not Correction.step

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
    if is_none(spec):
        return None
    built = build_method("correction", spec, CORRECTIONS, Correction)
    require_override("correction", spec, built, Correction, ("correct", "finish", "step"))
    return built


def try_correction(correction: Correction, point: Point) -> None:
    """So that a user's faults are named before training."""
    zeros = torch.zeros_like(point.theta)
    # NaN shows where it reads what it has not asked for.
    memory, mean = (
        zeros + (0 if has else math.nan) for has in (correction.has_memory, correction.sends_mean)
    )
    training, size = Training(point, 0.01, {}, {}, memory, mean), len(zeros)
    correct: Callable[..., object] = correction.correct
    if (returned := correct(training, 1.0, zeros)) is not None and returned is not zeros:
        raise FedmooError("correct must change the gradient in place, and return nothing")
    if zeros.isnan().any():
        raise FedmooError(
            "correct makes NaN; `mean` needs sends_mean = True, and `memory` a change"
        )
    correction.finish(training)
    if unnamed := training.state.keys() - set(correction.keeps):
        raise FedmooError(f"it writes {min(unnamed)!r} into the state, which `keeps` must list")
    for name, values in training.state.items():
        if not (isinstance(values, np.ndarray) and as_vector(values, size, name) is values):
            raise FedmooError(f"the state's {name!r} must be a NumPy array of float32")
        if np.may_share_memory(values, point.theta.cpu().numpy()):
            raise FedmooError(f"the state's {name!r} must be a copy, as the parameters change")
    update = np.zeros(size, np.float32)
    if correction.has_memory:
        as_vector(correction.change(Contribution(0, math.nan, update), update), size, "change")
    as_vector(correction.step(update, update), size, "step")
