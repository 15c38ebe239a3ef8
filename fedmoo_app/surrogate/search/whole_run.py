"""The front of bytes against error: DEAP's NSGA-II finds it, and a local search sharpens it.

Its draws are the same for every `seed`, so that repeats of a run share their plan.
"""

import random
from typing import NamedTuple

import numpy as np
from deap import algorithms, base, tools

from fedmoo_app.base.seeds import generator, integer_seed
from fedmoo_app.surrogate.embeddings import Floats
from fedmoo_app.surrogate.network import Network, stretched
from fedmoo_app.surrogate.search import seeded_random
from fedmoo_app.surrogate.space import RANGES, Runs, Space

POPULATION, GENERATIONS = 64, 30
_NEIGHBOURS, _DESCENTS = 32, 30
# In stretched score: what a plan gives up to stay where the members agree, for each of their
# spreads; and to do less work, or fewer rounds, for each factor of e.
_CAUTION, _THRIFT = 1.0, 0.0008
# Held-out runs fell short of their predictions by about so much: as a client passes more often
# over its data in one visit, and as these genes near the ends of their ranges.
_REPETITION, _HARMLESS_PASSES, _EXTREMITY = 0.008, 4, 0.016
_MODERATE = np.isin(list(RANGES), ("upload_share", "batch", "rate", "damping", "decay"))
_OUT_OF_BOUNDS = 10.0


class Found(NamedTuple):
    genes: Floats
    runs: Runs


class _Fitness(base.Fitness):  # type: ignore[misc]
    weights = (-1.0, -1.0)


class _Genome(list[float]):
    """The genes of `RANGES`, and a last one for the bytes."""

    def __init__(self, genes: list[float]) -> None:
        super().__init__(genes)
        self.fitness = _Fitness()


class Search:
    def __init__(self, space: Space, network: Network) -> None:
        self._space, self._network = space, network

    def best_within(self, levels: Floats) -> Found:
        """A run for each of these numbers of bytes, which rise."""
        genes, nbytes = self._evolved(levels[0], levels[-1])
        nearest = np.abs(np.log(nbytes / levels[:, None])).argmin(axis=1)
        genes = self._sharpened(genes[nearest], levels)
        # Where the limits leave little room, the search may have found none of it.
        genes[self._space.runs(genes, levels).excess > 0] = self._space.smallest_genes
        return Found(genes, self._space.runs(genes, levels))

    def _error(self, genes: Floats, runs: Runs) -> Floats:
        traits, designs = self._space.brief.traits, runs.designs
        forecast = self._network.predict(traits, designs)
        passes = designs.steps * designs.batch / traits.samples_per_client
        risk = _CAUTION * forecast.doubt + _REPETITION * np.log1p(passes / _HARMLESS_PASSES)
        risk += _EXTREMITY * np.square(genes[:, _MODERATE] - 0.5).sum(axis=1)
        work = np.log(runs.samples) + 0.5 * np.log(designs.rounds)
        error = risk + _THRIFT * work - stretched(forecast.score)
        return np.asarray(error + _OUT_OF_BOUNDS * (runs.excess + (runs.excess > 0)))

    def _evolved(self, least: float, most: float) -> tuple[Floats, Floats]:
        def runs_of(genes: Floats) -> Runs:
            return self._space.runs(genes[:, :-1], least * (most / least) ** genes[:, -1])

        def scored(genomes: list[_Genome]) -> list[_Genome]:
            genes = np.array(genomes)
            runs = runs_of(genes)
            errors = self._error(genes[:, :-1], runs)
            pairs = np.column_stack([np.log(runs.nbytes), errors]).tolist()
            for genome, pair in zip(genomes, pairs, strict=True):
                genome.fitness.values = pair
            return genomes

        toolbox = base.Toolbox()
        toolbox.register("clone", _Genome)
        toolbox.register("mate", tools.cxSimulatedBinaryBounded, eta=8, low=0, up=1)
        toolbox.register("mutate", tools.mutPolynomialBounded, eta=8, low=0, up=1, indpb=0.25)
        with seeded_random(integer_seed(0, "front")):
            drawn = ([random.random() for _ in range(len(RANGES) + 1)] for _ in range(POPULATION))
            population = scored([_Genome(genes) for genes in drawn])
            for _ in range(GENERATIONS):
                parents = tools.selRandom(population, POPULATION)
                children = scored(algorithms.varAnd(parents, toolbox, cxpb=0.8, mutpb=0.8))
                population = tools.selNSGA2(population + children, POPULATION, nd="log")
        genes = np.array(population)
        return genes[:, :-1], runs_of(genes).nbytes

    def _sharpened(self, genes: Floats, levels: Floats) -> Floats:
        """All levels in step. Each also tries the genes of the levels beside it."""
        rng, rows = generator(0, "front-descent"), np.arange(len(levels))
        for stride in np.geomspace(0.3, 0.03, _DESCENTS):
            moves = rng.normal(0, stride, (len(levels), _NEIGHBOURS, genes.shape[1]))
            tried = (genes[:, None] + moves * (rng.random(moves.shape) < 0.4)).clip(0, 1)
            for place, shift in enumerate((0, -1, 1)):
                tried[:, place] = genes[(rows + shift).clip(0, len(rows) - 1)]
            flat = tried.reshape(-1, genes.shape[1])
            errors = self._error(flat, self._space.runs(flat, levels.repeat(_NEIGHBOURS)))
            genes = tried[rows, errors.reshape(len(levels), -1).argmin(axis=1)]
        return genes
