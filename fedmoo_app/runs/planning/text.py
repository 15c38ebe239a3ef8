"""A plan in words: a few lines for a run's log, or a table."""

import shlex
from collections.abc import Sequence

from fedmoo_app.base.text import counted
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import Plan, PlanPoint, SafePlan

_FRONT_ROWS = 8


def plan_lines(plan: Plan | SafePlan, planned: Config) -> list[str]:
    """`planned` has the keys that the plan set, beside the counts."""
    keys = [f"  settings  {_pairs(planned)}"] if planned else []
    return [*_decision(plan), *keys, *_remarks(plan)]


def plan_table(plan: Plan | SafePlan) -> str:
    front = ["", *_front(plan)] if isinstance(plan, Plan) else []
    command = ["", "Run it:", f"fedmoo run {_pairs(plan.chosen.settings)}"]
    return "\n".join([*_decision(plan), *front, *_remarks(plan), *command])


def _pairs(config: Config) -> str:
    return shlex.join(
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in config.items()
    )


def _front(plan: Plan) -> list[str]:
    front, is_whole = plan.front, plan.scope == "all"
    shares = ((i / _FRONT_ROWS) ** (1 if is_whole else 2) for i in range(_FRONT_ROWS + 1))
    rows = [
        ("", "n_ac", "n_sc", *["rounds"] * is_whole, "cost", "MB", "loss", plan.metric, _of(plan)),
        _row("chosen", plan.chosen),
        _row("trade-off", plan.trade_off),
        _row("diminishing returns", plan.diminishing_returns),
        *(_row("front", front[n]) for n in sorted({round((len(front) - 1) * s) for s in shares})),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    legend = "The ranges cover the middle 90% of held-out errors. --json prints the whole front."
    return [*table, "", legend]


def _decision(plan: Plan | SafePlan) -> list[str]:
    megabytes = _megabytes(plan.chosen.megabytes)
    if isinstance(plan, SafePlan):
        return [f"Plan: {plan.reason}", f"  cost      {megabytes} MB"]
    chosen, inputs = plan.chosen, plan.inputs
    share = f"{_percent(chosen.cost_percent)} of full participation's traffic"
    cost = f"{megabytes} MB over {counted(inputs.rounds, 'round')}; training takes {share}"
    if plan.scope == "all":
        cost = (
            f"{megabytes} MB, {share} in {inputs.rounds} rounds; spend {chosen.spend:,.2f}, "
            f"modelled time {chosen.modelled_seconds:,.0f} s"
        )
    lines = [
        f"Plan: {plan.reason}",
        f"  cost      {cost}",
        f"  {plan.metric:<8}  {_spread(chosen.predicted_accuracy, chosen.accuracy_interval)} "
        f"predicted, {_kept(chosen)} {_of(plan)}",
        f"  basis     {_basis(plan)}",
    ]
    if pilot := plan.pilot:
        lines.append(
            f"  pilot     {len(pilot.runs)} runs, for {pilot.cost_percent:.2f}% of "
            "the cost of full participation"
        )
    return lines


def _basis(plan: Plan) -> str:
    inputs, traits = plan.inputs, plan.inputs.traits
    facts = [f"{inputs.partitions:,} clients of {inputs.samples_per_client:,.0f} samples"]
    facts += [f"CSG {inputs.complexity.csg:.2f}"] if inputs.complexity else []
    if plan.regressors["loss"].measure != "probe":
        models = (
            f"{target} by {model.regressor} with {model.measure.replace('none', 'no complexity')}"
            for target, model in plan.regressors.items()
        )
        return "; ".join([", ".join(facts), *models])
    if traits and (probe := traits.learnability):
        score = 1 - probe.errors[-1] * (1 - traits.baseline)
        facts += [f"skew {traits.target_skew:.2f}", f"a probe scores {score:.3f}"]
    return ", ".join(facts)


def _remarks(plan: Plan | SafePlan) -> list[str]:
    return [
        *(f"Warning: {warning}" for warning in plan.warnings),
        *(f"Note: {note}" for note in plan.notes),
    ]


def _row(name: str, point: PlanPoint) -> tuple[str, ...]:
    return (
        name,
        *(str(count) for count in (point.n_ac, point.n_sc, point.rounds) if count),
        _percent(point.cost_percent),
        _megabytes(point.megabytes),
        f"{point.predicted_loss:.3f}",
        _spread(point.predicted_accuracy, point.accuracy_interval),
        _kept(point),
    )


def _of(plan: Plan) -> str:
    return "of full participation's" if plan.scope == "all" else "of the best"


def _percent(value: float) -> str:
    return f"{value:.1f}%" if value >= 1 else f"{value:.2g}%"


def _megabytes(value: float) -> str:
    return f"{value:,.1f}" if value >= 1 else f"{value:.2g}"


def _kept(point: PlanPoint) -> str:
    return _spread(point.accuracy_kept, point.kept_interval, ".1%")


def _spread(value: float, interval: Sequence[float] | None, style: str = ".3f") -> str:
    ends = f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    return f"{value:{style}}{ends}"
