"""Modelled time to uniform selection's accuracy, with the bandwidths of 19 real phones.

    python experiments/phones.py DATA

Each phone stands for five clients. A client's speed each way is log-normal, with its phone's mean
and deviation. Settings are chosen on mnist-validation.npz (see validation_sets.py) and seeds of
their own, and then run on mnist.npz.
"""

import csv
import itertools
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from fedmoo_app.runs.sweeps.design_point import train_point
from fedmoo_app.settings import parse_settings

RESULTS = Path(__file__).with_name("results") / "phones.jsonl"
CLIENTS, ROUNDS, SPEED = 95, 60, 5000
COMMON = {
    **{"model": "mlp", "partition": "dirichlet:0.5", "samples-per-client": 80, "batch-size": 20},
    **{"num-partitions": CLIENTS, "n-ac": CLIENTS, "n-sc": 10, "downlink": "selected"},
    **{"validation-fraction": 0.0, "eval-clients": 0, "eval-every": 5, "device": "cpu"},
    **{"weight-average": 0.8, "quorum": 0.3},
}
RATES, DEADLINES = (0.1, 0.2, 0.4), (0.25, 0.35, 0.5)
METHODS = {
    "uniform": {"selector": ["uniform"]},
    "uniform, over-selecting": {"selector": ["uniform"], "over-select": [1.3]},
    "uniform with a deadline": {"selector": ["uniform"], "round-deadline": DEADLINES},
    "Oort": {"selector": ["oort"]},
    "Oort with a deadline": {"selector": ["oort"], "round-deadline": DEADLINES},
    "cost-aware with a deadline": {"selector": ["cost-aware"], "round-deadline": DEADLINES},
}


def write_costs(data, seed, path):
    """One bandwidth serves both ways, so it is their harmonic mean. The file's unit is kB/s."""
    with Path(data, "phone-bandwidth.csv").open() as file:
        phones, rng = list(csv.DictReader(file)), np.random.default_rng(seed)

    def draw(phone, way):
        mean, deviation = float(phone[f"{way}_mean"]), float(phone[f"{way}_std"])
        variance = math.log1p((deviation / mean) ** 2)
        return 8e-3 * rng.lognormal(math.log(mean) - variance / 2, math.sqrt(variance))

    rows = [
        f"{client},{statistics.harmonic_mean([draw(phone, 'down'), draw(phone, 'up')])},{SPEED}"
        for client, phone in zip(range(CLIENTS), itertools.cycle(phones))
    ]
    path.write_text("\n".join(["client,bandwidth,speed", *rows]))


def curve(data, dataset, keys, seed):
    """(seconds, accuracy) after every fifth round. The others may take more rounds than uniform."""
    name = {"dataset": dataset, "seed": seed, **keys}
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    for stored in map(json.loads, lines):
        if stored["run"] == name:
            return stored["curve"]
    with tempfile.TemporaryDirectory() as folder:
        write_costs(data, seed, costs := Path(folder, "costs.csv"))
        is_baseline = keys["selector"] == "uniform" and keys.keys() == {"selector", "learning-rate"}
        rounds = ROUNDS if is_baseline else 2 * ROUNDS
        own = {"data-dir": data, "client-costs": str(costs), "num-server-rounds": rounds}
        point = train_point(parse_settings(COMMON | name | own))
    found = [[each.modelled_seconds, each.accuracy] for each in point.curve]
    with RESULTS.open("a") as file:
        print(json.dumps({"run": name, "curve": found}), file=file)
    return found


def seconds_to(points, accuracy):
    return next((seconds for seconds, reached in points if reached >= accuracy), math.inf)


def tuned(data):
    """Uniform selection's rate gives its best accuracy; the others reach that soonest."""

    def tried(method):
        grid = METHODS[method] | {"learning-rate": RATES}
        every = [dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values())]
        return [(keys, curve(data, "mnist-validation.npz", keys, 10)) for keys in every]

    keys, points = max(tried("uniform"), key=lambda each: each[1][-1][1])
    chosen = {"uniform": keys}
    for method in list(METHODS)[1:]:
        soonest = min(
            tried(method), key=lambda each: (seconds_to(each[1], points[-1][1]), -each[1][-1][1])
        )
        chosen[method] = soonest[0]
    return chosen


def main(data):
    chosen, seeds = tuned(data), range(3)
    curves = {m: [curve(data, "mnist.npz", keys, s) for s in seeds] for m, keys in chosen.items()}
    goals = [points[-1][1] for points in curves["uniform"]]
    times = {method: list(map(seconds_to, each, goals)) for method, each in curves.items()}
    print("Uniform selection's accuracy:", ", ".join(f"{goal:.3f}" for goal in goals))
    for method, own in times.items():
        shares = [mine / theirs for mine, theirs in zip(own, times["uniform"], strict=True)]
        keys = " ".join(f"{key}={value}" for key, value in list(chosen[method].items())[1:])
        listed = [", ".join(f"{each:.{n}f}" for each in row) for row, n in ((own, 1), (shares, 2))]
        print(f"| {method} | `{keys}` | {listed[0]} | {listed[1]} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
