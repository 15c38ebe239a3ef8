"""What each part of thousandth.toml gives, and the criterion `rate` against coarser steps.

python experiments/thousandth_ablation.py [DATA]

The runs have a fixed number of rounds and no budget, so a change shows in accuracy and in bytes.
"""

import statistics
import sys

from standard_case import FULL_MB, STANDARD, recipe, spread, trained

CASE = {"dataset": "mnist-m.npz", "partition": "dirichlet:0.3"}
RECIPE = recipe() | {"num-server-rounds": 120}
EXACT_DOWN = {"downlink-codec": "float32", "saved-step": 0.0}
AUTOMATIC = {"codec": "lattice", "downlink-codec": "lattice", "saved-step": 0.0}


def with_rate(coefficient):
    return RECIPE | {"criteria": f"{RECIPE['criteria']},rate:{coefficient}"}


ROWS = {
    "the codec alone: full participation with automatic steps": STANDARD
    | AUTOMATIC
    | {"n-sc": 80, "num-server-rounds": 200, "eval-every": 0, "eval-clients": 4},
    "the schedule alone, in float32": RECIPE | EXACT_DOWN | {"codec": "float32"},
    "the schedule, with the lattice up": RECIPE | EXACT_DOWN,
    "the recipe": RECIPE,
    "with automatic steps": RECIPE | AUTOMATIC,
    "with `selector=uniform`": RECIPE | {"selector": "uniform"},
    "with `weight-average=0`": RECIPE | {"weight-average": 0.0},
    "with `aggregator=mean`": RECIPE | {"aggregator": "mean"},
    **{f"with `rate:{each}`": with_rate(each) for each in (0.002, 0.005, 0.015)},
    **{
        f"with steps of {up} up and {down} down": RECIPE
        | {"codec": f"lattice:{up}", "downlink-codec": f"lattice:{down}"}
        for up, down in ((0.02, 0.06), (0.011, 0.09), (0.016, 0.09), (0.022, 0.13))
    },
}


def main(data=""):
    for title, config in ROWS.items():
        configs = [config | CASE | {"seed": seed} for seed in range(3)]
        points = trained(configs, "thousandth-ablation.jsonl", data)
        up, down = (
            statistics.fmean(point["cost"][key] for point in points) / 1e6
            for key in ("up_bytes", "down_bytes")
        )
        accuracy = spread(point["test"]["accuracy"] for point in points)
        percent = 100 * (up + down) / FULL_MB["mnist-m"]
        print(f"| {title} | {accuracy} | {up:,.2f} | {down:,.2f} | {percent:.3f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
