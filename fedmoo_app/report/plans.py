"""The predicted front with measured runs laid over it, and predicted against actual loss."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.records.plan import Plan, PlanPoint, SafePlan
from fedmoo_app.report import charts
from fedmoo_app.report.charts import BLUE, COLOURS, GREEN, ORANGE, RED, floats
from fedmoo_app.report.metric import metric_of
from fedmoo_app.report.page import (
    Cell,
    Chart,
    Facts,
    Notice,
    Paragraph,
    Part,
    Score,
    Section,
    Table,
)
from fedmoo_app.report.seeds import mean
from fedmoo_app.report.stored import Point
from fedmoo_app.report.words import amount, traffic_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKS: dict[str, dict[str, Any]] = {
    "trade-off": {"marker": "s", "s": 45, "color": ORANGE},
    "diminishing returns": {"marker": "D", "s": 40, "color": GREEN},
    "chosen": {"marker": "o", "s": 170, "facecolors": "none", "edgecolors": "black"},
}


class Forecast(NamedTuple):
    dataset: str
    n_ac: int
    n_sc: int
    predicted: float
    actual: float


def answers(plan: Plan, point: Point) -> bool:
    """Whether a run had the data, clients, model size and rounds that the plan is for."""
    inputs = plan.inputs
    partitions = point.get("partitions") or point["settings"].get("num-partitions")
    has_rounds = plan.scope == "all" or point["rounds"] == inputs.rounds
    return (
        bool(point["test"])
        and metric_of(point).name == plan.metric
        and (point["dataset"], partitions) == (plan.dataset, inputs.partitions)
        and point["parameters"] == inputs.parameters
        and has_rounds
        and abs(point["samples_per_client"] - inputs.samples_per_client) <= 1
    )


def _is_run_of(planned: PlanPoint, run: Point) -> bool:
    if (planned.n_ac, planned.n_sc) != (run["n_ac"], run["n_sc"]):
        return False
    config = run["settings"] | run.get("planned_settings", {})
    keys = ("num-server-rounds", "pace-mb", "local-steps") if planned.rounds else ()
    return all(planned.settings.get(key) in (None, config.get(key)) for key in keys)


def forecast(plan: Plan, point: Point) -> Forecast | None:
    """A plan stores predictions for its front and its named points only."""
    for each in (*_named(plan).values(), *plan.front):
        if _is_run_of(each, point):
            if (actual := point["test"]["loss"]) is None:
                return None
            return Forecast(plan.dataset, each.n_ac, each.n_sc, each.predicted_loss, actual)
    return None


def plan_section(plan: Plan, measured: Sequence[Point]) -> Section:
    inputs = plan.inputs
    rounds = f", and {inputs.rounds:,} rounds" * (plan.scope == "counts")
    basis = (
        f"The plan is for {inputs.partitions:,} clients with "
        f"{inputs.samples_per_client:,.0f} samples each{rounds}."
    )
    front = [("front", point) for point in plan.front]
    parts: list[Part] = [
        Paragraph(" ".join([basis, plan.reason, *plan.notes])),
        *(Notice(warning) for warning in plan.warnings),
        *_outcome(plan, [run for run in measured if _is_run_of(plan.chosen, run)]),
        _front_chart(plan, measured),
        _table(
            "plan",
            "The chosen point and its alternatives",
            plan,
            list(_named(plan).items()),
            measured,
        ),
        _table("predicted-front", "The whole predicted Pareto front", plan, front, measured),
    ]
    return Section(f"Plan for {plan.dataset}", parts)


def safe_plan_section(plan: SafePlan) -> Section:
    chosen = plan.chosen
    facts = {
        "enrolled, n_ac": f"{chosen.n_ac:,}",
        "selected, n_sc": f"{chosen.n_sc:,}",
        "traffic": traffic_text(chosen.megabytes),
        "share of full participation's traffic": f"{amount(chosen.cost_percent)}%",
    }
    parts: list[Part] = [
        Paragraph(" ".join([plan.reason, *plan.notes])),
        *(Notice(warning) for warning in plan.warnings),
        Facts(facts),
    ]
    return Section(f"Plan for {plan.dataset}", parts)


def _outcome(plan: Plan, runs: Sequence[Point]) -> Iterator[Table]:
    chosen, metric = plan.chosen, plan.metric
    if not runs:
        return
    rows: list[list[Cell]] = [
        [f"test {name}", predicted, *ends, mean([run["test"][name] for run in runs])]
        for name, predicted, ends in (
            (metric, chosen.predicted_accuracy, chosen.accuracy_interval),
            ("loss", chosen.predicted_loss, chosen.loss_interval),
        )
    ]
    megabytes = mean([run["cost"]["total_bytes"] / MEGABYTE for run in runs])
    rows.append(["MB", chosen.megabytes, None, None, megabytes])
    rounds = chosen.rounds or plan.inputs.rounds, statistics.fmean(run["rounds"] for run in runs)
    planned, run = (Score(count, f"{count:,.0f}") for count in rounds)
    rows.append(["rounds", planned, None, None, run])
    columns = {"": "", **dict.fromkeys(("predicted", "from", "to", "measured"), ",.3f")}
    yield Table("plan-outcome", "Predicted and measured", columns, rows)


def _named(plan: Plan) -> dict[str, PlanPoint]:
    points = (plan.trade_off, plan.diminishing_returns, plan.chosen)
    return dict(zip(_MARKS, points, strict=True))


def _front_chart(plan: Plan, measured: Sequence[Point]) -> Chart:
    def draw(figure: Figure) -> None:
        x = floats([point.megabytes for point in plan.front])
        for axes, score in zip(charts.panels(figure, 2), ("loss", "accuracy"), strict=True):
            name_in_runs = plan.metric if score == "accuracy" else score
            predicted = floats([getattr(point, f"predicted_{score}") for point in plan.front])
            low, high = np.transpose([getattr(point, f"{score}_interval") for point in plan.front])
            band = axes.fill_between(x, low, high, color=BLUE, alpha=0.12, linewidth=0)
            entries: list[tuple[Any, str]] = [
                ((band, charts.line(axes, x, predicted, BLUE)), "predicted front")
            ]
            for name, point in _named(plan).items():
                y = getattr(point, f"predicted_{score}")
                mark = axes.scatter(point.megabytes, y, zorder=3, **_MARKS[name])
                entries.append((mark, f"{name} ({point.n_ac}, {point.n_sc})"))
            if measured:
                megabytes = [point["cost"]["total_bytes"] / MEGABYTE for point in measured]
                scores = floats([point["test"][name_in_runs] for point in measured])
                marks = axes.scatter(megabytes, scores, 30, RED, marker="x", zorder=4)
                entries.append((marks, "measured"))
            axes.set_ylabel(f"test {name_in_runs}")
            charts.traffic_axis(axes)
        charts.legend(figure, entries)

    caption = (
        "The best predicted result for each amount of traffic. The band covers 90% of the "
        "planner's errors on held-out data. Each point is labelled with its number of enrolled "
        "clients (n_ac) and of clients selected per round (n_sc)."
    )
    if measured:
        caption += " Crosses are runs with the plan's dataset, clients and model."
    return Chart("predicted-front", caption, draw, 3.6)


def _table(
    name: str,
    title: str,
    plan: Plan,
    points: Sequence[tuple[str, PlanPoint]],
    measured: Sequence[Point],
) -> Table:
    def actual(point: PlanPoint, score: str) -> float | None:
        return mean([run["test"][score] for run in measured if _is_run_of(point, run)])

    metric, is_whole = plan.metric, plan.scope == "all"
    columns = {"point": "", "n_ac": ",", "n_sc": ","}
    columns |= {"rounds": ",", "cost %": ".3f", "MB": ",.3f"} if is_whole else {}
    columns |= {} if is_whole else {"cost %": ".1f", "MB": ",.1f"}
    scores = ("predicted loss", "measured loss", f"predicted {metric}", "from", "to")
    share = "share of full participation's" if is_whole else "share of the best"
    columns |= dict.fromkeys((*scores, f"measured {metric}", share), ".3f")
    rows: list[list[Cell]] = [
        [
            *(kind, point.n_ac, point.n_sc, *[point.rounds] * is_whole),
            *(point.cost_percent, point.megabytes, point.predicted_loss, actual(point, "loss")),
            *(point.predicted_accuracy, *point.accuracy_interval, actual(point, metric)),
            point.accuracy_kept,
        ]
        for kind, point in points
    ]
    return Table(name, title, columns, rows)


def forecast_parts(forecasts: Sequence[Forecast], caption: str) -> Iterator[Part]:
    if not forecasts:
        return
    datasets = list(dict.fromkeys(each.dataset for each in forecasts))

    def draw(figure: Figure) -> None:
        axes, entries = figure.subplots(), list[tuple[Any, str]]()
        for number, dataset in enumerate(datasets):
            own = [(each.actual, each.predicted) for each in forecasts if each.dataset == dataset]
            lap, place = divmod(number, len(COLOURS))
            marker = "os^v"[lap % 4]
            x, y = np.transpose(own)
            marks = axes.scatter(x, y, 20, COLOURS[place], marker=marker, alpha=0.8)
            entries.append((marks, charts.label(dataset)))
        losses = [loss for each in forecasts for loss in (each.actual, each.predicted)]
        ends = (0.9 * min(losses), 1.1 * max(losses))
        entries.append((axes.plot(ends, ends, "--", color="#666666", linewidth=1)[0], "exact"))
        axes.set(xlabel="actual test loss", ylabel="predicted test loss")
        axes.set_box_aspect(0.75)
        charts.log_if_wide(axes, "x")
        charts.log_if_wide(axes, "y")
        charts.legend(figure, entries)

    yield Chart("predicted-loss", caption, draw, 3.8)
    columns = {"dataset": "", "n_ac": ",", "n_sc": ",", "predicted": ".4f", "actual": ".4f"}
    yield Table("predicted-loss", "Predicted and actual loss", columns, forecasts)
