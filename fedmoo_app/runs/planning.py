"""From settings to (n_ac, n_sc)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.federation import Federation
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.pilot import PLAIN_SELECTORS, check_pilot, train_pilot
from fedmoo_app.runs.plan_question import question_of
from fedmoo_app.runs.plan_text import plan_lines
from fedmoo_app.runs.progress import Log
from fedmoo_app.server.model import Judge
from fedmoo_app.strategies.selectors.enrolment import Admission
from fedmoo_app.surrogate.fitting import Surrogate, read_surrogate_file
from fedmoo_app.surrogate.pilot import calibrated, pilot_warnings
from fedmoo_app.surrogate.plan import make_plan
from fedmoo_app.surrogate.question import share_to_keep
from fedmoo_app.surrogate.regressors import check_names


@dataclass(frozen=True)
class Counts:
    n_ac: int
    n_sc: int
    plan: dict[str, Any] | None = None


def choose_counts(settings: Settings, federation: Federation, judge: Judge, log: Log) -> Counts:
    _check_names(settings)
    if settings.n_ac != "auto" and settings.n_sc != "auto":
        unused = " There is nothing to plan, so no pilot runs." if settings.pilot else ""
        log(f"Counts: n_ac={settings.n_ac} and n_sc={settings.n_sc}, as set.{unused}")
        return Counts(settings.n_ac, settings.n_sc)
    largest_pool = Admission.of(settings, federation.roster).eligible.sum()
    if 1 in (settings.n_ac, largest_pool) and settings.n_sc in ("auto", 1):
        log("Counts: n_ac=1 and n_sc=1; one client leaves nothing to plan.")
        return Counts(1, 1)
    plan = plan_counts(settings, federation, judge, log)
    for line in plan_lines(plan):
        log(line)
    return Counts(plan["chosen"]["n_ac"], plan["chosen"]["n_sc"], plan)


def plan_counts(
    settings: Settings, federation: Federation, judge: Judge, log: Log
) -> dict[str, Any]:
    """The plan as plain data, with what it was made from."""
    _check_names(settings)
    if settings.pilot:
        check_pilot(settings, federation)
    surrogate = _surrogate(settings)
    question = question_of(settings, federation, judge, surrogate.points)
    notes = []
    unlike_clients = federation.holding is None or settings.partition != "iid"
    if unlike_clients and not (question.n_ac or settings.budget_mb or settings.pilot):
        question = replace(question, n_ac=question.partitions)
        ways = "n-ac, budget-mb or pilot" if federation.holding else "n-ac or budget-mb"
        notes.append(
            "Every client is enrolled, because the design points are IID and these clients' data "
            f"may differ. Set {ways} for a smaller pool."
        )
    pilot, doubts = None, []
    if settings.pilot:
        observations, pilot = train_pilot(settings, federation, question, log)
        surrogate = calibrated(surrogate, question, observations)
        doubts = pilot_warnings(question, observations)
    plan = make_plan(question, surrogate).to_json()
    plan["warnings"] = [*plan["warnings"], *_warnings(settings, federation), *doubts]
    plan["notes"] = [*notes, *plan["notes"]]
    return {**plan, "dataset": federation.name, "pilot": pilot}


def _check_names(settings: Settings) -> None:
    share_to_keep(settings.plan_goal)
    if settings.regressor:
        check_names(settings.regressor)


def _surrogate(settings: Settings) -> Surrogate:
    try:
        file = read_surrogate_file(Path(settings.surrogate) if settings.surrogate else None)
    except FedmooError as error:
        if not settings.surrogate:
            raise
        problem = str(error).rstrip(".")
        raise SettingError("surrogate", settings.surrogate, problem, "surrogate.json") from error
    return file.surrogate(settings.regressor or None)


def _warnings(settings: Settings, federation: Federation) -> Iterator[str]:
    if federation.holding is None and not any(federation.site_complexities):
        yield "No site gave a complexity score, so the plan assumes the design points' median."
    if settings.selector not in PLAIN_SELECTORS:
        yield (
            f"The plan counts n_sc updates a round. If selector={settings.selector} probes clients "
            "or grows its cohort, the run costs more, and a budget ends it early."
        )
