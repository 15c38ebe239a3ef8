"""The MNIST network of McMahan et al. (2017) on a hundredth of their bytes to 97%.

python experiments/mcmahan.py [DATA]

The candidates run on a validation part of the training set, and the best on the real split.
"""

import sys

from standard_case import recipe, spread, trained
from torch import nn

# Each client holds two digits, and each digit is on twenty clients.
TWO_DIGITS = "labels:" + "/".join(
    f"{digit},{(digit + offset) % 10}" for offset in range(1, 6) for digit in range(10)
)
COMMON = {
    **{"model": "mcmahan:network", "num-partitions": 100, "n-ac": 100, "samples-per-client": 0},
    **{"local-steps": 0, "batch-size": 20, "criteria": "l2:0.0002", "learning-rate": 0.15},
    "downlink-codec": "lattice:0.03",
}
IID = {"partition": "iid", "budget-mb": 14.0}
SHARDS = {
    **{"partition": TWO_DIGITS, "budget-mb": 106.0},
    **{"n-sc": 10, "num-server-rounds": 300, "batch-size": 40},
}
CANDIDATES = {
    "IID": [IID, IID | {"local-epochs": 2}],
    "two digits a client": [SHARDS, SHARDS | {"aggregator": "nesterov:0.85"}],
}


def network(input_shape, outputs):
    hidden = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, outputs))


def run(candidates, dataset, seeds, data):
    common = recipe() | COMMON | {"dataset": dataset}
    configs = [common | each | {"seed": seed} for each in candidates for seed in seeds]
    return trained(configs, "mcmahan.jsonl", data)


def main(data=""):
    for split, candidates in CANDIDATES.items():
        tried = run(candidates, "mnist-large-validation.npz", [100], data)
        scores = [point["test"]["accuracy"] if point else 0 for point in tried]
        best = candidates[scores.index(max(scores))]
        points = run([best], "mnist.npz", range(3), data)
        accuracies = [point["test"]["accuracy"] for point in points]
        megabytes = spread((point["cost"]["total_bytes"] / 1e6 for point in points), 1)
        print(f"Validation {scores}; chosen {best | {'partition': split}}")
        print(f"| {split} | {spread(accuracies, 4)} | {min(accuracies):.4f} | {megabytes} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
