"""The goals of `plan-goal`, and how each of them chooses among the designs of a search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedmoo_app.base.errors import SettingError
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.predictor import Forecast, HeldOutErrors

GOALS = ("trade-off", "diminishing-returns", "keep:SHARE", "best")


def share_to_keep(goal: str) -> float | None:
    """The share of a `keep:` goal, or None for the other goals. It refuses an unknown goal."""
    name, _, argument = goal.partition(":")
    if name != "keep":
        if goal not in GOALS:
            raise SettingError("plan-goal", goal, f"is not one of {', '.join(GOALS)}", "keep:0.99")
        return None
    try:
        share = float(argument)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise SettingError("plan-goal", goal, "the share must be in (0, 1]", "keep:0.99")
    return share


def objective(cost_percent: Floats, loss: Floats, cost_weight: float = 1.0) -> Floats:
    """The paper's w_cost cost%^2 + w_loss (100 loss)^2, divided by w_loss."""
    return cost_weight * cost_percent**2 + (100 * loss) ** 2


@dataclass(frozen=True)
class Candidates:
    """Designs with their costs and their predictions."""

    n_ac: Floats
    cost_percent: Floats
    loss: Floats
    score: Floats
    # What the search maximised: the score, less any penalties.
    merit: Floats

    def best(self, rank: "Rank") -> int:
        """The row of the lowest rank. Ties go to the cheapest, the best, and the smallest pool."""
        ranks = rank(self)
        ties = np.flatnonzero(ranks == ranks.min())
        keys = (self.n_ac[ties], -self.score[ties], self.cost_percent[ties])
        return int(ties[np.lexsort(keys)[0]])


Rank = Callable[[Candidates], Floats]


def weighted(cost_weight: float) -> Rank:
    return lambda found: objective(found.cost_percent, found.loss, cost_weight)


def highest_score(found: Candidates) -> Floats:
    return -found.merit


def cheapest_with(score: float) -> Rank:
    return lambda found: np.where(found.score >= score, found.cost_percent, np.inf)


class Solution(NamedTuple):
    """One design. `fields` has those fields of its `PlanPoint` that are not predictions."""

    fields: dict[str, Any]
    loss: float
    score: float
    uncertainty: float = 1.0


def forecast_of(solutions: Sequence[Solution]) -> Forecast:
    return Forecast(*np.array([(each.loss, each.score, each.uncertainty) for each in solutions]).T)


class Search(Protocol):
    """The designs that a question allows, after the genetic algorithm has explored them."""

    # A plan gives each score as a share of this one.
    reference: float
    # A `keep` goal asks for a share of this one. It is lower if a fixed count limits the score.
    keep_reference: float

    def optimum(self, rank: Rank) -> Solution: ...

    def front(self) -> list[Solution]:
        """The Pareto front of cost and quality, cheapest first."""

    def diminishing_returns(self) -> tuple[Solution, str]:
        """The design beyond which more bytes gain little, and the reason to choose it."""


class Selection(NamedTuple):
    chosen: Solution
    trade_off: Solution
    diminishing_returns: Solution
    # It completes a sentence whose subject is the chosen design.
    reason: str
    warnings: list[str]


def select(search: Search, goal: str, errors: HeldOutErrors, metric: str, kept: str) -> Selection:
    """Choose a design by the goal. `metric` and `kept` name the score and the reference score."""
    best = search.optimum(highest_score)
    diminishing, why_enough = search.diminishing_returns()
    trade_off = search.optimum(weighted(1.0))
    chosen, reason = {
        "trade-off": (trade_off, "weighs communication cost and predicted loss equally"),
        "diminishing-returns": (diminishing, why_enough),
    }.get(goal, (best, f"has the highest predicted {metric}"))
    warnings = []
    if (share := share_to_keep(goal)) is not None:
        reference, aim = search.keep_reference, f"predicted to keep {100 * share:g}% of {kept}"
        if share * reference <= best.score:
            enough = errors.score_to_keep(share, reference, forecast_of(search.front()))
            chosen = search.optimum(cheapest_with(min(enough, best.score)))
            reason = f"is the cheapest choice that is {aim}"
        else:
            warnings.append(
                f"No run within the limits is {aim}. The best of them keeps "
                f"{best.score / reference:.2%}."
            )
        if reference < share * search.reference:
            warnings.append(
                f"The count that you fixed allows at most {reference / search.reference:.1%} of "
                f"the {metric} that free counts are predicted to reach."
            )
    return Selection(chosen, trade_off, diminishing, reason, warnings)
