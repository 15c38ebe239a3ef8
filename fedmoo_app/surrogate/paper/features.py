"""What the regressors see of a run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedmoo_app.records.design_point import Complexity, Measurement
from fedmoo_app.records.surrogate_file import Target
from fedmoo_app.surrogate.arrays import Floats, Integers
from fedmoo_app.surrogate.paper.complexity import MEASURES, ceiling
from fedmoo_app.surrogate.predictor import to_badness

CURVE_ROWS = 1200
# Overlap varies about this much with the sample drawn, so ratios of smaller values mean nothing.
OVERLAP_NOISE = 0.02


@dataclass(frozen=True)
class Inputs:
    """The runs to predict. Each array has one entry for each run."""

    n_ac: Floats
    n_sc: Floats
    samples_per_client: Floats
    rounds: Floats
    steps_per_round: Floats
    classes: Floats
    overlap: Floats  # (runs, measures): see `overlap`

    def difficulty(self, measure: str) -> Floats:
        """Roughly -1.4 for separated classes to 2.6 for ten identical ones; 0 under `none`.

        A class is confused with few others, so more classes dilute the same confusion.
        """
        if measure == "none":
            return np.zeros_like(self.n_ac)
        confusion = self.overlap[:, MEASURES.index(measure)] * np.sqrt(self.classes / 10)
        return np.asarray(1.4 * np.log(confusion + 3 * OVERLAP_NOISE) + 2.5)


class Model(Protocol):
    def predict(self, inputs: Inputs) -> Floats:
        """One target, on the scale of `to_badness`."""


@dataclass(frozen=True)
class Examples:
    """Scores to fit."""

    inputs: Inputs
    badness: Mapping[Target, Floats]
    weights: Floats
    datasets: Integers


def overlap(complexity: Complexity, classes: int) -> list[float]:
    """Each measure as a share of its ceiling, which makes class counts comparable."""
    most = ceiling(classes)
    quadratic = complexity.cmsauls / most.cmsauls
    return [complexity.csg / most.csg, complexity.auls / most.auls, math.sqrt(quadratic)]


def steps_per_round(samples_per_client: float, settings: Mapping[str, Any]) -> float:
    batches = math.ceil(samples_per_client / float(settings.get("batch-size", 32)))
    return batches * float(settings.get("local-epochs", 1))


def inputs_of(points: Sequence[Measurement], rounds: Sequence[int] | None = None) -> Inputs:
    columns = [
        [p.n_ac for p in points],
        [p.n_sc for p in points],
        [p.samples_per_client for p in points],
        [p.rounds for p in points] if rounds is None else rounds,
        [steps_per_round(p.samples_per_client, p.settings) for p in points],
        [p.classes for p in points],
        [overlap(p.complexity, p.classes) for p in points],
    ]
    return Inputs(*(np.array(column, dtype=np.float64) for column in columns))


def examples_of(points: Sequence[Measurement]) -> Examples:
    """Every final score, and earlier ones that together weigh as much.

    Scores along a curve say nearly the same, so about CURVE_ROWS are kept in all. Each run
    gives different rounds, which covers every round between them.
    """
    per_curve = max(1, round(CURVE_ROWS / len(points)))
    rows: list[tuple[Measurement, int, float, float, float]] = []
    for index, point in enumerate(sorted(points, key=lambda point: point.id)):
        rows.append((point, point.rounds, point.loss, point.accuracy, 1.0))
        earlier = [score for score in point.curve if 0 < score.round < point.rounds]
        count = min(per_curve, len(earlier))
        for part in range(count):
            score = earlier[int((part + index * 0.618 % 1) / count * len(earlier))]
            rows.append((point, score.round, score.loss, score.accuracy, 1 / count))
    runs, rounds, losses, accuracies, weights = zip(*rows, strict=True)
    return Examples(
        inputs_of(runs, rounds),
        {"loss": to_badness("loss", losses), "accuracy": to_badness("accuracy", accuracies)},
        np.array(weights),
        np.unique([run.dataset for run in runs], return_inverse=True)[1],
    )
