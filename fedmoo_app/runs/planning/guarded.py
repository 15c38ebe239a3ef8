"""A plan for a run with privacy, masks or a defence. It goes by rules, and measures no data.

Privacy fixes how much noise a run's steps add up to, for each unit of clip. So more rounds need a
shorter clip, and the rules keep the sum of the noise in proportion to the model's weights.
"""

import math
from dataclasses import replace

from fedmoo_app.base.cost import MEGABYTE, receivers
from fedmoo_app.privacy.accounting import noise_for_one_step
from fedmoo_app.privacy.clipping import usual_weight
from fedmoo_app.privacy.graph import LEAST_SUM
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import SafePlan, SafePoint
from fedmoo_app.runs.safe_plan import beyond_evidence
from fedmoo_app.runs.setup import Setup
from fedmoo_app.server.private_selection import largest_cohort
from fedmoo_app.server.secret_costs import margin_of
from fedmoo_app.server.secure_sum import most_key_bytes
from fedmoo_app.strategies.aggregators import build_aggregator
from fedmoo_app.strategies.aggregators.optimizers import Momentum

_USUAL_COHORT = 10
# From this multiplier on, a larger sample would lower a round's noise by less than a tenth.
_AMPLE_NOISE = 1.6
_FEWEST_ROUNDS, _MOST_ROUNDS = 10, 300
# Chosen on validation samples of MNIST and the heart data. The noise is in usual initial weights.
_ROUNDS_FACTOR_AND_POWER = {"client": (80, 0.15), "sample": (22, 0.6)}
_TOTAL_NOISE = {"client": 1.4, "sample": 0.3}
# Beyond these, updates or gradients seldom reach the clip, and the rest of the noise buys nothing.
_LONGEST_CLIP = {"client": 1.0, "sample": 2.0}
_HIGHEST_RATE = 0.2
_BATCHES, _LOCAL_EPOCHS, _MOMENTUM = 5, 2, 0.6
# The saved model averages out the noise of about this share of the rounds.
_AVERAGED_SHARE = 0.05


def guarded_plan(setup: Setup) -> SafePlan:
    """Its point's `settings` have the planned keys alone."""
    settings, eligible = setup.settings, int(setup.admission.eligible.sum())
    n_ac = settings.fixed_counts[0] or eligible
    fixed = settings.chosen_keys if settings.scope == "all" else set(settings.as_config())

    def unless_fixed(config: Config) -> Config:
        return {key: value for key, value in config.items() if key not in fixed}

    keys = unless_fixed(_traffic_keys(setup) | _training_keys(setup))
    # Full participation, by which computation is limited, has the user's own epochs.
    work = int(keys.get("local-epochs", settings.local_epochs)) / settings.local_epochs
    setup = setup.planned(settings.updated(keys))
    rounds = settings.num_server_rounds
    if settings.privacy and "num-server-rounds" not in fixed:
        rounds = _rounds(setup, n_ac)
    n_sc = settings.fixed_counts[1] or _cohort(setup, n_ac, rounds)
    may_shrink = not settings.fixed_counts[1], "num-server-rounds" not in fixed
    n_sc, rounds = _within_limits(setup, n_ac, n_sc, rounds, work, *may_shrink)
    keys |= unless_fixed({"num-server-rounds": rounds})
    if settings.privacy:
        keys |= unless_fixed(_noise_keys(setup, n_ac, rounds, fixed))
        if (averaged := _AVERAGED_SHARE * rounds) > 1:
            keys |= unless_fixed({"weight-average": round(1 - 1 / averaged, 2)})
    charged = rounds + min(_secret_margin(setup, n_sc, rounds), (n_ac - n_sc) * rounds) / n_sc
    nbytes, full = _bytes(setup, n_ac, n_sc, round(charged)), 2 * eligible * setup.path.exact_nbytes
    clip = f", and a clip of {keys['clip']:g}" if "clip" in keys else ""
    why = f"what epsilon={settings.epsilon:g} allows" if settings.privacy else "a safe choice"
    return SafePlan(
        format=2,
        scope=settings.scope,
        chosen=SafePoint(
            n_ac=n_ac,
            n_sc=n_sc,
            cost_percent=100 * nbytes / (full * settings.num_server_rounds),
            megabytes=min(nbytes / MEGABYTE, settings.megabytes or math.inf),
            settings={"n-ac": n_ac, "n-sc": n_sc, **keys},
            rounds=rounds if settings.scope == "all" else None,
            predicted_loss=None,
            predicted_accuracy=None,
        ),
        reason=f"n_ac={n_ac} and n_sc={n_sc} for {rounds} rounds{clip}: {why}.",
        warnings=("This plan goes by rules and measures no data, so it predicts no score.",),
        notes=(),
        dataset=setup.federation.name,
    )


