"""A site's scores of its own data, for its card, and those of all sites as one."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedmoo_app.data.dataset import Dataset
from fedmoo_app.records.traits import CURVE_PARTS, Learnability
from fedmoo_app.surrogate.paper.complexity import site_complexity
from fedmoo_app.surrogate.probe.datasets import dataset_learnability
from fedmoo_app.tasks.metrics.ranking import metric_for

_KEYS = ("probe_samples", *(f"probe_{parts}" for parts in CURVE_PARTS), "probe_linear", "curvature")
_RANKED = "probe_ranked"
# Keeps a site that makes no error from deciding a mean of logarithms.
_FLOOR = 0.03


def site_scores(dataset: Dataset, wanted: Sequence[str]) -> dict[str, float] | None:
    """`wanted` names a probe's hidden layers, and may go on with `complexity`."""
    scores = (site_complexity(dataset) or {}) if "complexity" in wanted else {}
    if not wanted:
        return scores or None
    hidden = "words" if dataset.schema.input_kind == "text" else wanted[0]
    counts = np.bincount(dataset.y_train.ravel()) if dataset.class_names else np.empty(0)
    if probe := dataset_learnability(dataset, metric_for(counts), hidden):
        values = (probe.samples, *probe.errors, probe.linear_error, probe.curvature)
        scores |= zip(_KEYS, map(float, values), strict=True)
        scores |= {_RANKED: 1.0} if probe.is_ranked else {}
    return scores or None


def pooled_learnability(
    sites: Sequence[Mapping[str, float] | None], is_ranked: bool
) -> Learnability | None:
    """Geometric means, weighted by the sites' samples. Scores that cannot be are left out.

    Each site goes by its own classes, so only those that measured the run's score count.
    """
    alike = (scores for scores in sites if scores and (_RANKED in scores) == is_ranked)
    given = ([scores.get(key, math.nan) for key in _KEYS] for scores in alike)
    rows = np.array([row for row in given if row[0] >= 1 and all(0 <= v < 1e9 for v in row)])
    if not len(rows):
        return None
    values = np.column_stack([rows[:, 0], rows[:, 1:-1].clip(max=1.5), rows[:, -1]])
    means = np.exp(np.average(np.log(values + _FLOOR), axis=0, weights=rows[:, 0])) - _FLOOR
    samples, few, some, many, linear, curvature = means.clip(min=0).round(4).tolist()
    return Learnability(
        samples=round(samples),
        errors=(few, some, many),
        linear_error=linear,
        curvature=curvature,
        is_ranked=is_ranked,
    )
