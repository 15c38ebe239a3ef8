"""`fedmoo run` as a function."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedmoo_app.base.errors import FedmooError, machine_limits_explained
from fedmoo_app.base.log import Log, print_now
from fedmoo_app.base.machine import collector_paused
from fedmoo_app.settings import Settings, parse_settings, run_config

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fedmoo_app.runs.arrays import Arrays
    from fedmoo_app.runs.job import Job
    from fedmoo_app.runs.planning.question import Engine

ENGINES = ("auto", "local", "flower")


def run(
    config: Mapping[str, object] | None = None,
    *,
    x: "ArrayLike | None" = None,
    y: "ArrayLike | None" = None,
    clients: "ArrayLike | None" = None,
    engine: str = "auto",
    nodes: int = 0,
    log: Log = print_now,
    **settings: object,
) -> dict[str, Any]:
    """Plan and train, fill a run folder, and return what its `summary.json` holds.

    `config` has run-config keys. Keywords override it, with underscores for hyphens and `lambda_`
    for lambda. `x` and `y` stand in for `dataset`, and `clients` names each sample's client.
    The engine "auto" is the local one, unless there is a Ray cluster or several GPUs, or `nodes`
    is given. `nodes` is the flower engine's number of nodes; 0 fits it to the machine.
    Raises `FedmooError` on bad settings or a failed run.
    """
    if engine not in ENGINES:
        raise FedmooError(f"engine={engine!r} is not one of {', '.join(ENGINES)}.")
    if nodes < 0 or (nodes and engine == "local"):
        raise FedmooError(f"nodes={nodes}: only the flower engine has nodes, 1 or more.")
    given = run_config(config, settings)
    parsed = parse_settings(given)
    # These imports are slow, so they come after a misspelt key has been reported.
    from fedmoo_app.launch.engine import calls_for_flower, run_on_flower
    from fedmoo_app.launch.progress_bar import with_bar
    from fedmoo_app.runs.arrays import Arrays
    from fedmoo_app.runs.paths import refuse_sites, with_absolute_paths

    refuse_sites(parsed)
    with machine_limits_explained(), with_bar(log) as log:
        arrays = Arrays.given(x, y, clients, given)
        parsed = with_absolute_paths(arrays.adjusted(parsed) if arrays else parsed, not arrays)
        if engine == "local" or (engine == "auto" and not (nodes or calls_for_flower(parsed))):
            return _run_here(parsed, arrays, log)
        return run_on_flower(
            parsed, lambda: _prepared(parsed, arrays, log, "flower").counts, log, nodes, arrays
        )


def _prepared(settings: Settings, arrays: "Arrays | None", log: Log, engine: "Engine") -> "Job":
    with collector_paused():
        from fedmoo_app.backends.devices import torch_threads
        from fedmoo_app.runs.job import prepare

    with torch_threads(settings.threads):
        return prepare(
            settings, log, arrays.federation(settings) if arrays else None, engine=engine
        )


def _run_here(settings: Settings, arrays: "Arrays | None", log: Log) -> dict[str, Any]:
    job = _prepared(settings, arrays, log, "local")
    from fedmoo_app.backends.devices import torch_threads
    from fedmoo_app.runs.execute import execute
    from fedmoo_app.runs.local import local_transport

    with (
        torch_threads(settings.threads),
        local_transport(job.settings, job.federation) as transport,
    ):
        log(f"Backend: {transport.host.description}.")
        return execute(job, transport, log).plain()
