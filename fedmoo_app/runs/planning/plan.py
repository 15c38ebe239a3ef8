"""Plan a run from its settings, before it trains or for `fedmoo plan` and `fedmoo_app.plan`."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.cost import receivers
from fedmoo_app.base.errors import SettingError, machine_limits_explained
from fedmoo_app.base.log import Log
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import Counts, Plan, PlanPoint, SafePlan, SafePoint, Scope
from fedmoo_app.records.traits import Traits
from fedmoo_app.runs.arrays import NAME as ARRAYS
from fedmoo_app.runs.arrays import Arrays
from fedmoo_app.runs.clashes import is_guarded
from fedmoo_app.runs.inherited_keys import with_inherited_keys
from fedmoo_app.runs.planning.evidence import (
    covering_pool_size,
    is_predictable,
    novelty_of,
    traffic_warnings,
)
from fedmoo_app.runs.planning.predictors import approach_for
from fedmoo_app.runs.planning.question import Engine, question_of
from fedmoo_app.runs.planning.table_plan import model_by_default, plan_table_run
from fedmoo_app.runs.planning.text import plan_lines
from fedmoo_app.runs.planning.traits import traits_of
from fedmoo_app.runs.setup import Setup, set_up
from fedmoo_app.settings import DEFAULTS, Settings, parse_settings, run_config
from fedmoo_app.strategies.selectors.class_cover import missing_classes
from fedmoo_app.surrogate import keys
from fedmoo_app.surrogate.paper.regressors import check_names
from fedmoo_app.surrogate.planner import described, make_plan, without_predictions
from fedmoo_app.surrogate.rules import no_evidence
from fedmoo_app.surrogate.search.goals import share_to_keep
from fedmoo_app.tabular import TABLE_MODELS

# Under a budget, the best pair may spend this multiple of its usual bytes on finer steps. Any more
# would have paid for a larger pair, unless the budget is no limit.
_MOST_STRETCH = 1.6
_OF_THE_NETWORK = (
    "This plan is for the network, model=cnn, and holds only for a run that sets it. Otherwise a "
    "run fits boosted trees and a linear model to this table; set model=trees-or-linear for that "
    "plan."
)


def plan(
    config: Mapping[str, object] | None = None,
    *,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    clients: ArrayLike | None = None,
    **settings: object,
) -> dict[str, Any]:
    """What `fedmoo plan --json` prints, for run config and, if given, your own arrays.

    Keywords are run-config keys with underscores: `plan(num_partitions=80, lambda_=0.2)`.
    As in a run on a file without a test split, a fifth of `x` and `y` is held out.
    `clients` names each sample's client.
    """
    given = run_config(config, settings)
    parsed = parse_settings(given)
    with machine_limits_explained():
        arrays = Arrays.given(x, y, clients, given)
        return plan_settings(arrays.adjusted(parsed) if arrays else parsed, arrays).plain()


def plan_settings(settings: Settings, arrays: Arrays | None = None) -> Plan | SafePlan:
    if settings.sites:
        problem = "a run on real sites is planned when it starts, and this plans only simulations"
        raise SettingError("sites", settings.sites, problem, "")
    if not settings.num_server_rounds:
        raise SettingError("num-server-rounds", 0, "leaves nothing to plan", 100)
    settings = with_inherited_keys(settings)
    with torch_threads(settings.threads):
        setup = set_up(settings, arrays.federation(settings) if arrays else None)
        _check_keys(setup)
        found, counts = _planned(setup, "local")
        # Building the server refuses whatever the run could not start with.
        setup.planned(setup.settings.updated(counts.settings)).server(counts.n_ac, counts.n_sc)
        data = setup.federation.data
        guesses = [f"The inputs are {data.dataset.guess}."] if data and data.dataset.guess else []
        if model_by_default(settings, setup.federation):
            # Programs read a plan's predictions, and only a network's plan has them.
            found = _reproducible(found, settings.updated({"model": settings.model}))
            found = found.model_copy(update={"reason": f"{_OF_THE_NETWORK} {found.reason}"})
        return found.model_copy(update={"notes": (*found.notes, *guesses)})


def choose_counts(setup: Setup, log: Log, engine: Engine = "local") -> Counts:
    """Return the counts that a run trains with, and any other keys that its plan sets."""
    settings = setup.settings
    _check_keys(setup)
    if not settings.num_server_rounds:
        everyone = int(setup.admission.eligible.sum())
        return Counts(n_ac=everyone, n_sc=everyone)
    n_ac, n_sc = settings.fixed_counts
    is_of_counts = settings.scope == "counts" and settings.model not in TABLE_MODELS
    if is_of_counts and n_ac and n_sc:
        log(f"Counts: n-ac={n_ac} and n-sc={n_sc}, as set.")
        return Counts(n_ac=n_ac, n_sc=n_sc)
    if is_of_counts and 1 in (n_ac, setup.admission.eligible.sum()):
        log("Counts: n-ac=1 and n-sc=1, because one client leaves nothing to plan.")
        return Counts(n_ac=1, n_sc=1)
    found, counts = _planned(setup, engine)
    for line in plan_lines(found, counts.settings):
        log(line)
    return counts


def plan_job(
    setup: Setup, traits: Traits, scope: Scope, engine: Engine = "local"
) -> Plan | SafePlan:
    """The `settings` of its points have only the planned keys."""
    question, predictor, notes = approach_for(setup, question_of(setup, traits, scope, engine))
    found = make_plan(question, predictor)
    if isinstance(found, SafePlan):
        return found
    if scope == "counts":
        return found.model_copy(update={"notes": (*notes, *found.notes)})
    if is_predictable(setup, traits):
        return found
    # The search has planned for the task that stands in for one that cannot be probed.
    reason = f"{described(found.chosen)} is a cautious choice for a task of middling difficulty."
    warning = no_evidence(novelty_of(setup, traits) or "these samples")
    return without_predictions(found, reason, [warning], ())


def _planned(setup: Setup, engine: Engine) -> tuple[Plan | SafePlan, Counts]:
    settings = setup.settings
    if settings.model in TABLE_MODELS:
        counts = plan_table_run(setup)
        assert counts.plan is not None
        found = _reproducible(counts.plan, settings)
        return found, counts.model_copy(update={"plan": found})
    _check_limits(settings)
    traits = traits_of(setup)
    if settings.scope == "all" or is_guarded(settings):
        found = plan_job(setup, traits, settings.scope, engine)
    else:
        found = _plan_counts(setup, traits)
    chosen = found.chosen
    found = _checked_for_classes(found, setup)
    on_traffic = () if is_guarded(settings) else traffic_warnings(setup)
    found = _reproducible(found, settings).model_copy(
        update={"warnings": (*found.warnings, *on_traffic), "dataset": setup.federation.name}
    )
    own = dict(chosen.settings)
    if settings.scope == "counts" or is_guarded(settings):
        own = {key: value for key, value in own.items() if key not in keys.COUNTS}
    else:
        # With its counts set, the run's config would otherwise read as a plan of the counts.
        own["plan-scope"] = "all"
        # Left to `auto`, a run from the stored config might take up what this plan declined.
        own = dict.fromkeys(sorted({"keep-best", "pilot"} - settings.chosen_keys), False) | own
    return found, Counts(n_ac=chosen.n_ac, n_sc=chosen.n_sc, plan=found, settings=own)


def _plan_counts(setup: Setup, traits: Traits) -> Plan | SafePlan:
    """Under a budget, the plan or its refusal also says what a plan of the whole run would do."""
    outlook = _whole_run_outlook(setup, traits) if setup.settings.megabytes else ""
    try:
        found = plan_job(setup, traits, "counts")
    except SettingError as error:
        key, value, problem, example = error.args
        if key not in ("budget-mb", "pace-mb") or not outlook:
            raise
        raise SettingError(key, value, f"{problem}. {outlook.rstrip('.')}", example) from None
    chosen = found.chosen
    found = found.with_points(lambda point: _paced(setup, point, point == chosen))
    return found.model_copy(update={"notes": (*found.notes, outlook)}) if outlook else found


def _whole_run_outlook(setup: Setup, traits: Traits) -> str:
    try:
        found = plan_job(setup, traits, "all")
    except SettingError:
        return ""
    chosen = found.chosen
    if isinstance(found, SafePlan) or chosen.n_ac < covering_pool_size(setup):
        outcome = f"would train by {described(chosen).lower()},"
    else:
        outcome = f"is predicted to reach {found.metric} {chosen.predicted_accuracy:.3f}"
    return f"With plan-scope=all, a run {outcome} in {chosen.megabytes:,.3g} MB."


def _paced(setup: Setup, point: PlanPoint | SafePoint, is_chosen: bool) -> PlanPoint | SafePoint:
    """Under a budget, pace the lattice's automatic steps so that the run has all its rounds."""
    settings, path = setup.settings, setup.path
    is_steerable = path.steers_uploads or path.steers_downloads
    if not (settings.budget_mb and is_steerable) or "pace-mb" in settings.chosen_keys:
        return point
    megabytes = point.megabytes
    if is_chosen and settings.goal == "best":
        megabytes = min(settings.budget_mb, round(_MOST_STRETCH * megabytes, 6))
    own: Config = {**point.settings, "pace-mb": megabytes}
    if "upload-share" not in settings.chosen_keys:
        down = receivers(point.n_ac, point.n_sc, settings.downlink) * path.usual_download_nbytes
        own["upload-share"] = float(f"{1 / (1 + down / (point.n_sc * path.usual_nbytes)):.3g}")
    return point.model_copy(update={"settings": own, "megabytes": megabytes})


