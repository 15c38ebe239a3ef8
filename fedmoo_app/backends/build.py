"""From a model's name to the fastest backend that suits it."""

import torch
from torch.nn.modules.batchnorm import _NormBase

from fedmoo_app.backends.autograd import Autograd
from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.batched import Batched
from fedmoo_app.backends.cached_head import CachedHead
from fedmoo_app.backends.compiled import Compiled
from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.notes import tell_once
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.lazy import LazySamples
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.settings import ModelSettings
from fedmoo_app.records.schema import Schema
from fedmoo_app.strategies.personalisation import parse_personalisation
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.build import build_task
from fedmoo_app.tasks.metrics.decision import Decision, positive_class
from fedmoo_app.tasks.networks.blueprint import Blueprint
from fedmoo_app.tasks.networks.calling import trying
from fedmoo_app.tasks.networks.trainable import Trainable, parse_trainable
from fedmoo_app.tasks.pretrained.base import is_within
from fedmoo_app.tasks.trial import trial_inputs

# Fastest first; the last suits every model.
BACKENDS: list[type[Backend]] = [Compiled, Batched, Autograd]


def blueprint_of(settings: ModelSettings, task: Task) -> Blueprint:
    return Blueprint(
        settings.model,
        settings.trainable,
        settings.seed,
        task.schema,
        task.outputs,
        settings.conventions,
    )


def build_backend(
    settings: ModelSettings, schema: Schema, device: torch.device, dataset: Dataset | None = None
) -> Backend:
    """Features are cached only for a `dataset` of one input that comes out the same each time."""
    task = build_task(settings.task, schema)
    blueprint, x = blueprint_of(settings, task), trial_inputs(schema).to(device)
    try:
        model = FlatModel(blueprint.build, x, settings.precision)
    except SettingError:
        raise
    except FedmooError as error:
        raise SettingError("model", settings.model, str(error), "cnn") from None
    initial = model.weights().copy()
    with blueprint.blamed(model.module), trying(model.module), torch.enable_grad():
        task = task.suited_to(task.read(model.call(x.clone())), x.samples)
    model.load(initial)
    if settings.positive_class and task.decision:
        task = task.deciding(Decision(positive_class(schema.class_names, settings.positive_class)))
    if (personal := parse_personalisation(settings.personalise)) and personal.local:
        _keep_local(model, personal.local, blueprint, initial)
    is_head = parse_trainable(settings.trainable) == Trainable(freezes=True) and x.is_dense
    # A tagger's features would be a vector for every token.
    is_head &= not schema.has_marks
    if is_head and dataset and not settings.augment.strip() and not _varies(dataset):
        head = blueprint.head(model.module)
        if backend := CachedHead.of(model, task, head):
            return backend
        tell_once("Note: features are not cached, as the model goes on computing after its head.")
    reasons: list[str] = []
    for kind in BACKENDS:
        # The best way to compute depends on it.
        with torch_threads(settings.threads):
            chosen = kind.suited_to(model, task, schema.input_shape)
        if isinstance(chosen, Backend):
            chosen.passed_over[:0] = reasons
            return chosen
        reasons += [f"not {kind.name}, as {chosen}"] * bool(chosen)
    raise AssertionError("the last backend suits every model")


def _keep_local(model: FlatModel, kind: str, blueprint: Blueprint, initial: Vector) -> None:
    if kind == "head":
        layers = blueprint.head(model.module)
    else:
        layers = [
            name for name, each in model.module.named_modules() if isinstance(each, _NormBase)
        ]
    model.load(initial)
    model.keep_local({each.name for each in model.layout.entries if is_within(each.name, layers)})
    if not model.layout.local:
        problem = "the model has no such layer that trains"
        raise SettingError("personalise", kind, problem, "finetune")
    if not model.layout.parameters:
        problem = "nothing else of the model trains, so the clients would share nothing"
        raise SettingError("personalise", kind, problem, "finetune")


def _varies(dataset: Dataset) -> bool:
    return isinstance(dataset.x_train, LazySamples) and dataset.x_train.varies
