"""CriticalFL (Yan et al., 2023), with the schedule of its authors' code."""

import statistics
from collections.abc import Mapping, Sequence

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Cohort, Demand, Probe, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment

_WINDOW = 10
_WARM_UP_CHECKS = 5
_LARGEST_SHARE = 0.75


class CriticalFL(Selector):
    """Every second round, doubles the cohort if the gradient norms are rising, or else halves it,
    never below n_sc. Once it has reached its cap it does not grow again.
    """

    signals = Work.GRADIENT_NORM

    def __init__(self, enrolment: Enrolment, threshold: float) -> None:
        super().__init__(enrolment)
        self._threshold = threshold
        self._cap = max(enrolment.n_sc, int(_LARGEST_SHARE * enrolment.n_ac))
        self._size, self._has_peaked = enrolment.n_sc, False
        self._history: list[float] = []
        self._norms: list[float] = []

    def demand(self, server_round: int) -> Demand:
        return Demand(self._size, self._size)

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        return self.drawn_uniformly(present, self._size, server_round)

    def observe(self, client: int, delta: Vector, metrics: Mapping[str, float]) -> None:
        self._norms.append(metrics["gradient_norm"])

    def conclude(self, server_round: int, failed: Sequence[int]) -> None:
        norms, self._norms = self._norms, []
        if server_round % 2 == 0 or not norms:
            return
        before = sum(self._history)
        self._history = [*self._history, statistics.fmean(norms)][-_WINDOW:]
        rising = sum(self._history) > (1 + self._threshold) * before
        if not rising and len(self._history) > _WARM_UP_CHECKS:
            self._size = max(self.enrolment.n_sc, self._size - self._size // 2)
        elif not self._has_peaked:
            self._size = min(self._cap, 2 * self._size)
            self._has_peaked = self._size == self._cap

    def state(self) -> State:
        return {"size": self._size, "has_peaked": self._has_peaked, "history": self._history}

    def restore(self, state: State) -> None:
        self._size, self._has_peaked = state["size"], state["has_peaked"]
        self._history, self._norms = state["history"], []