def _checked_for_classes(found: Plan | SafePlan, setup: Setup) -> Plan | SafePlan:
    """No measured run lacks a class, so a plan whose pool does predicts no score."""
    settings, chosen, needed = setup.settings, found.chosen, covering_pool_size(setup)
    if chosen.n_ac >= needed:
        return found
    server = setup.planned(settings.updated(chosen.settings)).server(chosen.n_ac, chosen.n_sc)
    if not len(missing_classes(server.enrolment.holds, setup.admission, server.selector.pool)):
        return found
    limit = f"n-ac={chosen.n_ac}" if settings.fixed_counts[0] else "The budget"
    warning = (
        f"{limit} leaves the pool without some classes, so the plan predicts no score. A pool of "
        f"{needed:,} clients would hold them all."
    )
    if isinstance(found, SafePlan):
        return found.model_copy(update={"warnings": (warning, *found.warnings)})
    reason = f"{described(chosen)} is within the limits that you set."
    return without_predictions(found, reason, [warning], found.notes)


def _reproducible(found: Plan | SafePlan, settings: Settings) -> Plan | SafePlan:
    """Add the user's own keys to the planned keys of each point."""
    config, chosen = settings.as_config(), settings.chosen_keys - keys.NOT_REPRODUCED
    own = {key: config[key] for key in config if key in chosen and config[key] != ""}
    if settings.dataset == ARRAYS:
        del own["dataset"]
    return found.with_points(
        lambda point: point.model_copy(update={"settings": own | point.settings})
    )


def _check_keys(setup: Setup) -> None:
    settings = setup.settings
    share_to_keep(settings.plan_goal)
    if settings.regressor:
        check_names(settings.regressor)
    if settings.scope == "all":
        _refuse(settings, keys.ONLY_FOR_COUNTS, "is for plan-scope=counts, but plan-scope is all")


def _check_limits(settings: Settings) -> None:
    if is_guarded(settings):
        problem = (
            "cannot be planned for with privacy, secure aggregation or a defence; set n-ac and "
            "n-sc, with plan-scope=counts"
        )
        _refuse(settings, keys.ONLY_FOR_WHOLE_RUNS, problem)
    elif settings.scope == "counts" and settings.is_planned:
        _refuse(settings, keys.ONLY_FOR_WHOLE_RUNS, "needs plan-scope=all, or both n-ac and n-sc")


def _refuse(settings: Settings, refused: tuple[str, ...], problem: str) -> None:
    for key, value in settings.changed().items():
        if key in refused:
            raise SettingError(key, value, problem, DEFAULTS[key])
