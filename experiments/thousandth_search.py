"""The random search behind thousandth.toml, on the files that validation_sets.py writes.

python experiments/thousandth_search.py [DATA]

Every run has its own settings and seed, and ends at 0.1% of full participation's bytes. Its curve
also gives the accuracy at 0.03%. A Gaussian process over all runs then ranks the settings, since
single runs differ more by chance than good settings do.
"""

import itertools
import sys

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from standard_case import STANDARD, budget, trained

RUNS = 100
TUNED_ON = ("mnist", "cifar10", "devanagari")
# The two harder datasets tell more about a setting, and come twice as often.
CASES = [
    *itertools.product(TUNED_ON, ("iid", "dirichlet:0.3")),
    *itertools.product(("cifar10", "devanagari"), ("iid", "dirichlet:0.3")),
]
FIXED = STANDARD | {
    "num-server-rounds": 1000,
    "selector": "cyclic",
    "downlink": "selected",
    "saved-step": 0.01,
    "eval-every": 0,
    "eval-clients": 4,
    "lambda": 0.5,
}
# Each is drawn evenly on a log scale. The momentum is 1 - damping, and the average's decay is
# 1 - n_sc / averaged_updates.
RANGES = {
    "n_sc": (2, 8),
    "steps": (5, 24),
    "batch": (8, 25),
    "rate": (0.012, 0.09),
    "damping": (0.15, 1),
    "up": (0.004, 0.03),
    "down": (0.02, 0.12),
    "averaged_updates": (20, 90),
    "l2": (1e-4, 4e-3),
}
LOWS, HIGHS = np.log(list(RANGES.values())).T


def config_of(place):
    """`place` is in the unit cube."""
    drawn = dict(zip(RANGES, np.exp(LOWS + place * (HIGHS - LOWS)).tolist(), strict=True))
    return {
        "n-sc": round(drawn["n_sc"]),
        "local-steps": round(drawn["steps"]),
        "batch-size": round(drawn["batch"]),
        "learning-rate": round(drawn["rate"], 3),
        "aggregator": f"nesterov:{1 - drawn['damping']:.2f}",
        "codec": f"lattice:{drawn['up']:.2g}",
        "downlink-codec": f"lattice:{drawn['down']:.2g}",
        "weight-average": round(1 - round(drawn["n_sc"]) / drawn["averaged_updates"], 2),
        "criteria": f"l2:{drawn['l2']:.2g}",
    }


def place_of(run):
    return np.random.default_rng(run).random(len(RANGES))


def config_of_run(run):
    name, partition = CASES[run % len(CASES)]
    case = {"dataset": f"{name}-validation.npz", "partition": partition, "seed": 100 + run}
    return FIXED | case | budget(name, 0.1) | config_of(place_of(run))


def accuracies(point):
    """At 0.1% and, between two entries of its curve, at 0.03%."""
    nbytes, curve = np.array([(e["total_bytes"], e["accuracy"]) for e in point["curve"]]).T
    early = np.interp(0.3e6 * point["settings"]["budget-mb"], nbytes, curve)
    return point["test"]["accuracy"], early


def rank(points):
    runs = np.array([point["seed"] - 100 for point in points])
    cases = np.array([CASES.index(CASES[run % len(CASES)]) for run in runs])
    scores = np.array([accuracies(point) for point in points])
    for case in set(cases):
        scores[cases == case] /= np.quantile(scores[cases == case], 0.8, axis=0)
    # The larger budget counts double, and a run that broke down no more than a poor one.
    merit = scores.clip(0.8) @ (2 / 3, 1 / 3)
    diverged = np.setdiff1d(range(runs.max()), runs)
    runs, merit = np.append(runs, diverged), np.append(merit, np.full(len(diverged), 0.8))
    kernel = ConstantKernel() * RBF(np.ones(len(RANGES)), (0.3, 30)) + WhiteKernel(0.1)
    model = GaussianProcessRegressor(kernel, normalize_y=True)
    model.fit([place_of(run) for run in runs], merit)
    places = np.random.default_rng(0).random((50_000, len(RANGES)))
    predicted = model.predict(places)
    best = places[np.argsort(-predicted)[:100]]
    print(f"{len(points)} runs; {model.kernel_}")
    for share in (0.1, 0.5, 0.9):
        print(
            f"Quantile {share} of the best settings:", config_of(np.quantile(best, share, axis=0))
        )


def main(data=""):
    points = trained(map(config_of_run, range(RUNS)), "thousandth-search.jsonl", data)
    rank([point for point in points if point])


if __name__ == "__main__":
    main(*sys.argv[1:])
