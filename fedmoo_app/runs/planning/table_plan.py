"""When `model=auto` fits trees and a linear model, and the plan of a run that has either."""

import math

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import counted
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.privacy.graph import LEAST_SUM
from fedmoo_app.records.base import Config
from fedmoo_app.records.plan import Counts, SafePlan, SafePoint
from fedmoo_app.records.site_config import SiteConfig
from fedmoo_app.runs.clashes import (
    NETWORK_KEYS,
    OF_THE_PLANNER,
    has_validation_samples,
    needs_a_network,
)
from fedmoo_app.runs.planning.evidence import covering_pool_size
from fedmoo_app.runs.setup import Setup
from fedmoo_app.server.table_model import TableModel
from fedmoo_app.settings import DEFAULTS, Settings
from fedmoo_app.tabular import EITHER, LINEAR, TABLE_TASKS, TREES
from fedmoo_app.tabular.boosting import FULL_ROUNDS
from fedmoo_app.tabular.fitting import (
    LEAST_UNVALIDATED_ROWS,
    NEWTON_ROUNDS,
    newton_bytes,
    usual_bytes,
)
from fedmoo_app.tabular.rows import is_own_objective

# With these, `auto` is the network although `model=trees` would take them.
_FOR_NETWORKS_BY_DEFAULT = {"privacy", "init-from", "budget-spend", "budget-seconds", "selector"}
_LINEAR_ROUNDS = _PRIVATE_ROUNDS = 100
# Under a budget: a round's least payload, and what a client must be able to move to be worth it.
_LEAST_ROUND_BYTES, _LEAST_CLIENT_BYTES = 700, 12_000
_LEAST_ROUNDS, _FEW_CLIENTS = 4, 20
_CROWD, _ROUNDS_OF_CROWDS = 200, 120
_METHODS = {
    TREES: "Boosted trees are grown",
    LINEAR: "A linear model is fitted",
    EITHER: "Boosted trees and a linear model are fitted",
}


def may_take_tables(settings: Settings) -> bool:
    """Whether `model=auto` means trees or a linear model, if the data turn out to be a table."""
    chosen, changed = settings.chosen_keys, settings.changed()
    is_planned = settings.scope == "all" and settings.fixed_counts == (None, None)
    if "model" in chosen or not is_planned or settings.task not in TABLE_TASKS:
        return False
    # A key that is off asks nothing of the model.
    given = {key for key in chosen if key in changed or DEFAULTS[key]}
    if given & {*NETWORK_KEYS, *OF_THE_PLANNER, *_FOR_NETWORKS_BY_DEFAULT}:
        return False
    if settings.device == "cuda" or any(map(is_own_objective, settings.objectives.split("/"))):
        return False
    return not needs_a_network(settings)


def model_by_default(settings: Settings, federation: Federation) -> Config:
    """The key to set where `model=auto` does not mean the network."""
    if not settings.num_server_rounds:
        return {}
    is_table = federation.schema.input_kind == "table"
    if not (is_table and may_take_tables(settings)):
        return {}
    takes = has_validation_samples(settings, federation) or _is_small_table(settings, federation)
    return {"model": EITHER} if takes else {}


def _is_small_table(settings: Settings, federation: Federation) -> bool:
    """Whether it is too small to validate, and so gets the linear model. A client with fewer rows
    than `min-category-rows` sends no sums, but would train a network.
    """
    sizes, least = federation.roster.sizes, settings.min_category_rows
    if federation.data is None:
        least = max(least, SiteConfig.model_fields["min_category_rows"].default)
    is_small = sizes.sum() < LEAST_UNVALIDATED_ROWS and sizes.min() >= least
    return bool(is_small and settings.validation_fraction > 0)


