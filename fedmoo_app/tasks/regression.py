"""One or more real numbers a sample."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmoo_app.tasks.base import Objective
from fedmoo_app.tasks.built_in import BuiltIn

_MOST_TARGETS_LISTED = 20
_NEVER_NEGATIVE, _BOUNDED = ("Relu", "Softplus", "Exp", "Abs"), ("Sigmoid", "Softmax", "Tanh")


class Regression(BuiltIn):
    """The model learns standardised targets, so one learning rate suits every unit.

    The loss is their mean squared error. Predictions and metrics are in the targets' own units.
    """

    main_metric = "r2"
    diverged_loss = 1e8
    # Unlike cross-entropy's, its gradient grows with the error, so one long step leads to longer.
    longest_gradient = 1.0

    @cached_property
    def scaling(self) -> tuple[Tensor, Tensor]:
        """Target = shift + scale * output. An output of limited range could not reach a shift."""
        mean, std = (
            torch.tensor(each, dtype=torch.float64)
            for each in (self.schema.target_mean, self.schema.target_std)
        )
        shift = 0 * mean if self.last_operation in _NEVER_NEGATIVE + _BOUNDED else mean
        return shift, std.where((std > 0) & (self.last_operation not in _BOUNDED), 1)

    def suited_to(self, outputs: Tensor, samples: int) -> Self:
        suited = super().suited_to(outputs, samples)
        vars(suited).pop("scaling", None)
        return suited

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, self._standardised(targets, outputs))

    def in_output_units(self, targets: Tensor) -> Tensor:
        return self._standardised(targets, targets)

    def from_output_units(self, targets: Tensor) -> Tensor:
        return self.predictions(targets).reshape(targets.shape)

    def own_objective(self, objective: Objective) -> Objective:
        return lambda outputs, targets: objective(outputs, self._standardised(targets, outputs))

    def sample_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = outputs - self._standardised(targets, outputs)
        return errors.square().reshape(len(targets), -1).mean(dim=1)

    def predictions(self, outputs: Tensor) -> Tensor:
        shift, scale = (each.to(outputs.device) for each in self.scaling)
        values = shift + scale * outputs.reshape(-1, self.outputs)
        return values.view(-1, *self.schema.target_shape)

    def sums(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """By target. Deviations are from the training mean, so that their squares do not cancel."""
        mean = torch.tensor(self.schema.target_mean, dtype=torch.float64, device=targets.device)
        actual = targets.double().reshape(-1, len(mean))
        errors, deviations = self.predictions(outputs).view_as(actual) - actual, actual - mean
        parts = {
            "count": torch.ones_like(actual),
            "absolute": errors.abs(),
            "squared": errors.square(),
            "deviation": deviations,
            "spread": deviations.square(),
        }
        return {name: values.sum(dim=0) for name, values in parts.items()}

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        """Means over the targets. R2 has no value for a target that does not vary."""
        count = sums["count"]
        spread = sums["spread"] - sums["deviation"] ** 2 / count
        varies = spread > 1e-12 * sums["spread"]
        by_target = {
            "r2": np.where(varies, 1 - sums["squared"] / spread, np.nan),
            "rmse": np.sqrt(sums["squared"] / count),
            "mae": sums["absolute"] / count,
        }
        scores = {name: values.mean() for name, values in by_target.items()}
        scores["r2"] = by_target["r2"][varies].sum() / varies.sum()
        if 1 < len(count) <= _MOST_TARGETS_LISTED:
            for number, target in enumerate(self.schema.target_names or range(len(count))):
                scores |= {f"{name}:{target}": each[number] for name, each in by_target.items()}
        return scores

    def _standardised(self, targets: Tensor, like: Tensor) -> Tensor:
        shift, scale = (each.to(targets.device, non_blocking=True) for each in self.scaling)
        return ((targets.reshape(-1, self.outputs) - shift) / scale).float().reshape(like.shape)
