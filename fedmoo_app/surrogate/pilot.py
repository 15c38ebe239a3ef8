"""Calibrate a predictor to the user's own model or split with two cheap runs.

How a run starts says little about how it ends, so the runs are narrow rather than short. The
mean of a run's last models stands in for a large cohort: averaging over rounds cancels the same
noise as averaging over clients.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.traffic import total_bytes
from fedmoo_app.records.plan import Observation, PilotRun, PlanPoint
from fedmoo_app.records.surrogate_file import TARGETS, Target
from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.designs import Designs
from fedmoo_app.surrogate.predictor import Forecast, ScorePredictor, to_badness
from fedmoo_app.surrogate.question import Question

COST_LIMIT = 0.05
FEWEST_ROUNDS = 5
FEWEST_PARTITIONS = 4
LARGEST_POOL = 400
LARGEST_COHORT = 8
POOL_RATIO = 8

# The prior mean and spread, in badness, of each correction and then of a fast or slow start.
_IID_PRIORS = ((0, 0.7), (0, 0.3), (0, 0.3), (0, 0.3), (0, 0.5))
_SKEWED_PRIORS = ((0, 0.7), (2, 3.0), (0.3, 1.0), (0, 0.3), (0.3, 0.5))
_LOWER_BOUNDS = (-np.inf, 0, 0, -0.7, -np.inf)
_OBSERVATION_ERROR = 0.15


def averaged_rounds(run: PilotRun) -> int:
    return max(3, run.rounds // 5)


def averaged_observation(run: PilotRun, loss: float, accuracy: float) -> Observation:
    """The mean of the last `averaged_rounds` models, as the run that it stands in for."""
    return Observation(
        n_ac=run.n_ac,
        n_sc=min(run.n_ac, run.n_sc * averaged_rounds(run)),
        rounds=run.rounds - averaged_rounds(run) // 2,
        loss=loss,
        accuracy=accuracy,
    )


def pilot_runs(question: Question) -> tuple[PilotRun, ...]:
    """A wide pool and a narrow one, for under 5% of one full-participation run.

    They are as long as possible, up to the real run's length, and then have the largest cohort.
    """
    wide = min(question.traits.clients, LARGEST_POOL)
    narrow = max(2, wide // POOL_RATIO)
    lengths = range(question.rounds, FEWEST_ROUNDS - 1, -1) if wide >= FEWEST_PARTITIONS else ()
    for rounds in lengths:
        largest = min(narrow, LARGEST_COHORT) if rounds == question.rounds else 2
        for cohort in range(largest, 1, -1):
            runs = tuple(PilotRun(n_ac=pool, n_sc=cohort, rounds=rounds) for pool in (wide, narrow))
            if pilot_share(question, runs) < COST_LIMIT:
                return runs
    raise FedmooError(
        f"No pilot fits in {COST_LIMIT:.0%} of a run with {question.traits.clients} partitions "
        f"and {question.rounds} rounds. The smallest is two runs of {FEWEST_ROUNDS} rounds, on "
        f"{FEWEST_PARTITIONS} partitions or more. Raise num-partitions or num-server-rounds, or "
        "plan without a pilot."
    )


def pilot_share(question: Question, runs: Sequence[PilotRun]) -> float:
    """The runs' share of full participation: in bytes or client updates, whichever is more.

    A pilot sends each model to its cohort only, whatever the real run's downlink.
    """
    everyone = question.traits.clients
    updates = sum(run.n_sc * run.rounds for run in runs)
    designs = (question.participation(run.n_ac, run.n_sc, run.rounds) for run in runs)
    nbytes = sum(
        total_bytes(question.traffic, replace(each, broadcasts=False, evaluations=0))
        for each in designs
    )
    return max(
        float(nbytes / question.total_bytes(everyone, everyone)),
        updates / (everyone * question.rounds),
    )


class Calibrated(ScorePredictor):
    """A predictor whose level and sensitivity to the counts are moved towards a pilot's scores.

    It is valid only for this question's data. Its intervals remain those of the prior.
    """

    is_calibrated = True

    def __init__(
        self, prior: ScorePredictor, question: Question, observations: Sequence[Observation]
    ) -> None:
        _check(observations, question.traits.clients)
        self._prior, self._observations = prior, observations
        self.errors, self.regressors = prior.errors, prior.regressors
        self._corrections = {target: self._fitted(target, question) for target in TARGETS}

    def predict(self, traits: Traits, designs: Designs) -> Forecast:
        terms = self._terms(traits, designs)
        return Forecast.from_badness(
            {t: badness + ways @ self._corrections[t] for t, (badness, ways) in terms.items()}
        )

    def warnings(self, question: Question, chosen: PlanPoint) -> Iterator[str]:
        yield from self._prior.warnings(question, chosen)
        if (longest := max(seen.rounds for seen in self._observations)) < question.rounds / 2:
            yield (
                f"The pilot could afford only {longest} of the {question.rounds} rounds, so it "
                "assumes that later rounds partly make up for a slow start."
            )
        guessing = 1 / question.traits.classes
        best = max(seen.accuracy for seen in self._observations)
        if best < guessing + 0.1 * (1 - guessing):
            yield (
                f"The pilot hardly learnt (accuracy {best:.2f}), so the predictions are too "
                "optimistic. Check learning-rate and criteria."
            )

    def _terms(self, traits: Traits, designs: Designs) -> dict[Target, tuple[Floats, Floats]]:
        """The prior's badness, and four columns with which to correct it.

        They are a level, the variance from sampling the pool, that from sampling the cohort, and
        the gap to full participation. Within their bounds, all of them keep a predictor monotone.
        """
        everyone = np.full_like(designs.n_ac, traits.clients)
        own = self._prior.predict(traits, designs)
        full = self._prior.predict(traits, replace(designs, n_ac=everyone, n_sc=everyone))
        shared = [
            np.ones_like(everyone),
            *(1 / n - 1 / everyone for n in (designs.n_ac, designs.n_sc)),
        ]
        return {
            t: (own.badness(t), np.column_stack([*shared, own.badness(t) - full.badness(t)]))
            for t in TARGETS
        }

    def _fitted(self, target: Target, question: Question) -> Floats:
        from scipy.optimize import lsq_linear

        seen = self._observations
        n_ac, n_sc, rounds = np.array([(each.n_ac, each.n_sc, each.rounds) for each in seen]).T
        badness, terms = self._terms(question.traits, question.designs(n_ac, n_sc, rounds))[target]
        surprise = to_badness(target, [getattr(each, target) for each in seen]) - badness
        # A slow or fast start fades as training goes on, so it is fitted and then dropped.
        terms = np.column_stack([terms, np.log(question.rounds / rounds)])
        means, spreads = np.array(_IID_PRIORS if question.is_iid else _SKEWED_PRIORS).T
        solution = lsq_linear(
            np.vstack([terms / _OBSERVATION_ERROR, np.diag(1 / spreads)]),
            np.concatenate([surprise / _OBSERVATION_ERROR, means / spreads]),
            bounds=(_LOWER_BOUNDS, np.inf),
            method="bvls",
        )
        return np.asarray(solution.x[:-1])


def _check(observations: Sequence[Observation], clients: int) -> None:
    if not observations:
        raise FedmooError("Calibration needs at least one pilot run.")
    for seen in observations:
        if not (0 <= seen.loss < math.inf and 0 <= seen.accuracy <= 1):
            raise FedmooError(
                f"The pilot run with n_ac={seen.n_ac}, n_sc={seen.n_sc} gave loss {seen.loss} and "
                f"accuracy {seen.accuracy}. If it diverged, lower learning-rate."
            )
        if not (1 <= seen.n_sc <= seen.n_ac <= clients and seen.rounds >= 1):
            raise FedmooError(f"{seen} is not a run on {clients} partitions.")
