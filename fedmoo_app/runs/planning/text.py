"""A plan in words: a few lines for a run's log, or a table."""

import shlex
from collections.abc import Sequence

from fedmoo_app.base.text import counted
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import Plan, PlanPoint, SafePlan
from fedmoo_app.report.metric import label_of
from fedmoo_app.report.words import duration_text, money_text, traffic_text

_FRONT_ROWS = 8


def plan_lines(plan: Plan | SafePlan, planned: Config) -> list[str]:
    """`planned` has the keys that the plan set. The run's report lists them all."""
    how = " ".join(filter(None, [_training(planned), _compression(planned), *_measuring(planned)]))
    return [*_decision(plan), *[f"  method   {how}"] * bool(how), *_remarks(plan)]


def plan_table(plan: Plan | SafePlan) -> str:
    details = [f"  basis    {_basis(plan)}", "", *_front(plan)] if isinstance(plan, Plan) else []
    command = ["", "Run it:", f"fedmoo run {_pairs(plan.chosen.settings)}"]
    return "\n".join([*_decision(plan), *details, *_remarks(plan), *command])


def _training(planned: Config) -> str:
    steps, epochs = (int(planned.get(key, 0)) for key in ("local-steps", "local-epochs"))
    length = counted(steps, "step") if steps else counted(epochs, "epoch") if epochs else ""
    rate = not planned.get("pilot") and planned.get("learning-rate")
    parts = [
        length and f"for {length}",
        "batch-size" in planned and f"on batches of {planned['batch-size']}",
        rate and f"at a learning rate of {rate}",
    ]
    told = " ".join(part for part in parts if part)
    return told and f"A client trains {told}."


def _compression(planned: Config) -> str:
    kinds = {"codec": "updates", "downlink-codec": "models"}
    coded = [kind for key, kind in kinds.items() if planned.get(key, "float32") != "float32"]
    return f"{' and '.join(coded).capitalize()} are sent compressed." if coded else ""


def _measuring(planned: Config) -> list[str]:
    sentences = {
        "pilot": "The first rounds race a few learning rates.",
        "patience": "The run stops when it no longer improves.",
        "keep-best": "The model that validates best is saved.",
    }
    return [sentence for key, sentence in sentences.items() if planned.get(key)]


def _pairs(config: Config) -> str:
    return shlex.join(
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in config.items()
    )


def _front(plan: Plan) -> list[str]:
    front, is_whole = plan.front, plan.scope == "all"
    shares = ((i / _FRONT_ROWS) ** (1 if is_whole else 2) for i in range(_FRONT_ROWS + 1))
    rows = [
        ("", "n-ac", "n-sc", *["rounds"] * is_whole, "cost", "MB", "loss", plan.metric, _of(plan)),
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
    lines = [f"Plan: {plan.reason}", f"  cost     {_cost(plan)}"]
    if isinstance(plan, SafePlan):
        return lines
    chosen = plan.chosen
    lines.append(
        f"  score    The predicted {label_of(plan.metric)} is "
        f"{_spread(chosen.predicted_accuracy, chosen.accuracy_interval)}, which is "
        f"{chosen.accuracy_kept:.1%} {_of(plan)}."
    )
    return lines


def _cost(plan: Plan | SafePlan) -> str:
    chosen = plan.chosen
    text = f"The run sends about {traffic_text(chosen.megabytes)}"
    if isinstance(plan, Plan):
        share, rounds = _percent(chosen.cost_percent), counted(plan.inputs.rounds, "round")
        text += (
            f", or {share} of what all clients would send uncompressed in {rounds}"
            if plan.scope == "all"
            else f" in {rounds}. Its training takes {share} of what all clients would send"
        )
    # Without the user's own prices and speeds, these would rest on arbitrary defaults.
    given = {key for key, value in chosen.settings.items() if value}
    if chosen.spend is not None and given & {"client-costs", "budget-spend"}:
        text += f". That costs {money_text(chosen.spend)}"
    if chosen.modelled_seconds is not None and given & {"client-costs", "budget-seconds"}:
        text += f". The modelled time is {duration_text(chosen.modelled_seconds)}"
    return f"{text}."


def _basis(plan: Plan) -> str:
    inputs, traits = plan.inputs, plan.inputs.traits
    facts = [
        f"There are {counted(inputs.partitions, 'client')} with about "
        f"{inputs.samples_per_client:,.0f} samples each."
    ]
    if inputs.complexity:
        facts.append(f"The data's complexity (CSG) is {inputs.complexity.csg:.2f}.")
    if plan.regressors["loss"].measure != "probe":
        models = (
            f"{target} by {model.regressor} with {model.measure.replace('none', 'no complexity')}"
            for target, model in plan.regressors.items()
        )
        facts.append(f"The plan predicts {', and '.join(models)}.")
    elif traits and (probe := traits.learnability):
        score = 1 - probe.errors[-1] * (0.5 if traits.is_ranked else 1 - traits.baseline)
        facts.append(f"A quick linear model scores {score:.3f}.")
        facts.append(f"{traits.target_skew:.0%} of the targets' variance lies between clients.")
    return " ".join(facts)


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
