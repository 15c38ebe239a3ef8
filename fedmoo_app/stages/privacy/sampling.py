"""Who trains in a private run: a secret Poisson sample, or else each client in turn."""

import math

import numpy as np

from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.strategies.selectors.base import Cohort, Demand, Probe, Selector
from fedmoo_app.strategies.selectors.cost_aware import CostAware
from fedmoo_app.strategies.selectors.cyclic import Cyclic
from fedmoo_app.strategies.selectors.enrolment import Clients

# A cohort beyond this quantile is drawn again. That is far below any delta.
_NEGLIGIBLE = 1e-24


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
    turns = Cyclic(plain.enrolment)
    turns.pool = plain.pool
    return turns
