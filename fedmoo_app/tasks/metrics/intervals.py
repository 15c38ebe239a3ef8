"""95% intervals of scores. All are score intervals, so they keep a width at 0 and at 1."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean

from fedmoo_app.tasks.metrics.ranking import Ranking

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_HALVINGS = 30


def wilson(share: float, samples: float) -> Interval:
    """Wilson (1927)."""
    pull = _Z**2 / samples
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * (max(0, share * (1 - share)) + pull / 4)) / (1 + pull)
    return max(0.0, min(share, centre - margin)), min(1.0, max(share, centre + margin))


def mean_of_shares(shares: Sequence[float], sizes: Sequence[float]) -> Interval:
    """Of independent shares, by squaring and adding their Wilson margins (Newcombe, 1998)."""
    lows, highs = zip(*map(wilson, shares, sizes), strict=True)
    mean, count = fmean(shares), len(shares)
    return mean - math.dist(shares, lows) / count, mean + math.dist(shares, highs) / count


def auc_deviation(auc: float, positives: float, negatives: float) -> float:
    """Hanley and McNeil's (1982), with both sizes in its numerator replaced by their mean, so that
    it does not matter which class is the positive one (Newcombe, 2006).
    """
    shape = (1 - auc) / (2 - auc) + auc / (1 + auc)
    spread = 1 + ((positives + negatives) / 2 - 1) * shape
    return math.sqrt(auc * (1 - auc) * spread / (positives * negatives))


def auc_interval(auc: float, positives: float, negatives: float) -> Interval:
    """The values from which the observed AUC lies within 1.96 of their own deviations."""

    def bound(outside: float) -> float:
        inside = auc
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            if abs(middle - auc) <= _Z * auc_deviation(middle, positives, negatives):
                inside = middle
            else:
                outside = middle
        return inside

    return bound(0.0), bound(1.0)


def ranking_intervals(ranking: Ranking, rows_per_subject: float = 1) -> dict[str, Interval]:
    """Average precision counts as a share of the positives (Boyd et al., 2013)."""
    found = {name: values.tolist() for name, values in ranking.by_column.items()}
    if not found["auc"]:
        return {}
    positives, negatives = (
        [max(1, count / rows_per_subject) for count in found[name]]
        for name in ("positives", "negatives")
    )
    return {
        "auc": _mean_bounds(map(auc_interval, found["auc"], positives, negatives)),
        "average_precision": _mean_bounds(map(wilson, found["average_precision"], positives)),
    }


def _mean_bounds(intervals: Iterable[Interval]) -> Interval:
    """Columns share their samples; this is wide enough however they are correlated."""
    lows, highs = zip(*intervals, strict=True)
    return fmean(lows), fmean(highs)
