"""What the planner learns of a job from its clients, its model and a sample of its data."""

import contextlib
import hashlib

import numpy as np
import torch

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.partitions import site_rule
from fedmoo_app.protocol.layout import Layout, Role
from fedmoo_app.records.schema import ID_KINDS
from fedmoo_app.records.settings import Settings
from fedmoo_app.records.traits import Hidden, Learnability, Traits
from fedmoo_app.runs.setup import Setup
from fedmoo_app.surrogate.learnability import measure_learnability, sampled_rows, shrunk
from fedmoo_app.surrogate.site_scores import pooled_learnability
from fedmoo_app.surrogate.skew import label_skew, target_skew

_CACHE_FORMAT = 1
# A backbone is slow, though the run reuses its features; so is a dataset that is read lazily.
_MOST_SLOW_SAMPLES = 1000
_VALUES_AT_ONCE = 2**22
_USUAL_ENERGY = 30.0


def traits_of(setup: Setup) -> Traits:
    federation, model = setup.federation, setup.model
    counts = federation.roster.label_counts[setup.admission.eligible]
    sizes, classes = counts.sum(axis=1), len(federation.schema.class_names)
    hidden, learnability, scale = _hidden(model.layout), None, 1.0
    if not federation.data:
        learnability = pooled_learnability(federation.site_complexities)
    elif (samples := _head_inputs(setup, hidden)) is not None:
        scale = float(samples[0].flatten(1).square().sum(dim=1).mean()) / _USUAL_ENERGY or 1.0
        learnability = measure_learnability(*samples, bool(classes), hidden)
    elif is_probed(setup.settings):
        learnability = dataset_learnability(federation.data.dataset, hidden)
    return Traits(
        clients=len(sizes),
        samples_per_client=float(sizes.mean()),
        classes=classes,
        baseline=round(float(counts.sum(axis=0).max() / sizes.sum()), 4) if classes else 0.0,
        parameters=model.layout.parameters,
        hidden=hidden,
        axes=len(federation.schema.input_shape) - 1 if hidden == "convolved" else 0,
        target_skew=label_skew(counts) if classes else _target_skew(setup),
        size_skew=round(float(sizes.std() / sizes.mean()), 4),
        is_natural=not federation.data or site_rule(setup.settings.partition) is not None,
        scale=float(f"{scale:.3g}") if hidden == "none" else 1.0,
        learnability=learnability,
    )


def is_probed(settings: Settings) -> bool:
    """Whether random features of the inputs say what the model will learn."""
    is_built_in = settings.task in ("classification", "regression")
    is_new = settings.trainable == "all" and not settings.init_from
    return is_built_in and is_new and not ModelName.parse(settings.model)


def dataset_learnability(dataset: Dataset, hidden: Hidden) -> Learnability | None:
    """Of its training set, cached on disk."""
    if dataset.schema.input_kind in ID_KINDS or not dataset.y_train.size:
        return None
    key = hashlib.sha256(f"{dataset.fingerprint}/{hidden}".encode()).hexdigest()[:32]
    path = locations.cache() / f"learnability-v{_CACHE_FORMAT}" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        return Learnability.model_validate_json(path.read_bytes())
    found = measure_learnability(*_inputs(dataset), bool(dataset.class_names), hidden)
    # A cache that cannot be written costs time, not the answer.
    with contextlib.suppress(FedmooError):
        if found:
            write_atomically(path, found.model_dump_json().encode())
    return found


def _hidden(layout: Layout) -> Hidden:
    layers = [entry.shape for entry in layout.having(Role.SHARED) if len(entry.shape) > 1]
    if len(layers) == 1:
        return "none"
    return "convolved" if any(len(shape) > 2 for shape in layers) else "dense"


def _inputs(dataset: Dataset) -> tuple[torch.Tensor, np.ndarray]:
    rows = sampled_rows(np.arange(len(dataset.y_train)))
    rows = rows[:_MOST_SLOW_SAMPLES] if dataset.is_lazy else rows
    count = 1 + len(rows) * int(np.prod(dataset.input_shape)) // _VALUES_AT_ONCE
    parts = np.array_split(rows, min(count, len(rows)))
    x = [shrunk(dataset.standardised(dataset.raw("train", part)[0])) for part in parts]
    return torch.cat(x), dataset.y_train[rows]


def _head_inputs(setup: Setup, hidden: Hidden) -> tuple[torch.Tensor, np.ndarray] | None:
    """What a head, or a linear model, is given."""
    assert setup.federation.data is not None
    dataset, settings = setup.federation.data.dataset, setup.settings
    if settings.task not in ("classification", "regression") or not dataset.y_train.size:
        return None
    rows = sampled_rows(np.arange(len(dataset.y_train)), _MOST_SLOW_SAMPLES)
    if (features := setup.model.head_inputs(rows)) is not None:
        return features.flatten(1), dataset.y_train[rows]
    is_linear = hidden == "none" and dataset.schema.input_kind not in ID_KINDS
    return _inputs(dataset) if is_linear and is_probed(settings) else None


def _target_skew(setup: Setup) -> float:
    federation, eligible = setup.federation, np.flatnonzero(setup.admission.eligible)
    if federation.data and federation.data.dataset.y_train.size:
        y, clients = federation.data.dataset.y_train, federation.data.clients
        own = (y[clients[number].shard.train].astype(float) for number in eligible.tolist())
        moments = np.array([[each.mean(axis=0), each.std(axis=0)] for each in own])
    elif len(federation.target_moments):
        moments = np.array(federation.target_moments)[eligible]
    else:
        return 0.0
    means, stds = moments.reshape(len(eligible), 2, -1).swapaxes(0, 1)
    return target_skew(federation.roster.sizes[eligible], means, stds)
