"""The search for a whole run: NSGA-II finds the front of bytes and error, and a descent refines it.

The random draws are the same for every `seed`, so that repeats of a run share their plan.
"""

import bisect
import math
from dataclasses import replace

import numpy as np

from fedmoo_app.base.cost import MEGABYTE, rounded_up
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import generator, integer_seed
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.predictor import Forecast, ScorePredictor, stretched
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.search.evolution import Evolution
from fedmoo_app.surrogate.search.goals import Candidates, Rank, Solution
from fedmoo_app.surrogate.search.space import RANGES, Runs, RunSpace

EVOLUTION = Evolution(
    size=64, generations=30, eta=8, crossover_rate=0.8, mutation_rate=0.8, gene_mutation_rate=0.25
)
_NEIGHBOURS, _DESCENTS = 32, 30
_LEVELS_PER_DECADE, _MOST_LEVELS = 7, 32
# The penalties below are in scores on the arcsine scale. The first is for each unit of the
# ensemble's disagreement, and the second for each factor of e in computation.
_DISAGREEMENT_PENALTY, _WORK_PENALTY = 1.0, 0.0008
# Held-out runs fell short of their predictions by about this much when a client made many passes
# over its data in one round, and when the `_MODERATE` genes were near the ends of their ranges.
_REPETITION_PENALTY, _HARMLESS_PASSES, _EXTREMITY_PENALTY = 0.008, 4, 0.016
_MODERATE = np.isin(list(RANGES), ("upload_share", "batch", "rate", "damping", "decay"))
_EXCESS_PENALTY = 10.0


class RunSearch:
    """Its reference score is that of full participation with the user's own settings."""

    def __init__(self, question: Question, predictor: ScorePredictor) -> None:
        space = _covering_space(question)
        levels = _levels(space)
        runs = space.runs(best_genes(space, predictor, levels), levels)
        forecast = predictor.predict(question.traits, runs.designs)
        full = predictor.predict(question.traits, space.reference())
        self.reference = self.keep_reference = max(float(full.score[0]), 1e-3)
        rows, costs = _front(runs, forecast), 100 * runs.nbytes / question.full_bytes
        self._candidates = Candidates(
            runs.designs.n_ac[rows], costs[rows], forecast.loss[rows], forecast.score[rows]
        )
        self._front = [
            Solution(
                {
                    "n_ac": int(runs.designs.n_ac[row]),
                    "n_sc": int(runs.designs.n_sc[row]),
                    "cost_percent": costs[row],
                    "megabytes": runs.nbytes[row] / MEGABYTE,
                    "rounds": int(runs.designs.rounds[row]),
                    "spend": runs.spend[row],
                    "modelled_seconds": runs.seconds[row],
                    "settings": space.settings(runs, row),
                },
                forecast.loss[row],
                forecast.score[row],
            )
            for row in rows
        ]

    def optimum(self, rank: Rank) -> Solution:
        return self._front[self._candidates.best(rank)]

    def front(self) -> list[Solution]:
        return self._front


def best_genes(space: RunSpace, predictor: ScorePredictor, levels: Floats) -> Floats:
    """The genes of the best run within each of these rising numbers of bytes."""
    least, most = levels[0], levels[-1]

    # During the evolution, a last gene chooses the bytes.
    def runs_of(genes: Floats) -> Runs:
        return space.runs(genes[:, :-1], least * (most / least) ** genes[:, -1])

    def objectives(populations: Floats) -> Floats:
        runs = runs_of(populations[0])
        errors = _errors(space, predictor, populations[0, :, :-1], runs)
        return np.column_stack([np.log(runs.nbytes), errors])[None]

    evolved = EVOLUTION.run(objectives, len(RANGES) + 1, integer_seed(0, "front"))[0]
    nearest = np.abs(np.log(runs_of(evolved).nbytes / levels[:, None])).argmin(axis=1)
    genes = _refined(space, predictor, evolved[nearest, :-1], levels)
    # If the limits leave little room, the search may have found no run within them.
    genes[space.runs(genes, levels).excess > 0] = space.smallest_genes
    return genes


