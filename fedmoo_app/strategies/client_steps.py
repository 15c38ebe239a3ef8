"""The Client step seam: what acts on a gradient between the backend and the optimiser."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fedmoo_app.protocol.exchange import ClientState
from fedmoo_app.tasks.base import Objective
from fedmoo_app.tasks.networks.calling import NamedTensors

Batch = tuple[NamedTensors, Tensor]


class Network(Protocol):
    """What a step may ask of the backend, for the model as it now is."""

    def outputs(self, x: NamedTensors) -> Any: ...

    def gradient(
        self, x: NamedTensors, y: Tensor, objective: Objective, out: Tensor, training: bool = True
    ) -> Tensor | float: ...

    def evaluated(self) -> nn.Module: ...

    def differentiate(self, scalar: Tensor, out: Tensor) -> None: ...


@dataclass(frozen=True)
class Point:
    """Where a step is taken: `theta` now, and `anchor`, the model that the round began at."""

    theta: Tensor
    anchor: Tensor
    network: Network
    # The samples that the server shares, and the task's loss for them.
    reference: Batch | None
    task_loss: Objective


@dataclass(frozen=True)
class Training:
    """One client's training in one round. Its `metrics` go to the server.

    `memory` and `mean` are a correction's, and zeros where it has none.
    """

    point: Point
    rate: float
    state: ClientState
    metrics: dict[str, float]
    memory: Tensor = field(default_factory=lambda: torch.zeros(()))
    mean: Tensor = field(default_factory=lambda: torch.zeros(()))


class ClientStep:
    """Shared by all clients and threads, so whatever it remembers goes into the `Training`."""

    # The entries of `Training.state` that it writes; they come back in the client's next round.
    keeps: tuple[str, ...] = ()
    # True if it needs only `theta`, `anchor` and the gradient, and so works on a cohort's matrix.
    elementwise = False

    def correct(self, training: Training, loss: Tensor | float, gradient: Tensor) -> None:
        """Called for each batch; changes `gradient` in place."""

    def finish(self, training: Training) -> None:
        """Called after the last batch."""


class ClipGradient(ClientStep):
    """Shortens a gradient that is longer than `limit`, as torch's `clip_grad_norm_` does."""

    elementwise = True

    def __init__(self, limit: float) -> None:
        self._limit = limit

    def correct(self, training: Training, loss: Tensor | float, gradient: Tensor) -> None:
        length = gradient.norm(dim=-1, keepdim=True)
        gradient.mul_((self._limit / (length + 1e-6)).clamp(max=1))


class GradientNorm(ClientStep):
    """Reports learning rate * the sum of an epoch's squared gradient norms."""

    def __init__(self, epochs: int) -> None:
        self._epochs = epochs

    def correct(self, training: Training, loss: Tensor | float, gradient: Tensor) -> None:
        # A tensor until `finish`, so that a GPU is not waited for at each step.
        squares: Any = gradient.square().sum().double()
        training.metrics["gradient_norm"] = squares + training.metrics.get("gradient_norm", 0.0)

    def finish(self, training: Training) -> None:
        squares = float(training.metrics["gradient_norm"])
        training.metrics["gradient_norm"] = training.rate * squares / self._epochs
