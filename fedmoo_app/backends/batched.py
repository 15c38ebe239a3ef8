"""Many clients trained as one computation, which is what fills a GPU."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedmoo_app.backends.autograd import Autograd, first_line
from fedmoo_app.backends.base import SEVERAL_INPUTS, Assignment, Start
from fedmoo_app.backends.batch_clipping import are_close
from fedmoo_app.backends.devices import sent_to
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.backends.team_layers import TeamLayers
from fedmoo_app.base.errors import is_out_of_memory
from fedmoo_app.base.notes import tell_once
from fedmoo_app.protocol.layout import Role
from fedmoo_app.records.schema import ID_KINDS
from fedmoo_app.strategies.client_steps import Batch, Training
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.networks.calling import NamedTensors, channels_first, with_batch_axis
from fedmoo_app.tasks.trial import trial_batch

Tensors = dict[str, Tensor]


class _Stack(NamedTuple):
    """One batch of each client that still trains. Shorter ones repeat their last sample."""

    x: Tensor
    y: Tensor
    is_real: Tensor | None


class Batched(Autograd):
    """A team's weights are the rows of a matrix, the largest client's first."""

    name = "clients in batches"
    most_together = 64

    def __init__(self, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> None:
        super().__init__(model, task, input_shape)
        self.rounds_updates, self._takes_padding = True, False

    @classmethod
    def suited_to(cls, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> Self | str:
        return "" if model.vector.is_cpu else cls.tried(model, task, input_shape)

    @classmethod
    def tried(cls, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> Self | str:
        """On any device."""
        if task.schema.inputs:
            return SEVERAL_INPUTS
        if not model.is_float32:
            return "the model is not float32"
        if model.layout.local:
            return "each client keeps layers of its own"
        backend = cls(model, task, input_shape)
        try:
            backend._trial([0, 1])
            if not backend._agrees_with_autograd():
                return "torch gives the model other gradients in a batch of clients"
        except Exception as error:
            return f"torch cannot batch the model or its loss ({first_line(error)})"
        with contextlib.suppress(Exception):
            # With as many samples of one class as of the other, their errors could cancel.
            one, other = (backend._trial([0, 1, 1, padding]) for padding in (0, 1))
            is_alike = torch.dist(one[1], other[1]) <= 1e-3 * one[1].norm() + 1e-5
            backend._takes_padding = bool(is_alike) and torch.allclose(one[0], other[0], 1e-3, 1e-5)
        if not backend._takes_padding:
            backend.passed_over.append("only those of one size, as the model or loss mixes samples")
        return backend

    def teams(self, assignments: Sequence[Assignment]) -> list[list[Assignment]]:
        by_size: dict[int, list[Assignment]] = {}
        teams = [[each] for each in assignments if not self._can_join(each)]
        for each in sorted(filter(self._can_join, assignments), key=lambda each: -each.samples):
            by_size.setdefault(0 if self._takes_padding else each.samples, []).append(each)
        size = self.most_together
        return teams + [
            alike[first : first + size]
            for alike in by_size.values()
            for first in range(0, len(alike), size)
        ]

    def train_on_device(self, start: Start, team: Sequence[Assignment]) -> list[Tensor]:
        if len(team) == 1:
            return super().train_on_device(start, team)
        try:
            return self._train_together(start, team)
        except Exception as error:
            self.most_together = len(team) // 2 if is_out_of_memory(error) else 1
            tell_once(
                f"Note: {len(team)} clients failed to train together, so from now on at most "
                f"{self.most_together} do ({first_line(error)})."
            )
            raise

    def _suit_the_cpu(self, input_shape: tuple[int, ...]) -> None:
        """Those paths are for one client's weights."""

    def _can_join(self, assignment: Assignment) -> bool:
        return (
            not assignment.gradients
            and assignment.objective == self.task.loss
            and all(step.elementwise for step in assignment.steps)
        )

    def _train_together(self, start: Start, team: Sequence[Assignment]) -> list[Tensor]:
        self.model.load(start.weights)
        thetas, buffers = self._copies(len(team))
        gradients, steps = torch.zeros_like(thetas), np.zeros(len(team))
        finished: list[Tensor] = []
        current: list[_Stack] = []

        def finish(still_training: int) -> None:
            """The optimiser goes on moving all rows, so one that is done is copied out."""
            for row in reversed(range(still_training, len(team) - len(finished))):
                finished.append(
                    torch.cat([thetas[row], *(b[row].flatten() for b in buffers.values())])
                )

        def batches() -> Iterator[Batch]:
            for step in itertools.zip_longest(*(each.batches() for each in team)):
                due = list(itertools.takewhile(bool, step))
                assert not any(step[len(due) :]), "a smaller client takes no more steps"
                finish(len(due))
                steps[: len(due)] += 1
                current[:] = [self._stacked(due)]
                yield NamedTensors.of_dense(current[0].x), current[0].y

        def differentiate(_x: NamedTensors, _y: Tensor, out: Tensor) -> Tensor:
            losses = self._differentiate(thetas, buffers, current[0], out)
            out[len(losses) :] = 0
            return torch.nn.functional.pad(losses, (0, len(team) - len(losses)))

        point = replace(self.point(start.anchor, start.reference), theta=thetas)
        training = Training(point, start.rate, {}, {})
        means = start.local.descend(training, team[0].steps, batches(), differentiate, gradients)
        finish(0)
        for each, mean, count in zip(team, torch.as_tensor(means).tolist(), steps, strict=True):
            each.metrics["train_loss"] = float(mean * steps[0] / count)
        return finished[::-1]

    def _copies(self, count: int) -> tuple[Tensor, Tensors]:
        """Of the model's parameters and of its buffers, a row for each client."""
        model, entries = self.model, self.model.layout.having(Role.BUFFER)
        parts = model.vector[len(model.parameters) :].split_with_sizes([e.size for e in entries])
        return model.parameters.repeat(count, 1), {
            entry.name: part.repeat(count, 1).view(count, *entry.shape)
            for entry, part in zip(entries, parts, strict=True)
        }

    def _stacked(self, batches: list[Batch]) -> _Stack:
        xs, ys = [x.dense for x, _ in batches], [y for _, y in batches]
        sizes = np.array([len(y) for y in ys])[:, None]
        if sizes.min() == sizes.max() and (sizes.min() > 1 or not self._takes_padding):
            return _Stack(torch.stack(xs), torch.stack(ys), None)
        places, device = np.arange(sizes.max()), self.model.device
        rows = sent_to(device, sizes.cumsum(axis=0) - sizes + np.minimum(places, sizes - 1))
        is_real = sent_to(device, (places < sizes).astype(np.float32))
        return _Stack(torch.cat(xs)[rows], torch.cat(ys)[rows], is_real)

    def _differentiate(
        self, thetas: Tensor, buffers: Tensors, stack: _Stack, out: Tensor, training: bool = True
    ) -> Tensor:
        """Write the gradients of the clients in `stack`, the first rows; return their losses."""
        model, count = self.model, len(stack.x)
        parts = thetas[:count].split_with_sizes([p.numel() for p in model.trainable.values()], 1)
        leaves = {
            name: part.view(count, *parameter.shape).requires_grad_()
            for (name, parameter), part in zip(model.trainable.items(), parts, strict=True)
        }
        own_buffers = {name: each[:count] for name, each in buffers.items()}
        model.modes.set_training(training)
        given = stack if stack.is_real is not None else stack[:2]
        # Under `vmap` the fused kernels for attention do not see that a backward pass follows.
        with sdpa_kernel(SDPBackend.MATH):
            losses: Tensor = vmap(self._loss, randomness="different")(leaves, own_buffers, *given)
        found = torch.autograd.grad(losses.sum(), list(leaves.values()), materialize_grads=True)
        # In torch 2.9 the zeros of an unused parameter require a gradient, which `out` refuses.
        torch.cat([each.detach().reshape(count, -1) for each in found], dim=1, out=out[:count])
        return losses.detach()

    def _loss(
        self, parameters: Tensors, buffers: Tensors, x: Tensor, y: Tensor, *is_real: Tensor
    ) -> Tensor:
        """Of one client."""
        state = parameters | buffers
        with self.model.training_precision(), TeamLayers(is_real[0] if is_real else None, buffers):
            returned = functional_call(self.model.module, state, (channels_first(x),))
        for name, before in buffers.items():
            # `forward` may have put a new tensor in a buffer's place.
            if state[name] is not before:
                before.copy_(state[name].detach())
        outputs = with_batch_axis(self.task.read(returned), len(x))
        if not is_real:
            return self.task.loss(outputs, y)
        return (self.task.sample_losses(outputs, y) * is_real[0]).sum() / is_real[0].sum()

    def _trial(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """Two clients' losses and buffers, and their gradients. A fourth sample is padding."""
        device, (thetas, buffers) = self.model.device, self._copies(2)
        x, y = (
            each[rows].expand(2, len(rows), *each.shape[1:]).clone() for each in self._trial_batch()
        )
        mask, gradients = np.array([[1, 1, 1, 0]] * 2, np.float32), torch.empty_like(thetas)
        is_real = sent_to(device, mask) if len(rows) > 3 else None
        with self._trying():
            losses = self._differentiate(thetas, buffers, _Stack(x, y, is_real), gradients)
        return torch.cat([losses, *(each.flatten() for each in buffers.values())]), gradients

    def _trial_batch(self) -> tuple[Tensor, Tensor]:
        x, y = trial_batch(self.task, self.model.device)
        return x.dense, y

    def _agrees_with_autograd(self) -> bool:
        """For the second client, since a faulty rule of `vmap` tends to serve the first one well.

        It is tried in float32 and in evaluation mode, where only a fault makes a difference.
        """
        model, (thetas, buffers) = self.model, self._copies(2)
        x, y = self._trial_batch()
        if self.task.schema.input_kind in ID_KINDS:
            x[0, x.shape[1] // 2 :] = 0
        thetas[0] /= 2
        stack = _Stack(torch.stack([x.flip(0), x]), torch.stack([y, y]), None)
        together, alone = torch.empty_like(thetas), torch.empty_like(thetas)
        initial, is_mixed, model.is_mixed = model.weights().copy(), model.is_mixed, False
        try:
            with self._trying():
                self._differentiate(thetas, buffers, stack, together, training=False)
                for out in alone:
                    self.gradient(
                        NamedTensors.of_dense(x.clone()), y, self.task.loss, out, training=False
                    )
                    model.load(initial)
        finally:
            model.is_mixed = is_mixed
            model.modes.set_training(True)
        # A model that draws even there cannot be judged.
        return are_close(model, together[1], alone[0]) or not are_close(model, alone[1], alone[0])

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        device = self.model.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            yield