def _traffic_keys(setup: Setup) -> Config:
    settings = setup.settings
    keys: Config = {"downlink": "selected"}
    if not (settings.patience or settings.target_accuracy):
        keys["eval-every"] = 0
    if settings.has_budget:
        # Under privacy, an update's length must not steer the run.
        codec = "lattice" if settings.secure_aggregation else "dither:4"
        keys |= {"codec": codec, "downlink-codec": "dither:8"}
    return keys


def _training_keys(setup: Setup) -> Config:
    """An update should reach the clip, and momentum lets a short clip go a long way."""
    settings, usual_size = setup.settings, float(setup.federation.roster.sizes.mean())
    if settings.privacy != "client":
        return {}
    keys: Config = {"aggregator": f"nesterov:{_MOMENTUM}"}
    keys["batch-size"] = min(max(math.ceil(usual_size / _BATCHES), 4), 32)
    if not settings.local_steps:
        keys["local-epochs"] = _LOCAL_EPOCHS
    is_familiar = settings.optimizer == "sgd" and not beyond_evidence(settings)
    return keys | ({"learning-rate": 0.1} if is_familiar else {})


def _noise_in_one_step(setup: Setup, n_ac: int) -> float:
    """In each weight of the mean of everyone's clipped updates or gradients, for a clip of 1."""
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
    settings, usual = setup.settings, max(_USUAL_COHORT, _least_cohort(setup))
    if settings.privacy == "client" and not settings.secure_aggregation:
        unsampled = noise_for_one_step(settings.epsilon, settings.delta) * math.sqrt(rounds)
        return min(n_ac, max(usual, round(n_ac * _AMPLE_NOISE / unsampled)))
    # Without secret sampling, a smaller cohort only has more noise.
    return n_ac if settings.privacy else min(n_ac, usual)


def _bytes(setup: Setup, n_ac: int, n_sc: int, rounds: int) -> int:
    path, schedule = setup.path, replace(setup.schedule, num_server_rounds=rounds)
    listeners, scorers = receivers(n_ac, n_sc, schedule.downlink), schedule.scorer_count(n_ac)
    downloads = rounds * listeners + schedule.scoring_rounds * min(scorers, n_ac - listeners)
    # A masked value takes about 16 bits.
    upload = path.usual_nbytes // (2 if setup.settings.secure_aggregation else 1)
    if setup.settings.secure_aggregation:
        upload += most_key_bytes(n_sc, setup.model.layout.buffers)
    once = n_ac * setup.enrolment_bytes + scorers * path.usual_final_nbytes
    return downloads * path.usual_download_nbytes + rounds * n_sc * upload + once


def _secret_margin(setup: Setup, n_sc: int, rounds: int) -> float:
    """How many turns beyond the expected ones the ledger charges for secret cohorts."""
    is_secret = setup.settings.privacy == "client" and not setup.settings.secure_aggregation
    return float(is_secret * margin_of(n_sc * rounds, 1))


def _within_limits(
    setup: Setup, n_ac: int, n_sc: int, rounds: int, work: float, has_cohort: bool, has_rounds: bool
) -> tuple[int, int]:
    """The cohort and the rounds give way in turn, as far as the plan has them to set."""
    settings, least = setup.settings, min(n_ac, max(2, _least_cohort(setup)))
    budget = settings.megabytes * MEGABYTE or math.inf
    turns = settings.compute_limit * settings.num_server_rounds * n_ac if has_rounds else math.inf

    def needed(n_sc: int, rounds: int) -> int:
        # The run keeps the largest round's bytes in hand.
        largest = largest_cohort(n_ac, n_sc) if settings.privacy == "client" else n_sc
        margin = max(2 * math.sqrt(n_sc * rounds), _secret_margin(setup, n_sc, rounds))
        spare = math.ceil((largest + margin) / n_sc)
        return _bytes(setup, n_ac, n_sc, rounds + spare)

    while needed(n_sc, rounds) > budget or n_sc * rounds * work > turns:
        fewer = max(least, int(0.95 * n_sc)) if has_cohort else n_sc
        shorter = max(1, int(0.95 * rounds)) if has_rounds else rounds
        if (fewer, shorter) == (n_sc, rounds):
            break
        n_sc, rounds = fewer, shorter
    return n_sc, rounds


def _noise_keys(setup: Setup, n_ac: int, rounds: int, fixed: set[str]) -> Config:
    """The clip, and for samples the rate, at which the noise adds up to what it may."""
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
