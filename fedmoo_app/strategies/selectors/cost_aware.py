"""Cheap clients train more often, and their updates count for less each time."""

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.strategies.selectors.base import Cohort, Probe, Selector
from fedmoo_app.strategies.selectors.cheap_pool import cheap_pool
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment

# No client is drawn less than this fraction as often as under uniform sampling.
FLOOR = 0.1
# Brings a client that would miss the deadline down to the floor.
_TOO_SLOW = 1e-9


class CostAware(Selector):
    """Draws with probability p_i ~ share_i / sqrt(price_i), which minimises variance * spend, and
    weights by share_i / p_i (Horvitz-Thompson), so the step is unbiased for the pool's mean.

    A client that is present with chance a_i takes share_i / a_i for its share whenever it is.
    Where downloads are differences, a stale client's is longer, and its price counts those bytes.
    Where rounds close early or times are measured, the price is multiplied by the client's time.
    """

    draws_plainly = True

    def __init__(self, enrolment: Enrolment) -> None:
        super().__init__(enrolment)
        importance = enrolment.roster.importance
        self._shares = importance / importance[self.pool].sum() / enrolment.presence
        self._scores = self._shares / np.sqrt(enrolment.costs.price.clip(min=1e-12))
        self.probabilities = inclusion_probabilities(self._scores[self.pool], enrolment.n_sc)

    @property
    def heaviest_weight(self) -> float:
        return float((self._shares[self.pool] / self.probabilities).max())

    def enrol(self) -> Clients:
        return cheap_pool(self.enrolment, self.candidates())

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        count, probabilities = min(self.enrolment.n_sc, len(present)), self.probabilities
        enrolment = self.enrolment
        sends_differences = enrolment.update_path.sends_differences
        is_timed = enrolment.measured or (enrolment.closing and enrolment.knows_times)
        if sends_differences or is_timed or len(present) < len(self.pool):
            scores = self._scores[present]
            if sends_differences:
                scores = scores / np.sqrt(probe.bytes_if_selected(present))
            if is_timed:
                scores = scores * self._promptness(present)
            probabilities = inclusion_probabilities(scores, count)
        drawn = draw_exactly(probabilities, count, self.rng(server_round))
        weights = self._shares[present[drawn]] / probabilities[drawn]
        return dict(zip(present[drawn].tolist(), weights.tolist(), strict=True))

    def _promptness(self, clients: Clients) -> NDArray[np.float64]:
        seconds, closing = self.enrolment.round_seconds()[clients], self.enrolment.closing
        is_late = seconds > ((closing and closing.seconds) or np.inf)
        return np.where(is_late, _TOO_SLOW, 1) / np.sqrt(seconds)


def inclusion_probabilities(scores: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """clip(t * scores, floor, 1), with t such that they sum to `count`."""
    if count == len(scores):
        return np.ones(count)
    floor = FLOOR * count / len(scores)
    low, high = floor / scores.max(), 1 / scores.min()
    for _ in range(100):
        middle = np.sqrt(low * high)
        if (middle * scores).clip(floor, 1).sum() < count:
            low = middle
        else:
            high = middle
    probabilities: NDArray[np.float64] = (high * scores).clip(floor, 1)
    return probabilities


def draw_exactly(
    probabilities: NDArray[np.float64], count: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Systematic sampling in a random order: `count` distinct rows, each with its probability."""
    order = rng.permutation(len(probabilities))
    marks = rng.random() + np.arange(count)
    positions = np.searchsorted(np.cumsum(probabilities[order]), marks, side="right")
    # Rounding may put two marks in one interval or the last past the end.
    steps = np.arange(count)
    slack = np.maximum.accumulate(positions - steps).clip(max=len(order) - count)
    drawn: NDArray[np.int64] = order[slack + steps]
    return drawn
