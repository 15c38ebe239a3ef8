"""Settings around those that thousandth_search.py ranks best, and with keys that it left out.

python experiments/thousandth_finalists.py [DATA]

All run on the validation sets at 0.1% of the bytes, and the leaders again with another seed.
thousandth.toml has the leader that keeps most of full participation's accuracy in its worst case.
"""

import sys

import numpy as np
from standard_case import STANDARD, budget, trained
from thousandth_search import FIXED, accuracies

BASE = FIXED | {
    **{"n-sc": 3, "local-steps": 18, "batch-size": 15, "learning-rate": 0.025},
    **{"aggregator": "nesterov:0.65", "weight-average": 0.92, "criteria": "l2:0.002"},
    **{"codec": "lattice:0.011", "downlink-codec": "lattice:0.06"},
}
CLIPPED = {"clip-gradient": 2.0, "learning-rate": 0.05}
CHANGES = [
    {},
    CLIPPED,
    CLIPPED | {"clip-gradient": 1.0, "learning-rate": 0.08},
    CLIPPED | {"learning-rate": 0.08, "learning-rate-decay": 0.99},
    CLIPPED | {"criteria": "l2:0.0035"},
    CLIPPED | {"criteria": "l2:0.006"},
    CLIPPED | {"criteria": "l2:0.002,rate:0.005"},
    CLIPPED | {"criteria": "l2:0.002,rate:0.005", "downlink-codec": "lattice:0.04"},
    CLIPPED | {"downlink-codec": "lattice:0.09"},
    CLIPPED | {"codec": "lattice", "downlink-codec": "lattice", "saved-step": 0.0},
]
CASES = [
    ("mnist", "dirichlet:0.3"),
    ("cifar10", "iid"),
    ("cifar10", "dirichlet:0.3"),
    ("devanagari", "dirichlet:0.3"),
]
LEADERS = 3


def case_keys(name, partition):
    return {"dataset": f"{name}-validation.npz", "partition": partition}


def scored(changes, seeds, data):
    """Accuracies by change, seed, case and budget."""
    configs = [
        BASE | change | budget(name, 0.1) | case_keys(name, partition) | {"seed": seed}
        for change in changes
        for seed in seeds
        for name, partition in CASES
    ]
    points = trained(configs, "thousandth-finalists.jsonl", data)
    scores = [accuracies(point) if point else (0, 0) for point in points]
    return np.reshape(scores, (len(changes), len(seeds), len(CASES), 2)).mean(axis=1)


def ranked(changes, scores):
    merit = (scores / scores.max(axis=0)).mean(axis=1) @ (2 / 3, 1 / 3)
    for index in np.argsort(-merit):
        print(f"{merit[index]:.4f}", *scores[index].T.round(3), changes[index])
    return [changes[index] for index in np.argsort(-merit)]


def full_participation(data):
    common = STANDARD | {"n-sc": 80, "num-server-rounds": 200, "seed": 100}
    configs = [common | case_keys(*case) for case in CASES]
    points = trained(configs, "thousandth-finalists.jsonl", data)
    return np.array([point["test"]["accuracy"] for point in points])


def main(data=""):
    leaders = ranked(CHANGES, scored(CHANGES, [100], data))[:LEADERS]
    shares = scored(leaders, [100, 101], data)[..., 0] / full_participation(data)
    for index in np.argsort(-shares.min(axis=1)):
        print("Of full participation:", shares[index].round(3), leaders[index])


if __name__ == "__main__":
    main(*sys.argv[1:])
