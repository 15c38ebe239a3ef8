"""Draws the held-out plans against the fixed recipe, from the runs that validate.py has stored.

python experiments/planner/figure.py
"""

import numpy as np
from evidence import RESULTS
from held_out import DATASETS
from matplotlib.figure import Figure
from tables import FULL, PERCENTS, recipe_scores, scores
from validate import SPLITS

TITLES = dict(zip(SPLITS, ("IID", "skewed labels"), strict=True))


def shares(split, scores_of):
    """(datasets, budgets), in percent of full participation's accuracy."""
    means = [[np.mean(scores_of(name, split, p)) for p in PERCENTS] for name in DATASETS]
    full = [np.mean([test["accuracy"] for test in FULL[name, split].values()]) for name in DATASETS]
    return 100 * np.array(means) / np.array(full)[:, None]


def main():
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, split in zip(figure.subplots(1, 2, sharey=True), SPLITS, strict=True):
        planned = shares(split, lambda name, split, percent: scores(name, split, f"all {percent}"))
        axes.axhline(100, color="0.3", linestyle=":", label="full participation")
        axes.plot(PERCENTS, planned.T, color="C0", alpha=0.25, linewidth=0.8)
        axes.plot(PERCENTS, np.median(planned, axis=0), "o-", linewidth=2.2, label="planned")
        recipe = np.median(shares(split, recipe_scores), axis=0)
        axes.plot(PERCENTS, recipe, "s--", color="C1", markersize=4, label="one tuned recipe")
        axes.set(title=TITLES[split], xscale="log", xlabel="% of full participation's bytes")
        axes.set_xticks(PERCENTS, map(str, PERCENTS))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel="% of its test accuracy")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(RESULTS.parents[1] / "docs" / "figures" / "held-out-plans.png", dpi=130)


if __name__ == "__main__":
    main()
