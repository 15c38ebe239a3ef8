"""The search for a whole run: NSGA-II finds the front of bytes and error, and a descent refines it.

The random draws are the same for every `seed`, so that repeats of a run share their plan.
"""

import bisect
import math
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from fedmoo_app.base.cost import MEGABYTE, rounded_up
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.seeds import generator, integer_seed
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.predictor import ScorePredictor, stretched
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
# ensemble's disagreement, and the others for each factor of e in the loss and in the run's time.
_DISAGREEMENT_PENALTY, _LOSS_PENALTY, _TIME_PENALTY = 1.0, 0.01, 0.01
# Roughly what starting takes, what a sample takes for each weight of a convolutional or any other
# model, and what a step takes in the kernels or in autograd.
_START_SECONDS = 8.0
_SAMPLE_SECONDS, _STEP_SECONDS = {True: 1e-9, False: 1e-10}, {True: 1e-4, False: 1e-3}
# The networks level off too early. Divided by the root of a run's bits per weight, this keeps a
# plan from ending where they wrongly see no gain.
_SHORTNESS_PENALTY = 0.45
# At the point of diminishing returns, a factor of e in bytes gains this much. Outside the
# evidence, the plan allows for a longer run, which ends when it no longer improves.
_LEAST_GAIN = {True: 0.018, False: 0.014}
# For a run that must guess its learning rate, because it cannot pay for a pilot.
_GUESSING_PENALTY = 0.03
# Where prices differ, only a limit makes a plan ignore them.
_INDIFFERENCE_PENALTY = 1.0
# Held-out runs fell short of their predictions by about this much when a client made many passes
# over its data in one round, and when the `_MODERATE` genes were near the ends of their ranges.
_REPETITION_PENALTY, _HARMLESS_PASSES, _EXTREMITY_PENALTY = 0.008, 4, 0.016
_MODERATE = np.isin(list(RANGES), ("upload_share", "batch", "rate", "damping", "decay"))
_EXCESS_PENALTY = 10.0


class RunSearch:
    """Its reference score is that of full participation with the user's own settings."""

    def __init__(self, question: Question, predictor: ScorePredictor) -> None:
        space = affordable_space(question)
        levels = _levels(space)
        # The networks' matrices are too small for threads.
        with threadpool_limits(1, user_api="blas"):
            genes = best_genes(space, predictor, levels)
        runs = space.runs(genes, levels)
        forecast = predictor.predict(question.traits, runs.designs)
        merit = -_errors(space, predictor, genes, runs)
        full = predictor.predict(question.traits, space.reference())
        self.reference = self.keep_reference = max(float(full.score[0]), 1e-3)
        rows, costs = _front(runs, merit), 100 * runs.nbytes / question.full_bytes
        # A run with more bytes is never predicted to be worse than one with fewer.
        losses = np.minimum.accumulate(forecast.loss[rows])
        scores = np.maximum.accumulate(forecast.score[rows])
        n_ac, self._least_gain = runs.designs.n_ac[rows], _LEAST_GAIN[question.is_familiar]
        self._candidates = Candidates(n_ac, costs[rows], losses, scores, merit[rows])
        uncertainty = np.broadcast_to(forecast.uncertainty, merit.shape)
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
                loss,
                score,
                uncertainty[row],
            )
            for row, loss, score in zip(rows, losses, scores, strict=True)
        ]

    def optimum(self, rank: Rank) -> Solution:
        return self._front[self._candidates.best(rank)]

    def front(self) -> list[Solution]:
        return self._front

    def diminishing_returns(self) -> tuple[Solution, str]:
        found = self.optimum(lambda each: self._least_gain * np.log(each.cost_percent) - each.merit)
        return found, "is the point beyond which more bytes are predicted to gain little"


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
    question, traits, designs = space.question, space.question.traits, runs.designs
    forecast = predictor.predict_for_search(traits, designs)
    passes = designs.steps * designs.batch / traits.samples_per_client
    risk = _DISAGREEMENT_PENALTY * forecast.disagreement
    risk += _REPETITION_PENALTY * np.log1p(passes / _HARMLESS_PASSES)
    risk += _EXTREMITY_PENALTY * np.square(genes[:, _MODERATE] - 0.5).sum(axis=1)
    risk += _SHORTNESS_PENALTY / np.sqrt(8 * runs.nbytes / traits.parameters)
    risk += _GUESSING_PENALTY * question.lacks_rate * ~runs.races
    error = risk + _LOSS_PENALTY * np.log(forecast.loss) - stretched(forecast.score)
    error += _TIME_PENALTY * np.log(_seconds(question, runs))
    if question.prices and question.prices.differ and question.budget_spend == math.inf:
        error += _INDIFFERENCE_PENALTY * designs.takes_turns
    return np.asarray(error + _EXCESS_PENALTY * (runs.excess + (runs.excess > 0)))


def _seconds(question: Question, runs: Runs) -> Floats:
    """How long the user waits, roughly. `Runs.seconds` is the clients' modelled time instead."""
    traits, designs = question.traits, runs.designs
    each_sample = _SAMPLE_SECONDS[traits.hidden == "convolved"] * traits.parameters
    is_compiled = traits.classes and traits.axes != 1 and traits.hidden != "words"
    each_step = _STEP_SECONDS[bool(is_compiled) and question.is_familiar]
    training = runs.samples * (each_sample + each_step / designs.batch)
    return np.asarray(_START_SECONDS + training + designs.rounds * question.round_seconds)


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


def affordable_space(question: Question) -> RunSpace:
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
    space = space_from(question.least_pool + bisect.bisect_left(larger, True, key=is_too_expensive))
    _refuse_unaffordable(space)
    return space


def _levels(space: RunSpace) -> Floats:
    """The numbers of bytes at which the front gets a point."""
    question = space.question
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


def _front(runs: Runs, merit: Floats) -> list[int]:
    """The rows within the limits, cheapest first, that are better than all before them."""
    rows: list[int] = []
    for row in np.lexsort((-merit, runs.nbytes, runs.excess)).tolist():
        if not rows or (not runs.excess[row] and merit[row] > merit[rows[-1]]):
            rows.append(row)
    return rows
