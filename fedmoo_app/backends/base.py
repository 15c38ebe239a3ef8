"""The Backend seam: how outputs and gradients are computed, and how many clients train at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedmoo_app.backends.devices import sent_to
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.descent import Stretch
from fedmoo_app.protocol.exchange import MEMORY, ClientState
from fedmoo_app.protocol.recycling import empty_vector
from fedmoo_app.strategies.client_steps import Batch, ClientStep, Point, Training
from fedmoo_app.strategies.local_training import Differentiate, LocalTraining
from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.metrics.tally import Tally, total
from fedmoo_app.tasks.networks.calling import NamedTensors
from fedmoo_app.tasks.trial import trial_batch

SEVERAL_INPUTS = "the data have several inputs or a collate function"


@dataclass(frozen=True)
class Start:
    """What all clients of a round start from. `anchor` is the trainable part of `weights`."""

    weights: Vector
    anchor: Tensor
    reference: Batch | None
    local: LocalTraining
    rate: float
    # A correction's.
    mean: Vector | None = None


@dataclass(frozen=True)
class Assignment:
    """One client's part. Training writes into its `state` and `metrics`."""

    client: int
    samples: int
    batches: Callable[[], Iterator[Batch]]
    objective: Objective
    steps: tuple[ClientStep, ...]
    state: ClientState
    metrics: dict[str, float]
    # Makes a step's gradient out of the backend's own. A client that has it trains alone.
    gradients: Callable[[Differentiate], Differentiate] | None = None
    # Where its samples do not decide them.
    steps_taken: int = 0
    # For dropout, whose known draws would let one sample change the others' gradients.
    secret_seed: int = 0
    # The same batches, several at a time, unless something changes them after they are read.
    stretches: Callable[[], Iterator[Stretch]] | None = None


class Backend(ABC):
    """Used by one thread at a time."""

    # For the log.
    name = "a backend of your own"
    # The most clients that `teams` would put together.
    most_together = 1
    # True if it has a generator of its own, for `reseed`.
    draws = False
    # True if updates are best rounded where they were trained, before they are copied.
    rounds_updates = False

    def __init__(self, model: FlatModel, task: Task) -> None:
        self.model, self.task = model, task
        self._gradient = torch.empty_like(model.parameters)
        # For the log: why each faster one was not used, and how DP-SGD is computed.
        self.passed_over: list[str] = []

    @classmethod
    @abstractmethod
    def suited_to(cls, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> Self | str:
        """One for this model, or else the reason; that is empty if it is for another device."""

    @property
    def description(self) -> str:
        device = self.model.device
        place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        return "; ".join([f"{self.name}, on {place}", *self.passed_over])

    def reseed(self, seed: int) -> None:  # noqa: B027 - most have nothing to do
        """Where it `draws`."""

    @abstractmethod
    def outputs(self, x: NamedTensors) -> Any:
        """As the task reads them; in evaluation mode, without a graph."""

    @abstractmethod
    def gradient(
        self, x: NamedTensors, y: Tensor, objective: Objective, out: Tensor, training: bool = True
    ) -> Tensor | float:
        """Write the objective's gradient into `out` and return its value."""

    def clipped_sum(
        self, x: NamedTensors, y: Tensor, objective: Objective, clip: float, out: Tensor
    ) -> Tensor | None:
        """Write into `out` the sum of the samples' gradients, each shortened to `clip`, and return
        their norms before that. None if it cannot keep the samples apart.

        A gradient that is not finite counts as zeros, and its norm is not finite either.
        """
        return None

    def prepare_clipping(self) -> None:
        """Try `clipped_sum` while the weights are the initial ones, and tell the log of it."""
        reason = self._why_no_clipped_sum()
        way = f"one sample at a time, as {reason}" if reason else "many samples at once"
        self.passed_over.append(f"DP-SGD takes {way}")

    def _why_no_clipped_sum(self) -> str:
        if self.task.schema.inputs:
            return SEVERAL_INPUTS
        x, y = trial_batch(self.task, self.model.device)
        norms = self.clipped_sum(x, y, self.task.loss, 1.0, self._gradient)
        return "this backend cannot keep the samples apart" if norms is None else ""

    def teams(self, assignments: Sequence[Assignment]) -> list[list[Assignment]]:
        """Those that `train` can take in one call."""
        return [[each] for each in assignments]

    def train(self, start: Start, team: Sequence[Assignment]) -> list[Vector]:
        """Each client's trained weights, valid until the backend is next used."""
        return [each.cpu().numpy() for each in self.train_on_device(start, team)]

    def changes(self, start: Start, team: Sequence[Assignment]) -> list[Vector]:
        """Each client's trained weights less those of the start, for the caller to keep."""
        trained = self.train(start, team)
        with np.errstate(all="ignore"):
            return [
                np.subtract(each, start.weights, out=empty_vector(len(each))) for each in trained
            ]

    def train_on_device(self, start: Start, team: Sequence[Assignment]) -> list[Tensor]:
        """Likewise, without copying them."""
        (own,) = team
        self.model.load(start.weights)
        memory, mean = (
            torch.zeros((), device=self.model.device).expand_as(start.anchor)
            if values is None
            else sent_to(self.model.device, values)
            for values in (own.state.get(MEMORY), start.mean)
        )
        point = self.point(start.anchor, start.reference)
        training = Training(point, start.rate, own.state, own.metrics, memory, mean)

        def differentiate(x: NamedTensors, y: Tensor, out: Tensor) -> Tensor | float:
            return self.gradient(x, y, own.objective, out)

        gradients = own.gradients(differentiate) if own.gradients else differentiate
        loss = start.local.descend(training, own.steps, own.batches(), gradients, self._gradient)
        own.metrics["train_loss"] = float(loss)
        return [self._trained_vector()]

    def _trained_vector(self) -> Tensor:
        return self.model.gathered()

    def point(self, anchor: Tensor, reference: Batch | None) -> Point:
        return Point(self.model.parameters, anchor, self, reference, self.task.loss)

    def evaluated(self) -> nn.Module:
        """The module, in evaluation mode."""
        self.model.modes.set_training(False)
        self.model.cast_parameters()
        return self.model.module

    def differentiate(self, scalar: Tensor, out: Tensor) -> None:
        """Write into `out` the gradient of a scalar that was computed from the module."""
        trainable = list(self.model.trainable.values())
        parts = torch.autograd.grad(scalar, trainable, materialize_grads=True)
        # In torch 2.9 the zeros of an unused parameter require a gradient, which `out` refuses.
        with torch.no_grad():
            torch.cat([part.to_dense().reshape(-1).float() for part in parts], out=out)
        self.model.rebind()

    def tally(self, chunks: Iterator[Batch]) -> Tally:
        with torch.no_grad():
            return total(self.task.tally(self.outputs(x), y) for x, y in chunks)
