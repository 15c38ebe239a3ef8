"""The rule for a run with privacy, secure aggregation or a defence. It measures no data.

The privacy budget fixes the total noise of a run, relative to the clipping norm. More rounds
therefore need a smaller clip, and the rule keeps the total noise in proportion to the weights.
"""

import math
from dataclasses import dataclass, replace

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.privacy.accounting import noise_for_one_step
from fedmoo_app.privacy.clipping import usual_weight
from fedmoo_app.privacy.graph import LEAST_SUM
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import SafePlan, SafePoint
from fedmoo_app.runs.planning.adapter import GUARDED_BATCH, GUARDED_STEPS, MOST_PASSES, most_samples
from fedmoo_app.runs.planning.evidence import beyond_evidence
from fedmoo_app.runs.planning.fine_tuning import is_fine_tuning
from fedmoo_app.runs.planning.question import traffic_of
from fedmoo_app.runs.setup import Setup
from fedmoo_app.stages.privacy.sampling import largest_cohort, margin_of
from fedmoo_app.strategies.aggregators import build_aggregator
from fedmoo_app.strategies.aggregators.optimizers import Momentum
from fedmoo_app.surrogate.predictor import Rule
from fedmoo_app.surrogate.question import Question
from fedmoo_app.surrogate.rules import USUAL_COHORT, selecting

# Above this noise multiplier, a larger cohort would lower a round's noise by less than a tenth.
_AMPLE_NOISE = 1.6
_FEWEST_ROUNDS, _MOST_ROUNDS = 10, 300
# These were chosen on validation samples of MNIST and the heart data. The total noise is a multiple
# of a typical initial weight.
_ROUNDS_FACTOR_AND_POWER = {"client": (80, 0.15), "sample": (22, 0.6)}
_TOTAL_NOISE = {"client": 1.4, "sample": 0.3}
# Updates and gradients seldom reach a larger clip, so it would only add noise.
_LONGEST_CLIP = {"client": 1.0, "sample": 2.0}
_HIGHEST_RATE = 0.2
_BATCHES, _LOCAL_EPOCHS, _MOMENTUM = 5, 2, 0.6
# The saved model averages out the noise of about this share of the rounds.
_AVERAGED_SHARE = 0.05


@dataclass(frozen=True)
class GuardedRule(Rule):
    setup: Setup

    def recommend(self, question: Question) -> SafePlan:
        settings, fixed = self.setup.settings, question.fixed

        def unless_fixed(config: Config) -> Config:
            return {key: value for key, value in config.items() if key not in fixed}

        keys = unless_fixed(_traffic_keys(self.setup) | _training_keys(self.setup, fixed))
        setup = self.setup.planned(settings.updated(keys))
        question = replace(question, config={**question.config, **keys})
        n_ac, rounds = question.given("n-ac", question.traits.clients), settings.num_server_rounds
        if settings.privacy and "num-server-rounds" not in fixed:
            rounds = _rounds(setup, n_ac)
        n_sc = question.given("n-sc") or _cohort(setup, n_ac, rounds)
        updates = math.inf
        if "num-server-rounds" not in fixed and is_fine_tuning(settings):
            n_sc, rounds = _within_samples(setup, n_sc, rounds, fixed)
        elif "num-server-rounds" not in fixed:
            # The limit on computation is relative to full participation with the user's own epochs.
            work = setup.settings.local_epochs / settings.local_epochs
            updates = settings.compute_limit * settings.num_server_rounds * n_ac / work
        n_sc, rounds = _within_limits(setup, question, n_ac, n_sc, rounds, updates)
        keys |= unless_fixed({"num-server-rounds": rounds})
        if settings.privacy:
            keys |= unless_fixed(_noise_keys(setup, n_ac, rounds, fixed))
            if (averaged := _AVERAGED_SHARE * rounds) > 1:
                keys |= unless_fixed({"weight-average": round(1 - 1 / averaged, 2)})
        margin = min(_secret_margin(setup, n_sc, rounds), (n_ac - n_sc) * rounds)
        nbytes = _bytes(setup, question, n_ac, n_sc, round(rounds + margin / n_sc))
        full = question.fixing("num-server-rounds", settings.num_server_rounds).full_bytes
        clip = f", with a clip of {keys['clip']:g}," if "clip" in keys else ""
        why = f"what epsilon={settings.epsilon:g} allows" if settings.privacy else "a safe choice"
        return SafePlan(
            format=2,
            scope=question.scope,
            chosen=SafePoint(
                n_ac=n_ac,
                n_sc=n_sc,
                cost_percent=100 * nbytes / full,
                megabytes=min(nbytes, question.budget_bytes) / MEGABYTE,
                settings={"n-ac": n_ac, "n-sc": n_sc, **keys},
                rounds=rounds if question.scope == "all" else None,
                predicted_loss=None,
                predicted_accuracy=None,
            ),
            reason=f"{selecting(n_ac, n_sc, rounds)}{clip} is {why}.",
            warnings=("This plan follows rules and measures no data, so it predicts no score.",),
            notes=(),
            dataset="",
        )


