"""Turn a run's settings, clients and model into the planner's question."""

import math
from dataclasses import replace
from typing import Any, Literal

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.registry import is_none
from fedmoo_app.base.traffic import EXCHANGE_SECONDS, Traffic
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.protocol.settings import CodecSettings
from fedmoo_app.records.plan import Scope
from fedmoo_app.records.traits import Traits
from fedmoo_app.runs.clashes import (
    banned_keys,
    has_validation_samples,
    is_guarded,
    needs_of,
    steering_term,
)
from fedmoo_app.runs.inherited_keys import earlier_rate
from fedmoo_app.runs.planning.evidence import (
    MEASURED_TASKS,
    are_classes_apart,
    covering_pool_size,
    novelty_of,
)
from fedmoo_app.runs.planning.fine_tuning import is_fine_tuning
from fedmoo_app.runs.setup import Setup
from fedmoo_app.stages.base import Need
from fedmoo_app.strategies.aggregators import aggregator_class
from fedmoo_app.strategies.local_training import longest_gradient
from fedmoo_app.strategies.update_path import UpdatePath
from fedmoo_app.surrogate import keys
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.search.prices import Prices

Engine = Literal["local", "flower", "sites"]
# What a round takes beside its training.
_ROUND_SECONDS: dict[Engine, float] = {"local": 0.003, "flower": 0.01, "sites": EXCHANGE_SECONDS}
# A plan of both counts saves a weight average over about this share of the rounds.
_AVERAGED_SHARE = 0.05
# It stands for the partition where nothing is simulated.
_REAL_SITES = "real sites"
# The planned learning rates would diverge without clipping to this norm.
_LONGEST_GRADIENT = 3.0
# This is Kingma and Ba's rate. The key's own default is meant for SGD.
_ADAM_RATE = 0.001
# Early stopping and tuned thresholds need this much evaluation on validation samples.
_LEAST_SCORERS, _LEAST_EVALUATIONS = 8, 9
# The cohort of an aggregator that looks at single updates, such as a median.
_LEAST_TO_COMPARE = 3
# A cohort that changes makes an offer and then unmasks. One that stays does both at once.
_KEY_EXCHANGES = 2
# Of a criterion of fairness.
_USUAL_GROUPS = 4


def traffic_of(setup: Setup, n_sc: int) -> Traffic:
    """The sizes that the ledger charges. A lattice's are its usual ones, which a run may miss."""
    path, overheads, is_masked = setup.path, setup.overheads, setup.settings.secure_aggregation
    exchange, (earlier, final) = overheads.exchange, overheads.scoring
    scores = overheads.scores(earlier, groups=_USUAL_GROUPS)
    final |= Work.PERSONALISE if setup.model.local.personalisation else Work(0)
    if setup.settings.privacy and not setup.schedule.clients_score:
        scores, final = 0, Work(0)
    sums = overheads.scores(Work.GROUP_STATISTICS, groups=_USUAL_GROUPS)
    # A site is sent frozen tensors once it has said that it lacks them, with its first model again.
    is_asked_twice = overheads.is_on and setup.model.frozen_download_bytes > 0
    again = is_asked_twice * (exchange + setup.start_bytes + path.usual_download_nbytes)
    traffic = Traffic(
        download=path.usual_download_nbytes,
        # A masked value takes about 16 bits.
        upload=path.usual_nbytes // (2 if is_masked else 1),
        extra=setup.extra_bytes(n_sc) + is_masked * _KEY_EXCHANGES * exchange + sums,
        final=path.usual_final_nbytes + exchange + scores,
        enrolment=setup.enrolment_bytes + again,
        exchange=exchange,
        exchange_seconds=overheads.seconds,
        scores=scores,
        closing=overheads.final_scores(final) - scores + overheads.baselines(),
        opening=overheads.opening,
    )
    # A lattice is paced, and so makes room for its own surcharge.
    fixed = traffic.download * (not path.sends_differences) + traffic.extra
    fixed += traffic.upload * (not path.codec.coarsens)
    factor = 1 + overheads.surcharge
    once = ("final", "enrolment", "scores", "closing", "opening")
    charged: dict[str, Any] = {name: math.ceil(factor * getattr(traffic, name)) for name in once}
    exchange = math.ceil(factor * exchange + overheads.surcharge * fixed)
    return replace(traffic, exchange=exchange, **charged) if overheads.is_on else traffic


def question_of(setup: Setup, traits: Traits, scope: Scope, engine: Engine = "local") -> Question:
    settings, federation, path = setup.settings, setup.federation, setup.path
    config = settings.as_config() | ({} if federation.data else {"partition": _REAL_SITES})
    plannable = frozenset(name for name, key in settings.declared.items() if key.planned)
    fixed = plannable & (settings.chosen_keys | banned_keys(settings))
    if scope == "counts":
        fixed |= plannable.difference(keys.COUNTS)
    question = Question(
        scope=scope,
        goal=settings.goal,
        config=config,
        fixed=fixed,
        traits=traits,
        is_iid=federation.iid,
        are_classes_apart=not is_guarded(settings) and are_classes_apart(setup),
        traffic=traffic_of(setup, traits.clients),
        buffer_bytes=4 * path.buffers,
        sizes_vary=path.codec.coarsens or path.sends_differences,
        clients_score=setup.schedule.clients_score,
        least_pool=int(setup.admission.required.sum()),
        covering_pool=covering_pool_size(setup),
        budget_bytes=settings.megabytes * MEGABYTE or math.inf,
        budget_spend=settings.budget_spend or math.inf,
        budget_seconds=settings.budget_seconds or math.inf,
        round_seconds=_ROUND_SECONDS[
            "sites" if setup.overheads.is_on or not federation.data else engine
        ],
        is_warm=bool(settings.init_from),
    )
    if is_guarded(settings):
        return question
    if scope == "counts":
        return _with_weight_average(question, setup)
    for narrow in (_with_safe_optimiser, _with_planned_codecs, _with_needs, _with_resources):
        question = narrow(question, setup)
    return question


