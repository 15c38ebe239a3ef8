"""Oort's training selector (Lai et al., 2021)."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Cohort, Probe, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment

_FIRST_EXPLORATION, _DECAY, _LEAST_EXPLORATION = 0.9, 0.98, 0.2
_CLIPPED_QUANTILE = 0.95
_EXPLORATION_WINDOW = 5
_PACER_ROUNDS = 20


class Oort(Selector):
    """Exploits clients of high utility, samples * RMS loss, and explores new ones. Both are marked
    down where slower than a preferred duration, which a pacer relaxes when utility levels off.
    """

    signals = Work.RMS_LOSS
    # These three differ from the defaults of the authors' code; docs/reference/methods.md says why.
    cut_off, first_percentile, pacer_step = 0.95, 30, 5

    def __init__(self, enrolment: Enrolment, penalty: float) -> None:
        super().__init__(enrolment)
        self._penalty = penalty
        self._durations = enrolment.round_seconds()
        self._utility = np.zeros(len(enrolment.roster))
        self._last_round = np.zeros(len(enrolment.roster), np.int64)
        self._percentile = self.first_percentile
        self._history: list[float] = []
        self._exploited: list[int] = []
        self._observed: dict[int, float] = {}

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        if self.enrolment.measured:
            self._durations = self.enrolment.round_seconds()
        rng, count = self.rng(server_round), min(self.enrolment.n_sc, len(present))
        is_known = self._last_round[present] > 0
        known, new = present[is_known], present[~is_known]
        exploration = max(_FIRST_EXPLORATION * _DECAY**server_round, _LEAST_EXPLORATION)
        places = int(count * (1 - exploration)) if len(new) else count
        exploited = self._exploit(known, places, server_round, rng)
        self._exploited = exploited.tolist()
        chosen = np.concatenate([exploited, self._explore(new, count - len(exploited), rng)])
        others = rng.choice(present[~np.isin(present, chosen)], count - len(chosen), replace=False)
        return self.averaged(np.concatenate([chosen, others]))

    def observe(self, client: int, delta: Vector, metrics: Mapping[str, float]) -> None:
        self._observed[client] = float(self.enrolment.roster.sizes[client]) * metrics["rms_loss"]

    def conclude(self, server_round: int, failed: Sequence[int]) -> None:
        utilities, self._observed = self._observed | dict.fromkeys(failed, 0.0), {}
        self._utility, self._last_round = self._utility.copy(), self._last_round.copy()
        self._utility[list(utilities)] = list(utilities.values())
        self._last_round[list(utilities)] = server_round
        gained = [utilities[client] for client in self._exploited if client not in failed]
        self._exploited = []
        self._history = [*self._history, statistics.fmean(gained or [0])][-2 * _PACER_ROUNDS :]
        if len(self._history) == 2 * _PACER_ROUNDS and server_round % _PACER_ROUNDS == 0:
            before, since = sum(self._history[:_PACER_ROUNDS]), sum(self._history[_PACER_ROUNDS:])
            if abs(since - before) <= 0.1 * before:
                self._percentile = min(100, self._percentile + self.pacer_step)
            elif abs(since - before) >= 5 * before:
                self._percentile = max(self.pacer_step, self._percentile - self.pacer_step)

    def state(self) -> State:
        return {
            "utility": self._utility,
            "last_round": self._last_round,
            "percentile": self._percentile,
            "history": self._history,
        }

    def restore(self, state: State) -> None:
        newcomers = 0, len(self.enrolment.roster) - len(state["utility"])
        self._utility = np.pad(state["utility"], newcomers)
        self._last_round = np.pad(state["last_round"], newcomers)
        self._percentile, self._history = state["percentile"], state["history"]
        self._exploited, self._observed = [], {}

    def _exploit(
        self, known: Clients, count: int, server_round: int, rng: np.random.Generator
    ) -> Clients:
        if count == 0 or count >= len(known):
            return known[:count]
        utility = self._utility[known]
        clipped = np.minimum(utility, np.quantile(utility, _CLIPPED_QUANTILE))
        relative = (clipped - utility.min()) / max(np.ptp(utility), 1e-4)
        staleness = np.sqrt(0.1 * math.log(server_round) / self._last_round[known])
        scores = (relative + staleness) * self._promptness(known)
        admitted = scores >= self.cut_off * np.sort(scores)[-count - 1]
        return _by_score(known[admitted], scores[admitted], count, rng)

    def _explore(self, new: Clients, count: int, rng: np.random.Generator) -> Clients:
        if count >= len(new):
            return new
        new = rng.permutation(new)
        scores = self.enrolment.roster.sizes[new] * self._promptness(new)
        best = np.argsort(-scores, kind="stable")[: _EXPLORATION_WINDOW * count]
        return _by_score(new[best], scores[best], count, rng)

    def _promptness(self, clients: Clients) -> NDArray[np.float64]:
        preferred = np.percentile(self._durations[self.pool], self._percentile)
        factors: NDArray[np.float64] = (preferred / self._durations[clients]).clip(1e-12, 1)
        return factors**self._penalty


def _by_score(
    clients: Clients, scores: NDArray[np.float64], count: int, rng: np.random.Generator
) -> Clients:
    return rng.choice(clients, count, replace=False, p=scores / scores.sum())
