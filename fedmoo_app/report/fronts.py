"""Measured Pareto fronts: over lambda, and of the main metric against each constraint."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedmoo_app.records.results import fixed_criteria
from fedmoo_app.report import charts
from fedmoo_app.report.charts import BLUE, GREY, ORANGE, RED, floats
from fedmoo_app.report.metric import Metric
from fedmoo_app.report.page import ANY_SIZE, Cell, Chart, Paragraph, Part, Section, Table
from fedmoo_app.report.seeds import Group, varying_keys
from fedmoo_app.report.settings import spelled_out
from fedmoo_app.report.stored import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    parts: list[Part] = [
        Table("constraints", "The constraints after the last round", columns, rows)
    ]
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
            caption = (
                "Each dot is an evaluated round. For a wider front, report several runs with "
                "different limits together."
            )
            parts.append(_chart(spec, places, run.metric, split, caption, final.limit))
    yield Section("Constraints", parts, folded=False)


def constraint_front_parts(groups: Sequence[Group]) -> Iterator[Part]:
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
            caption = f"Each dot is one setting on {dataset}, averaged over its seeds."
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

    return Chart(
        "constraint-front", f"The Pareto front of {metric.label} against {spec}. {caption}", draw
    )


def lambda_parts(groups: list[Group]) -> Iterator[Part]:
    fronts = lambda_fronts(groups)
    keys = varying_keys([front.settings for front in fronts]) if fronts else []
    for front in fronts[:_MOST_CHARTS]:
        setting = spelled_out(front.settings, keys)
        yield _lambda_chart(front, f" The runs have {setting}." if setting else "")
        yield lambda_table(front, keys)
    if len(fronts) > _MOST_CHARTS:
        yield Paragraph(
            f"These are {_MOST_CHARTS} of the {len(fronts)} fronts. `fedmoo table` prints them all."
        )


def lambda_table(front: Front, keys: Sequence[str]) -> Table:
    """`keys` are the settings that tell this front from others."""
    columns = {"lambda": "g", "clients' loss": front.metric.style, "criteria": ".4g"}
    columns |= {front.score_title: front.metric.style, "status": ""}
    rows: list[list[Cell]] = [
        [run.lambda_, run.objective, run.criteria, run.score, run.status] for run in front.runs
    ]
    title = ", ".join(filter(None, ["Lambda front", spelled_out(front.settings, keys)]))
    return Table("lambda-front", title, columns, rows)


def largest_lambda_sentence(front: Front, limit: float) -> str:
    """`limit` is the worst value of the main metric that is acceptable."""
    metric, keeps = front.metric, f"keeps {front.score_title} at {limit:g}"
    keeping = [run for run in front.runs if metric.badness(run.score) <= metric.badness(limit)]
    if not keeping:
        best = min((run.score for run in front.runs), key=metric.badness)
        return f"No lambda {keeps}; the best is {metric.text(best) or 'unknown'}."
    largest = max(keeping, key=lambda run: run.lambda_)
    return (
        f"The largest lambda that {keeps} or {'more' if metric.higher_is_better else 'less'} is "
        f"{largest.lambda_:g} ({metric.text(largest.score)})."
    )


def _lambda_chart(front: Front, setting: str) -> Chart:
    def draw(figure: Figure) -> None:
        axes, by_lambda = charts.panels(figure, 2)
        entries = []
        for dominated, colour, style in ((False, BLUE, "o-"), (True, GREY, "o")):
            runs = [run for run in front.runs if run.dominated == dominated]
            if places := sorted((run.criteria, run.objective) for run in runs):
                marks = axes.plot(*np.transpose(places), style, color=colour, markersize=5)
                entries.append((marks[0], runs[0].status))
        for run in front.runs:
            place = (run.criteria, run.objective)
            axes.annotate(f"λ={run.lambda_:g}", place, (5, 4), textcoords="offset points", size=8)
        axes.set(xlabel="the server's criteria", ylabel="the clients' loss")
        charts.log_if_wide(axes, "x")
        axes.margins(0.12)
        lambdas = floats([run.lambda_ for run in front.runs])
        charts.line(by_lambda, lambdas, floats([run.score for run in front.runs]), BLUE)
        by_lambda.set_xlabel("lambda")
        charts.score_axis(by_lambda, front.score_title, front.metric)
        charts.legend(figure, entries)

    caption = (
        "The trade-off that lambda sets between the clients' loss and the server's criteria. In "
        f"the first panel, lower is better on both axes.{setting}"
    )
    return Chart("lambda-front", caption, draw, 3.5)
