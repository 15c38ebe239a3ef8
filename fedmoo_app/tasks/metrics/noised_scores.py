"""A classifier's scores from counts that can be noised, as each sample adds 1 to a single cell.

With two classes, a cell is a true class and a bin of log-odds. With more, it is right or wrong.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedmoo_app.tasks.metrics.decision import Decision
from fedmoo_app.tasks.metrics.intervals import Interval

_AUC_EDGES = (-4.0, -2.5, -1.5, -0.8, -0.3, 0.0, 0.3, 0.8, 1.5, 2.5, 4.0)
# More cells have more noise, so the AUC needs this many samples for each deviation of it.
_SAMPLES_FOR_AUC = 150


class NoisedScores(NamedTuple):
    scores: dict[str, float]
    # They allow for the noise as well as for the sample.
    intervals: dict[str, Interval]
    samples: int
    sites: int


def edges_for(decision: Decision | None, samples: float, deviation: float) -> tuple[float, ...]:
    if decision is None:
        return ()
    has_auc = samples >= _SAMPLES_FOR_AUC * deviation
    return tuple(sorted({decision.margin, *(_AUC_EDGES if has_auc else ())}))


def cell_count(edges: Sequence[float]) -> int:
    return 2 * (len(edges) + 1)


def cell_of(logits: np.ndarray, label: int, edges: Sequence[float]) -> int:
    if not edges:
        return int(logits.argmax() == label)
    return min(label, 1) * (len(edges) + 1) + int(np.searchsorted(edges, logits[1] - logits[0]))


def noised_scores(
    counts: Sequence[float],
    edges: Sequence[float],
    decision: Decision | None,
    noise: float,
    sites: int,
) -> NoisedScores:
    """Each of the `sites` has added noise of the deviation `noise` to each count."""
    cells, deviation = np.reshape(counts, (2, -1)), noise * math.sqrt(sites)
    if decision is None:
        shares, by_cell = {"accuracy": (cells[1], cells[0])}, {}
    else:
        cut = list(edges).index(decision.margin) + 1
        by_class = (cells[0, :cut], cells[0, cut:]), (cells[1, cut:], cells[1, :cut])
        shares = {
            "accuracy": tuple(map(np.concatenate, zip(*by_class, strict=True))),
            "sensitivity": by_class[decision.positive],
            "specificity": by_class[1 - decision.positive],
        }
        by_cell = {"auc": _auc(cells)} if len(edges) > 1 else {}
    found = {name: _share(right, wrong, deviation) for name, (right, wrong) in shares.items()}
    return NoisedScores(
        {name: share for name, (share, _) in found.items()} | by_cell,
        {name: interval for name, (_, interval) in found.items()},
        max(1, round(float(cells.sum()))),
        sites,
    )


def _share(right: np.ndarray, wrong: np.ndarray, deviation: float) -> tuple[float, Interval]:
    hits, misses = max(0.0, float(right.sum())), max(0.0, float(wrong.sum()))
    total = max(1.0, hits + misses)
    share, eased = hits / total, (hits + 2) / (total + 4)
    noise = deviation**2 * (len(right) * (1 - eased) ** 2 + len(wrong) * eased**2) / total**2
    margin = 1.96 * math.sqrt(eased * (1 - eased) / total + noise)
    return share, (max(0, share - margin), min(1, share + margin))


def _auc(cells: np.ndarray) -> float:
    firsts, seconds = cells
    pairs = float(seconds @ (firsts.cumsum() - firsts / 2))
    return min(1, max(0, pairs / max(1.0, float(firsts.sum() * seconds.sum()))))
