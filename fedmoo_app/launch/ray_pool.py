"""Trains a sweep's points in parallel with Ray, on this machine or the cluster at RAY_ADDRESS."""

import contextlib
import logging
import os
import sys
import tempfile
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from fedmoo_app.base.errors import FedmooError, machine_limits_explained
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.launch.isolation import (
    cluster_address,
    offline_environment,
    require_reachable_cluster,
)
from fedmoo_app.launch.resources import gpu_share
from fedmoo_app.records.design_point import DesignPoint
from fedmoo_app.runs.sweeps.design_point import train_point
from fedmoo_app.settings import Settings


def _attempt(settings: Settings, directory: str) -> DesignPoint | str:
    # Relative paths mean what they mean to the caller, wherever that folder is visible.
    with contextlib.suppress(OSError):
        os.chdir(directory)
    try:
        with machine_limits_explained():
            return train_point(settings)
    except FedmooError as error:
        return str(error)
    except Exception as error:
        return repr(error)


def train_on_ray(
    points: list[Settings], cores: int = 0
) -> Generator[tuple[Settings, DesignPoint | str], None, None]:
    """Yield each point as it finishes, with its result or the reason that it failed."""
    with _ray_session(cores) as ray:
        # CUDA keeps the first GPU that a process was shown, so a worker with one is not reused.
        on_cpu, on_gpu = ray.remote(_attempt), ray.remote(max_calls=1)(_attempt)
        waiting = deque(points)
        running: dict[object, Settings] = {}
        while True:
            # Nodes may join or leave the cluster during a sweep.
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
            largest = max(1, min(max(node.get("CPU", 0) for node in nodes), cores or cpus))
            # Points wait here and not in Ray's queue, where others' jobs would wait behind them.
            while waiting and (
                not running
                or sum(each.threads for each in (*running.values(), waiting[0])) <= (cores or cpus)
            ):
                settings = waiting.popleft()
                share = 0 if settings.device == "cpu" else gpu_share(settings.threads, cpus, gpus)
                options = {"num_cpus": min(settings.threads, largest), "num_gpus": share}
                call = (on_gpu if share else on_cpu).options(**options, max_retries=1).remote
                running[call(settings, str(Path.cwd()))] = settings
            if not running:
                return
            (finished,), _ = ray.wait(list(running))
            try:
                result = ray.get(finished)
            except ray.exceptions.RayError as error:
                result = f"its worker died ({type(error).__name__})"
            yield running.pop(finished), result


@contextlib.contextmanager
def _ray_session(cores: int) -> Iterator[Any]:
    require_reachable_cluster()
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="fedmoo-") as home:
        os.environ.update(offline_environment(Path(home)))
        import ray

        warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)

        try:
            _start(ray, cores)
            yield ray
        finally:
            ray.shutdown()
            os.environ.clear()
            os.environ.update(before)


def _start(ray: Any, cores: int) -> None:
    address = cluster_address()
    options: dict[str, object] = (
        {"runtime_env": {"py_modules": [sys.modules["fedmoo_app"]]}}
        if address
        else {"address": "local", "num_cpus": cores or usable_cores(), "include_dashboard": False}
    )
    try:
        ray.init(**options, logging_level=logging.WARNING)
    except Exception as error:  # Ray raises a bare Exception when its node times out.
        failure = f"Cannot join RAY_ADDRESS={address}" if address else "Ray did not start"
        raise FedmooError(f"{failure}: {error}") from error
