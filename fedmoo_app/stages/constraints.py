"""`constraints`, and the criteria of clients' samples: the server sets their weights each round."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.base.registry import is_none
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import (
    GroupStatistics,
    Penalties,
    Reply,
    Work,
)
from fedmoo_app.protocol.message import Message
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.stage import Duties
from fedmoo_app.stages.base import Need, Run, Stage

if TYPE_CHECKING:
    from fedmoo_app.server.round import Round
    from fedmoo_app.server.round_result import RoundResult
    from fedmoo_app.strategies.terms import Term


class ConstraintKeys(Keys):
    topic = Topic.TRAINING

    constraints: str = key(
        "",
        "The server enforces these comma-separated [limits on criteria](../how-to/constrain.md), "
        "such as `parity:sex<=0.05`.",
        names_code=True,
        label="Constraints",
    )


class Constraints(Stage):
    """Clients add the `Penalties` to their loss, as a step of local training.

    What each criterion needs is declared with the other criteria's, in `runs/clashes.py`.
    """

    name, Config = "constraints", ConstraintKeys

    def __init__(self, run: Run) -> None:
        # Late, as criteria need torch.
        from fedmoo_app.strategies.multipliers import Multipliers

        self._model, self._local = run.model, run.model.local
        local, roster, pool = self._local, run.selector.enrolment.roster, run.selector.pool
        self._shares = shares = roster.importance / roster.importance[pool].sum()
        self._steps = float(shares[pool] @ local.steps_counted(roster.sizes[pool]))
        self._multipliers = Multipliers(
            local.terms, local.scalarization.alpha, shares, roster.sizes.astype(float), len(pool)
        )
        self.weighs_clients = bool(self._multipliers.losses)
        if self.weighs_clients and run.selector.enrolment.n_sc == 1 < len(pool):
            raise SettingError("n-sc", 1, "leaves worst-loss no client to weigh against another", 2)
        self._group_statistics: dict[int, dict[str, GroupStatistics]] = {}

    @classmethod
    def build(cls, config: ConstraintKeys, run: Run) -> Self | None:
        return cls(run) if run.model.local.group_criteria or run.model.local.restrained else None

    @classmethod
    def needs(cls, config: ConstraintKeys) -> dict[str, Need]:
        needs = Need.TORCH | Need.FIXED_CLIENTS
        return {} if is_none(config.constraints) else {"constraints": needs}

    def duties(self, duties: Duties) -> Duties:
        return (
            duties._replace(train=duties.train | Work.GROUP_STATISTICS)
            if self._local.group_criteria
            else duties
        )

    def broadcast(self) -> Sequence[Message]:
        penalties = Penalties({t.spec: own.weight for t, own in self._multipliers.values.items()})
        for term, gaps in self._multipliers.gaps.items():
            for group, tilt in gaps.tilts.items():
                tilts = penalties.tilts.setdefault(term.spec, {})
                tilts[group] = tilts.get(group, 0.0) + tilt
        return [penalties]

    def factors(self) -> np.ndarray | None:
        """Of each client's weight. Their mean over the pool's data is 1."""
        own = [each.multipliers for each in self._multipliers.losses.values()]
        if not any(each.any() for each in own):
            return None
        multipliers = np.sum(own, axis=0)
        return np.asarray((1 + multipliers / self._shares) / (1 + multipliers.sum()))

    def open(self, current: Round) -> None:
        """The clients that are served worst get more weight, and the sum stays the same."""
        self._group_statistics = {}
        if current.cohort and (factors := self.factors()) is not None:
            clients, weights = list(current.cohort), np.array(list(current.cohort.values()))
            shifted = weights * factors[clients]
            shifted = shifted * weights.sum() / shifted.sum()
            current.cohort = dict(zip(clients, shifted.tolist(), strict=True))

    def on_reply(self, current: Round, reply: Reply) -> None:
        self._group_statistics[reply.client] = reply.group_statistics

    def on_model(self, current: Round, weights: Vector, previous: Vector) -> None:
        """The clients' statistics are of the `previous` model."""
        multipliers, rate = self._multipliers, self._local.rate(current.number)
        for term, value in multipliers.values.items():
            value.update(*self._model.slope(term.spec, weights, previous), self._steps, rate)
        for term, own in (multipliers.gaps | multipliers.losses).items():
            fresh = {
                split: {
                    client: group_statistics.get(split, {}).get(term.spec, {})
                    for client, group_statistics in self._group_statistics.items()
                }
                for split in ("train", "validation")
            }
            own.update(fresh, current.cohort)

    def record(self, result: RoundResult) -> RoundResult:
        result.constraint_weights = {
            term.spec: own.weight / term.coefficient
            for term, own in self._multipliers.all.items()
            if term.limit is not None
        }
        return result

    def standings(self, result: RoundResult) -> dict[str, dict[str, Any]]:
        """Each constraint is judged on the validation samples or, without any, on the test's."""
        found = {}
        for term in self._local.terms:
            if term.limit is not None:
                validation, test = self._values(term, result)
                judged = test if math.isnan(validation) else validation
                found[term.spec] = {
                    "limit": term.limit,
                    "validation": validation,
                    "test": test,
                    "weight": result.constraint_weights.get(term.spec, 0.0),
                    "met": judged <= term.limit,
                }
        return found

    def accepts(self, result: RoundResult) -> bool:
        return all(each["validation"] <= each["limit"] for each in self.standings(result).values())

    def may_keep(self, weights: Vector) -> bool:
        """`accepts` has judged the limits on the weights by the model to save, and not this one."""
        return all(
            term.coefficient * self._model.slope(term.spec, weights, weights)[0] <= term.limit
            for term in self._multipliers.values
            if term.limit is not None and not self._local.restrained[term.spec].is_moving
        )

    def describe(self, result: RoundResult) -> dict[str, Any]:
        if result.criteria is None:
            return {}
        criteria, standings = dict(result.criteria), self.standings(result)
        for term in self._local.scalarization.terms:
            if term.spec in self._local.group_criteria:
                validation, test = self._values(term, result)
                criteria[term.spec] = test if math.isnan(validation) else validation
        return {"criteria": criteria} | ({"constraints": standings} if standings else {})

    def state(self) -> State:
        return {str(place): own.state() for place, own in enumerate(self._multipliers.all.values())}

    def restore(self, state: State) -> None:
        for place, own in enumerate(self._multipliers.all.values()):
            own.restore(state[str(place)])

    def _values(self, term: Term, result: RoundResult) -> tuple[float, float]:
        """On the validation and on the test samples; NaN where there are none."""
        criterion, central = (
            self._local.group_criteria.get(term.spec),
            result.central_values.get(term.spec, math.nan),
        )
        if criterion is None:
            return term.coefficient * central, term.coefficient * central
        validation, test = (
            criterion.value(
                each.get(term.spec, {}) for each in result.group_statistics.get(split, [])
            )
            for split in ("validation", "test")
        )
        test = test if math.isnan(central) else central
        return term.coefficient * validation, term.coefficient * test