def _with_weight_average(question: Question, setup: Setup) -> Question:
    """It costs no bytes, and evens out the noise of a small cohort.

    The paper's regressors know nothing of it, and constraints are enforced on the last model.
    """
    settings = setup.settings
    is_left_out = settings.surrogate or settings.regressor or not is_none(settings.constraints)
    if any(settings.fixed_counts) or "weight-average" in settings.chosen_keys or is_left_out:
        return question
    presets = {"weight-average": round(1 - 1 / (1 + _AVERAGED_SHARE * question.rounds), 2)}
    return replace(question, config={**question.config, **presets}, presets=presets)


def _with_safe_optimiser(question: Question, setup: Setup) -> Question:
    """Fix the keys that the measured runs say nothing about for this job."""
    settings, local, fixed = setup.settings, setup.model.local, set(question.fixed)
    is_clipped = "clip-gradient" not in fixed or 0 < settings.clip_gradient <= _LONGEST_GRADIENT
    is_sgd = settings.optimizer == "sgd"
    is_familiar = is_sgd and is_clipped and not novelty_of(setup, question.traits)
    presets = {}
    if not is_familiar:
        rate = earlier_rate(settings) or (None if is_sgd else _ADAM_RATE)
        presets = {"learning-rate": rate} if rate and "learning-rate" not in fixed else {}
        fixed |= keys.OF_THE_OPTIMISER
        if settings.task not in MEASURED_TASKS or ModelName.parse(settings.model):
            fixed.add("clip-gradient")
    # Server momentum was measured only with clipped gradients, and without a correction.
    is_unclipped = "clip-gradient" in fixed and not longest_gradient(local.settings)
    if local.correction or is_unclipped or not is_none(settings.trainer):
        fixed.add("aggregator")
    config = {**question.config, **presets}
    return replace(
        question,
        config=config,
        presets=presets,
        fixed=frozenset(fixed),
        is_familiar=is_familiar,
        lacks_rate=not is_familiar and "learning-rate" not in question.fixed,
    )


def _with_planned_codecs(question: Question, setup: Setup) -> Question:
    """The plan takes the lattice codec in each direction that the user left open."""
    if (correction := setup.model.local.correction) and correction.sends_mean:
        # The mean's bytes would follow the lattice's steps, in a way that was never measured.
        question = replace(question, fixed=question.fixed | {"codec", "downlink-codec"})
    up, down = (question.given(key, "lattice") for key in ("codec", "downlink-codec"))
    path = UpdatePath(CodecSettings(codec=up, downlink_codec=down), setup.model.layout)
    may_pace = question.given("pace-mb") != 0
    return replace(
        question,
        traffic=traffic_of(replace(setup, path=path), question.traits.clients),
        paces_downloads=may_pace and path.steers_downloads,
        paces_uploads=may_pace and path.steers_uploads,
    )


def _with_needs(question: Question, setup: Setup) -> Question:
    """Add the cohort and the evaluations that the user's methods need."""
    settings, local, needs = setup.settings, setup.model.local, Need(0)
    for need in needs_of(settings).values():
        needs |= need
    # Constraints are checked on every client's validation samples.
    if Need.EVERY_SCORER in needs or local.fairness:
        least_scorers = question.traits.clients
    else:
        least_scorers = _LEAST_SCORERS if Need.VALIDATION_SAMPLES in needs else 1
    # A lone site's failure would lose the round.
    needs_two = not setup.federation.data or not (question.is_familiar or is_fine_tuning(settings))
    needs_two |= len(local.group_criteria) > len(local.fairness)
    compares = not aggregator_class(settings.aggregator).needs_only_sum()
    compares |= settings.aggregator.strip().startswith(("mgda", "qffl"))
    least_cohort = _LEAST_TO_COMPARE if compares else 2 if needs_two else 1
    # These are judged on other scores than the shared model's validation loss.
    is_judged = not (local.personalisation or steering_term(settings))
    is_judged &= setup.schedule.clients_score
    is_judged &= has_validation_samples(settings, setup.federation)
    share = settings.validation_fraction / (1 - settings.validation_fraction)
    return replace(
        question,
        validation_samples=is_judged * share * question.traits.samples_per_client,
        least_cohort=least_cohort,
        least_scorers=least_scorers,
        least_evaluations=_LEAST_EVALUATIONS if Need.EVALUATIONS in needs else 0,
    )


def _with_resources(question: Question, setup: Setup) -> Question:
    """Add the clients' prices and speeds, and the limit on their computation."""
    settings, sizes, eligible = (
        setup.settings,
        setup.federation.roster.sizes,
        setup.admission.eligible,
    )
    by_epochs = bool(question.fixed & {"local-epochs", "local-steps"}) and not settings.local_steps
    samples = float(setup.model.local.samples_trained(sizes[eligible]).sum())
    return replace(
        question,
        prices=Prices(setup.costs, sizes, eligible, by_epochs),
        most_samples=settings.compute_limit * settings.num_server_rounds * samples,
    )
