"""Compare regressors on datasets they were not fitted to.

For loss, regret is the relative excess of w cost%^2 + (100 loss)^2 for each w in COST_WEIGHTS. For
accuracy, it is the accuracy lost within each of BUDGETS_PERCENT and net of each of PRICES.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.seeds import generator
from fedmoo_app.records.design_point import Measurement
from fedmoo_app.records.surrogate_file import TARGETS, Evaluation, Score, Target
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.paper.features import examples_of, inputs_of
from fedmoo_app.surrogate.paper.regressors import (
    MEASURE_CHOICES,
    REGRESSORS,
    check_names,
    fit_model,
)
from fedmoo_app.surrogate.predictor import from_badness, kept_scale, to_badness
from fedmoo_app.surrogate.search.goals import objective

# The front rests on many weights, and one choice a grid would be mostly luck.
COST_WEIGHTS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
BUDGETS_PERCENT = (10, 15, 25, 38.75, 63.125, 100)
# Accuracy given up for one percent of the cost. Budgets test only the order of the predictions;
# prices test their gaps too, on which a `keep` goal depends.
PRICES = (0.0001, 0.0003, 0.001, 0.003)
INTERVAL = (0.05, 0.95)
FEWEST_DATASETS = 3
FEWEST_CONFIGURATIONS = 6
POINT_FOLDS = 5
TRAINING_KEYS = (
    *("model", "partition", "optimizer", "learning-rate", "batch-size", "local-epochs"),
    *("aggregator", "codec", "downlink-codec"),
)
_UNSTATED = {"downlink-codec": "float32"}


def trained_with(point: Measurement, key: str) -> object:
    """None where the point does not say, unless only one value is then possible."""
    return point.settings.get(key, _UNSTATED.get(key))


@dataclass(frozen=True)
class _Grid:
    """The measured pairs of one dataset, P and D_c, cheapest first."""

    dataset: str
    cost_percent: Floats
    runs: list[list[int]]  # for each pair, the indices of its seeds

    def means(self, values: Floats) -> Floats:
        return np.array([values[seeds].mean() for seeds in self.runs])


class Evaluator:
    """Held-out predictions for a set of points, each computed once.

    Leaving out A while validating on B needs the same fit as the reverse, so nested evaluation
    of D datasets takes D (D - 1) / 2 fits a candidate.
    """

    def __init__(self, points: Sequence[Measurement]) -> None:
        self.points = sorted(points, key=lambda point: point.id)
        self._names = np.array([point.dataset for point in self.points], dtype=str)
        self._grids = _grids(self.points)
        self._predictions: dict[tuple[bytes, Target, str, str], Floats] = {}

    def evaluate(
        self,
        without: str | None = None,
        regressors: Iterable[str] = REGRESSORS,
        measures: Iterable[str] = MEASURE_CHOICES,
    ) -> Evaluation:
        """Leave one dataset out at a time; with fewer than three, a fifth of the points.

        The dataset named by `without` takes no part in any fit or score.
        """
        if without is not None and without not in self._names:
            known = ", ".join(np.unique(self._names))
            raise FedmooError(f"No design point is of {without}; the datasets are {known}.")
        candidates = list(product(regressors, measures))
        for candidate in candidates:
            check_names(*candidate)
        grids = [grid for grid in self._grids if grid.dataset != without]
        pairs = [seeds for grid in grids for seeds in grid.runs]
        if len(pairs) < FEWEST_CONFIGURATIONS:
            raise FedmooError(
                f"A surrogate needs at least {FEWEST_CONFIGURATIONS} different design points; "
                f"got {len(pairs)}."
            )
        datasets = sorted({grid.dataset for grid in grids})
        by_dataset = len(datasets) >= FEWEST_DATASETS
        folds = np.full(len(self.points), -1)
        if by_dataset:
            for fold, name in enumerate(datasets):
                folds[self._names == name] = fold
        else:
            # Seeds of one configuration stay together, or they would predict each other.
            for place, pair in enumerate(generator(0, "point-folds").permutation(len(pairs))):
                folds[pairs[pair]] = place % POINT_FOLDS
        scores = []
        for target, candidate in product(TARGETS, candidates):
            badness = np.zeros(len(folds))
            for fold in range(folds.max() + 1):
                excluded = (folds == fold) | (folds < 0)
                predicted = self._predict(excluded, target, *candidate)
                badness[folds == fold] = predicted[folds == fold]
            scores.append(self._score(target, *candidate, badness, grids))
        return Evaluation(
            held_out="datasets" if by_dataset else "points",
            datasets=tuple(datasets),
            scores=tuple(scores),
        )

    def _predict(
        self, excluded: NDArray[np.bool_], target: Target, regressor: str, measure: str
    ) -> Floats:
        key = (excluded.tobytes(), target, regressor, measure)
        if key not in self._predictions:
            fitted = examples_of([self.points[i] for i in np.flatnonzero(~excluded)])
            held_out = inputs_of([self.points[i] for i in np.flatnonzero(excluded)])
            badness = np.full(len(excluded), np.nan)
            badness[excluded] = fit_model(fitted, target, regressor, measure).predict(held_out)
            self._predictions[key] = badness
        return self._predictions[key]

    def _score(
        self, target: Target, regressor: str, measure: str, badness: Floats, grids: list[_Grid]
    ) -> Score:
        measured = np.array([getattr(point, target) for point in self.points])
        predicted = from_badness(target, badness)
        rows = [row for grid in grids for seeds in grid.runs for row in seeds]
        mse, variance = np.mean((measured - predicted)[rows] ** 2), measured[rows].var()
        correlations, regrets, kept = [], [], []
        for name in sorted({grid.dataset for grid in grids}):
            own = self._names == name
            if np.ptp(measured[own]) > 0:
                correlations.append(_rank_correlation(measured[own], predicted[own]))
            choices = [grid for grid in grids if grid.dataset == name and len(grid.runs) > 1]
            means = [(g.cost_percent, g.means(measured), g.means(predicted)) for g in choices]
            if means:
                each = [regret(target, *grid) for grid in means]
                regrets.append(np.average(each, weights=[len(g.runs) - 1 for g in choices]))
            if target == "accuracy":
                kept += [error for _, *grid in means for error in kept_errors(*grid)]
        return Score(
            target=target,
            regressor=regressor,
            measure=measure,
            r2=1 - mse / variance if variance > 1e-18 else None,
            mse=mse,
            rank_correlation=float(np.mean(correlations)) if correlations else None,
            regret=float(np.mean(regrets)) if regrets else None,
            level_errors=_quantiles((to_badness(target, measured) - badness)[rows].tolist()),
            kept_errors=_quantiles(kept) if kept else None,
        )


def regret(target: Target, cost_percent: Floats, measured: Floats, predicted: Floats) -> float:
    """See `Score`. Pairs come cheapest first, so a tie goes to the cheaper one."""
    if target == "loss":
        excess = []
        for weight in COST_WEIGHTS:
            truth = objective(cost_percent, measured, weight)
            chosen = objective(cost_percent, predicted, weight).argmin()
            excess.append(truth[chosen] / truth.min() - 1)
        return float(np.mean(excess))
    affordable = [count for b in BUDGETS_PERCENT if (count := (cost_percent <= b).sum())]
    choices = [(measured[:n], predicted[:n]) for n in affordable]
    choices += [(measured - p * cost_percent, predicted - p * cost_percent) for p in PRICES]
    return float(np.mean([truth.max() - truth[guess.argmax()] for truth, guess in choices]))


def kept_errors(measured: Floats, predicted: Floats) -> list[float]:
    """Relative to the pair predicted best, as in a plan."""
    best = predicted.argmax()
    kept = predicted / predicted[best]
    errors = (measured / max(measured[best], 1e-3) - kept) / kept_scale(kept)
    return [float(error) for error in np.delete(errors, best)]


def _rank_correlation(measured: Floats, predicted: Floats) -> float:
    from scipy.stats import spearmanr

    return float(spearmanr(measured, predicted).statistic) if np.ptp(predicted) > 0 else 0.0


def _quantiles(errors: list[float]) -> tuple[float, float]:
    """Widened to hold zero, so that an interval always contains its prediction."""
    low, high = np.quantile(errors, INTERVAL)
    return min(float(low), 0.0), max(float(high), 0.0)


def _grids(points: Sequence[Measurement]) -> list[_Grid]:
    groups: dict[tuple[str, int, str, float], dict[tuple[int, int], list[int]]] = {}
    shard_sizes: dict[tuple[str, int, str], float] = defaultdict(float)
    for row, point in sorted(enumerate(points), key=lambda entry: entry[1].samples_per_client):
        training = repr([point.rounds, *(trained_with(point, key) for key in TRAINING_KEYS)])
        family = (point.dataset, point.partitions, training)
        # An uneven split gives pools of one sweep slightly different mean sizes.
        if point.samples_per_client > shard_sizes[family] + 1:
            shard_sizes[family] = point.samples_per_client
        pairs = groups.setdefault((*family, shard_sizes[family]), defaultdict(list))
        pairs[point.n_ac, point.n_sc].append(row)
    grids = []
    for (dataset, partitions, *_), pairs in groups.items():
        order = sorted(pairs, key=lambda pair: (sum(pair), pair))
        cost_percent = 50 * np.sum(order, axis=1) / partitions
        grids.append(_Grid(dataset, cost_percent, [pairs[pair] for pair in order]))
    return grids