def _errors(space: RunSpace, predictor: ScorePredictor, genes: Floats, runs: Runs) -> Floats:
    traits, designs = space.question.traits, runs.designs
    forecast = predictor.predict(traits, designs)
    passes = designs.steps * designs.batch / traits.samples_per_client
    risk = _DISAGREEMENT_PENALTY * forecast.disagreement
    risk += _REPETITION_PENALTY * np.log1p(passes / _HARMLESS_PASSES)
    risk += _EXTREMITY_PENALTY * np.square(genes[:, _MODERATE] - 0.5).sum(axis=1)
    work = np.log(runs.samples) + 0.5 * np.log(designs.rounds)
    error = risk + _WORK_PENALTY * work - stretched(forecast.score)
    return np.asarray(error + _EXCESS_PENALTY * (runs.excess + (runs.excess > 0)))


def _refined(space: RunSpace, predictor: ScorePredictor, genes: Floats, levels: Floats) -> Floats:
    """A random descent at all levels at once. Each level also tries its neighbours' genes."""
    rng, rows = generator(0, "front-descent"), np.arange(len(levels))
    for stride in np.geomspace(0.3, 0.03, _DESCENTS):
        moves = rng.normal(0, stride, (len(levels), _NEIGHBOURS, genes.shape[1]))
        tried = (genes[:, None] + moves * (rng.random(moves.shape) < 0.4)).clip(0, 1)
        for place, shift in enumerate((0, -1, 1)):
            tried[:, place] = genes[(rows + shift).clip(0, len(rows) - 1)]
        flat = tried.reshape(-1, genes.shape[1])
        errors = _errors(space, predictor, flat, space.runs(flat, levels.repeat(_NEIGHBOURS)))
        genes = tried[rows, errors.reshape(len(levels), -1).argmin(axis=1)]
    return genes


def _covering_space(question: Question) -> RunSpace:
    """Its pools hold every class, or else are the largest that the limits pay for."""

    def space_from(least_pool: int) -> RunSpace:
        return RunSpace(replace(question, least_pool=least_pool))

    def is_too_expensive(least_pool: int) -> bool:
        try:
            _refuse_unaffordable(space_from(least_pool))
        except SettingError:
            return True
        return False

    larger = range(question.least_pool + 1, question.covering_pool + 1)
    return space_from(question.least_pool + bisect.bisect_left(larger, True, key=is_too_expensive))


def _levels(space: RunSpace) -> Floats:
    """The numbers of bytes at which the front gets a point."""
    question = space.question
    _refuse_unaffordable(space)
    if question.given("pace-mb"):
        return np.array([question.budget_bytes])
    least = float(space.smallest.nbytes[0])
    most = min(question.budget_bytes, max(least, min(question.full_bytes, space.largest_bytes())))
    count = min(_MOST_LEVELS, 1 + math.ceil(_LEVELS_PER_DECADE * math.log10(most / least)))
    return np.geomspace(most, least, count)[::-1].clip(least, most)


def _refuse_unaffordable(space: RunSpace) -> None:
    question, smallest, config = space.question, space.smallest, space.question.config
    megabytes = smallest.nbytes[0] / MEGABYTE
    for key, limit, needed, unit in (
        (question.budget_key, question.budget_bytes / MEGABYTE, megabytes, " MB"),
        ("budget-spend", question.budget_spend, smallest.spend[0], ""),
        ("budget-seconds", question.budget_seconds, smallest.seconds[0], ""),
    ):
        if needed > limit:
            enough, rounds = rounded_up(needed), int(smallest.designs.rounds[0])
            problem = f"the smallest possible budget is {enough:g}{unit}, for {rounds} rounds"
            raise SettingError(key, config[key], problem, enough)
    if not space.is_work_fixed and smallest.samples[0] > question.most_samples:
        enough = rounded_up(config["compute-limit"] * smallest.samples[0] / question.most_samples)
        problem = "leaves too little computation for even the shortest run"
        raise SettingError("compute-limit", config["compute-limit"], problem, enough)


def _front(runs: Runs, forecast: Forecast) -> list[int]:
    """The rows within the limits, cheapest first, that score higher than all before them."""
    rows: list[int] = []
    for row in np.lexsort((-forecast.score, runs.nbytes, runs.excess)).tolist():
        if not rows or (not runs.excess[row] and forecast.score[row] > forecast.score[rows[-1]]):
            rows.append(row)
    return rows
