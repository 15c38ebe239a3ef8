"""A task's main metric: its name, its direction, and how its values are written."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from fedmoo_app.records.results import Scores
from fedmoo_app.report.page import ANY_SIZE, number_format

T = TypeVar("T")
Interval = tuple[float, float]
_LABELS = {
    "f1": "F1",
    "micro_f1": "micro F1",
    "auc": "AUC",
    "exact_match": "exact match",
    "average_precision": "average precision",
    "balanced_accuracy": "balanced accuracy",
}


@dataclass(frozen=True)
class Metric:
    name: str = "accuracy"
    higher_is_better: bool = True

    @property
    def label(self) -> str:
        return label_of(self.name)

    @property
    def title(self) -> str:
        return "Accuracy" if self == ACCURACY else self.label

    @property
    def stem(self) -> str:
        """For the names of files, in which a user's text has no place."""
        return "accuracy" if self == ACCURACY else "score"

    @property
    def style(self) -> str:
        return ".4f" if self == ACCURACY else ANY_SIZE

    @property
    def best(self) -> str:
        return "highest" if self.higher_is_better else "lowest"

    def of(self, scores: Scores | None) -> float | None:
        return scores.of(self.name) if scores else None

    def text(self, value: float | None) -> str:
        return "" if value is None else format(value, number_format(value, self.style))

    def badness(self, value: float | None) -> float:
        """Sorts the best first, and the unknown last."""
        if value is None:
            return math.inf
        return -value if self.higher_is_better else value

    def for_clients(self, scores: Iterable[Mapping[str, Any]]) -> "Metric":
        """The metric by which clients are compared, among the kinds of score in `scores`.

        A client's r2 is relative to the variance of its own targets, which may be next to none.
        """
        return RMSE if self.name == "r2" and any(RMSE.name in each for each in scores) else self

    def with_others(self, scores: Iterable[Mapping[str, Any]] = ()) -> dict[str, str]:
        """For tables of many rows, where a classifier has only its accuracy and F1."""
        return {"accuracy": "accuracy", "F1": "f1"} if self == ACCURACY else self.with_all(scores)

    def with_all(self, scores: Iterable[Mapping[str, Any]]) -> dict[str, str]:
        """Names by label: its own, then those in `scores` that are not of a single target."""
        found = (name for each in scores for name, value in each.items() if value is not None)
        others = (name for name in found if name != "loss" and ":" not in name)
        labelled: dict[str, str] = {}
        for name in (self.name, *others):
            labelled.setdefault(label_of(name), name)
        return labelled


ACCURACY, AUC, RMSE = Metric(), Metric("auc"), Metric("rmse", higher_is_better=False)


def metric_of(point: Mapping[str, Any]) -> Metric:
    return Metric(point.get("metric", ACCURACY.name), point.get("higher_is_better", True))


def by_metric(items: Iterable[T], metric: Callable[[T], Metric]) -> dict[Metric, list[T]]:
    """Values of different metrics must share no column and no axis."""
    found: dict[Metric, list[T]] = {}
    for item in items:
        found.setdefault(metric(item), []).append(item)
    # A sweep's points are stored in whatever order they finish.
    return dict(sorted(found.items(), key=lambda each: (each[0].name, each[0].best)))


def label_of(name: str) -> str:
    return _LABELS.get(name, name)
