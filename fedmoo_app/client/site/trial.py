"""What a site tries with torch before it joins: its objective, and a pretrained model."""

import numpy as np
import torch
from numpy.typing import NDArray

from fedmoo_app.backends.build import blueprint_of
from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.protocol.settings import ModelSettings
from fedmoo_app.records.schema import Schema
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.build import build_task
from fedmoo_app.tasks.objectives import build_objective
from fedmoo_app.tasks.pretrained.base import Pretrained
from fedmoo_app.tasks.trial import blaming, check_objective


def tried_base_digest(
    model: ModelSettings, schema: Schema, objective: str, counts: NDArray[np.int64]
) -> str:
    """Empty unless the model is pretrained."""
    # A site may hold one class, but no model has fewer than two.
    padded = schema.changed(class_names=("0", "1")) if len(schema.class_names) == 1 else schema
    task = build_task(model.task, padded)
    _check_objective(objective, task, np.pad(counts, (0, max(0, 2 - len(counts)))))
    # A factory is not tried here, as it may need all the federation's classes.
    module = blueprint_of(model, task).build() if ModelName.parse(model.model) else None
    return module.base_digest() if isinstance(module, Pretrained) else ""


def _check_objective(spec: str, task: Task, counts: NDArray[np.int64]) -> None:
    """There is no model yet, so it must take one of the shapes that a classifier may return."""
    objective = build_objective(spec, task, counts, "objective")
    if objective == task.loss or not task.schema.class_names:
        return None
    errors = []
    for shape in ((2, task.outputs), *([(2, 1), (2,)] if task.outputs == 2 else [])):
        try:
            with blaming("objective", spec, "focal:2"):
                return check_objective(objective, torch.full(shape, 0.5), task.trial_targets(2))
        except SettingError as error:
            errors.append(error)
    raise errors[0]
