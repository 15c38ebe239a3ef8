"""Selectors that favour no client: at random, as in FedAvg (McMahan et al., 2017), or cyclic."""

import numpy as np

from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Cohort, Probe, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment


class Uniform(Selector):
    draws_plainly = True

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        return self.drawn_uniformly(present, self.enrolment.n_sc, server_round)


class Cyclic(Selector):
    """The pool is shuffled anew for each pass. One that is away keeps its turn until then."""

    draws_plainly = True

    def __init__(self, enrolment: Enrolment) -> None:
        super().__init__(enrolment)
        self._waiting = self.pool[:0]

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        count = min(self.enrolment.n_sc, len(present))
        chosen = self._next(count, present)
        if len(chosen) < count:
            self._waiting = self.rng(server_round).permutation(self.pool)
            others = self._next(count - len(chosen), np.setdiff1d(present, chosen))
            chosen = np.concatenate([chosen, others])
        return self.averaged(chosen)

    def state(self) -> State:
        return {"waiting": self._waiting}

    def restore(self, state: State) -> None:
        self._waiting = state["waiting"]

    def _next(self, count: int, among: Clients) -> Clients:
        rows = np.flatnonzero(np.isin(self._waiting, among))[:count]
        chosen, self._waiting = self._waiting[rows], np.delete(self._waiting, rows)
        return chosen
