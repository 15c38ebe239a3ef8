"""A sweep's results over seeds, its curves and its lambda fronts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import counted
from fedmoo_app.report import charts
from fedmoo_app.report.charts import (
    COLOURS,
    MOST_NAMED,
    OVER_SEEDS,
    Curve,
    clients_chart,
    floats,
    mean_curve,
    score_chart,
    traffic_chart,
)
from fedmoo_app.report.fronts import (
    constraint_front_parts,
    lambda_fronts,
    lambda_parts,
    lambda_table,
    largest_lambda_sentence,
)
from fedmoo_app.report.methods import comparisons, method_sections
from fedmoo_app.report.metric import ACCURACY, Metric, by_metric, metric_of
from fedmoo_app.report.page import (
    MEGABYTES,
    Cell,
    Chart,
    Page,
    Paragraph,
    Part,
    Section,
    Spread,
    Table,
)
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

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CHARTS = 12
_MOST_CLIENT_CHARTS = 4


def sweep_sections(sweep: Sweep, forecasts: Sequence[Forecast]) -> Iterator[Section]:
    split = by_metric(sweep.points, metric_of)
    for metric, points in split.items():
        yield from _sections(sweep.name, points, metric, is_part=len(split) > 1)
    caption = (
        "Each run's loss as predicted by the built-in surrogate model, fitted without that run's "
        "dataset. The prediction assumes the training settings that the surrogate was fitted on."
    )
    if parts := list(forecast_parts(forecasts, caption)):
        yield Section("Predicted against actual loss", parts)


def opening_chart(sweep: Sweep) -> Iterator[Chart]:
    """Each method's chosen setting on the first problem, or else the first dataset's settings."""
    if compared := next(comparisons(sweep.points), None):
        metric, (problem, choices) = compared.metric, next(iter(compared.choices.items()))
        named = [(each.method, each.best) for each in choices if each.best]
        where = spelled_out(dict(zip(compared.keys, problem, strict=True)), compared.keys)
        what = f"each method's best setting{where and f' with {where}'}"
    else:
        metric, points = next(iter(by_metric(sweep.points, metric_of).items()))
        dataset = min(point["dataset"] for point in points)
        groups = group_seeds(point for point in points if point["dataset"] == dataset)
        keys, what = varying_keys([group.settings for group in groups]), f"the runs on {dataset}"
        if len(groups) > MOST_NAMED:
            groups.sort(key=lambda group: metric.badness(group.mean("validation", metric.name)))
            which = "best" if any(group.values("validation") for group in groups) else "first"
            what = f"the {MOST_NAMED} {which} settings on {dataset}"
        named = [(spelled_out(group.settings, keys), group) for group in groups[:MOST_NAMED]]
    if curves := [curve for name, group in named if (curve := _mean_curve(group, name))]:
        caption = f"The test {metric.label} of {what}, against the bytes sent so far."
        caption += OVER_SEEDS * any(curve.band for curve in curves)
        yield traffic_chart(curves, metric, f"test {metric.label}", caption)


def sweep_tables(points: Sequence[Point], min_accuracy: float | None = None) -> Page:
    """What `fedmoo table` prints. `min_accuracy` is the worst score that a lambda may have."""
    split, sections = by_metric(points, metric_of), []
    for metric, own in split.items():
        groups = group_seeds(own)
        parts = _tables(groups, naming_keys(groups, len(split) > 1), min_accuracy)
        title = f"Main metric: {metric.label}" if len(split) > 1 else ""
        sections.append(Section(title, list(parts), folded=False))
    return Page("", [*sections, *method_sections(points)])


def _tables(groups: list[Group], keys: list[str], min_accuracy: float | None) -> Iterator[Part]:
    yield _results(groups, keys)
    for front in (fronts := lambda_fronts(groups)):
        yield lambda_table(front, keys)
        if min_accuracy is not None:
            yield Paragraph(largest_lambda_sentence(front, min_accuracy))
    if min_accuracy is not None and not fronts:
        yield Paragraph(
            "There is no lambda front, because no runs with a fixed criterion differ in "
            "lambda alone."
        )
    for group in groups:
        yield from _client_tables(group, keys)


def _sections(name: str, points: list[Point], metric: Metric, is_part: bool) -> Iterator[Section]:
    groups = group_seeds(points)
    keys, which = naming_keys(groups, is_part), f": {metric.label}" if is_part else ""
    by_dataset: dict[str, list[Group]] = {}
    for group in groups:
        by_dataset.setdefault(group.points[0]["dataset"], []).append(group)
    count = Paragraph(
        f"The sweep has {counted(len(points), 'run')} of {counted(len(groups), 'setting')}."
    )
    finals = [_finals(by_dataset, metric)] if len({g.megabytes for g in groups}) > 1 else []
    results = _results(groups, keys, "Means and standard deviations over seeds")
    yield Section(f"Results of {name}{which}", [count, results, *finals], folded=False)
    for title, parts in (
        (metric.title, _curves(by_dataset, metric)),
        (f"Clients{which}", _client_charts(groups, keys, metric)),
        (f"Lambda front{which}", lambda_parts(groups)),
        (f"Constraint fronts{which}", constraint_front_parts(groups)),
    ):
        if listed := list(parts):
            yield Section(title, listed)


def _results(groups: list[Group], keys: list[str], title: str = "") -> Table:
    paths = score_paths(groups)
    columns = dict.fromkeys(["method", *keys], "") | {"seeds": "d"}
    columns |= dict.fromkeys(paths, groups[0].metric.style)
    # Without thousands separators, since programs read the printed table.
    columns |= {"rounds": ".0f", "MB": MEGABYTES, "spend": ".2f"}
    is_priced = any(group.is_priced for group in groups)
    rows: list[list[Cell]] = [
        [
            ", ".join(group.methods) or None,
            *(spelled(group.settings[key]) for key in keys),
            len(group.points),
            *(Spread.of(group.values(*path)) for path in paths.values()),
            *(group.mean("rounds"), group.megabytes),
            Spread.of(group.values("cost", "spend")) if is_priced else None,
        ]
        for group in groups
    ]
    return Table("results", title, columns, rows)


def _finals(by_dataset: Mapping[str, list[Group]], metric: Metric) -> Chart:
    series = dict(by_dataset)
    if len(series) == 1 and 1 < len(groups := next(iter(series.values()))) <= MOST_NAMED:
        keys = varying_keys([group.settings for group in groups])
        series = {spelled_out(group.settings, keys): [group] for group in groups}

    def draw(figure: Figure) -> None:
        axes, entries = figure.subplots(), []
        for number, (name, own) in enumerate(series.items()):
            lap, place = divmod(number, len(COLOURS))
            scores = [Spread.of(group.values("test", metric.name)) for group in own]
            marks = axes.errorbar(
                [group.megabytes for group in own],
                floats([each.mean if each else None for each in scores]),
                [(each.deviation or 0) if each else 0 for each in scores],
                fmt="os^v"[lap % 4],
                color=COLOURS[place],
                markersize=4,
                elinewidth=0.8,
            )
            entries.append((marks[0], name))
        charts.score_axis(axes, f"final test {metric.label}", metric)
        charts.traffic_axis(axes)
        charts.legend(figure, entries)

    caption = (
        "The final score of each setting against its total traffic. The bars are standard "
        "deviations over seeds."
    )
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
            caption += f" The {MOST_NAMED} settings with the {best} are in the legend."
        curves = [
            _mean_curve(group, spelled_out(group.settings, keys) or dataset) for group in groups
        ]
        if drawn := [curve for curve in curves if curve]:
            title = f"test {metric.label}, {charts.label(dataset)}"
            yield score_chart(drawn, metric, title, caption)
    if len(by_dataset) > _MOST_CHARTS:
        yield Paragraph(f"These are the first {_MOST_CHARTS} of {len(by_dataset)} datasets.")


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


def _client_charts(groups: list[Group], keys: list[str], metric: Metric) -> Iterator[Part]:
    listed = [(group, measures) for group in groups if (measures := _client_scores(group))]
    listed.sort(key=lambda each: metric.badness(each[0].mean("validation", metric.name)))
    if len(listed) > _MOST_CLIENT_CHARTS:
        yield Paragraph(
            f"These are the {_MOST_CLIENT_CHARTS} of the {len(listed)} settings with the "
            f"{metric.best} final validation {metric.label}."
        )
    for group, measures in listed[:_MOST_CLIENT_CHARTS]:
        caption = f"The scores of each client, with {_first_run_name(group, keys)}."
        yield clients_chart(measures, _client_metric(group), caption)


def _client_tables(group: Group, keys: list[str]) -> Iterator[Table]:
    """Each client's scores at rounds 1, 10, 20, ..., for runs that were evaluated from round 1."""
    for measure, scores in _client_scores(group).items():
        rounds = sorted({n for own in scores.values() for n in own if n == 1 or n % 10 == 0})
        if rounds[:1] == [1]:
            columns = {"client": ""} | {f"round {n}": group.metric.style for n in rounds}
            rows: list[list[Cell]] = [[name, *map(own.get, rounds)] for name, own in scores.items()]
            title = f"Each client's {measure}, with {_first_run_name(group, keys)}"
            yield Table("clients", title, columns, rows)


def _client_metric(group: Group) -> Metric:
    return group.metric.for_clients(point.get("test") or {} for point in group.points)


def _client_scores(group: Group) -> dict[str, dict[str, dict[int, float]]]:
    """The validation scores of the lowest seed, by measure, client and round."""
    point = min(group.points, key=lambda point: point["seed"])
    measures: dict[str, dict[str, dict[int, float]]] = {}
    for title, score in _client_metric(group).with_others().items():
        for entry in point.get("curve", ()):
            for name, scores in (entry.get("clients") or {}).items():
                if scores.get(score) is not None:
                    own = measures.setdefault(f"validation {title}", {}).setdefault(name, {})
                    own[entry["round"]] = scores[score]
    return measures


def _first_run_name(group: Group, keys: list[str]) -> str:
    seed = min(point["seed"] for point in group.points)
    return spelled_out({**group.settings, "seed": seed}, [*keys, "seed"])
