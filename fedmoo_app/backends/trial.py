"""Try a run's model, task, criteria and objectives on a made-up batch, on a backend's device."""

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.build import blueprint_of
from fedmoo_app.backends.reach import check_reach
from fedmoo_app.base.notes import tell_once
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.protocol.settings import ModelSettings
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.strategies.corrections import try_correction
from fedmoo_app.strategies.criteria import Criterion
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.tasks.objectives import build_objective
from fedmoo_app.tasks.trial import blaming, check_objective, check_task, trial_batch


def try_out(
    backend: Backend,
    settings: ModelSettings,
    local: LocalTraining,
    data: HostData | None,
    reference: Batch | None,
) -> list[str]:
    """Returns warnings, or raises a SettingError that names the key at fault.

    The model is left as it was.
    """
    model, task, blueprint = backend.model, backend.task, blueprint_of(settings, backend.task)
    (x, y), initial = trial_batch(task, model.device), model.weights().copy()
    where = "" if model.vector.is_cpu else f". It ran on {model.device}, as its tensors must"
    with blueprint.blamed(model.module):
        outputs = backend.outputs(x.clone())
    with blaming("task", settings.task, "classification", _shapes(outputs, y) + where):
        check_task(task, outputs, y)
    with blueprint.blamed(model.module):
        backend.gradient(x.clone(), y, task.loss, torch.empty_like(model.parameters))
        model.check_frozen()
    local.augmentation.check_suits(task.schema)
    if settings.augment:
        with blaming("augment", settings.augment, "flip,crop", where):
            task.loss(outputs, local.augmentation((x, y), np.random.default_rng(0))[1])
    model.load(initial)
    point = backend.point(model.anchor(initial), reference)
    for term in local.terms:
        if isinstance(term.criterion, Criterion):
            example = "l2:0.01" if term.limit is None else "l2<=100"
            with blaming(term.key, term.spec, example, where):
                term.criterion.check(point)
    if local.correction:
        with blaming("correction", local.settings.correction, "scaffold", where):
            try_correction(local.correction, point)
    if data:
        label_counts = sum(each.label_counts for each in data.clients.values())
        for spec in dict.fromkeys(client.objective for client in data.clients.values()):
            objective = build_objective(spec, task, np.asarray(label_counts))
            if objective != task.loss:
                with blaming("objectives", spec, "focal:2", where):
                    check_objective(objective, outputs, y)
    model.load(initial)
    warnings = check_reach(backend, settings)
    for warning in warnings:
        tell_once(f"Warning: {warning}")
    return warnings


def _shapes(outputs: object, targets: Tensor) -> str:
    given = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    return f". The outputs were {given}, and the targets {targets.dtype}, {tuple(targets.shape)}"
