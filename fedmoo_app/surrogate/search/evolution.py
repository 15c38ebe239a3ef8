"""The genetic algorithm of every plan, built on DEAP. Genes lie in [0, 1]."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from deap import algorithms, base, tools

from fedmoo_app.surrogate.arrays import Floats

# Maps genes of shape (populations, genomes, genes) to values to minimise, of shape (populations,
# genomes, objectives).
Objectives = Callable[[Floats], Floats]

_RANDOM_LOCK = threading.Lock()


class _Fitness(base.Fitness):  # type: ignore[misc]
    weights = (-1.0,)


class _ParetoFitness(base.Fitness):  # type: ignore[misc]
    weights = (-1.0, -1.0)


class _Genome(list[float]):
    fitness: base.Fitness

    def __init__(self, genes: list[float]) -> None:
        super().__init__(genes)
        self.fitness = _Fitness()


@dataclass(frozen=True, kw_only=True)
class Evolution:
    """With one objective, tournaments choose the parents and the best genome always survives.
    With two, parents are drawn at random and NSGA-II chooses the survivors.
    """

    size: int
    generations: int
    # The distribution index of crossover and mutation. A higher one keeps children nearer.
    eta: float
    crossover_rate: float
    mutation_rate: float
    gene_mutation_rate: float

    def run(self, objectives: Objectives, genes: int, seed: int, populations: int = 1) -> Floats:
        """Return the last generation. Populations evolve in step, and are scored in one batch."""
        toolbox, bounds = base.Toolbox(), {"eta": self.eta, "low": 0, "up": 1}
        toolbox.register("clone", _Genome)
        toolbox.register("mate", tools.cxSimulatedBinaryBounded, **bounds)
        toolbox.register(
            "mutate", tools.mutPolynomialBounded, **bounds, indpb=self.gene_mutation_rate
        )
        with _seeded_random(seed):
            current = [
                [_Genome([random.random() for _ in range(genes)]) for _ in range(self.size)]
                for _ in range(populations)
            ]
            _score(current, objectives)
            for _ in range(self.generations):
                children = [
                    algorithms.varAnd(
                        _parents(each), toolbox, self.crossover_rate, self.mutation_rate
                    )
                    for each in current
                ]
                _score(children, objectives)
                current = list(map(_survivors, current, children))
        return np.array(current)


def _score(populations: list[list[_Genome]], objectives: Objectives) -> None:
    values = objectives(np.array(populations))
    fitness = _Fitness if values.shape[-1] == 1 else _ParetoFitness
    for population, rows in zip(populations, values.tolist(), strict=True):
        for genome, row in zip(population, rows, strict=True):
            genome.fitness = fitness(row)


def _parents(population: list[_Genome]) -> list[_Genome]:
    if isinstance(population[0].fitness, _ParetoFitness):
        return list(tools.selRandom(population, len(population)))
    return list(tools.selTournament(population, len(population) - 1, tournsize=2))


def _survivors(population: list[_Genome], children: list[_Genome]) -> list[_Genome]:
    if isinstance(population[0].fitness, _ParetoFitness):
        return list(tools.selNSGA2(population + children, len(population), nd="log"))
    return [*tools.selBest(population, 1), *children]


@contextmanager
def _seeded_random(seed: int) -> Iterator[None]:
    """DEAP draws from Python's global generator, so seed that and restore it afterwards."""
    with _RANDOM_LOCK:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)
