"""The calibration curve and the Brier score, from sums over equal bins of probability.

Each class or label counts against the rest, as in `ranking.py`. Two classes have one such column.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedmoo_app.records.results import CalibrationBin
from fedmoo_app.tasks.metrics.ranking import MOST_COLUMNS, Ranking
from fedmoo_app.tasks.metrics.tally import Tally

_BINS = 10
# The most that the sums add to a message.
CALIBRATION_BYTES = 260


def calibration_sums(ranks: bytes) -> list[float]:
    """Each bin's count, then its positives, then its summed probability; and the squared error."""
    ranking = Ranking.of(ranks)
    positives, negatives = ranking.positives, ranking.negatives
    probability = np.exp(-np.logaddexp(0, -ranking.log_odds))
    bins, counts = (probability * _BINS).astype(int).clip(max=_BINS - 1), positives + negatives
    sums = [np.bincount(bins, each, _BINS) for each in (counts, positives, counts * probability)]
    squared = positives @ (1 - probability) ** 2 + negatives @ probability**2
    return list(map(float, np.append(sums, squared).round(6)))


def calibration_fields(
    tallies: Iterable[Tally], is_mirrored: bool, has_classes: bool
) -> dict[str, Any]:
    """Those of `Evidence`, for all the tallies together. There are none if one lacks the sums.

    If it `is_mirrored`, the first of two classes is the positive one. The Brier score adds up a
    sample's classes, but is a mean over its labels.
    """
    total, samples = np.zeros(3 * _BINS + 1), 0
    for tally in tallies:
        if not (_are_possible(tally) or tally.ranks):
            return {}
        total += tally.calibration if _are_possible(tally) else calibration_sums(tally.ranks)
        samples += tally.samples
    counts, positives, predicted = by_bin = total[:-1].reshape(3, _BINS)
    if not counts.any():
        return {}
    if is_mirrored:
        by_bin = np.array([counts, counts - positives, counts - predicted])[:, ::-1]
    return {
        "brier": float(total[-1] / (samples if has_classes else counts.sum())),
        "calibration": [
            CalibrationBin(count=round(count), predicted=said / count, observed=were / count)
            for count, were, said in by_bin.T.tolist()
            if count
        ],
    }


def _are_possible(tally: Tally) -> bool:
    if len(tally.calibration) != 3 * _BINS + 1:
        return False
    counts, *parts = np.reshape(tally.calibration[:-1], (3, _BINS))
    fit = all(((part >= 0) & (part <= counts)).all() for part in parts)
    return bool(fit and 0 <= tally.calibration[-1] <= counts.sum() <= MOST_COLUMNS * tally.samples)
