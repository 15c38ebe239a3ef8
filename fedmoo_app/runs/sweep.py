"""Many design points, appended to one file that a later call resumes from."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Sequence
from datetime import timedelta
from pathlib import Path

from filelock import FileLock, Timeout

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import Log
from fedmoo_app.base.text import score_text
from fedmoo_app.records.design_point import DesignPoint
from fedmoo_app.records.point_log import append_point, resume_log
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.design_point import point_id, point_settings

# Yields each point with its result or the reason that it failed, as they finish.
Train = Callable[[list[Settings]], Generator[tuple[Settings, DesignPoint | str], None, None]]


def run_sweep(points: Sequence[Settings], output: Path, log: Log, train: Train) -> int:
    """Train the points that `output` lacks, and return how many of them failed."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{output}.lock", blocking=False):
            done = {point["id"] for point in resume_log(output)}
            missing = [each for each in points if point_id(each) not in done]
            log(f"{len(points)} points, {len(points) - len(missing)} already in {output}.")
            return _train_all(missing, points, output, log, train) if missing else 0
    except Timeout:
        raise FedmooError(f"Another sweep is writing to {output}.") from None
    except OSError as error:
        raise FedmooError(f"Cannot write {output}: {error}") from error


def _train_all(
    missing: list[Settings], points: Sequence[Settings], output: Path, log: Log, train: Train
) -> int:
    configs = [point_settings(each) for each in points]
    varying = [key for key in configs[0] if len({config[key] for config in configs}) > 1]
    work_done, work_left, failures = 0.0, sum(map(_work, missing)), 0
    started = time.monotonic()
    with contextlib.closing(train(missing)) as results:
        for count, (settings, result) in enumerate(results, start=1):
            work_left -= _work(settings)
            if isinstance(result, str):
                failures += 1
                outcome = f"FAILED: {result}"
            else:
                append_point(output, result)
                work_done += _work(settings)
                score = result.accuracy if result.score is None else result.score
                outcome = f"{result.metric} {score_text(math.nan if score is None else score)}"
                unmet = [spec for spec, own in (result.constraints or {}).items() if not own.met]
                outcome += f", over the limit on {', '.join(unmet)}" * bool(unmet)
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
