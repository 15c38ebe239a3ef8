"""The flower engine: one run through the real `flwr run`, from any directory."""

from pathlib import Path
from typing import Any

import torch

from fedmoo_app.backends.devices import choose_device
from fedmoo_app.base.locations import cache_in
from fedmoo_app.base.log import Log
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.flower.fingerprint import PACKAGE
from fedmoo_app.launch.cluster import cluster_address
from fedmoo_app.launch.resources import Resources, size_engine
from fedmoo_app.launch.staging import stage_app
from fedmoo_app.launch.stream import stream_run
from fedmoo_app.launch.superlink import private_superlink, scratch_folder
from fedmoo_app.records.plan import Counts
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.arrays import Arrays


def run_on_flower(
    settings: Settings, counts: Counts, log: Log, nodes: int = 0, arrays: Arrays | None = None
) -> dict[str, Any]:
    """`counts` are those of the prepared job, and the paths in `settings` are absolute."""
    resources = _resources(settings, counts.n_sc, nodes)
    with scratch_folder() as scratch, cache_in(scratch / "cache" if arrays else None):
        if arrays:
            settings = settings.replaced(dataset=str(arrays.save(scratch)))
        app = scratch / "app"
        stage_app(settings, app)
        gpu = f" and {resources.gpus_each:g} of a GPU" if resources.gpus_each else ""
        log(f"Starting Flower and Ray: {resources.cpus_each} CPU{gpu} a node.")
        with private_superlink(scratch, working_directory(app)) as superlink:
            arguments = ["--federation-config", resources.federation_config()]
            return stream_run(superlink, app, arguments, log, counts)


def working_directory(app: Path) -> Path:
    """The user's code may open relative paths. But Ray's workers import from their directory
    first, so it must not be a checkout.
    """
    return app if Path(PACKAGE.name).exists() else Path.cwd()


def _resources(settings: Settings, cohort: int, nodes: int) -> Resources:
    cluster = bool(cluster_address())
    if cluster:
        # This machine says nothing about the cluster's GPUs, so only `cuda` asks for them.
        gpus = int(settings.device == "cuda")
    else:
        gpus = torch.cuda.device_count() if choose_device(settings.device).type == "cuda" else 0
    return size_engine(
        cores=usable_cores(),
        gpus=gpus,
        threads=settings.threads,
        cohort=cohort,
        nodes=nodes,
        cluster=cluster,
    )
