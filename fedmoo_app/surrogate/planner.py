"""Answer a question with a plan: search the designs, choose one by the goal, and describe it."""

import math
from collections.abc import Iterable, Iterator

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.records.plan import Plan, PlanInputs, PlanPoint, SafePlan, SafePoint
from fedmoo_app.surrogate.predictor import HeldOutErrors, Predictor, Rule, ScorePredictor
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.rules import selecting
from fedmoo_app.surrogate.search.counts import CountSearch
from fedmoo_app.surrogate.search.goals import Search, Solution, forecast_of, select
from fedmoo_app.surrogate.search.whole_run import RunSearch

# A plan notes it if the best run spends less than this share of the budget.
_MOST_OF_THE_BUDGET = 0.85


def make_plan(question: Question, predictor: Predictor) -> Plan | SafePlan:
    """The `settings` of its points have only the planned keys."""
    if isinstance(predictor, Rule):
        return predictor.recommend(question)
    assert isinstance(predictor, ScorePredictor)
    traits, is_whole = question.traits, question.scope == "all"
    search: Search = (RunSearch if is_whole else CountSearch)(question, predictor)
    metric = traits.metric
    kept = f"full participation's {metric}" if is_whole else f"the best {metric}"
    selection = select(search, question.goal, predictor.errors, metric, kept)
    named = [selection.chosen, selection.trade_off, selection.diminishing_returns]
    chosen, trade_off, diminishing, *front = _points(
        named + search.front(), predictor.errors, search.reference
    )
    traffic = question.traffic
    return Plan(
        format=1 if question.complexity else 3,
        scope=question.scope,
        metric=metric,
        goal=question.goal,
        chosen=chosen,
        reason=f"{described(chosen)} {selection.reason}{_limits(question)}.",
        trade_off=trade_off,
        diminishing_returns=diminishing,
        front=tuple(front),
        warnings=(*selection.warnings, *predictor.warnings(question, chosen)),
        notes=tuple(_notes(question, chosen, front[-1])),
        regressors=predictor.regressors,
        calibrated=False,
        pilot=None,
        inputs=PlanInputs(
            partitions=traits.clients,
            samples_per_client=traits.samples_per_client,
            classes=traits.classes,
            complexity=question.complexity,
            rounds=question.rounds,
            parameters=traits.parameters,
            downlink=question.downlink,
            download_bytes=None if question.paces_downloads else traffic.download,
            upload_bytes=None if question.paces_uploads else traffic.upload + traffic.extra,
            budget_bytes=question.budget_bytes if question.budget_bytes < math.inf else None,
            traits=traits,
        ),
    )


def without_predictions(
    plan: Plan, reason: str, warnings: Iterable[str], notes: Iterable[str]
) -> SafePlan:
    """Keep only the chosen design, for a job whose predictions cannot be trusted."""
    unpredicted = dict.fromkeys(("predicted_loss", "predicted_accuracy"))
    return SafePlan(
        format=2,
        scope=plan.scope,
        chosen=SafePoint(**plan.chosen.plain() | unpredicted),
        reason=reason,
        warnings=tuple(warnings),
        notes=tuple(notes),
        dataset=plan.dataset,
    )


def described(point: PlanPoint | SafePoint) -> str:
    return selecting(point.n_ac, point.n_sc, point.rounds)


def _points(solutions: list[Solution], errors: HeldOutErrors, reference: float) -> list[PlanPoint]:
    intervals = errors.intervals(forecast_of(solutions), reference)
    return [
        PlanPoint(
            **solution.fields,
            predicted_loss=solution.loss,
            predicted_accuracy=solution.score,
            accuracy_kept=solution.score / reference,
            loss_interval=tuple(intervals.loss[row]),
            accuracy_interval=tuple(intervals.score[row]),
            kept_interval=None if intervals.kept is None else tuple(intervals.kept[row]),
        )
        for row, solution in enumerate(solutions)
    ]


def _limits(question: Question) -> str:
    limits = {
        "n-ac fixed at {}": question.given("n-ac", math.inf),
        "n-sc fixed at {}": question.given("n-sc", math.inf),
        "a budget of {:g} MB": question.budget_bytes / MEGABYTE,
        "a spend of {:g}": question.budget_spend,
        "{:g} seconds": question.budget_seconds,
    }
    given = [text.format(value) for text, value in limits.items() if value < math.inf]
    return f", given {' and '.join(given)}" if given else ""


def _notes(question: Question, chosen: PlanPoint, largest: PlanPoint) -> Iterator[str]:
    is_largest = question.scope == "all" and chosen == largest
    spends_little = chosen.megabytes * MEGABYTE < _MOST_OF_THE_BUDGET * question.budget_bytes
    is_limited = question.budget_bytes < math.inf and not question.goal.startswith("keep")
    if is_largest and is_limited and spends_little:
        yield (
            "The plan leaves part of budget-mb unspent. Within the limits on computation, money "
            "and time, no larger run is predicted to score higher."
        )
    clients = question.traits.clients
    if unused := clients - chosen.n_ac:
        yield f"n-ac={chosen.n_ac} leaves the data of {unused} of {clients} clients unused."
