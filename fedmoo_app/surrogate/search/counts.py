"""The bi-level search: a grid of weights around a genetic algorithm."""

import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

import numpy as np
from deap import algorithms, base, tools

from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.records.surrogate_file import TARGETS, Target
from fedmoo_app.surrogate.embeddings import Floats, Integers
from fedmoo_app.surrogate.features import Model, from_badness
from fedmoo_app.surrogate.question import Question

HALF_DECADES = range(-6, 7)  # weights from 1e-3 to 1e3
POPULATION = 24
GENERATIONS = 20
LATTICE_SIDE = 100

Pair = tuple[int, int]


def objective(cost_percent: Floats, loss: Floats, cost_weight: float = 1.0) -> Floats:
    """The paper's w_cost cost%^2 + w_loss (100 loss)^2, divided by w_loss."""
    return cost_weight * cost_percent**2 + (100 * loss) ** 2


@dataclass(frozen=True)
class Candidates:
    """Pairs and their predictions."""

    pairs: Integers  # (n, 2)
    cost_percent: Floats
    loss: Floats
    accuracy: Floats

    def best(self, rank: "Rank") -> Pair:
        """The lowest rank; among equals the cheapest, the most accurate, the smallest pool."""
        ranks = rank(self)
        ties = np.flatnonzero(ranks == ranks.min())
        keys = (self.pairs[ties, 0], -self.accuracy[ties], self.cost_percent[ties])
        n_ac, n_sc = self.pairs[ties[np.lexsort(keys)[0]]]
        return int(n_ac), int(n_sc)


Rank = Callable[[Candidates], Floats]


def weighted(cost_weight: float) -> Rank:
    return lambda found: objective(found.cost_percent, found.loss, cost_weight)


class Landscape:
    """Predictions over the pairs that a question allows, made in batches and only once."""

    def __init__(self, question: Question, models: Mapping[Target, Model]) -> None:
        self.question = question
        self._models = models
        self._known: dict[Pair, list[float]] = {}

    def predict(self, pairs: Integers) -> Candidates:
        keys = [(n_ac, n_sc) for n_ac, n_sc in pairs.tolist()]
        if new := [pair for pair in dict.fromkeys(keys) if pair not in self._known]:
            inputs = self.question.inputs(*np.array(new).T)
            scores = [from_badness(t, self._models[t].predict(inputs)) for t in TARGETS]
            self._known.update(zip(new, np.column_stack(scores).tolist(), strict=True))
        loss, accuracy = np.array([self._known[pair] for pair in keys]).T
        return Candidates(pairs, self.question.cost_percent(*pairs.T), loss, accuracy)

    def seen(self) -> Candidates:
        return self.predict(np.array(list(self._known)))

    def survey(self) -> None:
        """Predict a log-spaced lattice, which is every pair up to P = LATTICE_SIDE.

        Weighted sums reach only the convex parts of the front; this fills in the rest.
        """
        most = self.question.partitions
        if most <= LATTICE_SIDE:
            counts = np.arange(2.0, most + 1)
        else:
            counts = np.geomspace(2, most, LATTICE_SIDE)
        self.predict(self._grid(counts, counts))

    def descend(self, start: Pair, rank: Rank) -> Pair:
        """Move to the best neighbour, at strides of 1, 2, 3, 4, 8, ..., until none is better."""
        while True:
            sides = []
            for count in start:
                strides = np.array([0, 3, *(2 ** np.arange(count.bit_length()))])
                sides.append(np.concatenate([count - strides, count + strides]))
            best = self.predict(self._grid(*sides)).best(rank)
            if best == start:
                return best
            start = best

    def optimum(self, rank: Rank) -> Pair:
        return self.descend(self.seen().best(rank), rank)

    def front(self) -> list[Pair]:
        """The pairs seen that no other beats on both cost and loss, cheapest first."""
        seen = self.seen()
        order = np.lexsort((seen.pairs[:, 0], -seen.accuracy, seen.loss, seen.cost_percent))
        lowest = np.minimum.accumulate(seen.loss[order])
        improves = np.concatenate([[True], lowest[1:] < lowest[:-1]])
        return [(n_ac, n_sc) for n_ac, n_sc in seen.pairs[order[improves]].tolist()]

    def _grid(self, pools: Floats, cohorts: Floats) -> Integers:
        n_ac, n_sc = np.meshgrid(pools, cohorts)
        return self.question.nearest_allowed(n_ac.ravel(), n_sc.ravel())


def bilevel_search(landscape: Landscape) -> dict[tuple[float, float], Pair]:
    """The best pair for each of the 169 (w_cost, w_loss); only their 25 ratios need solving."""
    gaps = sorted({cost - loss for cost, loss in product(HALF_DECADES, repeat=2)})
    ranks = [weighted(10 ** (gap / 2)) for gap in gaps]
    with seeded_random(integer_seed(landscape.question.seed, "genetic-algorithm")):
        _evolve(landscape, ranks)
    seen = landscape.seen()
    best = {g: landscape.descend(seen.best(r), r) for g, r in zip(gaps, ranks, strict=True)}
    return {
        (10 ** (cost / 2), 10 ** (loss / 2)): best[cost - loss]
        for cost, loss in product(HALF_DECADES, repeat=2)
    }


class _Fitness(base.Fitness):  # type: ignore[misc]
    weights = (-1.0,)


class _Genome(list[float]):
    """Two genes in [0, 1] that place n_ac, then n_sc, within their range on a log scale."""

    def __init__(self, genes: list[float]) -> None:
        super().__init__(genes)
        self.fitness = _Fitness()


def _evolve(landscape: Landscape, ranks: list[Rank]) -> None:
    """One population a rank, in step, so that a generation is one batch of predictions."""
    toolbox = base.Toolbox()
    toolbox.register("clone", _Genome)
    toolbox.register("mate", tools.cxSimulatedBinaryBounded, eta=5, low=0, up=1)
    toolbox.register("mutate", tools.mutPolynomialBounded, eta=5, low=0, up=1, indpb=0.7)
    populations = [
        [_Genome([random.random(), random.random()]) for _ in range(POPULATION)] for _ in ranks
    ]
    for _ in range(GENERATIONS):
        found = landscape.predict(_decoded(landscape.question, np.reshape(populations, (-1, 2))))
        for index, (population, rank) in enumerate(zip(populations, ranks, strict=True)):
            values = rank(found).reshape(len(ranks), POPULATION)[index].tolist()
            for genome, value in zip(population, values, strict=True):
                genome.fitness.values = (value,)
            parents = tools.selTournament(population, POPULATION - 1, tournsize=2)
            children = algorithms.varAnd(parents, toolbox, cxpb=0.6, mutpb=0.5)
            population[:] = tools.selBest(population, 1) + children


def _decoded(question: Question, genes: Floats) -> Integers:
    least_ac, least_sc = question.smallest_pair
    most_ac = question.nearest_allowed([question.partitions], [least_sc])[0, 0]
    pools = least_ac * (most_ac / least_ac) ** genes[:, 0]
    most_sc = question.nearest_allowed(pools, pools)[:, 1]
    return question.nearest_allowed(pools, least_sc * (most_sc / least_sc) ** genes[:, 1])


_RANDOM_LOCK = threading.Lock()


@contextmanager
def seeded_random(seed: int) -> Iterator[None]:
    """DEAP draws from the global generator: lend it one state, then give the caller's back."""
    with _RANDOM_LOCK:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)
