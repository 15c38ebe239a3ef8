"""A plan without a run: `fedmoo plan` and `fedmoo_app.plan`."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.errors import FedmooError, SettingError, machine_limits_explained
from fedmoo_app.base.log import Log, silent
from fedmoo_app.data.dataset import Dataset, make_dataset
from fedmoo_app.data.federation import simulate
from fedmoo_app.records.plan import Plan
from fedmoo_app.records.settings import Settings, parse_settings, run_config
from fedmoo_app.runs.planning import plan_counts
from fedmoo_app.runs.setup import data_settings, set_up


def plan(
    config: Mapping[str, object] | None = None,
    *,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    **settings: object,
) -> dict[str, Any]:
    """What `fedmoo plan --json` prints, for run config and, if given, your own arrays.

    Keywords are run-config keys with underscores: `plan(num_partitions=80, lambda_=0.2)`.
    As in a run on a file without a test split, a fifth of `x` and `y` is held out.
    """
    given = run_config(config, settings)
    parsed = parse_settings(given)
    with machine_limits_explained():
        if x is None and y is None:
            return plan_settings(parsed, silent).plain()
        if x is None or y is None or "dataset" in given:
            raise FedmooError("Give either both x and y, or dataset.")
        return plan_settings(parsed, silent, make_dataset("arrays", x, y)).plain()


def plan_settings(settings: Settings, log: Log, dataset: Dataset | None = None) -> Plan:
    if settings.sites:
        problem = "real sites are planned for when their run starts; this plans a simulation"
        raise SettingError("sites", settings.sites, problem, "")
    with torch_threads(settings.threads):
        setup = set_up(settings, simulate(data_settings(settings), dataset))
        plan = plan_counts(setup, log)
        # Building the server refuses whatever the run could not start with.
        setup.server(plan.chosen.n_ac, plan.chosen.n_sc)
        return plan
