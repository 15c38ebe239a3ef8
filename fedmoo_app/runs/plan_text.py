"""A plan in words: a few lines for a run's log, or a table."""

from collections.abc import Sequence

from fedmoo_app.records.plan import Plan, PlanPoint, SafePlan

_FRONT_ROWS = 8
_HEADER = ("", "n_ac", "n_sc", "cost", "MB", "loss", "accuracy", "of the best")


def plan_lines(plan: Plan | SafePlan) -> list[str]:
    if isinstance(plan, SafePlan):
        cost = f"  cost      {plan.chosen.megabytes:,.1f} MB"
        return [f"Plan: {plan.reason}", cost, *_remarks(plan)]
    return [*_decision(plan), *_remarks(plan)]


def plan_table(plan: Plan | SafePlan) -> str:
    if isinstance(plan, SafePlan):
        return "\n".join(plan_lines(plan))
    front = plan.front
    places = sorted({round((len(front) - 1) * (i / _FRONT_ROWS) ** 2) for i in range(_FRONT_ROWS)})
    rows = [
        _HEADER,
        _row("chosen", plan.chosen),
        _row("trade-off", plan.trade_off),
        _row("diminishing returns", plan.diminishing_returns),
        *(_row("front", front[place]) for place in dict.fromkeys([*places, len(front) - 1])),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    legend = "Predictions, with the middle 90% of held-out errors. --json has the whole front."
    return "\n".join([*_decision(plan), "", *table, "", legend, *_remarks(plan)])


def _decision(plan: Plan) -> list[str]:
    chosen, inputs = plan.chosen, plan.inputs
    models = "; ".join(
        f"{target} by {model.regressor} with {model.measure.replace('none', 'no complexity')}"
        for target, model in plan.regressors.items()
    )
    lines = [
        f"Plan: {plan.reason}",
        f"  cost      {chosen.megabytes:,.1f} MB over {inputs.rounds} rounds; training takes "
        f"{chosen.cost_percent:.1f}% of full participation's traffic",
        f"  accuracy  {_spread(chosen.predicted_accuracy, chosen.accuracy_interval)} "
        f"predicted, {_kept(chosen)} of the best",
        f"  basis     {inputs.partitions:,} clients of {inputs.samples_per_client:,.0f} "
        f"samples, CSG {inputs.complexity.csg:.2f}; {models}",
    ]
    if pilot := plan.pilot:
        lines.append(
            f"  pilot     {len(pilot.runs)} runs, for {pilot.cost_percent:.2f}% of "
            "the cost of full participation"
        )
    return lines


def _remarks(plan: Plan | SafePlan) -> list[str]:
    return [
        *(f"Warning: {warning}" for warning in plan.warnings),
        *(f"Note: {note}" for note in plan.notes),
    ]


def _row(name: str, point: PlanPoint) -> tuple[str, ...]:
    return (
        name,
        str(point.n_ac),
        str(point.n_sc),
        f"{point.cost_percent:.1f}%",
        f"{point.megabytes:,.1f}",
        f"{point.predicted_loss:.3f}",
        _spread(point.predicted_accuracy, point.accuracy_interval),
        _kept(point),
    )


def _kept(point: PlanPoint) -> str:
    return _spread(point.accuracy_kept, point.kept_interval, ".1%")


def _spread(value: float, interval: Sequence[float] | None, style: str = ".3f") -> str:
    ends = f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    return f"{value:{style}}{ends}"
