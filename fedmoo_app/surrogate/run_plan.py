"""Answer a brief with the settings of a whole run, without training."""

import bisect
import math
from dataclasses import replace

import numpy as np

from fedmoo_app.base.cost import MEGABYTE, rounded_up
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import counted
from fedmoo_app.records.plan import Plan, PlanInputs, PlanPoint, SafePoint
from fedmoo_app.records.surrogate_file import TARGETS
from fedmoo_app.surrogate.brief import Brief
from fedmoo_app.surrogate.embeddings import Floats
from fedmoo_app.surrogate.front import Search
from fedmoo_app.surrogate.network import CHOICE, Network, error_scale, stretched, unstretched
from fedmoo_app.surrogate.outside import Outside
from fedmoo_app.surrogate.plan import NEGLIGIBLE_GAIN
from fedmoo_app.surrogate.planned_keys import planned_keys
from fedmoo_app.surrogate.question import share_to_keep
from fedmoo_app.surrogate.search import objective
from fedmoo_app.surrogate.space import Runs, Space

_LEVELS_A_DECADE, _MOST_LEVELS = 7, 32
# A `keep` goal aims as far above its share as the interval reaches below, but at most this far
# towards the best run, where a little more takes many times the bytes.
_MOST_HEADROOM = 0.6
# A run that takes less of its budget has no use for the rest.
_BINDING = 0.85


def plan_run(brief: Brief, network: Network, outside: Outside) -> Plan:
    """`settings` of its points has the planned keys alone."""
    space = _covering_space(brief)
    runs = Search(space, network).best_within(_levels(space)).runs
    forecast, reference = (
        network.predict(brief.traits, d) for d in (runs.designs, space.reference())
    )
    full = max(float(reference.score[0]), 1e-3)
    errors = network.file.errors if brief.traits.classes else network.file.regression_errors

    def spread(score: Floats, ends: tuple[float, float]) -> Floats:
        moves = np.outer(outside.widening * error_scale(score), ends)
        return unstretched(stretched(score)[:, None] + moves)

    scores, kept = spread(forecast.score, errors.score), spread(forecast.score, errors.kept) / full
    losses = forecast.loss[:, None] * np.exp(outside.widening * np.array(errors.log_loss))
    rows = _front(runs, forecast.score)
    front = [
        PlanPoint(
            n_ac=int(runs.designs.n_ac[row]),
            n_sc=int(runs.designs.n_sc[row]),
            cost_percent=100 * runs.nbytes[row] / brief.full_bytes,
            megabytes=runs.nbytes[row] / MEGABYTE,
            predicted_loss=forecast.loss[row],
            predicted_accuracy=forecast.score[row],
            accuracy_kept=forecast.score[row] / full,
            loss_interval=tuple(losses[row]),
            accuracy_interval=tuple(scores[row]),
            kept_interval=tuple(kept[row]),
            rounds=int(runs.designs.rounds[row]),
            spend=runs.spend[row],
            modelled_seconds=runs.seconds[row],
            settings=planned_keys(brief, runs, row),
        )
        for row in rows
    ]
    return _chosen_from(front, brief, outside)


def _covering_space(brief: Brief) -> Space:
    """Its pools hold every class, or are the largest that the limits pay for."""

    def space_from(least_pool: int) -> Space:
        return Space(replace(brief, least_pool=least_pool))

    def is_too_dear(least_pool: int) -> bool:
        space = space_from(least_pool)
        try:
            _refuse_unaffordable(space, space.smallest())
        except SettingError:
            return True
        return False

    larger = range(brief.least_pool + 1, brief.covering_pool + 1)
    return space_from(brief.least_pool + bisect.bisect_left(larger, True, key=is_too_dear))


def _levels(space: Space) -> Floats:
    brief = space.brief
    smallest = space.smallest()
    _refuse_unaffordable(space, smallest)
    least = float(smallest.nbytes[0])
    most = min(brief.budget_bytes, max(least, min(brief.full_bytes, space.largest_bytes())))
    if "pace-mb" in brief.fixed and brief.config["pace-mb"]:
        return np.array([brief.budget_bytes])
    count = min(_MOST_LEVELS, 1 + math.ceil(_LEVELS_A_DECADE * math.log10(most / least)))
    return np.geomspace(most, least, count)[::-1].clip(least, most)


