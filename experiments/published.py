"""Plain FedAvg in the set-ups of McMahan et al. (2017) and of NIID-Bench (Li et al., 2022).

python experiments/published.py [DATA]

McMahan et al. tuned the learning rate for each cell. Here a validation part of the training set
chooses it. NIID-Bench's settings are its own.
"""

import math
import statistics
import sys
from pathlib import Path

import numpy as np
from standard_case import spread, trained
from torch import nn

FEDAVG = {"lambda": 0.0, "selector": "uniform", "downlink": "selected", "validation-fraction": 0.0}
MCMAHAN = {
    **{"model": "mcmahan:network", "num-partitions": 100, "n-ac": 100, "n-sc": 10},
    **{"batch-size": 10, "eval-every": 1},
}
NIID_BENCH = {
    **{"dataset": "fashion-mnist", "model": "published:lenet", "num-partitions": 10, "n-ac": 10},
    **{"n-sc": 10, "num-server-rounds": 50, "local-epochs": 10, "batch-size": 64},
    **{"learning-rate": 0.01, "momentum": 0.9, "weight-decay": 1e-5},
}
RATES = (0.02, 0.05, 0.1)
TARGET, SEEDS, TUNING_SEED = 0.97, range(3), 100


def lenet(input_shape, outputs):
    """With torch's own initialisation, as NIID-Bench has it."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, outputs)),
    )


def labels(groups):
    return "labels:" + "/".join(",".join(map(str, sorted(set(group)))) for group in groups)


def two_shards(seed):
    """Twenty shards of each digit, dealt at random, two to a client."""
    return labels(np.random.default_rng(seed).permutation(np.arange(200) // 20).reshape(100, 2))


def two_labels(seed):
    """Client i has class i, and another at random."""
    others = np.random.default_rng(seed).integers(1, 10, 10)
    return labels((own, (own + other) % 10) for own, other in enumerate(others))


def rounds_to_target(point):
    curve = point["curve"] if point else []
    return next((each["round"] for each in curve if each["accuracy"] >= TARGET), math.inf)


def with_unit_pixels(name, data):
    """fedmoo standardises images. This copy's pixels go from 0 to 1, and pass as they are."""
    if data and not (path := Path(data, f"unit-{name}")).exists():
        with np.load(Path(data, name)) as file:
            arrays = {key: file[key] for key in ("x_train", "y_train", "x_test", "y_test")}
        for key in ("x_train", "x_test"):
            arrays[key] = arrays[key].reshape(-1, 784).astype(np.float32) / 255
        np.savez(path, **arrays)
    return {"dataset": f"unit-{name}", "input-kind": "raw"}


def standardised(name, data):
    return {"dataset": name}


def mcmahan_cell(split, rounds, inputs, data):
    def run(dataset, cases):
        common = FEDAVG | MCMAHAN | inputs(dataset, data) | {"num-server-rounds": rounds}
        configs = [
            common | {"partition": split(seed), "seed": seed, "learning-rate": rate}
            for seed, rate in cases
        ]
        return list(map(rounds_to_target, trained(configs, "published-mcmahan.jsonl", data)))

    tried = run("mnist-large-validation.npz", [(TUNING_SEED, rate) for rate in RATES])
    rate = RATES[tried.index(min(tried))]
    found = run("mnist.npz", [(seed, rate) for seed in SEEDS])
    mean = statistics.fmean(found)
    return f"on validation, at the rates {RATES}: {tried}; at {rate}: {found}, mean {mean:.0f}"


def niid_bench(data):
    splits = {"two labels": two_labels, "Dirichlet 0.5": lambda seed: "dirichlet:0.5"}
    splits["IID"] = lambda seed: "iid"
    configs = [
        FEDAVG | NIID_BENCH | {"partition": split(seed), "seed": seed}
        for split in splits.values()
        for seed in SEEDS
    ]
    points = trained(configs, "published-niid-bench.jsonl", data)
    for place, name in enumerate(splits):
        own = points[place * len(SEEDS) :][: len(SEEDS)]
        last = spread((100 * point["test"]["accuracy"] for point in own), 2)
        each = [round(100 * point["test"]["accuracy"], 1) for point in own]
        print(f"NIID-Bench, {name}: {last}, from {each}")


def mcmahan(data):
    print("IID:", mcmahan_cell(lambda seed: "iid", 120, with_unit_pixels, data))
    print("two shards:", mcmahan_cell(two_shards, 800, with_unit_pixels, data))
    print("IID, standardised:", mcmahan_cell(lambda seed: "iid", 120, standardised, data))


def main(data=""):
    mcmahan(data)
    niid_bench(data)


if __name__ == "__main__":
    main(*sys.argv[1:])
