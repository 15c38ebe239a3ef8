"""Calibrate a surrogate to the user's own model or split with two cheap runs.

How a run starts says little about how it ends, so the runs are narrow rather than short. The
mean of a run's last models stands in for a large cohort: averaging over rounds cancels the same
noise as averaging over clients.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.plan import Observation, PilotRun
from fedmoo_app.records.surrogate_file import TARGETS, Target
from fedmoo_app.surrogate.embeddings import Floats
from fedmoo_app.surrogate.features import Inputs, Model, to_badness
from fedmoo_app.surrogate.fitting import Surrogate
from fedmoo_app.surrogate.question import Question

COST_LIMIT = 0.05
FEWEST_ROUNDS = 5
FEWEST_PARTITIONS = 4
LARGEST_POOL = 400
LARGEST_COHORT = 8
POOL_RATIO = 8

# (mean, spread) in badness of the corrections in `_terms`, and then of the head start.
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
    wide = min(question.partitions, LARGEST_POOL)
    narrow = max(2, wide // POOL_RATIO)
    lengths = range(question.rounds, FEWEST_ROUNDS - 1, -1) if wide >= FEWEST_PARTITIONS else ()
    for rounds in lengths:
        largest = min(narrow, LARGEST_COHORT) if rounds == question.rounds else 2
        for cohort in range(largest, 1, -1):
            runs = tuple(PilotRun(n_ac=pool, n_sc=cohort, rounds=rounds) for pool in (wide, narrow))
            if pilot_share(question, runs) < COST_LIMIT:
                return runs
    raise FedmooError(
        f"No pilot fits in {COST_LIMIT:.0%} of a run with {question.partitions} partitions and "
        f"{question.rounds} rounds: the smallest is two runs of {FEWEST_ROUNDS} rounds, on "
        f"{FEWEST_PARTITIONS} partitions or more. Raise num-partitions or num-server-rounds, or "
        "plan without a pilot."
    )


def pilot_share(question: Question, runs: Sequence[PilotRun]) -> float:
    """The runs' share of full participation: in bytes or client updates, whichever is more.

    A pilot sends each model to its cohort only, whatever the real run's downlink.
    """
    everyone = question.partitions
    updates = sum(run.n_sc * run.rounds for run in runs)
    enrolled = sum(run.n_ac for run in runs)
    traffic = updates * sum(question.transfer_bytes) + enrolled * question.enrolment_bytes
    traffic += sum(question.scorers_among(run.n_ac) for run in runs) * question.final_bytes
    return max(
        traffic / float(question.total_bytes(everyone, everyone)),
        updates / (everyone * question.rounds),
    )


def calibrated(
    surrogate: Surrogate, question: Question, observations: Sequence[Observation]
) -> Surrogate:
    """The surrogate with its level and sensitivities moved towards the observations.

    It is valid for this question's data only. Intervals remain those of the held-out errors.
    """
    if not observations:
        raise FedmooError("Calibration needs at least one pilot run.")
    for seen in observations:
        if not (0 <= seen.loss < math.inf and 0 <= seen.accuracy <= 1):
            raise FedmooError(
                f"The pilot run with n_ac={seen.n_ac}, n_sc={seen.n_sc} gave loss {seen.loss} and "
                f"accuracy {seen.accuracy}. If it diverged, lower learning-rate."
            )
        if not (1 <= seen.n_sc <= seen.n_ac <= question.partitions and seen.rounds >= 1):
            raise FedmooError(f"{seen} is not a run on {question.partitions} partitions.")
    models = {t: _corrected(surrogate.models[t], t, question, observations) for t in TARGETS}
    return replace(surrogate, models=models, calibrated=True)


def pilot_warnings(question: Question, observations: Sequence[Observation]) -> list[str]:
    warnings = []
    if (longest := max(seen.rounds for seen in observations)) < question.rounds / 2:
        warnings.append(
            f"The pilot could afford only {longest} of the {question.rounds} rounds, so it "
            "assumes that a slow start is partly made up for."
        )
    guessing = 1 / question.classes
    if (best := max(seen.accuracy for seen in observations)) < guessing + 0.1 * (1 - guessing):
        warnings.append(
            f"The pilot hardly learnt (accuracy {best:.2f}), so the predictions are too hopeful. "
            "Check learning-rate and criteria."
        )
    return warnings


@dataclass(frozen=True)
class _Corrected:
    prior: Model
    partitions: int
    corrections: Floats

    def predict(self, inputs: Inputs) -> Floats:
        badness, terms = _terms(self.prior, self.partitions, inputs)
        return np.asarray(badness + terms @ self.corrections)


def _terms(prior: Model, partitions: int, inputs: Inputs) -> tuple[Floats, Floats]:
    """The prior's prediction, and the (runs, 4) ways to correct it.

    They are a level; the variance of averaging unlike clients, in the pool and in the cohort;
    and a stretch of the gap to full participation. Within their bounds all keep a model monotone.
    """
    everyone = np.full_like(inputs.n_ac, partitions)
    badness = prior.predict(inputs)
    full = prior.predict(replace(inputs, n_ac=everyone, n_sc=everyone))
    variances = (1 / inputs.n_ac - 1 / everyone, 1 / inputs.n_sc - 1 / everyone)
    return badness, np.column_stack([np.ones_like(badness), *variances, badness - full])


def _corrected(
    prior: Model, target: Target, question: Question, observations: Sequence[Observation]
) -> Model:
    from scipy.optimize import lsq_linear

    n_ac, n_sc, rounds = np.array([(o.n_ac, o.n_sc, o.rounds) for o in observations]).T
    badness, terms = _terms(prior, question.partitions, question.inputs(n_ac, n_sc, rounds))
    surprise = to_badness(target, [getattr(o, target) for o in observations]) - badness
    # A slow or fast start fades as training goes on, so it is fitted and then dropped.
    terms = np.column_stack([terms, np.log(question.rounds / rounds)])
    means, spreads = np.array(_IID_PRIORS if question.iid else _SKEWED_PRIORS).T
    solution = lsq_linear(
        np.vstack([terms / _OBSERVATION_ERROR, np.diag(1 / spreads)]),
        np.concatenate([surprise / _OBSERVATION_ERROR, means / spreads]),
        bounds=(_LOWER_BOUNDS, np.inf),
        method="bvls",
    )
    return _Corrected(prior, question.partitions, solution.x[:-1])
