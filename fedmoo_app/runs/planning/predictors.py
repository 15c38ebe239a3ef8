"""The plan of `plan-scope=counts`."""

from dataclasses import replace

from fedmoo_app.base.cost import receivers
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.log import Log
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import Plan, PlanPoint, SafePlan, SafePoint
from fedmoo_app.records.settings import DEFAULTS, Settings
from fedmoo_app.records.traits import Traits
from fedmoo_app.runs.clashes import refuse_unmet
from fedmoo_app.runs.pilot import PILOT_NEEDS, train_pilot
from fedmoo_app.runs.plan_classes import are_classes_apart
from fedmoo_app.runs.plan_limits import (
    RANGED_KEYS,
    is_predictable,
    novelty_of,
    outside_of,
    traffic_warnings,
)
from fedmoo_app.runs.plan_question import question_of
from fedmoo_app.runs.plan_traits import traits_of
from fedmoo_app.runs.plan_whole import what_all_would_reach
from fedmoo_app.runs.safe_plan import beyond_evidence, safe_plan
from fedmoo_app.runs.setup import Setup
from fedmoo_app.surrogate.counts_model import counts_surrogate
from fedmoo_app.surrogate.design_keys import design_values
from fedmoo_app.surrogate.fitting import Surrogate, fitted, read_surrogate_file
from fedmoo_app.surrogate.network import shipped_network
from fedmoo_app.surrogate.pilot import calibrated, pilot_warnings
from fedmoo_app.surrogate.plan import make_plan

# The best pair of a budget may take this many times its usual bytes, in finer steps. More would
# have paid for a larger pair, unless the budget does not bind.
_MOST_STRETCH = 1.6
_TRAINING_KEYS = {*RANGED_KEYS, "aggregator", "weight-average", "codec", "downlink-codec"}
_TRAINING_KEYS = _TRAINING_KEYS - {"num-server-rounds"} | {"momentum", "schedule"}


def plan_counts(setup: Setup, log: Log) -> Plan | SafePlan:
    """Its points' `settings` have the planned keys alone."""
    settings, traits = setup.settings, traits_of(setup)
    outlook = what_all_would_reach(setup, traits) if settings.megabytes else ""
    try:
        plan = _plan(setup, traits, log)
    except SettingError as error:
        key, value, problem, example = error.args
        if key not in ("budget-mb", "pace-mb") or not outlook:
            raise
        raise SettingError(key, value, f"{problem}. {outlook.rstrip('.')}", example) from None
    additions = {
        "warnings": (*plan.warnings, *traffic_warnings(setup, DEFAULTS)),
        "notes": (*plan.notes, outlook) if outlook else plan.notes,
    }
    chosen = plan.chosen
    plan = plan.with_points(lambda point: _with_settings(setup, point, point == chosen))
    return plan.model_copy(update=additions)


def _plan(setup: Setup, traits: Traits, log: Log) -> Plan | SafePlan:
    settings, federation = setup.settings, setup.federation
    is_lazy = federation.data is not None and federation.data.dataset.is_lazy
    # What the regressors, the pilot and the complexity scores are not for.
    other_kind = beyond_evidence(settings, federation.schema, is_lazy)
    if settings.surrogate or settings.regressor:
        if other_kind:
            return safe_plan(setup, other_kind)
        surrogate = _regressors(settings)
    elif is_predictable(setup, traits):
        surrogate = network_surrogate(setup, traits)
    else:
        return safe_plan(setup, novelty_of(setup, traits) or other_kind)
    try:
        question, notes = question_of(setup, traits, surrogate.points, not other_kind), []
    except SettingError:
        if not other_kind:
            raise
        # Such a job may end early, where its budget cannot pay for all its rounds.
        return safe_plan(setup, f"so small a run with {other_kind}")
    is_piloted = settings.pilot and not other_kind
    if settings.pilot and other_kind:
        notes.append(f"No pilot runs, as none can calibrate a plan for {other_kind}.")
    # Smaller pools were measured closely only for classifiers whose samples are dealt at random.
    may_shrink = not other_kind and (federation.iid or not (surrogate.points or traits.is_natural))
    may_shrink = may_shrink and not are_classes_apart(setup)
    if not (may_shrink or question.n_ac or settings.megabytes or is_piloted):
        question = replace(question, n_ac=question.partitions)
        notes.append("Every client is enrolled. Set n-ac or budget-mb for a smaller pool.")
    pilot, doubts = None, []
    if is_piloted:
        refuse_unmet(PILOT_NEEDS, settings, federation)
        pilot = train_pilot(settings, federation, question, log)
        surrogate = calibrated(surrogate, question, pilot.observations)
        doubts = pilot_warnings(question, pilot.observations)
    plan = make_plan(question, surrogate)
    additions = {"warnings": (*plan.warnings, *doubts), "notes": (*notes, *plan.notes)}
    return plan.model_copy(update=additions | {"pilot": pilot})


def network_surrogate(setup: Setup, traits: Traits) -> Surrogate:
    # The plain runs are nearly all of classifiers whose samples were dealt out.
    is_plain = traits.classes and not traits.is_natural
    is_plain = is_plain and not setup.settings.changed().keys() & _TRAINING_KEYS
    path, network = setup.path, shipped_network("plain" if is_plain else "general")
    values = design_values(setup.settings.as_config(), traits)
    for way, nbytes in (("down", path.usual_download_nbytes), ("up", path.usual_nbytes)):
        values[f"{way}_bits"] = 8 * (nbytes - 4 * path.buffers) / path.parameters
    return counts_surrogate(network, traits, values, outside_of(setup, traits, network, DEFAULTS))


def _regressors(settings: Settings) -> Surrogate:
    try:
        file = read_surrogate_file(expanded(settings.surrogate) if settings.surrogate else None)
    except FedmooError as error:
        if not settings.surrogate:
            raise
        problem = str(error).rstrip(".")
        raise SettingError("surrogate", settings.surrogate, problem, "surrogate.json") from error
    return fitted(file, settings.regressor or None)


def _with_settings(
    setup: Setup, point: PlanPoint | SafePoint, is_chosen: bool
) -> PlanPoint | SafePoint:
    """Under a budget, automatic steps are paced, so that the run completes its rounds."""
    settings, path = setup.settings, setup.path
    own: Config = {"n-ac": point.n_ac, "n-sc": point.n_sc}
    megabytes = point.megabytes
    is_steerable = path.steers_uploads or path.steers_downloads
    if settings.budget_mb and is_steerable and "pace-mb" not in settings.chosen_keys:
        if is_chosen and settings.goal == "best":
            megabytes = min(settings.budget_mb, round(_MOST_STRETCH * megabytes, 6))
        own["pace-mb"] = megabytes
        if "upload-share" not in settings.chosen_keys:
            down = receivers(point.n_ac, point.n_sc, settings.downlink) * path.usual_download_nbytes
            own["upload-share"] = float(f"{1 / (1 + down / (point.n_sc * path.usual_nbytes)):.3g}")
    return point.model_copy(update={"settings": own, "megabytes": megabytes})
