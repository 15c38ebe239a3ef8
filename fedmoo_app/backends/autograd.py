"""Any torch model, one client at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedmoo_app.backends.base import SEVERAL_INPUTS, Assignment, Backend, Start
from fedmoo_app.backends.batch_clipping import Alike, BatchClipping, padded_alike
from fedmoo_app.backends.devices import fetched, sent_to
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.backends.frozen_linear import speed_up_frozen_linears
from fedmoo_app.backends.small_maps import speed_up_small_maps
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.networks.calling import NamedTensors, with_batch_axis
from fedmoo_app.tasks.pretrained.base import Pretrained


@contextlib.contextmanager
def _allowing_one_sample(module: nn.Module) -> Iterator[None]:
    """BatchNorm has no spread in one value a channel, so there it takes its running statistics."""

    def choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                stack.enter_context(layer.register_forward_pre_hook(choose_mode))
                stack.callback(layer.train)
        yield


def _left_channels_last(x: NamedTensors) -> NamedTensors:
    """Images with torch's order of axes, but with their memory as it is stored."""
    return NamedTensors({"0": x.dense.permute(0, 3, 1, 2)}, x.samples)


class Autograd(Backend):
    name = "autograd"

    def __init__(self, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> None:
        super().__init__(model, task)
        self._channels_last, self.rounds_updates = False, not model.vector.is_cpu
        if model.vector.is_cpu:
            self._suit_the_cpu(input_shape)

    @classmethod
    def suited_to(cls, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> Self | str:
        return cls(model, task, input_shape)

    @torch.no_grad()
    def outputs(self, x: NamedTensors) -> Any:
        self.model.modes.set_training(False)
        return self._forward(x)

    def gradient(
        self, x: NamedTensors, y: Tensor, objective: Objective, out: Tensor, training: bool = True
    ) -> Tensor | float:
        self.model.modes.set_training(training)
        with self.model.training_precision():
            outputs = self._forward(x)
        loss = objective(outputs, y)
        self.differentiate(loss, out)
        return loss.detach()

    def clipped_sum(
        self, x: NamedTensors, y: Tensor, objective: Objective, clip: float, out: Tensor
    ) -> Tensor | None:
        if isinstance(self._clipping, str):
            return None
        return self._clipping.clipped_sum(x.dense, y, objective, clip, out)

    def changes(self, start: Start, team: Sequence[Assignment]) -> list[Vector]:
        if self.model.vector.is_cpu:
            return super().changes(start, team)
        # A GPU subtracts sooner than the host, which then writes each change only once.
        before = sent_to(self.model.device, start.weights)
        return [fetched(each - before) for each in self.train_on_device(start, team)]

    def _why_no_clipped_sum(self) -> str:
        return self._clipping if isinstance(self._clipping, str) else ""

    @cached_property
    def _clipping(self) -> BatchClipping | str:
        if self.task.schema.inputs:
            return SEVERAL_INPUTS
        if not self.model.is_float32:
            return "the model is not float32"
        try:
            return BatchClipping(self, self._called_layers(), self._alike)
        except FedmooError as error:
            return str(error)
        except Exception as error:
            return f"torch cannot give each sample a batch of its own ({first_line(error)})"

    def _called_layers(self) -> list[nn.Module]:
        return list(self.model.module.modules())

    def _alike(self, x: Tensor) -> Iterator[Alike]:
        if isinstance(self.model.module, Pretrained) and not x.is_floating_point():
            return padded_alike(self.model.module, x)
        return iter([Alike.of(x, lambda own: self._forward(NamedTensors.of_dense(own)))])

    def _forward(self, x: NamedTensors) -> Any:
        is_alone = x.samples == 1
        with _allowing_one_sample(self.model.module) if is_alone else contextlib.nullcontext():
            return with_batch_axis(self.task.read(self._call(x)), x.samples)

    def _call(self, x: NamedTensors) -> Any:
        model, module = self.model, self.model.module
        if self._channels_last:
            return model.call(_left_channels_last(x))
        is_on_cpu = model.vector.is_cpu
        groups = (
            module.cheaper_apart(x.dense) if isinstance(module, Pretrained) and is_on_cpu else []
        )
        if len(groups) < 2:
            return model.call(x)
        outputs = torch.cat([model.call(NamedTensors.of_dense(x.dense[rows])) for rows in groups])
        return outputs[torch.cat(groups).argsort()]

    def _suit_the_cpu(self, input_shape: tuple[int, ...]) -> None:
        speed_up_frozen_linears(self.model.module, self.model.may_round_frozen)
        if len(input_shape) == 3:
            speed_up_small_maps(self.model.module)
            self._channels_last = self._takes_channels_last(input_shape)

    def _takes_channels_last(self, input_shape: tuple[int, ...]) -> bool:
        """Try it: pooling and normalising are faster that way, but a model's `view` may fail."""
        model, module = self.model, self.model.module
        if not any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
            return False
        channels, height, width = input_shape
        rng = torch.Generator().manual_seed(0)
        x = NamedTensors.of_dense(torch.randn(2, height, width, channels, generator=rng))
        initial = model.weights().copy()
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                model.modes.set_training(False)
                usual = self.task.read(model.call(x.clone()))
                other = self.task.read(model.call(_left_channels_last(x)))
                agrees = torch.allclose(other, usual, 1e-3, 1e-4)
                model.modes.set_training(True)
                model.call(_left_channels_last(x))
            return agrees
        except Exception:
            return False
        finally:
            model.load(initial)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0][:200] or type(error).__name__
