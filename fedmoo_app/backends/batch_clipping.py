"""DP-SGD's clipped sum by autograd, in passes of many samples.

How a sample is computed depends on that sample alone: its padding, the pass that it may join, and
whether it needs an ordinary pass of its own.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_flatten, tree_unflatten

from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.backends.sample_gradients import SampleGradients, Whole, write_clipped_sum
from fedmoo_app.backends.sample_pass import BRANCHES, SamplePass
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.notes import tell_once
from fedmoo_app.base.seeds import global_generators
from fedmoo_app.records.schema import ID_KINDS
from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.networks.calling import NamedTensors, channels_first
from fedmoo_app.tasks.pretrained.base import Pretrained
from fedmoo_app.tasks.trial import trial_batch

# What one pass may keep, on a CPU and on a GPU, unless twice the model's weights are more.
_PASS_BYTES = {True: 2**28, False: 2**31}
# Of a tensor's gradient, and of the whole one. Rounding may flip a ReLU.
_OWN_TOLERANCE, _WHOLE_TOLERANCE = 0.05, 1e-4
# Texts of these lengths are padded to share a pass.
_TRIAL_TOKENS = 14, 9
# The passes in which a branch that a model takes at random is looked for.
_TRIAL_DRAWS = 32


class Alike(NamedTuple):
    """Those `rows` of a batch that can share a pass. Without `inputs`, each needs its own.

    `inputs` has each sample's batch of one along the first axis. `call` takes one of those, and
    the sample's `finish`, if there are any, turns the result into its outputs.
    """

    rows: list[int]
    inputs: dict[str, Tensor]
    call: Callable[[dict[str, Tensor]], Any]
    finish: Sequence[Callable[[Tensor], Tensor]] = ()

    @classmethod
    def of(cls, x: Tensor, call: Callable[[Tensor], Any]) -> "Alike":
        return cls(list(range(len(x))), {"x": x[:, None]}, lambda own: call(own["x"]))

    def parts(self, size: int) -> Iterator["Alike"]:
        """As equal as possible, of at most `size` samples."""
        count = -(-len(self.rows) // size)
        for number in range(count):
            own = slice(*(len(self.rows) * n // count for n in (number, number + 1)))
            inputs = {name: x[own] for name, x in self.inputs.items()}
            yield Alike(self.rows[own], inputs, self.call, self.finish[own])

    @property
    def values(self) -> int:
        """In one sample's inputs."""
        return sum(x.shape[1:].numel() for x in self.inputs.values())


def padded_alike(module: Pretrained, x: Tensor) -> Iterator[Alike]:
    # Padding reads the ids, and each reading would wait for a GPU.
    samples = list(map(module.padded_alone, channels_first(x.cpu())[:, None]))
    by_shapes: dict[object, list[int]] = {}
    for row, sample in enumerate(samples):
        shapes = sample and tuple((name, each.shape) for name, each in sample.inputs.items())
        by_shapes.setdefault(shapes, []).append(row)
    for rows in by_shapes.values():
        own = [sample for row in rows if (sample := samples[row])]
        inputs = {
            name: torch.stack([each.inputs[name] for each in own]).to(x.device, non_blocking=True)
            for name in (own[0].inputs if own else ())
        }
        yield Alike(rows, inputs, module.padded_outputs, [each.finish for each in own])


class _Batch(NamedTuple):
    x: Tensor
    y: Tensor
    objective: Objective
    clip: float


