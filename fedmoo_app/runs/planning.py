"""From settings to (n_ac, n_sc)."""

from collections.abc import Iterator
from dataclasses import replace

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.locations import expanded
from fedmoo_app.base.log import Log
from fedmoo_app.records.plan import Counts, Plan, SafePlan
from fedmoo_app.records.settings import DEFAULTS, Settings
from fedmoo_app.runs.clashes import refuse_unmet
from fedmoo_app.runs.pilot import PILOT_NEEDS, train_pilot
from fedmoo_app.runs.plan_question import question_of
from fedmoo_app.runs.plan_text import plan_lines
from fedmoo_app.runs.safe_plan import beyond_evidence, safe_plan, step_warnings
from fedmoo_app.runs.setup import Setup
from fedmoo_app.strategies.selectors import selector_class
from fedmoo_app.surrogate.fitting import Surrogate, fitted, read_surrogate_file
from fedmoo_app.surrogate.pilot import calibrated, pilot_warnings
from fedmoo_app.surrogate.plan import make_plan
from fedmoo_app.surrogate.question import share_to_keep
from fedmoo_app.surrogate.regressors import check_names

_UNMEASURED = (
    *("momentum", "weight-decay", "clip-gradient", "schedule", "warmup-rounds"),
    *("local-steps", "augment", "weight-average"),
)


def choose_counts(setup: Setup, log: Log) -> Counts:
    settings = setup.settings
    _check_names(settings)
    n_ac, n_sc = settings.fixed_counts
    if n_ac and n_sc:
        unused = " There is nothing to plan, so no pilot runs." if settings.pilot else ""
        log(f"Counts: n_ac={n_ac} and n_sc={n_sc}, as set.{unused}")
        return Counts(n_ac=n_ac, n_sc=n_sc)
    if 1 in (n_ac, setup.admission.eligible.sum()):
        log("Counts: n_ac=1 and n_sc=1; one client leaves nothing to plan.")
        return Counts(n_ac=1, n_sc=1)
    plan = plan_counts(setup, log)
    for line in plan_lines(plan):
        log(line)
    return Counts(n_ac=plan.chosen.n_ac, n_sc=plan.chosen.n_sc, plan=plan)


def plan_counts(setup: Setup, log: Log) -> Plan | SafePlan:
    settings, federation = setup.settings, setup.federation
    _check_names(settings)
    is_lazy = federation.data is not None and federation.data.dataset.is_lazy
    if novelty := beyond_evidence(settings, federation.schema, is_lazy):
        return safe_plan(setup, novelty)
    if settings.pilot:
        refuse_unmet(PILOT_NEEDS, settings, federation)
    surrogate = _surrogate(settings)
    question = question_of(setup, surrogate.points)
    notes = []
    if settings.goal_is_in_doubt:
        notes.append(
            "plan-goal is listed at its default, which under a budget means best. To keep 99% at "
            'the least cost, write plan-goal="keep:0.990".'
        )
    if not (federation.iid or question.n_ac or settings.budget_mb or settings.pilot):
        question = replace(question, n_ac=question.partitions)
        ways = "n-ac, budget-mb or pilot" if federation.data else "n-ac or budget-mb"
        notes.append(
            "Every client is enrolled, because the design points are IID and these clients' data "
            f"may differ. Set {ways} for a smaller pool."
        )
    pilot, doubts = None, []
    if settings.pilot:
        pilot = train_pilot(settings, federation, question, log)
        surrogate = calibrated(surrogate, question, pilot.observations)
        doubts = pilot_warnings(question, pilot.observations)
    plan = make_plan(question, surrogate)
    additions = {
        "warnings": (*plan.warnings, *_warnings(setup), *doubts),
        "notes": (*notes, *plan.notes),
        "dataset": federation.name,
        "pilot": pilot,
    }
    return plan.model_copy(update=additions)


def _check_names(settings: Settings) -> None:
    share_to_keep(settings.plan_goal)
    if settings.regressor:
        check_names(settings.regressor)


def _surrogate(settings: Settings) -> Surrogate:
    try:
        file = read_surrogate_file(expanded(settings.surrogate) if settings.surrogate else None)
    except FedmooError as error:
        if not settings.surrogate:
            raise
        problem = str(error).rstrip(".")
        raise SettingError("surrogate", settings.surrogate, problem, "surrogate.json") from error
    return fitted(file, settings.regressor or None)


def _warnings(setup: Setup) -> Iterator[str]:
    selector, federation = setup.settings.selector, setup.federation
    if federation.data is None and not any(federation.site_complexities):
        yield "No site gave a complexity score, so the plan assumes the design points' median."
    config = setup.settings.as_config()
    if unusual := [f"{key}={config[key]}" for key in _UNMEASURED if config[key] != DEFAULTS[key]]:
        yield f"The plan takes no account of {', '.join(unusual)}."
    yield from step_warnings(setup)
    if not selector_class(selector).draws_plainly:
        yield (
            f"The plan counts n_sc updates a round. If selector={selector} probes clients "
            "or grows its cohort, the run costs more, and a budget ends it early."
        )
