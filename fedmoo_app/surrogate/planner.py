"""Answer a question with (n_ac, n_sc), without training."""

from dataclasses import replace

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.records.plan import Plan, PlanInputs, PlanPoint
from fedmoo_app.records.surrogate_file import Choice, Target
from fedmoo_app.surrogate.coverage import coverage_warnings
from fedmoo_app.surrogate.embeddings import Floats
from fedmoo_app.surrogate.evaluation import kept_scale
from fedmoo_app.surrogate.features import from_badness
from fedmoo_app.surrogate.fitting import Surrogate
from fedmoo_app.surrogate.question import Question, share_to_keep
from fedmoo_app.surrogate.search import Candidates, Landscape, Pair, Rank, bilevel_search, weighted

NEGLIGIBLE_GAIN = 0.001


def make_plan(question: Question, surrogate: Surrogate) -> Plan:
    """Search the allowed pairs, and choose one by the question's goal.

    The paper's test for diminishing returns holds at once for sorted objective values, so this
    follows its intent: the cheapest pair whose accuracy no dearer one improves by 0.1%.
    """
    landscape = Landscape(question, surrogate.models)
    bilevel_search(landscape)
    landscape.survey()
    most_accurate = landscape.optimum(_inaccuracy)
    reachable = _accuracy(landscape, most_accurate)
    unbudgeted = replace(question, budget_bytes=None)
    unlimited = replace(unbudgeted, n_ac=None, n_sc=None, required=0)
    best_unbudgeted = reachable
    if question.budget_bytes is not None:
        best_unbudgeted = max(reachable, _best_accuracy(unbudgeted, surrogate))
    best_of_all = best_unbudgeted
    if question.n_ac or question.n_sc:
        best_of_all = max(best_unbudgeted, _best_accuracy(unlimited, surrogate))

    diminishing = landscape.optimum(_cheapest_with(reachable / (1 + NEGLIGIBLE_GAIN)))
    trade_off = landscape.optimum(weighted(1.0))
    score = "accuracy" if question.classes else "r2"
    chosen, reason = {
        "trade-off": (trade_off, "weighs communication cost and predicted loss equally"),
        "diminishing-returns": (
            diminishing,
            f"is the cheapest pair whose predicted {score} no dearer one improves by 0.1%",
        ),
    }.get(question.goal, (most_accurate, f"has the highest predicted {score}"))
    warnings = []
    if (share := share_to_keep(question.goal)) is not None:
        if share * best_unbudgeted <= reachable:
            safer = 1 - (1 - share) / (surrogate.outside.widening if surrogate.outside else 1)
            chosen = landscape.optimum(_cheapest_with(min(safer * best_unbudgeted, reachable)))
            reason = f"is the cheapest pair predicted to keep {100 * share:g}% of the best {score}"
        else:
            warnings.append(
                f"No pair within the budget is predicted to keep {100 * share:g}% of the best "
                f"{score}; the most it allows is {reachable / best_unbudgeted:.2%}."
            )
        if best_unbudgeted < share * best_of_all:
            warnings.append(
                f"The count that you fixed allows at most {best_unbudgeted / best_of_all:.1%} of "
                f"the {score} that free counts are predicted to reach."
            )
    named = [chosen, trade_off, diminishing]
    points = _described(question, surrogate, named + landscape.front(), best_of_all)
    return Plan(
        format=1 if question.complexity else 3,
        scope="counts",
        metric=score,
        goal=question.goal,
        chosen=points[0],
        reason=f"n_ac={chosen[0]}, n_sc={chosen[1]} {reason}{_limits(question)}.",
        trade_off=points[1],
        diminishing_returns=points[2],
        front=tuple(points[3:]),
        warnings=(*warnings, *coverage_warnings(question, surrogate, *chosen)),
        notes=_notes(question, chosen[0]),
        regressors={
            target: Choice(regressor=score.regressor, measure=score.measure)
            for target, score in surrogate.scores.items()
        },
        calibrated=surrogate.calibrated,
        inputs=PlanInputs.model_validate(question, from_attributes=True),
    )


def _inaccuracy(found: Candidates) -> Floats:
    return -found.accuracy


def _cheapest_with(accuracy: float) -> Rank:
    return lambda found: np.where(found.accuracy >= accuracy, found.cost_percent, np.inf)


def _accuracy(landscape: Landscape, pair: Pair) -> float:
    return float(landscape.predict(np.array([pair])).accuracy[0])


def _best_accuracy(question: Question, surrogate: Surrogate) -> float:
    landscape = Landscape(question, surrogate.models)
    landscape.survey()
    return _accuracy(landscape, landscape.optimum(_inaccuracy))


def _described(
    question: Question, surrogate: Surrogate, pairs: list[Pair], best_accuracy: float
) -> list[PlanPoint]:
    inputs = question.inputs(*np.array(pairs).T)

    def with_interval(target: Target) -> tuple[list[float], list[list[float]]]:
        badness = surrogate.models[target].predict(inputs)
        ends = from_badness(target, badness[:, None] + surrogate.scores[target].level_errors)
        return from_badness(target, badness).tolist(), np.sort(ends).tolist()

    losses, loss_ends = with_interval("loss")
    accuracies, accuracy_ends = with_interval("accuracy")
    kept = np.minimum(1, np.array(accuracies) / best_accuracy)
    errors = surrogate.scores["accuracy"].kept_errors
    kept_ends = (kept[:, None] + np.outer(kept_scale(kept), errors or (0, 0))).clip(0, 1).tolist()
    return [
        PlanPoint(
            n_ac=pair[0],
            n_sc=pair[1],
            cost_percent=float(question.cost_percent(*pair)),
            megabytes=float(question.total_bytes(*pair)) / MEGABYTE,
            predicted_loss=losses[i],
            predicted_accuracy=accuracies[i],
            accuracy_kept=float(kept[i]),
            loss_interval=(loss_ends[i][0], loss_ends[i][1]),
            accuracy_interval=(accuracy_ends[i][0], accuracy_ends[i][1]),
            kept_interval=(kept_ends[i][0], kept_ends[i][1]) if errors else None,
        )
        for i, pair in enumerate(pairs)
    ]


def _limits(question: Question) -> str:
    counts = (("n_ac", question.n_ac), ("n_sc", question.n_sc))
    limits = [f"{name} fixed at {count}" for name, count in counts if count]
    if question.budget_bytes is not None:
        limits.append(f"a budget of {question.budget_bytes / MEGABYTE:g} MB")
    return f", given {' and '.join(limits)}" if limits else ""


def _notes(question: Question, n_ac: int) -> tuple[str, ...]:
    if n_ac == question.partitions:
        return ()
    unused = question.partitions - n_ac
    return (f"n_ac={n_ac} leaves the data of {unused} of {question.partitions} clients unused.",)
