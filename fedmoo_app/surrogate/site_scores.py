"""A site's scores of its own data, for its card, and those of all sites as one."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedmoo_app.data.dataset import Dataset
from fedmoo_app.records.traits import CURVE_PARTS, Learnability
from fedmoo_app.surrogate.paper.complexity import site_complexity
from fedmoo_app.surrogate.probe.datasets import dataset_learnability

_KEYS = ("probe_samples", *(f"probe_{parts}" for parts in CURVE_PARTS), "probe_linear", "curvature")
# Keeps a site that makes no error from deciding a mean of logarithms.
_FLOOR = 0.03


def site_scores(dataset: Dataset, wanted: Sequence[str]) -> dict[str, float] | None:
    """`wanted` names a probe's hidden layers, and may go on with `complexity`."""
    scores = (site_complexity(dataset) or {}) if "complexity" in wanted else {}
    if wanted and (probe := dataset_learnability(dataset, wanted[0])):
        values = (probe.samples, *probe.errors, probe.linear_error, probe.curvature)
        scores |= zip(_KEYS, map(float, values), strict=True)
    return scores or None


def pooled_learnability(sites: Sequence[Mapping[str, float] | None]) -> Learnability | None:
    """Geometric means, weighted by the sites' samples. Scores that cannot be are left out."""
    given = ([(scores or {}).get(key, math.nan) for key in _KEYS] for scores in sites)
    rows = np.array([row for row in given if row[0] >= 1 and all(0 <= v < 1e9 for v in row)])
    if not len(rows):
        return None
    values = np.column_stack([rows[:, 0], rows[:, 1:-1].clip(max=1.5), rows[:, -1]])
    means = np.exp(np.average(np.log(values + _FLOOR), axis=0, weights=rows[:, 0])) - _FLOOR
    samples, few, some, many, linear, curvature = means.clip(min=0).round(4).tolist()
    return Learnability(
        samples=round(samples), errors=(few, some, many), linear_error=linear, curvature=curvature
    )
