"""Small networks on the CPU, through the generated kernels."""

from typing import Self

import torch
from torch import Tensor

from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.kernels import CompiledNetwork, compile_network
from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.built_in import BuiltIn
from fedmoo_app.tasks.classification import Classification


class Compiled(Backend):
    def __init__(self, model: FlatModel, task: Task, kernels: CompiledNetwork) -> None:
        super().__init__(model, task)
        self._kernels, self._weights = kernels, model.parameters.numpy()
        self._is_cross_entropy = type(task) is Classification and task.width != 1

    @classmethod
    def suited_to(cls, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> Self | None:
        if not model.vector.is_cpu or type(task).read not in (Task.read, BuiltIn.read):
            return None
        kernels = compile_network(model.module, input_shape)
        return cls(model, task, kernels) if kernels else None

    def outputs(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._kernels.logits(self._weights, x.numpy()))

    def gradient(
        self, x: Tensor, y: Tensor, objective: Objective, out: Tensor, training: bool = True
    ) -> Tensor | float:
        if self._is_cross_entropy and objective == self.task.loss and y.ndim == 1:
            # The kernels compute this one in the same pass, unless the labels have been mixed.
            fused = self._kernels.cross_entropy_gradient
            return fused(self._weights, x.numpy(), y.numpy(), out.numpy())
        outputs = self.outputs(x).requires_grad_()
        loss = objective(outputs, y)
        (given,) = torch.autograd.grad(loss, outputs)
        self._kernels.gradient(self._weights, x.numpy(), given.contiguous().numpy(), out.numpy())
        return loss.detach()
