"""Many design points, appended to one file that a later call resumes from."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import Log
from fedmoo_app.base.text import counted, plain
from fedmoo_app.records.base import Config
from fedmoo_app.records.design_point import DesignPoint
from fedmoo_app.records.point_log import append_point, resume_log, rewrite_log, set_aside
from fedmoo_app.records.stored_config import AUTO_KEYS
from fedmoo_app.report.metric import Metric
from fedmoo_app.report.settings import spelled
from fedmoo_app.runs.sweeps.design_point import id_parts, point_settings, settings_id
from fedmoo_app.runs.sweeps.point_data import DataVersions
from fedmoo_app.settings import Settings, parse_settings

# Yields each point with its result or the reason that it failed, as they finish.
Train = Callable[[list[Settings]], Generator[tuple[Settings, DesignPoint | str], None, None]]
# As `read_methods` returns them.
Methods = Mapping[str, dict[str, int]]

# Files that are copied or checked out together get times about this close, in seconds.
_COPYING_TIME = 10


def run_sweep(
    points: Sequence[Settings],
    output: Path,
    log: Log,
    train: Train,
    *,
    methods: Methods | None = None,
    trusts_old: bool = False,
) -> int:
    """Train the points that `output` lacks for the present data, and return how many failed.

    With `methods`, stored points of this sweep take the names that it now gives them.
    With `trusts_old`, points that have no digest of their data count as done in any case.
    """
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{output}.lock", blocking=False):
            stored = _current(points, output, log, trusts_old)
            if methods is not None:
                _rename(stored, points, methods, output)
            done = {id_parts(point)[0] for point in stored}
            missing = [each for each in points if settings_id(each) not in done]
            log(f"{len(points)} points, {len(points) - len(missing)} already in {output}.")
            return _train_all(missing, points, methods or {}, output, log, train) if missing else 0
    except Timeout:
        raise FedmooError(f"Another sweep is writing to {output}.") from None
    except OSError as error:
        raise FedmooError(f"Cannot write {output}: {error}") from error


def _current(
    points: Sequence[Settings], output: Path, log: Log, trusts_old: bool
) -> list[dict[str, Any]]:
    """The stored points, once those of other data have left the file, so no table mixes them.

    That goes for all points of this sweep's datasets, also those that its grid no longer has.
    """
    written = math.inf if trusts_old or not output.exists() else output.stat().st_mtime
    folders, versions = {each.dataset: each.data_dir for each in points}, DataVersions()
    by_id = {settings_id(each): each for each in points}

    def is_stale(point: dict[str, Any]) -> bool:
        own, digest = id_parts(point)
        settings = by_id.get(own) or _stored_settings(point, folders)
        if not (settings and (version := versions.of(settings))):
            return False
        return digest != version.digest if digest else version.modified > written + _COPYING_TIME

    stale, kept = list[dict[str, Any]](), list[dict[str, Any]]()
    for point in resume_log(output):
        (stale if is_stale(point) else kept).append(point)
    if stale:
        other = set_aside(output, stale, kept)
        log(f"The data have changed, so {counted(len(stale), 'point')} moved to {other}.")
    return kept


def _rename(
    stored: list[dict[str, Any]], points: Sequence[Settings], methods: Methods, output: Path
) -> None:
    """Names are no part of a point's id, so changing them trains nothing again."""
    ids, renamed = set(map(settings_id, points)), []
    for point in stored:
        own = id_parts(point)[0]
        is_outdated = own in ids and point.get("methods", {}) != methods.get(own, {})
        renamed.append(point | {"methods": methods.get(own, {})} if is_outdated else point)
    if renamed != stored:
        rewrite_log(output, renamed)


def _stored_settings(point: dict[str, Any], folders: dict[str, str]) -> Settings | None:
    config = point["settings"]
    if isinstance(config, dict) and (dataset := str(config.get("dataset"))) in folders:
        with contextlib.suppress(FedmooError):
            return parse_settings(config | {"data-dir": folders[dataset]})
    return None


def _train_all(
    missing: list[Settings],
    points: Sequence[Settings],
    methods: Methods,
    output: Path,
    log: Log,
    train: Train,
) -> int:
    configs = [_listed(each) for each in points]
    varying = [key for key in configs[0] if len({config[key] for config in configs}) > 1]
    work_done, work_left, failures = 0.0, sum(map(_work, missing)), 0
    started = time.monotonic()
    with contextlib.closing(train(missing)) as results:
        for count, (settings, result) in enumerate(results, start=1):
            work_left -= _work(settings)
            names = methods.get(settings_id(settings), {})
            if isinstance(result, str):
                failures += 1
                outcome = f"FAILED: {result}"
            else:
                append_point(output, result.model_copy(update={"methods": names} if names else {}))
                work_done += _work(settings)
                outcome = _scores(result)
                unmet = [spec for spec, own in (result.constraints or {}).items() if not own.met]
                outcome += f", over the limit on {', '.join(unmet)}" * bool(unmet)
                left = (time.monotonic() - started) * max(work_left, 0) / work_done
                outcome += f" | about {timedelta(seconds=round(left))} left"
            config = _listed(settings)
            label = " ".join(f"{key}={spelled(config[key])}" for key in varying)
            label = f"{', '.join(names)}: {label}" if names else label
            log(plain(f"[{count}/{len(missing)}] {label} | {outcome}", keep="\n"))
            for warning in () if isinstance(result, str) else result.warnings:
                log(f"  Warning: {plain(warning)}")
    return failures


def _listed(settings: Settings) -> Config:
    """A key that a plan sets is shown as `auto`, and not with a default that goes unused."""
    shown = settings.as_listed() if settings.scope == "all" else settings.as_config()
    return {key: shown[key] for key in point_settings(settings) if key != AUTO_KEYS}


def _scores(point: DesignPoint) -> str:
    """The final model's, as the table of results has them."""
    metric = Metric(point.metric, point.higher_is_better)
    scores = {"test": point.test} | ({"personal": point.personal} if point.personal else {})
    return ", ".join(
        f"{kind} {metric.label} {metric.text(metric.of(own)) or 'unknown'}"
        for kind, own in scores.items()
    )


def _work(settings: Settings) -> float:
    """Samples processed, roughly: enough to say how much of a sweep is left."""
    cohort = 5 if settings.n_sc == "auto" else settings.n_sc
    samples = settings.samples_per_client or 10_000 / settings.num_partitions
    return settings.num_server_rounds * (cohort * samples * settings.local_epochs + 300)