def _refuse_unaffordable(space: Space, smallest: Runs) -> None:
    brief = space.brief
    in_bytes = (
        "budget-mb" if brief.budget_bytes == brief.config["budget-mb"] * MEGABYTE else "pace-mb"
    )
    for key, limit, needed in (
        (in_bytes, brief.budget_bytes / MEGABYTE, smallest.nbytes[0] / MEGABYTE),
        ("budget-spend", brief.budget_spend, smallest.spend[0]),
        ("budget-seconds", brief.budget_seconds, smallest.seconds[0]),
    ):
        if needed > limit:
            enough, rounds = rounded_up(needed), int(smallest.designs.rounds[0])
            unit = " MB" * (key == in_bytes)
            problem = f"the smallest possible budget is {enough:g}{unit}, for {rounds} rounds"
            raise SettingError(key, brief.config[key], problem, enough)
    if not space.keeps_work and smallest.samples[0] > brief.most_samples:
        enough = rounded_up(
            brief.config["compute-limit"] * smallest.samples[0] / brief.most_samples
        )
        problem = "leaves too little computation for the fewest rounds"
        raise SettingError("compute-limit", brief.config["compute-limit"], problem, enough)


def _front(runs: Runs, scores: Floats) -> list[int]:
    """Within the limits, cheapest first, each better than all before it."""
    rows: list[int] = []
    for row in np.lexsort((-scores, runs.nbytes, runs.excess)).tolist():
        if not rows or (not runs.excess[row] and scores[row] > scores[rows[-1]]):
            rows.append(row)
    return rows


def _chosen_from(front: list[PlanPoint], brief: Brief, outside: Outside) -> Plan:
    traits, best = brief.traits, front[-1]
    costs, losses = np.array([(point.cost_percent, point.predicted_loss) for point in front]).T
    trade_off = front[int(objective(costs, losses).argmin())]
    enough = best.predicted_accuracy / (1 + NEGLIGIBLE_GAIN)
    diminishing = next(point for point in front if point.predicted_accuracy >= enough)
    chosen, reason = {
        "trade-off": (trade_off, "weighs communication cost and predicted loss equally"),
        "diminishing-returns": (diminishing, "is the cheapest that no dearer run improves by 0.1%"),
    }.get(brief.goal, (best, "has the highest predicted score"))
    warnings, notes = [], []
    if (share := share_to_keep(brief.goal)) is not None:
        what = f"keep {100 * share:g}% of full participation's score"
        if best.accuracy_kept >= share:
            chosen = _keeping(front, share)
            reason = f"is {'the cheapest that is likely' if front[1:] else 'predicted'} to {what}"
        else:
            warnings.append(
                f"No run within the limits is predicted to {what}; the most is "
                f"{best.accuracy_kept:.2%}."
            )
    elif chosen is best and best.megabytes * MEGABYTE < _BINDING * brief.budget_bytes < math.inf:
        notes.append(
            "Part of budget-mb goes unspent: within the limits on computation, money and time, "
            "no larger run is predicted better."
        )
    if unused := traits.clients - chosen.n_ac:
        notes.append(f"The data of {unused} of {traits.clients} clients goes unused.")
    return Plan(
        format=3,
        scope="all",
        metric="accuracy" if traits.classes else "r2",
        goal=brief.goal,
        chosen=chosen,
        reason=f"{described(chosen)} {reason}{_limits(brief)}.",
        trade_off=trade_off,
        diminishing_returns=diminishing,
        front=tuple(front),
        warnings=(*warnings, *outside.warnings),
        notes=tuple(notes),
        regressors=dict.fromkeys(TARGETS, CHOICE),
        calibrated=False,
        inputs=PlanInputs(
            partitions=traits.clients,
            samples_per_client=traits.samples_per_client,
            classes=traits.classes,
            complexity=None,
            rounds=brief.reference_rounds,
            parameters=traits.parameters,
            downlink=brief.config["downlink"] if "downlink" in brief.fixed else "selected",
            download_bytes=brief.download_bytes,
            upload_bytes=brief.upload_bytes,
            budget_bytes=None if brief.budget_bytes == math.inf else brief.budget_bytes,
            traits=traits,
        ),
    )


def _keeping(front: list[PlanPoint], share: float) -> PlanPoint:
    enough = share + _MOST_HEADROOM * (front[-1].accuracy_kept - share)
    return next(
        point
        for point in front
        if point.accuracy_kept >= enough or (point.kept_interval or (0,))[0] >= share
    )


def described(point: PlanPoint | SafePoint) -> str:
    assert point.rounds, "a whole run's point has its rounds"
    return f"n_ac={point.n_ac}, n_sc={point.n_sc} for {counted(point.rounds, 'round')}"


def _limits(brief: Brief) -> str:
    limits = {
        "a budget of {:g} MB": brief.budget_bytes / MEGABYTE,
        "a spend of {:g}": brief.budget_spend,
        "{:g} seconds": brief.budget_seconds,
    }
    given = [text.format(value) for text, value in limits.items() if value < math.inf]
    return f", given {' and '.join(given)}" if given else ""
