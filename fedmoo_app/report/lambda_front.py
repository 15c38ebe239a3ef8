"""The measured front of the clients' loss against the server's criteria, over lambda."""

import json
import statistics
from dataclasses import dataclass
from typing import Any

from fedmoo_app.records.results import fixed_criteria
from fedmoo_app.report.groups import Group
from fedmoo_app.report.metric import Metric


@dataclass(frozen=True)
class FrontRun:
    """Means over seeds. `criteria` is the mean S_j."""

    lambda_: float
    objective: float
    criteria: float
    score: float | None
    dominated: bool

    @property
    def status(self) -> str:
        return "dominated" if self.dominated else "on the front"


@dataclass(frozen=True)
class Front:
    settings: dict[str, Any]
    runs: list[FrontRun]
    split: str
    metric: Metric

    @property
    def score_title(self) -> str:
        return f"{self.split} {self.metric.label}"

    def largest_lambda(self, limit: float) -> FrontRun | None:
        badness = self.metric.badness
        keeping = [run for run in self.runs if badness(run.score) <= badness(limit)]
        return max(keeping, key=lambda run: run.lambda_, default=None)


def lambda_fronts(groups: list[Group]) -> list[Front]:
    """One front for each set of groups that differ in lambda alone."""
    families: dict[str, list[Group]] = {}
    for group in groups:
        finite = any(group.values("criteria", spec) for spec in fixed_criteria(group.points[0]))
        if finite and group.values("objective"):
            rest = {key: value for key, value in group.settings.items() if key != "lambda"}
            families.setdefault(json.dumps(rest), []).append(group)
    return [_front(json.loads(rest), family) for rest, family in families.items() if family[1:]]


def _front(settings: dict[str, Any], family: list[Group]) -> Front:
    metric = family[0].metric
    # Picking a lambda is a choice, so it is made on validation data where there is any.
    split = "validation" if all(group.values("validation") for group in family) else "test"
    places = [
        (
            statistics.fmean(group.values("objective")),
            statistics.fmean(
                value
                for spec in fixed_criteria(group.points[0])
                for value in group.values("criteria", spec)
            ),
        )
        for group in family
    ]
    runs = [
        FrontRun(
            group.settings["lambda"],
            *place,
            score=group.mean(split, metric.name),
            dominated=any(
                other != place and other[0] <= place[0] and other[1] <= place[1] for other in places
            ),
        )
        for group, place in zip(family, places, strict=True)
    ]
    return Front(settings, sorted(runs, key=lambda run: run.lambda_), split, metric)
