"""Draws the held-out plans against the fixed recipe, from the runs that validate.py has stored.

python experiments/planner/figure.py
"""

import numpy as np
from evidence import RESULTS
from held_out import DATASETS
from matplotlib.figure import Figure
from tables import PERCENTS, full_scores, recipe_scores, scores


def shares(scores_of):
    """(datasets, budgets), in percent of full participation's accuracy."""
    means = [[np.mean(scores_of(name, p)) for p in PERCENTS] for name in DATASETS]
    return 100 * np.array(means) / np.array([[np.mean(full_scores(name))] for name in DATASETS])


def main():
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes, planned = figure.subplots(), shares(lambda name, p: scores(name, "iid", f"all {p}"))
    axes.axhline(100, color="0.3", linestyle=":", label="full participation")
    axes.plot(PERCENTS, planned.T, color="C0", alpha=0.25, linewidth=0.8)
    axes.plot(PERCENTS, np.median(planned, axis=0), "o-", linewidth=2.2, label="planned")
    recipe = np.median(shares(recipe_scores), axis=0)
    axes.plot(PERCENTS, recipe, "s--", color="C1", markersize=4, label="one tuned recipe")
    axes.set(
        xscale="log", xlabel="% of full participation's bytes", ylabel="% of its test accuracy"
    )
    axes.set_xticks(PERCENTS, map(str, PERCENTS))
    axes.set_xticks([], minor=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(RESULTS.parents[1] / "docs" / "figures" / "held-out-plans.png", dpi=130)


if __name__ == "__main__":
    main()
