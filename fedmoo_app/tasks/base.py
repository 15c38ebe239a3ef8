"""The Task seam: what is learned. The round knows a model's outputs only through it."""

import copy
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.schema import Schema, TargetKind
from fedmoo_app.tasks.metrics.decision import Decision
from fedmoo_app.tasks.metrics.intervals import Interval
from fedmoo_app.tasks.metrics.tally import Tally
from fedmoo_app.tasks.networks.outputs import main_output

# A batch's outputs and targets to the scalar that a client minimises.
Objective = Callable[[Tensor, Tensor], Tensor]


class Task(ABC):
    """Subclass it, and name the class as `task=module:Name`. Only `loss` is required."""

    # "real" targets come as float32 and "whole" ones as int64, each as the data have them.
    # With "class" they are class numbers, and with "flag" they are checked to be 0 or 1.
    target_kind: ClassVar[TargetKind] = "real"
    # The score that stops, summaries and reports go by.
    main_metric = "loss"

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @cached_property
    def higher_is_better(self) -> bool:
        return self.main_metric != "loss"

    @cached_property
    def outputs(self) -> int:
        """The second argument of the model's factory."""
        schema = self.schema
        return len(schema.class_names) or schema.target_levels or schema.target_size

    def read(self, returned: Any) -> Any:
        """From what the model returns to the `outputs` that the other methods get."""
        return main_output(returned)

    @abstractmethod
    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """A scalar: the mean over the batch."""

    def sums(self, outputs: Any, targets: Tensor) -> Mapping[str, Any]:
        """Numbers or tensors of fixed shape, which add up over batches and clients."""
        return {}

    def metrics(self, sums: Mapping[str, Any]) -> Mapping[str, Any]:
        """Scores by name, from the added `sums` as NumPy values. NaN stands for no score."""
        return {}

    def predictions(self, outputs: Any) -> Tensor:
        """What the saved model's `predict` returns."""
        return self.probabilities(outputs).argmax(dim=1) if self.schema.class_names else outputs

    def probabilities(self, outputs: Any) -> Tensor:
        if not self.schema.class_names:
            raise FedmooError("this model's task has no probabilities; use predict")
        return torch.softmax(outputs, dim=1)

    # The rest is what the round calls; only the built-in tasks override it.

    # A mean loss above this is on its way to overflow.
    diverged_loss = 1e15
    # What `clip-gradient=0` stands for.
    longest_gradient = 0.0
    # So many test samples count as one in an interval.
    rows_per_subject = 1.0
    # The most samples that a client's objective, or a test score for the curve, is measured on.
    affordable_samples = sys.maxsize

    @property
    def is_ranked(self) -> bool:
        """Whether its tallies have `ranks`."""
        return False

    @cached_property
    def decision(self) -> Decision | None:
        """Of a task that takes a threshold."""
        return None

    def deciding(self, decision: Decision) -> Self:
        changed = copy.copy(self)
        changed.decision = decision
        return changed

    def decision_fields(self, with_log_odds: bool = False) -> dict[str, Any]:
        """As results and a model's files store it."""
        if not (decision := self.decision):
            return {}
        name = self.schema.class_names[decision.positive]
        exact = {"threshold_log_odds": decision.log_odds} if with_log_odds else {}
        return {"positive_class": name, "threshold": decision.threshold, **exact}

    def suited_to(self, outputs: Any, samples: int) -> Self:
        """The task for a model that gave `outputs`, which still have their graph."""
        return self

    def in_output_units(self, targets: Tensor) -> Tensor:
        """The targets as a loss of the user's own must compare them with the model's outputs."""
        return targets

    def from_output_units(self, targets: Tensor) -> Tensor:
        return targets

    def own_objective(self, objective: Objective) -> Objective:
        """A user's function, called with what suits it."""
        return objective

    def sample_losses(self, outputs: Any, targets: Tensor) -> Tensor:
        """A loss may couple its samples, so each gets the batch's."""
        return self.loss(outputs, targets).expand(len(targets))

    def trial_targets(self, count: int) -> Tensor:
        """Made-up targets, for trying a model before there are data."""
        schema = self.schema
        shape = (count, *(schema.padded_target_shape or schema.target_shape))
        size = math.prod(shape)
        if schema.target_kind == "real":
            return torch.tensor(schema.target_mean).expand(count, size // count).reshape(shape)
        levels = len(schema.class_names) or schema.target_levels or 2
        targets = (torch.arange(size) % levels).view(shape)
        return targets.float() if schema.target_kind == "flag" else targets

    def tally(self, outputs: Any, targets: Tensor) -> Tally:
        flat = {}
        for name, value in self.sums(outputs, targets).items():
            values = torch.as_tensor(value, dtype=torch.float64, device="cpu")
            if self._sum_shapes.setdefault(name, values.shape) != values.shape:
                raise FedmooError(f"the sum {name!r} changes its shape from batch to batch")
            flat[name] = values.flatten().tolist()
        return Tally(len(targets), len(targets) * float(self.loss(outputs, targets)), flat)

    def scores(self, tally: Tally) -> dict[str, float]:
        """The metrics by name, `loss` and `main_metric` among them."""
        sums = {
            name: np.array(values, np.float64).reshape(self._sum_shapes[name])[()]
            for name, values in tally.sums.items()
        }
        try:
            with np.errstate(all="ignore"):
                own = {name: float(value) for name, value in self.metrics(sums).items()}
        except ZeroDivisionError:
            own = {} if self.main_metric == "loss" else {self.main_metric: math.nan}
        return {"loss": tally.loss} | own

    def recounted(self, tally: Tally) -> Tally:
        """What a tally of the likelier class would be under this task's `decision`."""
        return tally

    def intervals(self, tally: Tally) -> dict[str, Interval]:
        return {}

    def confusion(self, tally: Tally) -> list[list[int]] | None:
        return None

    def evidence(self, tally: Tally, with_confusion: bool = True) -> dict[str, Any]:
        """Those fields of `Evidence` that the task has."""
        found = {
            "test_samples": tally.samples,
            "intervals": self.intervals(tally),
            "confusion": with_confusion and self.confusion(tally),
        }
        return {name: value for name, value in found.items() if value}

    def is_possible(self, tally: Tally) -> bool:
        """Whether a client's sums are like those of the batches that this object has tallied."""
        sizes = {name: len(values) for name, values in tally.sums.items()}
        return sizes == {name: shape.numel() for name, shape in self._sum_shapes.items()} and all(
            abs(value) < math.inf for values in tally.sums.values() for value in values
        )

    @property
    def sum_count(self) -> int:
        """The numbers that `sums` has returned for a batch, or 0 if it has not been called."""
        return sum(shape.numel() for shape in self._sum_shapes.values())

    @cached_property
    def _sum_shapes(self) -> dict[str, torch.Size]:
        return {}
