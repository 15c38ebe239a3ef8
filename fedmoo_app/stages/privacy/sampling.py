"""Who trains in a private run, a secret Poisson sample or each client in turn, and at what cost."""

import math
from typing import Any

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.strategies.selectors.base import Cohort, Demand, Probe, Selector
from fedmoo_app.strategies.selectors.cost_aware import CostAware
from fedmoo_app.strategies.selectors.enrolment import Clients
from fedmoo_app.strategies.selectors.uniform import Cyclic

# A cohort beyond this quantile is drawn again. That is far below any delta.
_NEGLIGIBLE = 1e-24
# Of the chance that the true cost of secret cohorts passes its bound.
_LOG_OF_RISK = math.log(1e9)


def largest_cohort(n_ac: int, n_sc: int) -> int:
    """By Bernstein's bound."""
    logarithm = -math.log(_NEGLIGIBLE)
    return min(n_ac, int(n_sc + 2 * logarithm / 3 + math.sqrt(2 * n_sc * logarithm)))


class Poisson(Selector):
    """Each client by a secret coin of its own, with the chance that `plain` would give it."""

    def __init__(self, plain: Selector, privacy_seed: str) -> None:
        self.enrolment, self.pool, self._seed = plain.enrolment, plain.pool, privacy_seed
        n_ac, n_sc = plain.enrolment.n_ac, plain.enrolment.n_sc
        self.chances = np.full(n_ac, n_sc / n_ac)
        if isinstance(plain, CostAware) and np.ptp(plain.probabilities) > 1e-9:
            self.chances = plain.probabilities
        self.highest_chance = float(self.chances.max())
        self._most = largest_cohort(n_ac, n_sc)

    def demand(self, server_round: int) -> Demand:
        return Demand(self._most, self._most)

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        stream = secret_stream(self._seed, "cohort", server_round)
        while len(drawn := self.pool[stream.uniform(len(self.pool)) < self.chances]) > self._most:
            pass
        return dict.fromkeys(np.intersect1d(drawn, present).tolist(), 1 / self.enrolment.n_sc)


def private_selector(plain: Selector, terms: Terms, stores_who_trained: bool) -> Selector:
    """Sampling helps only a whole client, and only if nobody learns who was drawn. Under secure
    aggregation, the cohort's members do.
    """
    is_secret = terms.privacy == "client" and not (terms.secure_aggregation or stores_who_trained)
    if is_secret and plain.enrolment.n_sc < len(plain.pool) and not isinstance(plain, Cyclic):
        return Poisson(plain, terms.privacy_seed)
    cyclic = Cyclic(plain.enrolment)
    cyclic.pool = plain.pool
    return cyclic


def margin_of(variance: Any, largest: Any) -> Any:
    """How far a sum of independent terms, none above `largest`, can pass its mean."""
    return np.sqrt(2 * _LOG_OF_RISK * variance) + 2 * _LOG_OF_RISK * largest / 3


class SecretCosts:
    """What the ledger is charged for secret cohorts: a bound that is the same whoever was drawn.

    The true bytes would give a cohort's size, and the true spend its members. The bound is
    Bernstein's, on the totals since the run began.
    """

    def __init__(self, selector: Poisson) -> None:
        self._selector = selector
        # Of the bytes and the spend: the mean, the variance, the largest term and the most.
        self._totals = np.zeros((4, 2))

    def charge(self, ledger: Ledger, nbytes: int) -> None:
        """For a round in which each client that is drawn moves at most `nbytes`."""
        selector, before = self._selector, self._bound()
        pool, chances, enrolment = selector.pool, selector.chances, selector.enrolment
        terms = nbytes * np.array([np.ones(len(pool)), enrolment.costs.price[pool] / MEGABYTE])
        mean, variance, largest, most = self._totals
        self._totals = np.array(
            [
                mean + terms @ chances,
                variance + terms**2 @ (chances * (1 - chances)),
                np.maximum(largest, terms.max(axis=1)),
                most + np.sort(terms)[:, -selector.demand(1).uploads :].sum(axis=1),
            ]
        )
        more_bytes, spend = self._bound() - before
        seconds = enrolment.costs.transfer_seconds(pool, nbytes) + enrolment.training_seconds[pool]
        ledger.charge_unattributed(int(more_bytes), float(spend), float(seconds.max()))

    def _bound(self) -> np.ndarray:
        mean, variance, largest, most = self._totals
        nbytes, spend = np.minimum(mean + margin_of(variance, largest), most)
        return np.array([math.ceil(nbytes), spend])

    def state(self) -> State:
        return {"totals": self._totals}

    def restore(self, state: State) -> None:
        self._totals = state.get("totals", np.zeros((4, 2)))
