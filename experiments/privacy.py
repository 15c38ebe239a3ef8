"""Accuracy against epsilon, and how the planned settings compare with a grid.

python experiments/privacy.py [DATA]

The grids are scored on validation samples. The noise is the system's, so no run repeats exactly.
"""

import statistics
import sys

from standard_case import spread, trained

EPSILONS, SEEDS, TUNING_SEED = (1, 4, 8), range(3), 100
CLIENTS = {
    **{"num-partitions": 1000, "samples-per-client": 50, "validation-fraction": 0.0},
    **{"lambda": 0.0, "eval-clients": 0, "privacy": "client", "plan-scope": "all"},
}
HOSPITALS = {"dataset": "heart", "partition": "site:hospital", "privacy": "sample"}
HOSPITALS |= {"plan-scope": "all"}


def run(configs, data):
    return trained(configs, "privacy.jsonl", data)


def planned(point):
    own = point["planned_settings"]
    return f"n-sc {point['n_sc']}, {point['rounds']} rounds, clip {own['clip']}"


def clients_grid(dataset, epsilon, data):
    """The rounds, times the whole way that the clip allows, over a range of four."""
    common = CLIENTS | {"dataset": dataset, "epsilon": epsilon, "seed": TUNING_SEED}
    middle = {1: 7, 4: 20, 8: 30}[epsilon]
    grid = [
        {
            "num-server-rounds": rounds,
            "clip": round(factor * middle / rounds, 3),
            "compute-limit": 9,
        }
        for rounds in (20, 50, 125)
        for factor in (0.5, 1, 2)
    ]
    own, *others = (
        p["test"]["accuracy"] for p in run([common | each for each in [{}, *grid]], data)
    )
    span = f"{min(others):.4f} to {max(others):.4f}, at {grid[others.index(max(others))]}"
    print(f"{dataset}, epsilon {epsilon}: planned {own:.4f}; grid {span}")


def clients(epsilon, data):
    common = CLIENTS | {"dataset": "mnist.npz", "epsilon": epsilon}
    points = run([common | {"seed": seed} for seed in SEEDS], data)
    accuracy = spread(point["test"]["accuracy"] for point in points)
    print(f"MNIST, epsilon {epsilon}: {accuracy}; {planned(points[0])}")


def hospitals_grid(epsilon, data):
    common = HOSPITALS | {"epsilon": epsilon, "validation-fraction": 0.25}
    grid = [
        {"num-server-rounds": rounds, "learning-rate": rate, "clip": 1}
        for rounds in (5, 15, 45)
        for rate in (0.02, 0.06, 0.2, 0.6)
    ]

    def accuracy(config):
        points = run([common | config | {"seed": TUNING_SEED + n} for n in range(5)], data)
        return statistics.fmean(point["validation"]["accuracy"] for point in points)

    own, *others = map(accuracy, [{}, *grid])
    print(
        f"heart, epsilon {epsilon}: planned {own:.3f}; grid {min(others):.3f} to {max(others):.3f}"
    )


def hospitals(epsilon, data):
    points = run([HOSPITALS | {"epsilon": epsilon, "seed": seed} for seed in range(5)], data)
    scores = [spread(point["test"][name] for point in points) for name in ("accuracy", "auc")]
    print(f"heart, epsilon {epsilon}: accuracy and AUC {scores}; {planned(points[0])}")


def main(data=""):
    for epsilon in EPSILONS:
        hospitals_grid(epsilon, data)
        clients_grid("mnist-large-validation.npz", epsilon, data)
    for epsilon in EPSILONS:
        hospitals(epsilon, data)
        clients(epsilon, data)


if __name__ == "__main__":
    main(*sys.argv[1:])