class BatchClipping:
    """`layers` are those that a pass calls. It raises unless it suits the model."""

    def __init__(
        self, backend: Backend, layers: list[nn.Module], alike: Callable[[Tensor], Iterator[Alike]]
    ) -> None:
        self._backend, self._layers, self._alike = backend, layers, alike
        self._model = model = backend.model
        self._trainable = list(model.trainable.values())
        if any(x._backward_hooks for x in self._trainable) or any(
            x._backward_hooks for x in layers
        ):
            raise FedmooError("the model has a hook on a gradient")
        weights = sum(each.nbytes for each in model.module.parameters())
        self._most_bytes = max(_PASS_BYTES[model.vector.is_cpu], 2 * weights)
        self._bytes_a_value = self._bytes_a_sample = 0.0
        self._try_out()

    def clipped_sum(
        self, x: Tensor, y: Tensor, objective: Objective, clip: float, out: Tensor
    ) -> Tensor:
        batch, undo = _Batch(x, y, objective, clip), self._model.undoing(self._layers)
        norms, part = out.new_empty(len(y), dtype=torch.float64), torch.empty_like(out)
        due = [part for each in self._alike(x) for part in each.parts(self._most_samples(each))]
        out.zero_()
        while due:
            group = due.pop()
            self._model.modes.set_training(True)
            try:
                found, alone = self._together(batch, group, part) if group.inputs else (None, [])
            except Exception as error:
                # The error's text may quote a sample.
                tell_once(f"Note: DP-SGD splits a pass that failed ({type(error).__name__}).")
                size = len(group.rows) // 2
                due += group.parts(size) if size else [group._replace(inputs={})]
                continue
            finally:
                undo()
            if found is not None:
                norms[group.rows] = found
                out += part
            for row in group.rows if found is None else alone:
                norms[row : row + 1] = self._alone(batch, row, part)
                out += part
                undo()
        return norms

    def _most_samples(self, group: Alike) -> int:
        size = self._bytes_a_value * group.values + self._bytes_a_sample
        return max(1, int(self._most_bytes / max(1, size)))

    def _alone(self, batch: _Batch, row: int, out: Tensor, training: bool = True) -> Tensor:
        x, y, gradient = batch.x[row : row + 1].clone(), batch.y[row : row + 1], out.clone()
        self._backend.gradient(NamedTensors.of_dense(x), y, batch.objective, gradient, training)
        return write_clipped_sum([(Whole(gradient[None]), out)], batch.clip, None)

    def _together(self, batch: _Batch, group: Alike, out: Tensor) -> tuple[Tensor, list[int]]:
        """The norms, and the rows that are left out of the sum since they have branched."""
        gradients, have_branched = self._gradients(batch, group)
        sizes, pairs = [each.numel() for each in self._trainable], []
        for number, own in enumerate(out.split_with_sizes(sizes)):
            if number in gradients:
                pairs.append((gradients[number], own.view(self._trainable[number].shape)))
            else:
                own.zero_()
        # Nothing here draws, so threads need not take turns with torch's generator.
        with torch._C.DisableTorchFunction():
            norms = write_clipped_sum(pairs, batch.clip, have_branched)
        if have_branched is None or not have_branched.any():
            return norms, []
        return norms, [group.rows[place] for place in have_branched.nonzero()[:, 0].tolist()]

    def _gradients(
        self, batch: _Batch, group: Alike
    ) -> tuple[dict[int, SampleGradients], Tensor | None]:
        own = SamplePass(self._layers, self._trainable, len(group.rows))
        # The model may write into its inputs, and a sample may need them again.
        inputs = {name: x.clone() for name, x in group.inputs.items()}
        with self._model.training_precision(), self._attention_kernels():
            outputs = own.forward(group.call, inputs)
        loss = _summed_loss(
            self._backend.task, batch.objective, group, outputs, batch.y[group.rows]
        )
        return own.gradients(loss), own.have_branched()

    def _attention_kernels(self) -> contextlib.AbstractContextManager[object]:
        """Within that layer, a GPU's fused kernels do not see that a backward pass follows."""
        if self._model.vector.is_cpu or nn.MultiheadAttention not in map(type, self._layers):
            return contextlib.nullcontext()
        return sdpa_kernel(SDPBackend.MATH)

    def _try_out(self) -> None:
        """On made-up samples, and on weights that are not zero, as a new adapter's are."""
        model, task = self._model, self._backend.task
        inputs, y = trial_batch(task, model.device)
        x = inputs.dense
        is_text = task.schema.input_kind in ID_KINDS and not task.schema.has_marks
        if is_text and isinstance(model.module, Pretrained):
            for row, length in enumerate(_TRIAL_TOKENS):
                x[row, length:] = -1
        batch, is_mixed = _Batch(x, y, task.loss, 1e-9), model.is_mixed
        restore = model.undoing()
        gpus = [model.device] if model.device.type == "cuda" else []
        with global_generators(0, torch.default_generator), torch.random.fork_rng(gpus):
            try:
                with torch.enable_grad():
                    model.parameters.add_(torch.randn_like(model.parameters), alpha=0.01)
                    undo, model.is_mixed = model.undoing(), False
                    self._compare_with_single_passes(batch, undo, training=False)
                    if not isinstance(model.module, Pretrained):
                        self._try_training(batch, undo)
                    model.is_mixed = is_mixed
                    self._measure_memory(batch)
            finally:
                model.is_mixed = is_mixed
                model.modes.set_training(True)
                restore()

    def _try_training(self, batch: _Batch, undo: Callable[[], None]) -> None:
        """A user's model may do anything in training mode alone.

        A sample that has taken a random branch would draw again in its own pass, and so take
        that branch too rarely.
        """
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                if isinstance(layer, _DropoutNd):
                    stack.callback(setattr, layer, "p", layer.p)
                    layer.p = 0
            self._compare_with_single_passes(batch, undo, training=True)
        for _ in range(_TRIAL_DRAWS):
            have_branched = self._gradients(batch, next(self._alike(batch.x)))[1]
            undo()
            if have_branched is None:
                return
            if have_branched.any():
                raise FedmooError(BRANCHES)

    def _compare_with_single_passes(
        self, batch: _Batch, undo: Callable[[], None], training: bool
    ) -> None:
        """In float32, where only a fault makes a difference."""
        part = torch.empty_like(self._model.parameters)

        def summed(steps: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
            """The norms, and the sum of the gradients' directions."""
            total, norms = torch.zeros_like(part), []
            for each in steps:
                norms.append(each)
                total += part / batch.clip
                undo()
            return torch.cat(norms), total

        def agree(found: tuple[Tensor, Tensor], due: tuple[Tensor, Tensor]) -> bool:
            is_close = torch.allclose(found[0], due[0], _OWN_TOLERANCE)
            return is_close and are_close(self._model, found[1], due[1])

        groups = list(self._alike(batch.x))
        rows = [row for group in groups for row in group.rows]

        def together() -> Iterator[Tensor]:
            for group in groups:
                self._model.modes.set_training(training)
                norms, alone = self._together(batch, group, part)
                if alone:
                    raise FedmooError(BRANCHES)
                yield norms

        def alone() -> Iterator[Tensor]:
            return (self._alone(batch, row, part, training) for row in rows)

        found, due = summed(together()), summed(alone())
        # A model that draws even so cannot be judged.
        if not agree(found, due) and agree(summed(alone()), due):
            raise FedmooError("torch gives the model other gradients in a shared pass")

    def _measure_memory(self, batch: _Batch) -> None:
        saved = []

        def count(x: Tensor) -> Tensor:
            is_activation = (x if x._base is None else x._base).grad_fn is not None
            saved.append(x.nbytes * is_activation)
            return x.detach()

        group = next(self._alike(batch.x))
        self._model.modes.set_training(True)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            gradients = self._gradients(batch, group)[0].values()
        # The layers' output gradients are about as large as their activations.
        self._bytes_a_value = 2 * sum(saved) / len(group.rows) / group.values
        wholes = sum(each.values.nbytes for each in gradients if isinstance(each, Whole))
        self._bytes_a_sample = 2 * wholes / len(group.rows)


def _summed_loss(task: Task, objective: Objective, group: Alike, outputs: Any, y: Tensor) -> Tensor:
    """Any loss but a built-in task's own may couple its samples, and so gets one at a time."""
    is_built_in = type(task).__module__.rpartition(".")[0] == Task.__module__.rpartition(".")[0]
    if is_built_in and objective == task.loss and not group.finish:
        return task.sample_losses(outputs.flatten(0, 1), y).sum()
    leaves, structure = tree_flatten(outputs)
    own = [
        tree_unflatten(each, structure) for each in zip(*(x.unbind() for x in leaves), strict=True)
    ]
    if group.finish:
        own = [task.read(finish(x)) for finish, x in zip(group.finish, own, strict=True)]
    return torch.stack(list(map(objective, own, y[:, None]))).sum()


def are_close(model: FlatModel, found: Tensor, due: Tensor) -> bool:
    """Gradients, tensor by tensor, so that a large one does not hide a wrong one."""
    sizes = [each.numel() for each in model.trainable.values()]
    errors, lengths = (
        torch.stack([part.norm() for part in whole.split_with_sizes(sizes)])
        for whole in (found - due, due)
    )
    return bool((errors <= _OWN_TOLERANCE * lengths + _WHOLE_TOLERANCE * due.norm()).all())
