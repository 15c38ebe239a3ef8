"""Measured Pareto fronts: over lambda, and of the main metric against each constraint."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from fedmoo_app.records.results import fixed_criteria
from fedmoo_app.report import charts
from fedmoo_app.report.charts import BLUE, GREY, ORANGE, RED
from fedmoo_app.report.metric import ANY_SIZE, Metric
from fedmoo_app.report.page import Cell, Chart, Part, Section, Table
from fedmoo_app.report.seeds import Group
from fedmoo_app.report.stored import Run

_MOST_CHARTS = 12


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


class Place(NamedTuple):
    value: float
    score: float


def front_of(places: Sequence[Place], metric: Metric) -> list[Place]:
    """Those that no other beats on both, by rising value."""
    front: list[Place] = []
    for place in sorted(places, key=lambda each: (each.value, metric.badness(each.score))):
        if not front or metric.badness(place.score) < metric.badness(front[-1].score):
            front.append(place)
    return front


def constraint_sections(run: Run) -> Iterator[Section]:
    if not (run.summary and (standings := run.summary.constraints)):
        return
    columns = {"constraint": "", "limit": "g"}
    columns |= dict.fromkeys(("validation", "test", "weight"), ANY_SIZE) | {"met": ""}
    rows: list[list[Cell]] = [
        [spec, own.limit, own.validation, own.test, own.weight, "yes" if own.met else "no"]
        for spec, own in standings.items()
    ]
    parts: list[Part] = [Table("constraints", "Each constraint at the end", columns, rows)]
    for spec, final in list(standings.items())[:_MOST_CHARTS]:
        split = "test" if final.validation is None else "validation"
        places = [
            Place(value, score)
            for line in run.rounds
            if (own := (line.constraints or {}).get(spec))
            if (value := getattr(own, split)) is not None
            if (score := run.metric.of(getattr(line, split))) is not None
        ]
        if places:
            caption = "A dot for each evaluated round. Report runs with several limits for more."
            parts.append(_chart(spec, places, run.metric, split, caption, final.limit))
    yield Section("Constraints", parts, folded=False)


def front_parts(groups: Sequence[Group]) -> Iterator[Part]:
    """Over settings of one dataset and metric, such as several limits."""
    found: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        for spec in group.points[0].get("constraints") or {}:
            found.setdefault((group.points[0]["dataset"], spec), []).append(group)
    for (dataset, spec), own in list(found.items())[:_MOST_CHARTS]:
        metric, path = own[0].metric, ("constraints", spec)
        split = "validation" if all(each.values(*path, "validation") for each in own) else "test"
        limits = {
            Place(value, score): each.mean(*path, "limit")
            for each in own
            if (value := each.mean(*path, split)) is not None
            if (score := each.mean(split, metric.name)) is not None
        }
        if limits:
            caption = f"A dot for each setting on {dataset}, as the mean over its seeds."
            yield _chart(spec, list(limits), metric, split, caption)
            front = front_of(list(limits), metric)
            columns = {"limit": "g", f"{split} value": ANY_SIZE}
            columns |= {f"{split} {metric.label}": metric.style, "status": ""}
            rows: list[list[Cell]] = [
                [limits[place], *place, "on the front" if place in front else "dominated"]
                for place in sorted(limits)
            ]
            yield Table("constraint-front", f"The front of {spec}", columns, rows)


def _chart(
    spec: str,
    places: list[Place],
    metric: Metric,
    split: str,
    caption: str,
    limit: float | None = None,
) -> Chart:
    """With a `limit`, the places are one run's, and the last is its saved model."""

    def draw(figure: Figure) -> None:
        axes, front = figure.subplots(), front_of(places, metric)
        axes.plot(*zip(*places, strict=True), "o", color=GREY, markersize=4)
        drawn = axes.plot(*zip(*front, strict=True), "o-", color=BLUE, markersize=5)
        entries = [(drawn[0], "the front")]
        if limit is not None:
            saved = axes.plot(*places[-1], "*", color=ORANGE, markersize=12)
            entries += [(saved[0], "the saved model")]
            entries += [(axes.axvline(limit, color=RED, linestyle="--"), "the limit")]
        axes.set_xlabel(charts.label(f"{split} {spec}", 48))
        charts.score_axis(axes, f"{split} {metric.label}", metric)
        charts.legend(figure, entries)

    return Chart("constraint-front", f"The front of {metric.label} against {spec}. {caption}", draw)
