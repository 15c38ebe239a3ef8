"""A sweep's results over seeds, its curves and its lambda fronts."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.report import charts
from fedmoo_app.report.charts import (
    BLUE,
    COLOURS,
    GREY,
    MOST_NAMED,
    OVER_SEEDS,
    Curve,
    clients_chart,
    floats,
    mean_curve,
    score_chart,
)
from fedmoo_app.report.fronts import Front, front_parts, lambda_fronts
from fedmoo_app.report.metric import ACCURACY, Metric, by_metric, metric_of
from fedmoo_app.report.page import Cell, Chart, Part, Section, Table, Text
from fedmoo_app.report.plans import Forecast, forecast_parts
from fedmoo_app.report.seeds import (
    Group,
    group_seeds,
    naming_keys,
    score_paths,
    varying_keys,
)
from fedmoo_app.report.settings import spelled, spelled_out
from fedmoo_app.report.stored import Point, Sweep

_MOST_CHARTS = 12
_MOST_CLIENT_CHARTS = 4


def sweep_sections(sweep: Sweep, forecasts: Sequence[Forecast]) -> Iterator[Section]:
    split = by_metric(sweep.points, metric_of)
    for metric, points in split.items():
        yield from _sections(sweep.name, points, metric, is_part=len(split) > 1)
    caption = (
        "The shipped surrogate's prediction for each run, fitted without that run's dataset. "
        "It assumes the training settings of the shipped design points."
    )
    if parts := list(forecast_parts(forecasts, caption)):
        yield Section("Predicted against actual loss", parts)


def _sections(name: str, points: list[Point], metric: Metric, is_part: bool) -> Iterator[Section]:
    groups = group_seeds(points)
    keys, which = naming_keys(groups, is_part), f": {metric.label}" if is_part else ""
    by_dataset: dict[str, list[Group]] = {}
    for group in groups:
        by_dataset.setdefault(group.points[0]["dataset"], []).append(group)
    count = Text(f"{len(points):,} runs of {len(groups):,} settings.")
    finals = [_finals(by_dataset, metric)] if len(set(map(_megabytes, groups))) > 1 else []
    yield Section(
        f"Results of {name}{which}", [count, _results(groups, keys), *finals], folded=False
    )
    for title, parts in (
        (metric.title, _curves(by_dataset, metric)),
        (f"Clients{which}", _clients(groups, keys, metric)),
        (f"Lambda front{which}", lambda_parts(groups)),
        (f"Constraint fronts{which}", front_parts(groups)),
    ):
        if listed := list(parts):
            yield Section(title, listed)


def _results(groups: list[Group], keys: list[str]) -> Table:
    columns = dict.fromkeys(keys, "") | {"seeds": ",", "rounds": ",.0f", "MB": ",.1f"}
    columns["spend"] = ",.1f"
    paths = score_paths(groups)
    for score in paths:
        columns |= dict.fromkeys((score, f"{score} SD"), groups[0].metric.style)
    rows = []
    for group in groups:
        row: list[Cell] = [spelled(group.settings[key]) for key in keys]
        row += [len(group.points), group.mean("rounds"), _megabytes(group)]
        row.append(group.mean("cost", "spend") if group.is_priced else None)
        for path in paths.values():
            row += [group.mean(*path), _deviation(group.values(*path))]
        rows.append(row)
    return Table("results", "Means and standard deviations over seeds", columns, rows)


def _megabytes(group: Group) -> float:
    return (group.mean("cost", "total_bytes") or 0) / MEGABYTE


def _deviation(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def _finals(by_dataset: Mapping[str, list[Group]], metric: Metric) -> Chart:
    series = dict(by_dataset)
    if len(series) == 1 and 1 < len(groups := next(iter(series.values()))) <= MOST_NAMED:
        keys = varying_keys([group.settings for group in groups])
        series = {spelled_out(group.settings, keys): [group] for group in groups}

    def draw(figure: Figure) -> None:
        axes, entries = figure.subplots(), []
        for number, (name, own) in enumerate(series.items()):
            lap, place = divmod(number, len(COLOURS))
            marks = axes.errorbar(
                [_megabytes(group) for group in own],
                floats([group.mean("test", metric.name) for group in own]),
                [_deviation(group.values("test", metric.name)) or 0 for group in own],
                fmt="os^v"[lap % 4],
                color=COLOURS[place],
                markersize=4,
                elinewidth=0.8,
            )
            entries.append((marks[0], name))
        charts.score_axis(axes, f"final test {metric.label}", metric)
        charts.traffic_axis(axes)
        charts.legend(figure, entries)

    caption = "What each setting reached and what it sent. Bars are deviations over seeds."
    return Chart(f"final-{metric.stem}", caption, draw, 3.4)


def _curves(by_dataset: Mapping[str, list[Group]], metric: Metric) -> Iterator[Part]:
    for dataset, groups in list(by_dataset.items())[:_MOST_CHARTS]:
        keys = varying_keys([group.settings for group in groups])
        caption = f"Test {metric.label} on {dataset}."
        if any(group.points[1:] for group in groups):
            caption += OVER_SEEDS
        if len(groups) > MOST_NAMED:
            split = "validation" if all(g.values("validation") for g in groups) else "test"
            groups = sorted(
                groups, key=lambda group: metric.badness(group.mean(split, metric.name))
            )
            best = f"{metric.best} final {split} {metric.label}"
            caption += f" The {MOST_NAMED} settings of {best} are named."
        curves = [
            _mean_curve(group, spelled_out(group.settings, keys) or dataset) for group in groups
        ]
        if drawn := [curve for curve in curves if curve]:
            title = f"test {metric.label}, {charts.label(dataset)}"
            yield score_chart(drawn, metric, title, caption)
    if len(by_dataset) > _MOST_CHARTS:
        yield Text(f"These are the first {_MOST_CHARTS} of {len(by_dataset)} datasets.")


def _mean_curve(group: Group, name: str) -> Curve | None:
    seeds = [
        Curve(
            name,
            floats([entry["round"] for entry in point["curve"]]),
            floats([entry["total_bytes"] for entry in point["curve"]]) / MEGABYTE,
            floats([_score(entry, group.metric) for entry in point["curve"]]),
        )
        for point in group.points
    ]
    return mean_curve(seeds, name)


def _score(entry: Point, metric: Metric) -> float | None:
    """Format 1 has no `score`, and its main metric is the accuracy."""
    score: float | None = entry.get("score")
    return entry.get(metric.name) if score is None and metric == ACCURACY else score


def _clients(groups: list[Group], keys: list[str], metric: Metric) -> Iterator[Part]:
    firsts = [(group, min(group.points, key=lambda point: point["seed"])) for group in groups]
    listed = [each for each in firsts if any(entry["clients"] for entry in each[1]["curve"])]
    listed.sort(key=lambda each: metric.badness(each[0].mean("validation", metric.name)))
    if len(listed) > _MOST_CLIENT_CHARTS:
        yield Text(
            f"The {_MOST_CLIENT_CHARTS} of {len(listed)} settings with the {metric.best} final "
            f"validation {metric.label}."
        )
    for group, point in listed[:_MOST_CLIENT_CHARTS]:
        measures: dict[str, dict[str, dict[int, float]]] = {}
        for title, score in metric.with_others().items():
            for entry in point["curve"]:
                for name, scores in entry["clients"].items():
                    if scores.get(score) is not None:
                        own = measures.setdefault(f"validation {title}", {}).setdefault(name, {})
                        own[entry["round"]] = scores[score]
        if measures:
            setting = spelled_out({**group.settings, "seed": point["seed"]}, [*keys, "seed"])
            yield clients_chart(measures, metric, f"Each client, with {setting}.")


def lambda_parts(groups: list[Group]) -> Iterator[Part]:
    fronts = lambda_fronts(groups)
    keys = varying_keys([front.settings for front in fronts]) if fronts else []
    for front in fronts[:_MOST_CHARTS]:
        setting = spelled_out(front.settings, keys)
        yield _lambda_chart(front, f" With {setting}." if setting else "")
        columns = {"lambda": "g", "clients' loss": front.metric.style, "criteria": ".4g"}
        columns |= {front.score_title: front.metric.style, "status": ""}
        rows: list[list[Cell]] = [
            [run.lambda_, run.objective, run.criteria, run.score, run.status] for run in front.runs
        ]
        yield Table("lambda-front", f"Lambda front {setting}".strip(), columns, rows)
    if len(fronts) > _MOST_CHARTS:
        yield Text(f"These are {_MOST_CHARTS} of {len(fronts)} fronts; `fedmoo table` has all.")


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

    caption = f"What lambda trades: in the left panel, lower is better on both axes.{setting}"
    return Chart("lambda-front", caption, draw, 3.5)
