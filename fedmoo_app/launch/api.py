"""`fedmoo run` as a function."""

import os
from collections.abc import Mapping
from typing import Any

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.settings import parse_settings
from fedmoo_app.runs.progress import Log, print_now

ENGINES = ("local", "flower")


def run(
    config: Mapping[str, object] | None = None,
    *,
    engine: str = "local",
    nodes: int = 0,
    log: Log = print_now,
    **settings: object,
) -> dict[str, Any]:
    """Plan and train, fill a run folder, and return what its `summary.json` holds.

    `config` has run-config keys. Keywords override it, with underscores for hyphens and `lambda_`
    for lambda. `nodes` is the flower engine's number of nodes; 0 fits it to the machine.
    Raises `FedmooError` on bad settings or a failed run.
    """
    if engine not in ENGINES:
        raise FedmooError(f"engine={engine!r} is not one of {', '.join(ENGINES)}.")
    if nodes < 0 or (nodes and engine != "flower"):
        raise FedmooError(f"nodes={nodes}: only the flower engine has nodes, 1 or more.")
    keywords = {name.rstrip("_").replace("_", "-"): value for name, value in settings.items()}
    parsed = parse_settings(
        {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in {**(config or {}), **keywords}.items()
        }
    )
    # Only now, so that a misspelt key does not wait for torch.
    from fedmoo_app.data.sites import refuse_sites
    from fedmoo_app.launch.engine import run_on_flower
    from fedmoo_app.runs.job import run_locally
    from fedmoo_app.runs.paths import with_absolute_paths

    refuse_sites(parsed)
    parsed = with_absolute_paths(parsed)
    return run_locally(parsed, log) if engine == "local" else run_on_flower(parsed, log, nodes)