def _traffic_keys(setup: Setup) -> Config:
    settings = setup.settings
    keys: Config = {"downlink": "selected"}
    if not (settings.patience or settings.target_accuracy or settings.keep_best):
        keys["eval-every"] = 0
    if settings.has_budget:
        # Under privacy, an update's length must not steer the run.
        codec = "lattice" if settings.secure_aggregation else "dither:4"
        keys |= {"codec": codec, "downlink-codec": "dither:8"}
    return keys


def _training_keys(setup: Setup, fixed: frozenset[str]) -> Config:
    """An update should reach the clip, and server momentum makes up for a small clip."""
    settings, usual_size = setup.settings, float(setup.federation.roster.sizes.mean())
    keys: Config = {}
    if settings.privacy == "client":
        keys["aggregator"] = f"nesterov:{_MOMENTUM}"
        keys["batch-size"] = min(max(math.ceil(usual_size / _BATCHES), 4), 32)
    if is_fine_tuning(settings) and not fixed & {"local-steps", "local-epochs"}:
        batch = min(int(keys.get("batch-size", GUARDED_BATCH)), GUARDED_BATCH)
        batches = math.ceil(usual_size / (settings.batch_size if "batch-size" in fixed else batch))
        keys |= {"batch-size": batch, "local-steps": min(GUARDED_STEPS, MOST_PASSES * batches)}
    elif settings.privacy == "client" and not settings.local_steps:
        keys["local-epochs"] = _LOCAL_EPOCHS
    if settings.privacy != "client":
        return keys
    is_familiar = settings.optimizer == "sgd" and not beyond_evidence(settings)
    return keys | ({"learning-rate": 0.1} if is_familiar else {})


def _noise_in_one_step(setup: Setup, n_ac: int) -> float:
    """The noise in each weight of the mean of all clipped updates or gradients, at a clip of 1."""
    settings = setup.settings
    noise = noise_for_one_step(settings.epsilon, settings.delta)
    if settings.privacy == "client":
        return noise / n_ac
    return noise / math.sqrt(n_ac) / float(setup.federation.roster.sizes.mean())


def _rounds(setup: Setup, n_ac: int) -> int:
    against_the_clip = _noise_in_one_step(setup, n_ac) * math.sqrt(setup.path.parameters)
    factor, power = _ROUNDS_FACTOR_AND_POWER[setup.settings.privacy]
    rounds = factor / against_the_clip**power
    return int(min(max(rounds + 0.5, _FEWEST_ROUNDS), _MOST_ROUNDS))


def _least_cohort(setup: Setup) -> int:
    aggregator = build_aggregator(setup.settings.aggregator, setup.model.layout.shapes)
    return max(aggregator.least_cohort, LEAST_SUM if setup.settings.secure_aggregation else 1)


def _cohort(setup: Setup, n_ac: int, rounds: int) -> int:
    settings, usual = setup.settings, max(USUAL_COHORT, _least_cohort(setup))
    if settings.privacy == "client" and not settings.secure_aggregation:
        unsampled = noise_for_one_step(settings.epsilon, settings.delta) * math.sqrt(rounds)
        return min(n_ac, max(usual, round(n_ac * _AMPLE_NOISE / unsampled)))
    # Without secret sampling, a smaller cohort only has more noise.
    return n_ac if settings.privacy else min(n_ac, usual)


