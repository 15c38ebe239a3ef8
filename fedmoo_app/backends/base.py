"""The Backend seam: how outputs and gradients are computed, and how many clients train at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import ClientState
from fedmoo_app.strategies.client_steps import Batch, ClientStep, Point, Training
from fedmoo_app.strategies.corrections import MEMORY
from fedmoo_app.strategies.local_training import Differentiate, LocalTraining
from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.tally import Tally, total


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


class Backend(ABC):
    """Used by one thread at a time. Samples arrive channels last."""

    # The most clients that `teams` would put together.
    most_together = 1

    def __init__(self, model: FlatModel, task: Task) -> None:
        self.model, self.task = model, task
        self._gradient = torch.empty_like(model.parameters)

    @classmethod
    @abstractmethod
    def suited_to(cls, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> Self | None:
        """One for this model on its device, or None to let the next backend try."""

    @abstractmethod
    def outputs(self, x: Tensor) -> Any:
        """As the task reads them; in evaluation mode, without a graph."""

    @abstractmethod
    def gradient(
        self, x: Tensor, y: Tensor, objective: Objective, out: Tensor, training: bool = True
    ) -> Tensor | float:
        """Write the objective's gradient into `out` and return its value."""

    def teams(self, assignments: Sequence[Assignment]) -> list[list[Assignment]]:
        """Those that `train` can take in one call."""
        return [[each] for each in assignments]

    def train(self, start: Start, team: Sequence[Assignment]) -> list[Vector]:
        """Each client's trained weights, valid until the backend is next used."""
        (own,) = team
        self.model.load(start.weights)
        memory, mean = (
            torch.zeros((), device=self.model.device).expand_as(start.anchor)
            if values is None
            else torch.tensor(values, device=self.model.device)
            for values in (own.state.get(MEMORY), start.mean)
        )
        point = self.point(start.anchor, start.reference)
        training = Training(point, start.rate, own.state, own.metrics, memory, mean)

        def differentiate(x: Tensor, y: Tensor, out: Tensor) -> Tensor | float:
            return self.gradient(x, y, own.objective, out)

        gradients = own.gradients(differentiate) if own.gradients else differentiate
        loss = start.local.descend(training, own.steps, own.batches(), gradients, self._gradient)
        own.metrics["train_loss"] = float(loss)
        return [self.model.weights()]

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
        torch.cat([part.reshape(-1).float() for part in parts], out=out)
        self.model.rebind()

    def tally(self, chunks: Iterator[Batch]) -> Tally:
        with torch.no_grad():
            return total(self.task.tally(self.outputs(x), y) for x, y in chunks)
