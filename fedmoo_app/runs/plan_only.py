"""A plan without a run: `fedmoo plan` and `fedmoo_app.plan`."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.errors import SettingError, machine_limits_explained
from fedmoo_app.base.log import Log, silent
from fedmoo_app.records.plan import Plan, SafePlan
from fedmoo_app.runs.arrays import Arrays
from fedmoo_app.runs.planning import planned
from fedmoo_app.runs.setup import set_up
from fedmoo_app.settings import Settings, parse_settings, run_config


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
        return plan_settings(arrays.adjusted(parsed) if arrays else parsed, silent, arrays).plain()


def plan_settings(settings: Settings, log: Log, arrays: Arrays | None = None) -> Plan | SafePlan:
    if settings.sites:
        problem = "real sites are planned for when their run starts; this plans a simulation"
        raise SettingError("sites", settings.sites, problem, "")
    with torch_threads(settings.threads):
        setup = set_up(settings, arrays.federation(settings) if arrays else None)
        counts = planned(setup, log)
        # Building the server refuses whatever the run could not start with.
        setup.planned(settings.updated(counts.settings)).server(counts.n_ac, counts.n_sc)
        plan = counts.plan
        assert plan is not None
        data = setup.federation.data
        guesses = [f"The inputs are {data.dataset.guess}."] if data and data.dataset.guess else []
        return plan.model_copy(update={"notes": (*plan.notes, *guesses)})
