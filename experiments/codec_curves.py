"""Accuracy against bytes for every codec under the schedule of thousandth.toml.

python experiments/codec_curves.py [DATA]

It draws docs/figures/accuracy-per-byte.png. Every mark is a run of its own with a budget. For each
budget, a rival's bits and then its weight average are chosen on validation sets. The lattice runs
the recipe unchanged, and it alone pays for a final evaluation.
"""

import statistics
import sys

import numpy as np
from matplotlib.figure import Figure
from standard_case import HERE, budget, full_accuracy, recipe, spread, trained

SHOWN = {"mnist-m": "MNIST-M", "eurosat": "EuroSAT"}
TUNED_ON = ("mnist", "cifar10")
COMMON = {"partition": "dirichlet:0.3", "num-server-rounds": 300}
RIVAL = {"saved-step": 0.0, "eval-clients": 0}
AVERAGES = (0.7, 0.0, 0.92)
# The codecs up and down to choose from.
RIVALS = {
    "dither": [("dither:2", f"dither:{bits}") for bits in (2, 3, 4, 6)],
    "FedPAQ": [(f"fedpaq:{up}", f"fedpaq:{down}") for up, down in ((2, 3), (2, 4), (2, 6), (4, 4))],
    "top-k": [
        (f"topk:{share}", f"dither:{bits}")
        for share, bits in ((0.01, 4), (0.05, 3), (0.05, 4), (0.05, 6))
    ],
    "float32": [("float32", "float32")],
}
PERCENTS = {
    "lattice": (0.01, 0.03, 0.1, 0.3),
    **dict.fromkeys(RIVALS, (0.03, 0.1, 0.3, 1)),
    "float32": (0.1, 0.3, 1, 3),
}


def run(change, percent, datasets, seeds, data):
    common = recipe() | COMMON | change
    configs = [
        common | budget(name, percent) | {"dataset": file, "seed": seed}
        for name, file in datasets.items()
        for seed in seeds
    ]
    return trained(configs, "codec-curves.jsonl", data)


def best_of(changes, percent, data):
    def merit(change):
        files = {name: f"{name}-validation.npz" for name in TUNED_ON}
        points = run(change, percent, files, [100], data)
        return np.prod([point["test"]["accuracy"] if point else 0 for point in points])

    return max(changes, key=merit)


def tuned(family, percent, data):
    if family not in RIVALS:
        return {}
    first = RIVAL | {"weight-average": AVERAGES[0]}
    pairs = [first | {"codec": up, "downlink-codec": down} for up, down in RIVALS[family]]
    codecs = best_of(pairs, percent, data)
    return best_of([codecs | {"weight-average": decay} for decay in AVERAGES], percent, data)


def measured(data):
    """By dataset and family: for each budget, the seeds' shares of the bytes and accuracies."""
    curves = {name: {family: [] for family in PERCENTS} for name in SHOWN}
    for family, percents in PERCENTS.items():
        for percent in percents:
            change, cells = tuned(family, percent, data), []
            for name in SHOWN:
                points = run(change, percent, {name: f"{name}.npz"}, range(3), data)
                one_percent = budget(name, 1)["budget-mb"] * 1e6
                spent = [point["cost"]["total_bytes"] / one_percent for point in points]
                accuracies = [point["test"]["accuracy"] for point in points]
                curves[name][family].append((spent, accuracies))
                cells.append(spread(accuracies))
            print(f"| {family} | {percent} | {' | '.join(cells)} | {change} |")
    return curves


def draw(curves):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(SHOWN)), SHOWN.items(), strict=True):
        full = statistics.fmean(full_accuracy()[name, COMMON["partition"]].values())
        axes.axhline(full, color="0.3", linestyle=":", label="full participation, at 100%")
        for (family, curve), marker in zip(curves[name].items(), "osD^v", strict=True):
            spent, accuracies = np.swapaxes(curve, 0, 1)
            axes.errorbar(
                spent.mean(axis=1),
                accuracies.mean(axis=1),
                accuracies.std(axis=1, ddof=1),
                label=family,
                marker=marker,
                markersize=4,
                linewidth=2.2 if family == "lattice" else 1.1,
            )
        axes.set(title=title, xscale="log", xlabel="% of full participation's bytes")
        axes.set(ylabel="test accuracy")
        axes.set_xticks(ticks := (0.01, 0.03, 0.1, 0.3, 1, 3), map(str, ticks))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(HERE.parent / "docs" / "figures" / "accuracy-per-byte.png", dpi=130)


if __name__ == "__main__":
    draw(measured(*sys.argv[1:] or [""]))
