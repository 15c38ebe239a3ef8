"""A plan without a run: `fedmoo plan` and `fedmoo_app.plan`."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from numpy.typing import ArrayLike

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.dataset import Dataset, make_dataset
from fedmoo_app.data.federation import simulate
from fedmoo_app.records.settings import Settings, check_counts, parse_settings
from fedmoo_app.runs.planning import plan_counts
from fedmoo_app.runs.progress import Log, silent
from fedmoo_app.server.held_out import held_out_loss
from fedmoo_app.server.model import Judge
from fedmoo_app.server.server import Coordinator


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
    given = {**(config or {}), **{k.rstrip("_").replace("_", "-"): v for k, v in settings.items()}}
    parsed = parse_settings(
        {key: fspath(v) if isinstance(v, PathLike) else v for key, v in given.items()}
    )
    if x is None and y is None:
        return plan_settings(parsed, silent)
    if x is None or y is None or "dataset" in given:
        raise FedmooError("Give either both x and y, or dataset.")
    return plan_settings(parsed, silent, make_dataset("arrays", x, y))


def plan_settings(settings: Settings, log: Log, dataset: Dataset | None = None) -> dict[str, Any]:
    if settings.sites:
        problem = "real sites are planned for when their run starts; this plans a simulation"
        raise SettingError("sites", settings.sites, problem, "")
    with torch_threads(settings.threads):
        federation = simulate(settings, dataset)
        check_counts(settings, len(federation.roster))
        judge = Judge(settings, federation)
        plan = plan_counts(settings, federation, judge, log)
        # Setting the run up refuses whatever it could not start with.
        counts = plan["chosen"]["n_ac"], plan["chosen"]["n_sc"]
        held_out = held_out_loss(settings, federation.holding)
        Coordinator(settings, federation.roster, judge, *counts, held_out)
        return plan
