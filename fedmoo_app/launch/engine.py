"""The flower engine: one run through the real `flwr run`, from any directory."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmoo_app.base.locations import cache_in
from fedmoo_app.base.log import Log
from fedmoo_app.base.machine import has_gpu_driver, usable_cores
from fedmoo_app.base.text import counted
from fedmoo_app.flower.fingerprint import PACKAGE
from fedmoo_app.launch.isolation import cluster_address
from fedmoo_app.launch.resources import Resources, size_engine
from fedmoo_app.launch.staging import stage_app
from fedmoo_app.launch.stream import stream_run
from fedmoo_app.launch.superlink import scratch_folder, starting_superlink
from fedmoo_app.records.plan import Counts
from fedmoo_app.settings import Settings, all_keys

if TYPE_CHECKING:
    from fedmoo_app.runs.arrays import Arrays


def run_on_flower(
    settings: Settings,
    prepare: Callable[[], Counts],
    log: Log,
    nodes: int = 0,
    arrays: "Arrays | None" = None,
) -> dict[str, Any]:
    """The paths in `settings` must be absolute. Flower starts while `prepare` runs."""
    resources = _resources(settings, nodes)

    def prepare_and_announce() -> Counts:
        counts = prepare()
        gpu = f" and {resources.gpus_each:g} of a GPU" if resources.gpus_each else ""
        log(f"Starting Flower and Ray: {counted(resources.cpus_each, 'CPU')}{gpu} per node.")
        return counts

    with scratch_folder() as scratch, cache_in(scratch / "cache" if arrays else None):
        if arrays:
            settings = settings.replaced(dataset=str(arrays.save(scratch)))
        app, link = scratch / "app", _link_to_package(scratch)
        stage_app(settings, app, is_local=bool(link), most_workers=resources.nodes)
        with starting_superlink(scratch, working_directory(app), variables=link) as superlink:
            arguments = ["--federation-config", resources.federation_config()]
            return stream_run(superlink, app, arguments, log, prepare_and_announce)


def _link_to_package(scratch: Path) -> dict[str, str]:
    """Return the variable by which Ray's workers find this package, if they are on this machine.

    A copy in the bundle would have to be compiled again in every run.
    """
    if cluster_address() or os.name != "posix":
        return {}
    (folder := scratch / "path").mkdir()
    (folder / PACKAGE.name).symlink_to(PACKAGE)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def working_directory(app: Path) -> Path:
    """Return the caller's directory, since the user's code may open relative paths.

    A checkout is the exception, because Ray's workers would import fedmoo from it.
    """
    return app if Path(PACKAGE.name).exists() else Path.cwd()


def calls_for_flower(settings: Settings) -> bool:
    """Whether Ray would reach machines or GPUs that the local engine cannot."""
    config = settings.as_config()
    # No other process can import what the calling script or notebook defines.
    if any(key.names_code and "__main__:" in str(config[n]) for n, key in all_keys().items()):
        return False
    return bool(cluster_address()) or (settings.n_sc != 1 and _gpus_here(settings) > 1)


def _gpus_here(settings: Settings) -> int:
    if settings.device == "cpu" or not ("torch" in sys.modules or has_gpu_driver()):
        return 0
    import torch

    from fedmoo_app.backends.devices import choose_device

    return torch.cuda.device_count() if choose_device(settings.device).type == "cuda" else 0


def _resources(settings: Settings, nodes: int) -> Resources:
    cluster = bool(cluster_address())
    # This machine says nothing about a cluster's GPUs, so only `cuda` asks for them.
    gpus = int(settings.device == "cuda") if cluster else _gpus_here(settings)
    n_ac, n_sc = settings.fixed_counts
    cohort = n_sc or n_ac or settings.num_partitions
    return size_engine(
        cores=usable_cores(),
        gpus=gpus,
        threads=settings.threads,
        cohort=cohort,
        nodes=nodes,
        cluster=cluster,
    )