def _bytes(setup: Setup, question: Question, n_ac: int, n_sc: int, rounds: int) -> float:
    """Mask keys grow with the cohort, so the traffic depends on n_sc."""
    return float(replace(question, traffic=traffic_of(setup, n_sc)).total_bytes(n_ac, n_sc, rounds))


def _secret_margin(setup: Setup, n_sc: int, rounds: int) -> float:
    """How many updates beyond the expected ones the ledger charges if cohorts are secret."""
    is_secret = setup.settings.privacy == "client" and not setup.settings.secure_aggregation
    return float(is_secret * margin_of(n_sc * rounds, 1))


def _within_samples(setup: Setup, n_sc: int, rounds: int, fixed: frozenset[str]) -> tuple[int, int]:
    """For fine-tuning. Rounds give way before the cohort, which hides each client's update."""
    visit = float(setup.model.local.samples_trained(setup.federation.roster.sizes).mean())
    updates = most_samples(setup.settings, setup.federation) / visit
    rounds = min(rounds, max(_FEWEST_ROUNDS, int(updates / n_sc)))
    if "n-sc" not in fixed:
        n_sc = min(n_sc, max(2, _least_cohort(setup), int(updates / rounds)))
    return n_sc, rounds


def _within_limits(
    setup: Setup, question: Question, n_ac: int, n_sc: int, rounds: int, updates: float
) -> tuple[int, int]:
    """Shrink the cohort and the rounds, unless they are fixed, until the run fits its limits."""
    settings, least = setup.settings, min(n_ac, max(2, _least_cohort(setup)))
    has_cohort, has_rounds = (key not in question.fixed for key in ("n-sc", "num-server-rounds"))

    def needed(n_sc: int, rounds: int) -> float:
        # The run keeps the bytes of its largest round in reserve.
        largest = largest_cohort(n_ac, n_sc) if settings.privacy == "client" else n_sc
        margin = max(2 * math.sqrt(n_sc * rounds), _secret_margin(setup, n_sc, rounds))
        spare = math.ceil((largest + margin) / n_sc)
        return _bytes(setup, question, n_ac, n_sc, rounds + spare)

    while needed(n_sc, rounds) > question.budget_bytes or n_sc * rounds > updates:
        fewer = max(least, int(0.95 * n_sc)) if has_cohort else n_sc
        shorter = max(1, int(0.95 * rounds)) if has_rounds else rounds
        if (fewer, shorter) == (n_sc, rounds):
            break
        n_sc, rounds = fewer, shorter
    return n_sc, rounds


def _noise_keys(setup: Setup, n_ac: int, rounds: int, fixed: frozenset[str]) -> Config:
    """The clip, and under privacy=sample the rate, that give the intended total noise."""
    settings, layout, unit = setup.settings, setup.model.layout, setup.settings.privacy
    way = _TOTAL_NOISE[unit] * usual_weight(layout) / _noise_in_one_step(setup, n_ac)
    aggregator = build_aggregator(settings.aggregator, layout.shapes)
    step = way / rounds * (1 - aggregator.beta if isinstance(aggregator, Momentum) else 1)
    if unit == "client":
        return {"clip": _rounded(min(step, _LONGEST_CLIP[unit]))}
    if settings.optimizer != "sgd":
        # Adam's steps do not depend on the clip.
        return {"clip": 1.0}
    usual_size = setup.federation.roster.sizes.mean(keepdims=True)
    step /= float(setup.model.local.steps_counted(usual_size)[0])
    clip = settings.clip if isinstance(settings.clip, float) else 1.0
    rate = settings.learning_rate if "learning-rate" in fixed else min(step / clip, _HIGHEST_RATE)
    return {
        "learning-rate": _rounded(rate),
        "clip": _rounded(min(step / rate, _LONGEST_CLIP[unit])),
    }


def _rounded(value: float) -> float:
    return float(f"{max(value, 1e-6):.2g}")
