"""What the built-in tasks share: a fixed number of outputs a sample, however they are shaped."""

import copy
import math
from typing import Any, Self

from torch import Tensor

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.networks.outputs import last_operation, main_output, unsquashed


class BuiltIn(Task):
    # Cross-entropy starts near log K; far above that the weights are on their way to overflow.
    diverged_loss = 1e4
    # Of the model that the task was suited to.
    last_operation = ""
    sums_to_one = False
    width = 0

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers of values a sample that a model may return."""
        return (self.outputs,)

    def read(self, returned: Any) -> Tensor:
        return main_output(returned, self._fits)

    def suited_to(self, outputs: Tensor, samples: int) -> Self:
        if not self._fits(outputs) or len(outputs) != samples:
            what = "logits" if self.target_kind != "real" else "values"
            due, found = (samples, self.outputs), tuple(outputs.shape)
            raise FedmooError(f"must return {what} of shape {due}, not {found}")
        suited = copy.copy(self)
        suited.last_operation, suited.width = last_operation(outputs), outputs[0].numel()
        rows = outputs.detach().reshape(samples, -1)
        suited.sums_to_one = bool((rows >= 0).all() and ((rows.sum(dim=1) - 1).abs() < 1e-5).all())
        return suited

    def unsquashed(self, outputs: Tensor) -> Tensor:
        """A model may return probabilities in evaluation mode alone, which only a graph shows."""
        operation = last_operation(outputs) or self.last_operation
        if self.sums_to_one and self.width > 1 and operation == self.last_operation:
            operation = "Softmax"
        if operation == "Softmax" and (self.width == 1 or self.target_kind == "flag"):
            operation = "Sigmoid"
        return unsquashed(outputs, operation)

    def _fits(self, outputs: Tensor) -> bool:
        return outputs.ndim > 0 and math.prod(outputs.shape[1:]) in self.widths
