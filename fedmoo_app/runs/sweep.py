"""Many design points in parallel on Ray: one machine, or the cluster at RAY_ADDRESS."""

import contextlib
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Generator, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.launch.cluster import cluster_address, require_reachable_cluster
from fedmoo_app.launch.isolation import offline_environment
from fedmoo_app.records.point_log import append_point, resume_log
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.design_point import point_id, point_settings, train_point
from fedmoo_app.runs.progress import Log


def run_sweep(points: Sequence[Settings], output: Path, log: Log, cores: int = 0) -> int:
    """Train the points that `output` lacks, and return how many of them failed."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{output}.lock", blocking=False):
            done = {point["id"] for point in resume_log(output)}
            missing = [each for each in points if point_id(point_settings(each)) not in done]
            log(f"{len(points)} points, {len(points) - len(missing)} already in {output}.")
            return _train_all(missing, points, output, log, cores) if missing else 0
    except Timeout:
        raise FedmooError(f"Another sweep is writing to {output}.") from None
    except OSError as error:
        raise FedmooError(f"Cannot write {output}: {error}") from error


def _train_all(
    missing: list[Settings], points: Sequence[Settings], output: Path, log: Log, cores: int
) -> int:
    configs = [point_settings(each) for each in points]
    varying = [key for key in configs[0] if len({config[key] for config in configs}) > 1]
    work_done, work_left, failures = 0.0, sum(map(_work, missing)), 0
    started = time.monotonic()
    with contextlib.closing(_on_ray(missing, cores)) as results:
        for count, (settings, result) in enumerate(results, start=1):
            work_left -= _work(settings)
            if isinstance(result, str):
                failures += 1
                outcome = f"FAILED: {result}"
            else:
                append_point(output, result)
                work_done += _work(settings)
                outcome = f"accuracy {result['accuracy']:.4f}"
                left = (time.monotonic() - started) * max(work_left, 0) / work_done
                outcome += f" | about {timedelta(seconds=round(left))} left"
            config = settings.as_config()
            label = " ".join(f"{key}={config[key]}" for key in varying)
            log(f"[{count}/{len(missing)}] {label} | {outcome}")
    return failures


def _work(settings: Settings) -> float:
    """Samples processed, roughly: enough to say how much of a sweep is left."""
    cohort = 5 if settings.n_sc == "auto" else settings.n_sc
    samples = settings.samples_per_client or 10_000 / settings.num_partitions
    return settings.num_server_rounds * (cohort * samples * settings.local_epochs + 300)


def _attempt(settings: Settings, directory: str) -> dict[str, Any] | str:
    # Relative paths mean what they mean to the caller, wherever that folder is visible.
    with contextlib.suppress(OSError):
        os.chdir(directory)
    try:
        return train_point(settings)
    except FedmooError as error:
        return str(error)
    except Exception as error:
        return repr(error)


def _on_ray(
    points: list[Settings], cores: int
) -> Generator[tuple[Settings, dict[str, Any] | str], None, None]:
    """Each point with its result or the reason that it failed, as they finish."""
    with _ray_session(cores) as ray:
        resources = ray.cluster_resources()
        gpu_share = min(1.0, resources.get("GPU", 0) / resources["CPU"])
        task = ray.remote(_attempt)
        waiting = iter(points)
        running: dict[object, Settings] = {}
        while True:
            while len(running) < 2 * resources["CPU"] and (settings := next(waiting, None)):
                options = {
                    "num_cpus": min(settings.threads, cores or usable_cores()),
                    "num_gpus": 0 if settings.device == "cpu" else gpu_share,
                    "max_retries": 1,
                }
                running[task.options(**options).remote(settings, str(Path.cwd()))] = settings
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
        {"runtime_env": {"py_modules": [fedmoo_app]}}
        if address
        else {"address": "local", "num_cpus": cores or usable_cores(), "include_dashboard": False}
    )
    try:
        ray.init(**options, logging_level=logging.WARNING)
    except Exception as error:  # Ray raises a bare Exception when its node times out.
        failure = f"Cannot join RAY_ADDRESS={address}" if address else "Ray did not start"
        raise FedmooError(f"{failure}: {error}") from error
