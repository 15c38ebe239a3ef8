"""From settings to (n_ac, n_sc), and to whatever else is planned."""

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.log import Log
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import Counts, Plan, SafePlan
from fedmoo_app.records.settings import DEFAULTS, Settings
from fedmoo_app.runs.arrays import NAME as ARRAYS
from fedmoo_app.runs.guarded_plan import guarded_plan
from fedmoo_app.runs.plan_classes import checked_for_classes
from fedmoo_app.runs.plan_counts import plan_counts
from fedmoo_app.runs.plan_limits import traffic_warnings
from fedmoo_app.runs.plan_text import plan_lines
from fedmoo_app.runs.plan_whole import plan_whole_run
from fedmoo_app.runs.privacy_clashes import is_guarded
from fedmoo_app.runs.setup import Setup
from fedmoo_app.strategies.corrections import build_correction
from fedmoo_app.surrogate.question import share_to_keep
from fedmoo_app.surrogate.regressors import check_names

_FOR_COUNTS_ALONE = ("pilot", "surrogate", "regressor")
_FOR_WHOLE_RUNS = ("budget-spend", "budget-seconds")
# They make no part of the run that a point stands for.
_NOT_REPRODUCED = {"plan-scope", "plan-goal", "compute-limit", "output-dir", "resume"}
_NOT_REPRODUCED |= {*_FOR_COUNTS_ALONE}


def choose_counts(setup: Setup, log: Log) -> Counts:
    settings = setup.settings
    _check_keys(settings)
    n_ac, n_sc = settings.fixed_counts
    if settings.plan_scope == "counts" and n_ac and n_sc:
        unused = " There is nothing to plan, so no pilot runs." if settings.pilot else ""
        log(f"Counts: n_ac={n_ac} and n_sc={n_sc}, as set.{unused}")
        return Counts(n_ac=n_ac, n_sc=n_sc)
    if settings.plan_scope == "counts" and 1 in (n_ac, setup.admission.eligible.sum()):
        log("Counts: n_ac=1 and n_sc=1; one client leaves nothing to plan.")
        return Counts(n_ac=1, n_sc=1)
    counts = planned(setup, log)
    assert counts.plan is not None
    for line in plan_lines(counts.plan, counts.settings):
        log(line)
    return counts


def planned(setup: Setup, log: Log) -> Counts:
    settings = setup.settings
    _check_keys(settings)
    plan: Plan | SafePlan
    if is_guarded(settings):
        _refuse(
            settings,
            _FOR_WHOLE_RUNS,
            "is not planned for here; set n-ac and n-sc, with plan-scope=counts",
        )
        plan = guarded_plan(setup)
        own = _without_counts(plan.chosen.settings)
    elif settings.plan_scope == "all":
        plan = plan_whole_run(setup)
        own = plan.chosen.settings
    else:
        if settings.is_planned:
            _refuse(settings, _FOR_WHOLE_RUNS, "needs plan-scope=all, or both n-ac and n-sc")
        plan = plan_counts(setup, log)
        own = _without_counts(plan.chosen.settings)
    kept = settings.chosen_keys if settings.plan_scope == "all" else DEFAULTS
    plan = checked_for_classes(plan, setup, traffic_warnings(setup, kept))
    if settings.goal_is_in_doubt and isinstance(plan, Plan):
        doubt = (
            "plan-goal is listed at its default, which under a budget means best. To keep 99% at "
            'the least cost, write plan-goal="keep:0.990".'
        )
        plan = plan.model_copy(update={"notes": (doubt, *plan.notes)})
    plan = _reproducible(plan, settings).model_copy(update={"dataset": setup.federation.name})
    return Counts(n_ac=plan.chosen.n_ac, n_sc=plan.chosen.n_sc, plan=plan, settings=own)


def _reproducible(plan: Plan | SafePlan, settings: Settings) -> Plan | SafePlan:
    """Each point's settings get the user's own beside the planned ones."""
    config, chosen = settings.as_config(), settings.chosen_keys - _NOT_REPRODUCED
    own = {key: config[key] for key in config if key in chosen and config[key] != ""}
    if settings.dataset == ARRAYS:
        del own["dataset"]
    return plan.with_points(
        lambda point: point.model_copy(update={"settings": own | point.settings})
    )


def _check_keys(settings: Settings) -> None:
    share_to_keep(settings.plan_goal)
    if settings.regressor:
        check_names(settings.regressor)
    if settings.plan_scope == "all":
        _refuse(settings, _FOR_COUNTS_ALONE, "is for plan-scope=counts, and this plan's is all")
        if (correction := build_correction(settings.correction)) and correction.sends_mean:
            problem = "sends a mean whose bytes plan-scope=all cannot plan; set pace-mb yourself"
            raise SettingError("correction", settings.correction, problem, "feddyn:0.1")


def _refuse(settings: Settings, keys: tuple[str, ...], problem: str) -> None:
    for key, value in settings.changed().items():
        if key in keys:
            raise SettingError(key, value, problem, DEFAULTS[key])


def _without_counts(keys: Config) -> Config:
    return {key: value for key, value in keys.items() if not key.startswith("n-")}
