"""Every method at equal bytes, on a Dirichlet split, the writers and HAR.

python experiments/methods.py [DATA]

Each method has four candidates on each dataset. Validation accuracy on seed 100 chooses one.
"""

import sys

from standard_case import spread, trained

COMMON = {
    **{"selector": "uniform", "downlink": "selected", "schedule": "cosine", "lambda": 0.0},
    **{"validation-fraction": 0.2, "eval-every": 0, "clip-gradient": 10.0},
}
CASES = {
    "MNIST, dirichlet:0.1": {
        **{"dataset": "mnist.npz", "partition": "dirichlet:0.1", "num-partitions": 80},
        **{"samples-per-client": 100, "n-ac": 80, "n-sc": 8, "batch-size": 16},
    },
    "writers": {
        "dataset": "writers.npz",
        "partition": "site",
        "n-ac": 200,
        "n-sc": 10,
        "batch-size": 16,
    },
    "HAR": {
        "dataset": "har.npz",
        "input-kind": "signal",
        "partition": "site",
        "n-ac": 30,
        "n-sc": 3,
    },
}
ROUNDS, TUNING_SEED = 60, 100


def by_rate(rates=(0.02, 0.05, 0.1, 0.2), **settings):
    return [settings | {"learning-rate": rate} for rate in rates]


def by_number(key, name, numbers, rates=(0.05, 0.15), **settings):
    return [each | {key: f"{name}:{n}"} for n in numbers for each in by_rate(rates, **settings)]


METHODS = {
    "`mean` (FedAvg)": by_rate(),
    "`proximal` (FedProx)": by_number("criteria", "proximal", (0.005, 0.05), **{"lambda": 0.5}),
    "`momentum`": by_number("aggregator", "momentum", (0.6, 0.85), (0.03, 0.1)),
    "`nesterov`": by_number("aggregator", "nesterov", (0.6, 0.85), (0.03, 0.1)),
    "`adam`": by_number("aggregator", "adam", (0.01, 0.03), (0.03, 0.1)),
    "`yogi`": by_number("aggregator", "yogi", (0.005, 0.015), (0.03, 0.1)),
    "`adagrad`": by_number("aggregator", "adagrad", (0.02, 0.06), (0.03, 0.1)),
    "`muon`": by_number("aggregator", "muon", (0.1, 0.2), (0.03, 0.1)),
    "`fednova`": by_rate(aggregator="fednova"),
    "`mgda`": by_number("aggregator", "mgda", (0.02, 0.1)),
    "`qffl`": by_number("aggregator", "qffl", (0.01, 0.1)),
    # It sends three vectors where the others send two.
    "`scaffold`": by_rate(correction="scaffold", **{"num-server-rounds": 2 * ROUNDS // 3}),
    "`feddyn`": by_number("correction", "feddyn", (0.01, 0.1), (0.03, 0.1)),
    "`finetune`": by_number("personalise", "finetune", (1, 3)),
    "`ditto`": by_number("personalise", "ditto", (0.1, 1)),
    "`head`": by_rate(personalise="head"),
}


def scores(point):
    """Of the clients' own models, where they have any."""
    own = point.get("personal")
    if own:
        return own["validation"]["accuracy"], own["accuracy"]
    return point["validation"]["accuracy"], point["test"]["accuracy"]


def cell(case, candidates, data):
    def run(configs):
        common = COMMON | {"num-server-rounds": ROUNDS} | case
        return trained([common | each for each in configs], "methods.jsonl", data)

    tried = run([each | {"seed": TUNING_SEED} for each in candidates])
    validation = [scores(point)[0] if point else 0 for point in tried]
    best = candidates[validation.index(max(validation))]
    return best, run([best | {"seed": seed} for seed in range(3)])


def main(data=""):
    rows, chosen = [], []
    for name, candidates in METHODS.items():
        cells = []
        for label, case in CASES.items():
            best, points = cell(case, candidates, data)
            finished = [point for point in points if point]
            text = spread(scores(point)[1] for point in finished) if finished[1:] else ""
            cells.append(text + f" ({3 - len(finished)} diverged)" * (len(finished) < 3))
            megabytes = max(point["cost"]["total_bytes"] for point in finished) / 1e6
            chosen.append(f"{name} on {label}: {best}, {megabytes:.1f} MB")
        rows.append(f"| {name} | {' | '.join(cells)} |")
    print(*chosen, f"| method | {' | '.join(CASES)} |", *rows, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
