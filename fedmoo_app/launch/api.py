"""`fedmoo run` as a function."""

from collections.abc import Mapping
from typing import Any

from fedmoo_app.base.errors import FedmooError, machine_limits_explained
from fedmoo_app.base.log import Log, print_now
from fedmoo_app.records.settings import parse_settings, run_config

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
    parsed = parse_settings(run_config(config, settings))
    # Only now, so that a misspelt key does not wait for torch.
    from fedmoo_app.backends.devices import torch_threads
    from fedmoo_app.launch.engine import run_on_flower
    from fedmoo_app.runs.clashes import refuse_sites
    from fedmoo_app.runs.execute import execute
    from fedmoo_app.runs.job import prepare
    from fedmoo_app.runs.local import local_transport
    from fedmoo_app.runs.paths import with_absolute_paths

    refuse_sites(parsed)
    with machine_limits_explained(), torch_threads(parsed.threads):
        parsed = with_absolute_paths(parsed)
        if engine == "flower":
            # The job's data and model are let go of, since the ServerApp has its own.
            return run_on_flower(parsed, prepare(parsed, log).counts, log, nodes)
        job = prepare(parsed, log)
        with local_transport(parsed, job.federation) as transport:
            return execute(job, transport, log).plain()