def plan_table_run(setup: Setup) -> Counts:
    """All clients take part in every round, unless the budget is too small for so many."""
    settings, model = setup.settings, setup.model
    assert isinstance(model, TableModel)
    for key, value in settings.changed().items():
        if key in OF_THE_PLANNER:
            problem = f"does not go with model={settings.model}: it is for the plan of a network"
            raise SettingError(key, value, problem, DEFAULTS[key])
    eligible = int(setup.admission.eligible.sum())
    n_ac = settings.fixed_counts[0] or _affordable_clients(setup, model, eligible)
    n_sc = settings.fixed_counts[1] or n_ac
    own: Config = {"num-server-rounds": _rounds(setup, n_ac, n_sc), "downlink": "selected"}
    is_steered = settings.patience or settings.target_accuracy
    # The fit validates itself in every round, so other scores only draw the curves.
    own["eval-every"] = 5 if is_steered else 0 if setup.overheads.is_on else 25
    own = {key: value for key, value in own.items() if key not in settings.chosen_keys}
    rounds = int(own.get("num-server-rounds", settings.num_server_rounds))
    ending = (
        "until it has converged"
        if settings.model == LINEAR
        else "until the validation loss stops falling"
    )
    ending = (
        f"in {counted(rounds, 'round')}"
        if settings.privacy
        else f"{ending}, in at most {counted(rounds, 'round')}"
    )
    reason = f"{_METHODS[settings.model]} on the sums of {counted(n_sc, 'client')}, {ending}."
    reason += " The one that validates better is saved." * (settings.model == EITHER)
    warning = (
        f"The budget pays for only {n_ac:,} of the {eligible:,} clients, so the model learns "
        "nothing from the others."
    )
    note = "That cost is for all the rounds. A fit that stops early sends less."
    point = SafePoint(
        n_ac=n_ac,
        n_sc=n_sc,
        cost_percent=100 * n_sc / eligible,
        megabytes=round(_usual_total(setup, model, n_sc, rounds) / MEGABYTE, 6),
        settings=own,
        rounds=rounds,
        predicted_loss=None,
        predicted_accuracy=None,
    )
    plan = SafePlan(
        format=2,
        scope=settings.scope,
        chosen=point,
        reason=reason,
        warnings=(warning,) * (n_ac < eligible and not settings.fixed_counts[0]),
        notes=(note,) * (settings.model != LINEAR and not settings.privacy),
        dataset=setup.federation.name,
    )
    return Counts(n_ac=n_ac, n_sc=n_sc, plan=plan, settings=own | {"model": settings.model})


def _affordable_clients(setup: Setup, model: TableModel, eligible: int) -> int:
    """Up to a few clients, their rows are worth more than the bytes that they take."""
    settings = setup.settings
    if settings.model == LINEAR or setup.byte_limit == math.inf:
        return eligible
    each = _LEAST_CLIENT_BYTES * math.sqrt(model.features.outputs)
    each += 12 * setup.round_overhead(min(eligible, _FEW_CLIENTS))
    share = (setup.byte_limit - setup.overheads.opening) / each
    least = max(
        covering_pool_size(setup),
        int(setup.admission.required.sum()),
        settings.fixed_counts[1] or 1,
        LEAST_SUM * settings.secure_aggregation,
    )
    return min(eligible, max(least, int(share), min(_FEW_CLIENTS, int(3 * share))))


def _rounds(setup: Setup, n_ac: int, n_sc: int) -> int:
    """Under a budget, few enough that their overheads take at most half of it."""
    settings = setup.settings
    if settings.model == LINEAR:
        return _LINEAR_ROUNDS
    # A round takes time for each of its clients.
    most = max(_ROUNDS_OF_CROWDS, FULL_ROUNDS * min(1, math.sqrt(_CROWD / n_sc)))
    most = _PRIVATE_ROUNDS if settings.privacy else most
    each: float = _LEAST_ROUND_BYTES + 2 * setup.round_overhead(n_sc)
    if settings.privacy:
        each = _LEAST_ROUND_BYTES * setup.model.task.outputs + 1.1 * setup.round_overhead(n_sc)
    return int(max(_LEAST_ROUNDS, min(most, setup.allowance(n_ac, n_sc, 0).nbytes / each)))


def _usual_total(setup: Setup, model: TableModel, n_sc: int, rounds: int) -> float:
    settings, each = setup.settings, usual_bytes(model.features, rounds)
    if settings.model == LINEAR:
        each, rounds = min(newton_bytes(model.design), 10**9), min(rounds, NEWTON_ROUNDS)
    elif settings.privacy:
        each = 300 * rounds * model.features.outputs
    elif setup.byte_limit < math.inf:
        each = usual_bytes(model.features, rounds, is_budgeted=True)
    total = n_sc * (each + (rounds + 1) * setup.round_overhead(n_sc)) + setup.overheads.opening
    return min(total, setup.byte_limit)
