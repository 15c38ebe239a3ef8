"""The stored jobs and runs, as the examples that the planner's network is fitted to."""

import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmoo_app.records.point_log import read_log
from fedmoo_app.records.traits import Traits
from fedmoo_app.settings import DEFAULTS
from fedmoo_app.surrogate.designs import Designs, design_values
from fedmoo_app.surrogate.paper.points import CORPUS
from fedmoo_app.surrogate.probe.columns import chance
from fedmoo_app.surrogate.probe.network import all_columns, untrained_loss

RESULTS = Path(__file__).resolve().parents[1] / "results"
JOBS, RUNS = RESULTS / "planner-jobs.jsonl", RESULTS / "planner-runs.jsonl"
# Design points of `cnn` on whole datasets, at the default settings.
EARLIER = (
    CORPUS / "points.jsonl",
    *(RESULTS / f"{name}.jsonl" for name in ("full-participation", "large-clients")),
    RESULTS / "planner-validation.jsonl",
)
JOB_KEYS = ("partition", "num-partitions", "samples-per-client", "validation-fraction")
# From this pass of refine.py on, runs are planned by a network that has not seen their family.
UNSEEN_FROM = 4


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def stored_jobs():
    return {job["job"]: job for job in lines_of(JOBS)}


def stored_traits():
    return {name: Traits(**job["traits"]) for name, job in stored_jobs().items()}


@functools.cache
def earlier_points():
    return list({point["id"]: point for path in EARLIER for point in read_log(path)}.values())


def job_of(point):
    config = {key: point["settings"][key] for key in JOB_KEYS}
    return f"whole {point['dataset']}/{' '.join(map(str, config.values()))}", config


class Examples(NamedTuple):
    """A row for each score. `floor` is the score of chance, and `loss` is relative to chance's."""

    columns: np.ndarray
    score: np.ndarray
    floor: np.ndarray
    loss: np.ndarray
    weight: np.ndarray
    family: np.ndarray
    task: np.ndarray
    job: np.ndarray
    run: np.ndarray
    is_last: np.ndarray
    is_averaged: np.ndarray
    is_plain: np.ndarray
    is_full: np.ndarray
    is_near_a_plan: np.ndarray
    is_planned_unseen: np.ndarray

    def rows(self, chosen):
        return Examples(*(part[chosen] for part in self))


def all_runs():
    """The stored runs, and the earlier design points in the same form."""
    yield from lines_of(RUNS)
    for point in earlier_points():
        curve = [e for e in point["curve"] if e["round"] in (30, 80)]
        scores = [[e["round"], 0.0, e["accuracy"], e["loss"]] for e in curve]
        scores.append([point["rounds"], 0.0, point["test"]["accuracy"], point["test"]["loss"]])
        settings = point["settings"] | {"n-ac": point["n_ac"], "n-sc": point["n_sc"]}
        yield {"job": job_of(point)[0], "run": point["id"], "settings": settings, "scores": scores}


def examples_of(run, job):
    traits, config = Traits(**job["traits"]), DEFAULTS | job["settings"] | run["settings"]
    diverged = [[config["num-server-rounds"], 0.0, 0.0, 9.0]]
    rounds, average, score, loss = np.array(run["scores"] or diverged, float).T
    values = design_values(config, traits) | {"n_ac": config["n-ac"], "n_sc": config["n-sc"]}
    for way in ("down", "up"):
        values[f"{way}_bits"] = 32.0
        if config["pace-mb"]:
            transfers = max(1, run["rounds"]) * config["n-sc"]
            values[f"{way}_bits"] = max(
                0.02, 8 * run[f"{way}_bytes"] / transfers / traits.parameters
            )
    designs = Designs.of(**values | {"rounds": rounds, "average": average})
    is_last = rounds == rounds.max()
    script, _, number = run["run"].partition(" ")
    each = {
        "floor": chance(traits),
        "family": job["family"],
        "task": job["job"].partition("/")[0],
        "job": job["job"],
        "run": f"{job['job']} {run['run']}",
        "is_plain": config["downlink"] == "broadcast",
        "is_full": config["n-sc"] == traits.clients and config["num-server-rounds"] >= 100,
        "is_near_a_plan": script == "refine" and config["downlink"] == "selected",
        "is_planned_unseen": script == "refine" and int(number) >= UNSEEN_FROM,
    }
    # Runs near a plan matter most. Networks learn a pair's class from its halves, which no probe
    # does: fitted, those tasks made held-out families' predictions worse. They count as errors.
    weight = (1 + 2 * each["is_near_a_plan"]) * (not each["task"].endswith("-pairs"))
    return Examples(
        columns=all_columns(traits, designs),
        score=np.nan_to_num(score).clip(0.5 * chance(traits), 1),
        loss=(np.nan_to_num(loss, nan=9) / untrained_loss(traits)).clip(1e-3, 3),
        # One run's scores err together.
        weight=weight * np.where(is_last, 1, 0.5) / math.sqrt(len(rounds)),
        is_last=is_last,
        is_averaged=average > 0,
        **{name: np.full(len(rounds), value) for name, value in each.items()},
    )


def all_examples():
    jobs = stored_jobs()
    parts = [examples_of(run, jobs[run["job"]]) for run in all_runs()]
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))
