"""One training run, kept as one line of a sweep's results."""

import contextlib
import hashlib
import json
import statistics
from collections import deque
from dataclasses import asdict
from typing import Any

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.data.sites import refuse_sites
from fedmoo_app.protocol.exchange import Vector
from fedmoo_app.records.point_log import FORMAT
from fedmoo_app.records.settings import DEFAULTS, Scalar, Settings
from fedmoo_app.runs.folder import finite_only
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import LocalTransport
from fedmoo_app.runs.progress import silent
from fedmoo_app.runs.summary import final_scores, progress_so_far
from fedmoo_app.server.round_result import RoundRecord
from fedmoo_app.surrogate.complexity import dataset_complexity

# These say where and how fast a point runs, not what it is.
_MACHINE_KEYS = ("data-dir", "output-dir", "device", "threads", "round-timeout", "wait-timeout")
_CURVE_EVERY = 10
_SCORED_ROUNDS = 5
_MOST_CLIENTS_LISTED = 20


def point_settings(settings: Settings) -> dict[str, Scalar]:
    return {key: value for key, value in settings.as_config().items() if key not in _MACHINE_KEYS}


def point_id(config: dict[str, Scalar]) -> str:
    """Defaults are left out, so that a key added in a later release keeps old points' ids."""
    changed = {key: value for key, value in config.items() if value != DEFAULTS.get(key)}
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:16]


def train_point(settings: Settings) -> dict[str, Any]:
    """Train on one core. `loss` and `accuracy` are the medians of the last five test scores."""
    refuse_sites(settings)
    with torch_threads(settings.threads):
        job = prepare(settings, silent)
        coordinator = job.coordinator
        recent: deque[tuple[RoundRecord, Vector]] = deque(maxlen=_SCORED_ROUNDS)
        curve: list[dict[str, Any]] = []
        seconds: list[float] = []

        def on_model(record: RoundRecord) -> None:
            recent.append((record, coordinator.weights))
            if record.test is None and record.server_round % _CURVE_EVERY == 0:
                record.test = coordinator.judge.test_scores(coordinator.weights)

        def on_record(record: RoundRecord) -> None:
            seconds.append(record.seconds)
            if record.test:
                curve.append(_curve_entry(record.as_json(coordinator.roster), coordinator.n_ac))

        coordinator.on_model, coordinator.on_record = on_model, on_record
        with contextlib.closing(LocalTransport(settings, job.federation, cores=1)) as transport:
            last = coordinator.run(transport)
        scores = [record.test or coordinator.judge.test_scores(model) for record, model in recent]

    assert job.federation.holding is not None
    dataset, config = job.federation.holding.dataset, point_settings(settings)
    results = final_scores(coordinator, last)
    if coordinator.n_ac > _MOST_CLIENTS_LISTED or settings.validation_fraction == 0:
        del results["clients"]
    point: dict[str, Any] = finite_only(
        {
            "format": FORMAT,
            "id": point_id(config),
            "dataset": dataset.name,
            "seed": settings.seed,
            "settings": config,
            "samples_per_client": float(coordinator.roster.sizes.mean()),
            "classes": dataset.num_classes,
            "complexity": asdict(dataset_complexity(dataset)),
            **progress_so_far(coordinator, seconds),
            "loss": statistics.median(score["loss"] for score in scores),
            "accuracy": statistics.median(score["accuracy"] for score in scores),
            **results,
            "curve": curve,
        }
    )
    return point


def _curve_entry(record: dict[str, Any], n_ac: int) -> dict[str, Any]:
    entry = {
        "round": record["round"],
        "loss": round(record["test"]["loss"], 6),
        "accuracy": round(record["test"]["accuracy"], 6),
        "total_bytes": record["bytes"]["total"],
        "spend": round(record["spend"], 6),
        "modelled_seconds": round(record["modelled_seconds"], 6),
    }
    if record["validation"]:
        entry |= {key: record[key] for key in ("validation", "objective", "criteria")}
        if n_ac <= _MOST_CLIENTS_LISTED:
            entry["clients"] = {
                name: scores["validation"]
                for name, scores in record["clients"].items()
                if "validation" in scores
            }
    return entry
