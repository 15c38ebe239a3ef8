"""All the weights that the server sets, and how a round's result stands against the limits."""

import math
from typing import Any

import numpy as np

from fedmoo_app.base.errors import SettingError
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Pulls, Reply, Survey
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.model import ServerModel
from fedmoo_app.server.multipliers import Gaps, Losses, Value
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.strategies.criteria import Criterion
from fedmoo_app.strategies.selectors.base import Cohort, Selector
from fedmoo_app.strategies.surveys import Parity
from fedmoo_app.strategies.terms import Term


class Constraints:
    def __init__(self, model: ServerModel, selector: Selector) -> None:
        self._model, self._local, roster = model, model.local, selector.enrolment.roster
        pool, alpha = selector.pool, model.local.scalarization.alpha
        self._shares = shares = roster.importance / roster.importance[pool].sum()
        self._steps = float(shares[pool] @ model.local.steps_counted(roster.sizes[pool]))
        self._multipliers: dict[Term, Gaps | Losses | Value] = {}
        for term in model.local.terms:
            if isinstance(term.criterion, Parity):
                self._multipliers[term] = Gaps(term, alpha, shares, roster.sizes.astype(float))
            elif not isinstance(term.criterion, Criterion):
                self._multipliers[term] = Losses(term, alpha, len(roster), len(pool))
            elif term.limit is not None:
                self._multipliers[term] = Value(term, term.criterion)
        self.weighs_clients = any(isinstance(each, Losses) for each in self._multipliers.values())
        if self.weighs_clients and selector.enrolment.n_sc == 1 < len(pool):
            raise SettingError("n-sc", 1, "leaves worst-loss no client to weigh against another", 2)
        self._surveys: dict[int, dict[str, Survey]] = {}

    def pulls(self) -> Pulls:
        pulls = Pulls()
        for term, own in self._multipliers.items():
            if isinstance(own, Value):
                pulls.weights[term.spec] = own.weight
            elif isinstance(own, Gaps):
                for group, tilt in own.tilts.items():
                    tilts = pulls.tilts.setdefault(term.spec, {})
                    tilts[group] = tilts.get(group, 0.0) + tilt
        return pulls

    def factors(self) -> np.ndarray | None:
        """By client. Their mean over the pool's data is 1."""
        own = [each.multipliers for each in self._multipliers.values() if isinstance(each, Losses)]
        if not any(each.any() for each in own):
            return None
        multipliers = np.sum(own, axis=0)
        return np.asarray((1 + multipliers / self._shares) / (1 + multipliers.sum()))

    def weighed(self, cohort: Cohort) -> Cohort:
        """With more weight for the clients that are served worst, and the same in all."""
        if not cohort or (factors := self.factors()) is None:
            return cohort
        clients, weights = list(cohort), np.array(list(cohort.values()))
        shifted = weights * factors[clients]
        return dict(zip(clients, (shifted * weights.sum() / shifted.sum()).tolist(), strict=True))

    def open_round(self) -> None:
        self._surveys = {}

    def observe(self, reply: Reply) -> None:
        """Of a client of the cohort."""
        self._surveys[reply.client] = reply.surveys

    def close_round(self, cohort: Cohort, weights: Vector, previous: Vector, rate: float) -> None:
        """The surveys are of the `previous` model."""
        for term, own in self._multipliers.items():
            if isinstance(own, Value):
                own.update(*self._model.slope(term.spec, weights, previous), self._steps, rate)
            else:
                fresh = {
                    split: {
                        client: surveys.get(split, {}).get(term.spec, {})
                        for client, surveys in self._surveys.items()
                    }
                    for split in ("train", "validation")
                }
                own.update(fresh, cohort)

    def weights(self) -> dict[str, float]:
        return {
            term.spec: own.weight / term.coefficient
            for term, own in self._multipliers.items()
            if term.limit is not None
        }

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

    def surveyed_criteria(self, result: RoundResult) -> dict[str, float]:
        """Those under lambda."""
        terms = (t for t in self._local.scalarization.terms if t.spec in self._local.surveyed)
        values = {term.spec: self._values(term, result) for term in terms}
        return {spec: test if math.isnan(own) else own for spec, (own, test) in values.items()}

    def are_met(self, result: RoundResult) -> bool:
        """On validation samples, since this decides about a stop and the best model."""
        return all(each["validation"] <= each["limit"] for each in self.standings(result).values())

    def allow(self, weights: Vector) -> bool:
        """Of the limits on the weights themselves, for a model that is not the one to save."""
        return all(
            term.coefficient * self._model.slope(term.spec, weights, weights)[0] <= term.limit
            for term, own in self._multipliers.items()
            if isinstance(own, Value) and term.limit is not None and not term.criterion.is_moving
        )

    def state(self) -> State:
        return {str(place): own.state() for place, own in enumerate(self._multipliers.values())}

    def restore(self, state: State) -> None:
        for place, own in enumerate(self._multipliers.values()):
            own.restore(state[str(place)])

    def _values(self, term: Term, result: RoundResult) -> tuple[float, float]:
        """On the validation and on the test samples; NaN where there are none."""
        criterion, central = term.criterion, result.central_values.get(term.spec, math.nan)
        if isinstance(criterion, Criterion):
            return term.coefficient * central, term.coefficient * central
        validation, test = (
            criterion.value(each.get(term.spec, {}) for each in result.surveys.get(split, []))
            for split in ("validation", "test")
        )
        test = test if math.isnan(central) else central
        return term.coefficient * validation, term.coefficient * test
