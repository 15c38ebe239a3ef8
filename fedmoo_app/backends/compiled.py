"""Ordinary networks on the CPU, through the generated kernels."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from fedmoo_app.backends.base import Assignment, Backend, Start
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.base.notes import tell_once
from fedmoo_app.kernels.architecture import Architecture, Dropout, Mode
from fedmoo_app.kernels.matching import match_architecture
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.recycling import empty_vector
from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.built_in import BuiltIn
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.networks.calling import NamedTensors

if TYPE_CHECKING:
    from fedmoo_app.kernels.runtime import CompiledNetwork

# Above this, torch on its `threads` outruns the kernels, which count on only one.
_MOST_MULTIPLICATIONS_ALONE = 30_000_000


class Compiled(Backend):
    name = "compiled kernels"

    def __init__(self, model: FlatModel, task: Task, kernels: "CompiledNetwork") -> None:
        super().__init__(model, task)
        self._kernels, self._weights = kernels, model.vector.numpy()
        self._is_cross_entropy = type(task) is Classification and task.width != 1
        self.draws = kernels.architecture.has(Dropout)

    @classmethod
    def suited_to(cls, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> Self | str:
        if not model.vector.is_cpu:
            return ""
        if isinstance(architecture := _matched(model, task, input_shape), str):
            return architecture
        try:
            from fedmoo_app.kernels.runtime import CompiledNetwork

            return cls(model, task, CompiledNetwork(architecture))
        except Exception as error:
            tell_once(f"Note: the kernels cannot be compiled here, so autograd trains ({error!r}).")
            return "they cannot be compiled here"

    def reseed(self, seed: int) -> None:
        self._kernels.key = seed

    def outputs(self, x: NamedTensors) -> Tensor:
        return torch.from_numpy(self._kernels.logits(self._weights, x.dense.numpy()))

    def gradient(
        self, x: NamedTensors, y: Tensor, objective: Objective, out: Tensor, training: bool = True
    ) -> Tensor | float:
        kernels, mode = self._kernels, Mode.TRAIN if training else Mode.EVALUATE
        if self._has_loss(objective) and y.ndim == 1:
            # The kernels compute this one in the same pass, unless the labels have been mixed.
            arrays = self._weights, x.dense.numpy(), y.numpy(), out.numpy()
            return kernels.cross_entropy_gradient(*arrays, mode)
        key, logits = (
            kernels.key,
            kernels.logits(self._weights, x.dense.numpy(), min(mode, Mode.REHEARSE)),
        )
        outputs = torch.from_numpy(logits).requires_grad_()
        loss = objective(outputs, y)
        (given,) = torch.autograd.grad(loss, outputs)
        # The second forward pass must drop the same values.
        kernels.key = key
        kernels.gradient(
            self._weights, x.dense.numpy(), given.contiguous().numpy(), out.numpy(), mode
        )
        return loss.detach()

    def clipped_sum(
        self, x: NamedTensors, y: Tensor, objective: Objective, clip: float, out: Tensor
    ) -> Tensor | None:
        if not len(y):
            out.zero_()
            return torch.empty(0, dtype=torch.float64)
        is_own = self._has_loss(objective) and y.ndim == 1
        given = y.numpy() if is_own else partial(_each_logit_gradient, objective, y)
        try:
            norms = self._kernels.clipped_sum(
                self._weights, x.dense.numpy(), given, clip, out.numpy()
            )
        except _UnbatchedError:
            return None
        return torch.from_numpy(norms)

    def train(self, start: Start, team: Sequence[Assignment]) -> list[Vector]:
        if not self._descend(start, team[0], self._weights, as_change=False):
            return super().train(start, team)
        return [self._trained_vector().numpy()]

    def changes(self, start: Start, team: Sequence[Assignment]) -> list[Vector]:
        change = empty_vector(len(start.weights))
        is_done = self._descend(start, team[0], change, as_change=True)
        return [change] if is_done else super().changes(start, team)

    def train_on_device(self, start: Start, team: Sequence[Assignment]) -> list[Tensor]:
        """Under DP-SGD, torch's optimiser would take a large part of each step's time."""
        own, out = team[0], self._gradient
        if not (own.gradients and (descent := start.local.descent(start.rate, own.steps))):
            return super().train_on_device(start, team)
        self.model.load(start.weights)
        differentiate = own.gradients(lambda x, y, to: self.gradient(x, y, own.objective, to))
        losses: list[float] = []

        def gradients() -> Iterator[Vector]:
            for x, y in own.batches():
                losses.append(float(differentiate(x, y, out)))
                yield out.numpy()

        self._kernels.follow(start.weights, gradients(), descent, self._weights)
        own.metrics["train_loss"] = sum(losses) / len(losses)
        return [self._trained_vector()]

    def _descend(self, start: Start, own: Assignment, target: Vector, as_change: bool) -> bool:
        """False if the client's training is more than the kernels can do by themselves."""
        descent = start.local.descent(start.rate, own.steps)
        if own.gradients or not (descent and own.stretches and self._has_loss(own.objective)):
            return False
        loss = self._kernels.descend(start.weights, own.stretches(), descent, target, as_change)
        own.metrics["train_loss"] = loss
        return True

    def _trained_vector(self) -> Tensor:
        """The kernels count BatchNorm's batches there, and not in the module."""
        self.model.spread()
        return self.model.vector

    def _has_loss(self, objective: Objective) -> bool:
        return self._is_cross_entropy and objective == self.task.loss


class _UnbatchedError(Exception):
    """The objective branches on its values, draws, or fails as it would for a single sample."""


def _each_logit_gradient(objective: Objective, y: Tensor, logits: Vector) -> Vector:
    """Under `vmap` the objective sees a batch of one sample, and cannot reach the others."""
    outputs = torch.from_numpy(logits).requires_grad_()
    try:
        losses = torch.vmap(objective)(outputs[:, None], y[:, None])
        (gradient,) = torch.autograd.grad(losses.sum(), outputs)
    except Exception as error:
        raise _UnbatchedError from error
    return gradient.contiguous().numpy()


def _matched(model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> Architecture | str:
    if type(task).read not in (Task.read, BuiltIn.read):
        return "the task reads the model's outputs itself"
    if task.schema.inputs:
        return "the data have several inputs or a collate function"
    if model.is_mixed:
        return "they compute in float32 alone"
    architecture = match_architecture(model.module, input_shape)
    if isinstance(architecture, str):
        return architecture
    if architecture.parameters + architecture.buffers != len(model.vector):
        return "the model has buffers that do not train"
    if torch.get_num_threads() > 1 and architecture.multiplications > _MOST_MULTIPLICATIONS_ALONE:
        return "torch is faster on several threads"
    return architecture
