"""Counts by a rule, for a kind of job that the planner has no evidence for."""

import bisect
import math
from collections.abc import Callable

from fedmoo_app.base.cost import MEGABYTE, receivers
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.records.plan import SafePlan, SafePoint
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.settings import DEFAULTS, Settings
from fedmoo_app.runs.plan_classes import covering_pool_size
from fedmoo_app.runs.setup import Setup

_USUAL_COHORT, _SMALLEST_COHORT = 10, 2
# A budget cuts the rounds down to this many before it leaves any client's data out.
_FEWEST_ROUNDS = 20


def beyond_evidence(settings: Settings, schema: Schema | None = None, is_lazy: bool = False) -> str:
    """What sets the job apart from the design points: classifiers, trained from scratch."""
    config = settings.as_config()
    if ModelName.parse(settings.model):
        return "a pretrained model"
    for key in ("task", "trainable", "init-from", "text-column"):
        if config[key] != DEFAULTS[key]:
            return f"{key}={config[key]}"
    kind = schema.input_kind if schema else settings.input_kind
    if kind not in ("auto", "image", "table"):
        return f"{kind} inputs"
    return "a dataset that is read lazily" if is_lazy else ""


def safe_plan(setup: Setup, novelty: str) -> SafePlan:
    """Every client, and up to ten a round; a budget takes from the cohort first."""
    settings, path = setup.settings, setup.path
    eligible, rounds = int(setup.admission.eligible.sum()), settings.num_server_rounds
    budget = settings.megabytes * MEGABYTE or float("inf")

    download, schedule = path.usual_download_nbytes, setup.schedule

    def training(n_ac: int, n_sc: int) -> int:
        return receivers(n_ac, n_sc, settings.downlink) * download + n_sc * setup.training_bytes

    def total(n_ac: int, n_sc: int, rounds: int) -> int:
        scorers = schedule.scorer_count(n_ac)
        idle = min(scorers, n_ac - receivers(n_ac, n_sc, settings.downlink))
        scoring = schedule.scoring_rounds * rounds // settings.num_server_rounds * idle * download
        once = n_ac * setup.enrolment_bytes + scorers * path.usual_final_nbytes
        return rounds * training(n_ac, n_sc) + once + scoring

    def fits(n_ac: int, n_sc: int, rounds: int) -> bool:
        # A reply may fail, so the run sets a scorer's start aside twice until it has arrived.
        twice = min(schedule.scorer_count(n_ac), receivers(n_ac, n_sc, settings.downlink))
        set_aside = total(n_ac, n_sc, 1 if schedule.broadcasts else rounds)
        return max(total(n_ac, n_sc, rounds), set_aside + twice * setup.start_bytes) <= budget

    fixed_ac, fixed_sc = settings.fixed_counts
    least_sc = fixed_sc or min(_SMALLEST_COHORT, fixed_ac or eligible)
    least_ac = max(least_sc, int(setup.admission.required.sum()))
    # A class is worth more than rounds, as long as each of its holders gets a turn.
    least_ac = _largest(
        least_ac,
        covering_pool_size(setup),
        lambda n: fits(n, least_sc, min(rounds, math.ceil(n / least_sc))),
    )
    few = min(rounds, _FEWEST_ROUNDS)
    n_ac = fixed_ac or _largest(least_ac, eligible, lambda n: fits(n, least_sc, few))
    most_sc = min(_USUAL_COHORT, n_ac)
    n_sc = fixed_sc or _largest(least_sc, most_sc, lambda n: fits(n_ac, n, rounds))
    full = 2 * eligible * path.exact_nbytes
    notes = ["No pilot runs, as there is no prediction to calibrate."] * settings.pilot
    if total(n_ac, n_sc, rounds) > budget:
        paid = _largest(1, rounds, lambda n: total(n_ac, n_sc, n) <= budget)
        notes.append(f"The budget ends the run after about {paid} of its {rounds} rounds.")
    return SafePlan(
        format=2,
        scope="counts",
        chosen=SafePoint(
            n_ac=n_ac,
            n_sc=n_sc,
            cost_percent=100 * training(n_ac, n_sc) / full,
            megabytes=min(budget, total(n_ac, n_sc, rounds)) / MEGABYTE,
            predicted_loss=None,
            predicted_accuracy=None,
        ),
        reason=f"n_ac={n_ac} and n_sc={n_sc}, a safe choice: every client and up to "
        f"{_USUAL_COHORT} a round, as far as fixed counts and the budget allow.",
        warnings=(f"The planner has no evidence for {novelty}, so it predicts no score.",),
        notes=tuple(notes),
        dataset=setup.federation.name,
    )


def _largest(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """`least` if none does."""
    return least + bisect.bisect_left(range(least + 1, most + 1), True, key=lambda n: not fits(n))
