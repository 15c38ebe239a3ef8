"""The search for (n_ac, n_sc) when all other keys are fixed: the paper's bi-level search.

The outer level is a grid of weights for cost and loss, and the inner level is the genetic
algorithm. A grid of pairs and a local descent then find what weighted sums cannot reach.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.base.traffic import Amount
from fedmoo_app.surrogate.arrays import Floats, Integers
from fedmoo_app.surrogate.predictor import ScorePredictor
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.search.evolution import Evolution
from fedmoo_app.surrogate.search.goals import (
    Candidates,
    Rank,
    Solution,
    cheapest_with,
    highest_score,
    weighted,
)

FEWEST_CLIENTS = 2
HALF_DECADES = range(-6, 7)  # The weights run from 1e-3 to 1e3.
GRID_SIDE = 100
_NEGLIGIBLE_GAIN = 0.001
EVOLUTION = Evolution(
    size=24, generations=19, eta=5, crossover_rate=0.6, mutation_rate=0.5, gene_mutation_rate=0.7
)

Pair = tuple[int, int]


def largest(least: Amount, most: Amount, fits: Callable[[Floats], Amount]) -> Floats:
    """Bisect for the largest whole numbers up to `most` that fit, or `least` where none does."""
    low, high = np.broadcast_arrays(np.asarray(least, float), np.maximum(least, 1.0 * most))
    while (low < (middle := np.ceil((low + high) / 2))).any():
        is_fit = fits(middle)
        low, high = (
            np.where(is_fit, middle, low),
            np.where(is_fit, high, np.maximum(middle - 1, low)),
        )
    return low


@dataclass(frozen=True)
class CountSpace:
    """The pairs that a question allows. A count of None is free."""

    question: Question
    n_ac: int | None
    n_sc: int | None
    least_pool: int
    least_cohort: int
    budget: float

    @classmethod
    def of(cls, question: Question) -> "CountSpace":
        """As far as the fixed counts and the budget allow, every pool has room for every class."""
        counts = question.given("n-ac"), question.given("n-sc")
        space = cls(question, *counts, question.least_pool, FEWEST_CLIENTS, question.budget_bytes)
        space._refuse_impossible()
        covering = [question.covering_pool]
        pool, cohort = space.nearest_allowed(covering, covering)[0].tolist()
        least_cohort = cohort if question.are_classes_apart else FEWEST_CLIENTS
        return replace(space, least_pool=pool, least_cohort=least_cohort)

    @property
    def smallest_pair(self) -> Pair:
        n_sc = self.n_sc or min(self.least_cohort, self.n_ac or self.least_cohort)
        return self.n_ac or max(n_sc, self.least_pool, FEWEST_CLIENTS), n_sc

    def nearest_allowed(self, n_ac: ArrayLike, n_sc: ArrayLike) -> Integers:
        """Move the counts within the bounds and the budget. The result has shape (pairs, 2)."""
        least_ac, least_sc = self.smallest_pair
        pool = np.clip(np.rint(n_ac), least_ac, self._largest_pool)
        cohort = np.clip(np.rint(n_sc), least_sc, self.n_sc or pool)
        if self.budget < math.inf:
            cohort = largest(least_sc, cohort, lambda n: self._is_affordable(pool, n))
        return np.column_stack([pool, cohort]).astype(np.int64)

    def decoded(self, genes: Floats) -> Integers:
        """Two genes place n_ac, and then n_sc, within their ranges on a log scale."""
        least_ac, least_sc = self.smallest_pair
        pools = least_ac * (self._largest_pool / least_ac) ** genes[:, 0]
        most_sc = self.nearest_allowed(pools, pools)[:, 1]
        return self.nearest_allowed(pools, least_sc * (most_sc / least_sc) ** genes[:, 1])

    @cached_property
    def _largest_pool(self) -> int:
        least_ac, least_sc = self.smallest_pair
        most = self.n_ac or self.question.traits.clients
        return int(largest(least_ac, most, lambda n: self._is_affordable(n, least_sc)))

    def _is_affordable(self, n_ac: Amount, n_sc: Amount) -> Amount:
        return self.question.total_bytes(n_ac, n_sc) <= self.budget

    def _refuse_impossible(self) -> None:
        question = self.question
        if question.traits.clients < FEWEST_CLIENTS:
            problem = "one client leaves nothing to plan; a run takes n-ac=1 and n-sc=1"
            raise SettingError("num-partitions", question.traits.clients, problem, 10)
        if self._is_affordable(*self.smallest_pair):
            return
        enough = math.ceil(question.total_bytes(*self.smallest_pair) / 1000) / 1000
        needed = (
            f"{enough} MB, for (n_ac, n_sc) = {self.smallest_pair} over {question.rounds} rounds"
        )
        problem = f"the smallest possible budget is {needed}"
        if question.sizes_vary:
            problem = (
                f"at the lattice codec's usual sizes, a plan needs {needed}. With n-ac and n-sc "
                "set, a run trains until a smaller budget is spent"
            )
        raise SettingError(question.budget_key, self.budget / MEGABYTE, problem, enough)


class Landscape:
    """Predictions for the pairs of a space. Each is made once, as part of a batch."""

    def __init__(self, space: CountSpace, predictor: ScorePredictor) -> None:
        self._space, self._question, self._predictor = space, space.question, predictor
        self._known: dict[Pair, list[float]] = {}

    def predict(self, pairs: Integers) -> Candidates:
        keys = [(n_ac, n_sc) for n_ac, n_sc in pairs.tolist()]
        if new := [pair for pair in dict.fromkeys(keys) if pair not in self._known]:
            designs = self._question.designs(*np.array(new).T)
            forecast = self._predictor.predict(self._question.traits, designs)
            rows = np.column_stack([forecast.loss, forecast.score]).tolist()
            self._known.update(zip(new, rows, strict=True))
        n_ac, n_sc = pairs.T.astype(float)
        loss, score = np.array([self._known[pair] for pair in keys]).T
        return Candidates(n_ac, self._question.cost_percent(n_ac, n_sc), loss, score, score)

    def bilevel_search(self) -> dict[tuple[float, float], Pair]:
        """The best pair for each of 169 (w_cost, w_loss). Only their 25 ratios need solving."""
        gaps = sorted({cost - loss for cost, loss in product(HALF_DECADES, repeat=2)})
        ranks = [weighted(10 ** (gap / 2)) for gap in gaps]

        def objectives(genes: Floats) -> Floats:
            found = self.predict(self._space.decoded(genes.reshape(-1, 2)))
            rows = [rank(found).reshape(len(ranks), -1)[i] for i, rank in enumerate(ranks)]
            return np.array(rows)[..., None]

        seed = integer_seed(self._question.config["seed"], "genetic-algorithm")
        EVOLUTION.run(objectives, genes=2, seed=seed, populations=len(ranks))
        pairs, seen = self._seen()
        best = {
            gap: self.descend(_pair(pairs[seen.best(rank)]), rank)
            for gap, rank in zip(gaps, ranks, strict=True)
        }
        return {
            (10 ** (cost / 2), 10 ** (loss / 2)): best[cost - loss]
            for cost, loss in product(HALF_DECADES, repeat=2)
        }

    def predict_grid(self) -> None:
        """Predict a log-spaced grid, which has every pair if there are at most GRID_SIDE clients.

        Weighted sums reach only the convex parts of the front, and this fills in the rest.
        """
        most = self._question.traits.clients
        counts = np.arange(2.0, most + 1) if most <= GRID_SIDE else np.geomspace(2, most, GRID_SIDE)
        self.predict(self._grid(counts, counts))

    def descend(self, start: Pair, rank: Rank) -> Pair:
        """Move to the best neighbour, at strides of 1, 2, 3, 4, 8, ..., until none is better."""
        while True:
            sides = []
            for count in start:
                strides = np.array([0, 3, *(2 ** np.arange(count.bit_length()))])
                sides.append(np.concatenate([count - strides, count + strides]))
            neighbours = self._grid(*sides)
            best = _pair(neighbours[self.predict(neighbours).best(rank)])
            if best == start:
                return best
            start = best

    def optimum(self, rank: Rank) -> Solution:
        pairs, seen = self._seen()
        return self._solution(self.descend(_pair(pairs[seen.best(rank)]), rank))

    def front(self) -> list[Solution]:
        """The predicted pairs that no other beats on both cost and loss, cheapest first."""
        pairs, seen = self._seen()
        order = np.lexsort((seen.n_ac, -seen.score, seen.loss, seen.cost_percent))
        lowest = np.minimum.accumulate(seen.loss[order])
        improves = np.concatenate([[True], lowest[1:] < lowest[:-1]])
        return [self._solution(_pair(pair)) for pair in pairs[order[improves]]]

    def _seen(self) -> tuple[Integers, Candidates]:
        pairs = np.array(list(self._known))
        return pairs, self.predict(pairs)

    def _grid(self, pools: Floats, cohorts: Floats) -> Integers:
        n_ac, n_sc = np.meshgrid(pools, cohorts)
        return self._space.nearest_allowed(n_ac.ravel(), n_sc.ravel())

    def _solution(self, pair: Pair) -> Solution:
        fields = {
            "n_ac": pair[0],
            "n_sc": pair[1],
            "cost_percent": float(self._question.cost_percent(*pair)),
            "megabytes": float(self._question.total_bytes(*pair)) / MEGABYTE,
            "settings": {"n-ac": pair[0], "n-sc": pair[1], **self._question.presets},
        }
        return Solution(fields, *self._known[pair])


class CountSearch(Landscape):
    """Its reference scores are the best that any pair reaches without the budget."""

    def __init__(self, question: Question, predictor: ScorePredictor) -> None:
        space = CountSpace.of(question)
        super().__init__(space, predictor)
        self.bilevel_search()
        self.predict_grid()
        best = self.optimum(highest_score).score
        unbudgeted = replace(space, budget=math.inf)
        if space.budget < math.inf:
            best = max(best, _best_score(unbudgeted, predictor))
        self.keep_reference = self.reference = best
        if space.n_ac or space.n_sc:
            free = replace(unbudgeted, n_ac=None, n_sc=None, least_pool=0)
            self.reference = max(best, _best_score(free, predictor))

    def diminishing_returns(self) -> tuple[Solution, str]:
        """The paper's test for diminishing returns is true at once for sorted objective values.
        This follows its intent.
        """
        enough = self.optimum(highest_score).score / (1 + _NEGLIGIBLE_GAIN)
        metric = self._question.traits.metric
        reason = f"is the cheapest choice whose predicted {metric} is within 0.1% of the highest"
        return self.optimum(cheapest_with(enough)), reason


def _best_score(space: CountSpace, predictor: ScorePredictor) -> float:
    landscape = Landscape(space, predictor)
    landscape.predict_grid()
    return landscape.optimum(highest_score).score


def _pair(row: Integers) -> Pair:
    return int(row[0]), int(row[1])
