"""What the planner learns of a job from its clients, its model and a sample of its data."""

import contextlib
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
import torch

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.data.clients.partitions import site_rule
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.protocol.layout import Role
from fedmoo_app.records.design_point import Complexity, Measurement
from fedmoo_app.records.schema import ID_KINDS
from fedmoo_app.records.traits import Hidden, Learnability, Traits
from fedmoo_app.runs.clashes import is_guarded
from fedmoo_app.runs.planning.evidence import MEASURED_TASKS, beyond_evidence, is_probed
from fedmoo_app.runs.setup import Setup
from fedmoo_app.settings import Settings
from fedmoo_app.surrogate.paper.complexity import MEASURES, ceiling, dataset_complexity
from fedmoo_app.surrogate.paper.points import read_packed_points
from fedmoo_app.surrogate.probe.datasets import (
    MOST_SLOW_SAMPLES,
    dataset_learnability,
    probed_samples,
)
from fedmoo_app.surrogate.probe.learnability import (
    measure_learnability,
    sampled_rows,
)
from fedmoo_app.surrogate.probe.skew import label_skew, target_skew
from fedmoo_app.surrogate.site_scores import pooled_learnability
from fedmoo_app.tasks.metrics.ranking import metric_for

_USUAL_ENERGY = 30.0


def traits_of(setup: Setup) -> Traits:
    """For a run with privacy, secure aggregation or a defence, it measures none of the data."""
    federation, model = setup.federation, setup.model
    counts = federation.roster.label_counts[setup.admission.eligible]
    sizes, classes = counts.sum(axis=1), len(federation.schema.class_names)
    hidden, learnability, scale, skew, baseline = _hidden(setup), None, 1.0, 0.0, 0.0
    metric = ""
    if is_guarded(setup.settings):
        # Such a run's sites may not have disclosed their label counts.
        sizes = federation.roster.sizes[setup.admission.eligible]
    else:
        baseline = round(float(counts.sum(axis=0).max() / sizes.sum()), 4) if classes else 0.0
        metric = metric_for(counts.sum(axis=0)[:classes])
        learnability, scale = _probe(setup, metric, hidden)
        skew = label_skew(counts) if classes else _target_skew(setup)
    return Traits(
        clients=len(sizes),
        samples_per_client=float(sizes.mean()),
        classes=classes,
        baseline=baseline,
        parameters=model.layout.parameters,
        hidden=hidden,
        axes=len(federation.schema.input_shape) - 1 if hidden == "convolved" else 0,
        target_skew=skew,
        size_skew=round(float(sizes.std() / sizes.mean()), 4),
        is_natural=not federation.data or site_rule(setup.settings.partition) is not None,
        scale=float(f"{scale:.3g}") if hidden == "none" else 1.0,
        learnability=learnability,
        is_ranked=metric == "auc" and setup.settings.task in MEASURED_TASKS,
    )


def scores_wanted(settings: Settings) -> tuple[str, ...]:
    """What real sites are asked to measure of their data: see `site_scores`."""
    if is_guarded(settings) or not (settings.is_planned and is_probed(settings)):
        return ()
    has_complexity = settings.scope == "counts" and not beyond_evidence(settings)
    return ("dense" if settings.model == "mlp" else "convolved", *["complexity"] * has_complexity)


def complexity_of(federation: Federation, points: Sequence[Measurement]) -> Complexity:
    """Sites' scores are averaged as shares of their ceilings, since a site may lack classes.

    If no site gave scores, it takes the median of the design points' datasets.
    """
    if (count := len(federation.schema.class_names)) < 2:
        raise FedmooError(f"A plan needs at least two classes, but the data have {count}.")
    if federation.data:
        return dataset_complexity(federation.data.dataset)
    roster = federation.roster
    shares, weights = [], []
    for scores, counts in zip(federation.site_complexities, roster.label_counts, strict=False):
        values = [(scores or {}).get(measure, -1.0) for measure in MEASURES]
        classes = int(np.count_nonzero(counts))
        if min(values) >= 0 and classes > 1:
            shares.append(_shares(Complexity(*values), classes))
            weights.append(counts.sum())
    if shares:
        typical = np.average(shares, axis=0, weights=weights)
    else:
        points = points or read_packed_points()
        known = {point.dataset: _shares(point.complexity, point.classes) for point in points}
        typical = np.median(list(known.values()), axis=0)
    return Complexity(*(typical * astuple(ceiling(count))).tolist())


def _shares(complexity: Complexity, classes: int) -> list[float]:
    pairs = zip(astuple(complexity), astuple(ceiling(classes)), strict=True)
    return [min(1.0, value / most) for value, most in pairs]


def _probe(setup: Setup, metric: str, hidden: Hidden) -> tuple[Learnability | None, float]:
    """Return the probe's scores, and the scale of a head's inputs."""
    federation = setup.federation
    if not federation.data:
        return pooled_learnability(federation.site_complexities, metric == "auc"), 1.0
    if samples := _head_inputs(setup, hidden):
        scale = float(samples[0].flatten(1).square().sum(dim=1).mean()) / _USUAL_ENERGY or 1.0
        return measure_learnability(*samples, metric, hidden), scale
    if is_probed(setup.settings):
        return dataset_learnability(federation.data.dataset, metric, hidden), 1.0
    return None, 1.0


def _hidden(setup: Setup) -> Hidden:
    if setup.federation.schema.input_kind == "text" and not ModelName.parse(setup.settings.model):
        return "words"
    layers = [
        entry.shape for entry in setup.model.layout.having(Role.SHARED) if len(entry.shape) > 1
    ]
    if len(layers) == 1:
        return "none"
    return "convolved" if any(len(shape) > 2 for shape in layers) else "dense"


def _head_inputs(setup: Setup, hidden: Hidden) -> tuple[torch.Tensor, np.ndarray] | None:
    """A sample of the inputs and targets of a head or a linear model."""
    assert setup.federation.data is not None
    dataset, settings = setup.federation.data.dataset, setup.settings
    if settings.task not in MEASURED_TASKS or not dataset.y_train.size:
        return None
    rows = sampled_rows(dataset.independent_rows(), MOST_SLOW_SAMPLES)
    is_linear = hidden == "none" and dataset.schema.input_kind not in ID_KINDS
    # As in `dataset_learnability`, a sample may be unreadable.
    with contextlib.suppress(FedmooError):
        if (features := setup.model.head_inputs(rows)) is not None:
            return features.flatten(1), dataset.y_train[rows]
        if is_linear and is_probed(settings):
            return probed_samples(dataset)
    return None


def _target_skew(setup: Setup) -> float:
    federation, eligible = setup.federation, np.flatnonzero(setup.admission.eligible)
    if federation.schema.has_marks:
        return 0.0
    if federation.data and federation.data.dataset.y_train.size:
        y, clients = federation.data.dataset.y_train, federation.data.clients
        own = (
            np.nan_to_num(y[clients[number].shard.train].astype(float))
            for number in eligible.tolist()
        )
        moments = np.array([[each.mean(axis=0), each.std(axis=0)] for each in own])
    elif len(federation.target_moments):
        moments = np.array(federation.target_moments)[eligible]
    else:
        return 0.0
    means, stds = moments.reshape(len(eligible), 2, -1).swapaxes(0, 1)
    return target_skew(federation.roster.sizes[eligible], means, stds)
