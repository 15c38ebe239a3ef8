"""Clients' objectives C_i, by name."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.base.registry import Method, Number, look_up, names_user_code
from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.classification import Classification, cross_entropy

LabelCounts = NDArray[np.int64]


def _class_weighted(label_counts: LabelCounts) -> Objective:
    """Each class that the client holds counts equally; the mean weight of its samples is 1."""
    held = np.count_nonzero(label_counts)
    weights = torch.tensor(label_counts.sum() / (held * label_counts.clip(min=1))).float()

    def objective(logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return (weights.to(logits.device, non_blocking=True)[labels] * losses).mean()

    return objective


def _focal(_: LabelCounts, gamma: float) -> Objective:
    """-(1 - p)^gamma log p (Lin et al., 2017)."""

    def objective(logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.cross_entropy(logits, labels, reduction="none")
        # The floor keeps the gradient finite at p = 1 when gamma is below 1.
        return ((-torch.expm1(-losses)).clamp(min=1e-12).pow(gamma) * losses).mean()

    return objective


OBJECTIVES: dict[str, Method[Callable[..., Objective]]] = {
    "cross-entropy": Method(lambda _: cross_entropy),
    "class-weighted": Method(_class_weighted),
    "focal": Method(_focal, Number("an exponent of 0 or more", 2, lambda gamma: gamma >= 0)),
}


def uses_label_counts(spec: str) -> bool:
    method = OBJECTIVES.get(spec.partition(":")[0].strip())
    return method is not None and method.factory is _class_weighted


def build_objective(
    spec: str, task: Task, label_counts: LabelCounts, key: str = "objectives"
) -> Objective:
    """`cross-entropy`, the key's default, stands for the loss of whichever task."""
    if names_user_code(spec, OBJECTIVES):
        if task.target_kind == "token":
            problem = "does not go with task=language-model, whose model computes its own loss"
            raise SettingError(key, spec, problem, "cross-entropy")
        return task.own_objective(load_callable(key, spec, "my_losses:hinge"))
    factory, numbers = look_up(key, spec, OBJECTIVES, " or module:function")
    objective = factory(label_counts, *numbers)
    if objective is cross_entropy:
        return task.loss
    if not isinstance(task, Classification):
        problem = "is for task=classification; leave it out for the task's own loss"
        raise SettingError(key, spec, problem, "my_losses:huber")
    return lambda outputs, labels: objective(task.logits(outputs), labels)
