"""A cohort of equally sized clients trained as one computation, which is what fills a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value, vmap

from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.base import Assignment, Start
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.base.errors import is_out_of_memory
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.strategies.client_steps import Training
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.calling import channels_first


class Batched(Autograd):
    most_together = 64

    @classmethod
    def suited_to(cls, model: FlatModel, task: Task, input_shape: tuple[int, ...]) -> Self | None:
        return None if model.vector.is_cpu else cls(model, task, input_shape)

    def teams(self, assignments: Sequence[Assignment]) -> list[list[Assignment]]:
        by_size: dict[int, list[Assignment]] = {}
        alone = []
        for each in assignments:
            if not each.gradients and self._can_join(each):
                by_size.setdefault(each.samples, []).append(each)
            else:
                alone.append([each])
        return [*by_size.values(), *alone]

    def train(self, start: Start, team: Sequence[Assignment]) -> list[Vector]:
        if len(team) == 1:
            return super().train(start, team)
        try:
            return self._train_together(start, team)
        except Exception as error:
            # vmap refuses dropout, branches on data and much else that a model may do.
            if not is_out_of_memory(error):
                self.most_together = 1
            raise

    def _can_join(self, assignment: Assignment) -> bool:
        return (
            self.most_together > 1
            and not (self.model.layout.buffers or self.model.layout.local)
            and self.model.is_float32
            and assignment.objective == self.task.loss
            and all(step.elementwise for step in assignment.steps)
        )

    def _train_together(self, start: Start, team: Sequence[Assignment]) -> list[Vector]:
        model = self.model
        sizes = [parameter.numel() for parameter in model.trainable.values()]

        def loss(theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
            parts = zip(model.trainable.items(), theta.split_with_sizes(sizes), strict=True)
            named = {name: part.view(parameter.shape) for (name, parameter), part in parts}
            returned = functional_call(model.module, named, (channels_first(x),))
            return self.task.loss(self.task.read(returned), y)

        thetas = start.anchor.repeat(len(team), 1)

        def differentiate(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
            gradients, values = vmap(grad_and_value(loss))(thetas, x, y)
            out.copy_(gradients)
            return torch.as_tensor(values)

        stacked = (
            (torch.stack([x for x, _ in step]), torch.stack([y for _, y in step]))
            for step in zip(*(each.batches() for each in team), strict=True)
        )
        model.modes.set_training(True)
        point = replace(self.point(start.anchor, start.reference), theta=thetas)
        losses = start.local.descend(
            Training(point, start.rate, {}, {}),
            team[0].steps,
            stacked,
            differentiate,
            torch.empty_like(thetas),
        )
        for each, value in zip(team, torch.as_tensor(losses).tolist(), strict=True):
            each.metrics["train_loss"] = value
        return list(thetas.cpu().numpy())
