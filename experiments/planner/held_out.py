"""Plans from networks that never saw the dataset's family, and the runs that they ask for."""

import contextlib
import json
import math
from pathlib import Path

import torch
from evidence import RESULTS, lines_of

import fedmoo_app
from fedmoo_app.base.errors import DivergenceError
from fedmoo_app.base.log import silent
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.local import local_transport
from fedmoo_app.server.round import Observer
from fedmoo_app.settings import parse_settings
from fedmoo_app.surrogate.probe import network

TRAINED = RESULTS / "planner-held-out.jsonl"
# By name: what `dataset` is, and its family.
DATASETS = {
    "digits": ("digits", "digits"),
    "usps": ("usps.npz", "usps"),
    "mnist": ("mnist.npz", "mnist"),
    "kannada-mnist": ("kannada-mnist.npz", "kannada"),
    "notmnist": ("notmnist.npz", "notmnist"),
    "mnist-m": ("mnist-m.npz", "mnist"),
    "devanagari": ("devanagari.npz", "devanagari"),
    "fashion-mnist": ("fashion-mnist", "fashion"),
    "eurosat": ("eurosat.npz", "eurosat"),
    "cifar10": ("./cifar10", "cifar"),
    "stl10": ("stl10.npz", "stl10"),
    "cifar100": ("cifar100.npz", "cifar"),
}
PREDICTIONS = ("predicted_accuracy", "accuracy_interval", "megabytes", "cost_percent")


@contextlib.contextmanager
def without(family, folder):
    """Plans made inside use the networks that fit.py wrote to `folder` for that family."""
    shipped, network.SHIPPED = network.SHIPPED, Path(folder, family)
    network.shipped_network.cache_clear()
    try:
        yield
    finally:
        network.SHIPPED = shipped
        network.shipped_network.cache_clear()


def planned(config, point="chosen"):
    found = fedmoo_app.plan(config, data_dir=".")[point]
    return {key: found[key] for key in ("settings", *PREDICTIONS)}


def trained(config):
    """The saved model's test scores."""
    torch.set_num_threads(1)
    job = prepare(parse_settings({"model": "cnn"} | config | {"data-dir": "."}), silent)
    scores = {"accuracy": 0.0, "loss": math.inf}
    with (
        contextlib.suppress(DivergenceError),
        local_transport(job.settings, job.federation, 1) as t,
    ):
        scores = job.server.run(t, Observer()).test
    ran = {"rounds": job.server.rounds, "bytes": job.server.ledger.total_bytes}
    return ran | {key: round(min(scores[key], 1e9), 5) for key in ("accuracy", "loss")}


def stored():
    """By dataset, partition, check and seed."""
    return {tuple(run["case"]): run for run in lines_of(TRAINED)}


def train_missing(cases):
    """`cases` yields a case with what makes its record.

    Several processes may share the work. After an interruption, delete DATA/tasks/claims.
    """
    claims, done = Path("tasks", "claims"), stored()
    claims.mkdir(parents=True, exist_ok=True)
    for case, make in cases:
        claim = claims / " ".join(map(str, case))
        if case in done or claim.exists():
            continue
        claim.touch()
        record = {"format": 1, "case": case, **make()}
        same = [run for run in stored().values() if run["settings"] == record["settings"]]
        record["measured"] = same[0]["measured"] if same else trained(record["settings"])
        with TRAINED.open("a") as file:
            file.write(json.dumps(record, separators=(",", ":")) + "\n")
