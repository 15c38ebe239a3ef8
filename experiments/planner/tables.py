"""The tables of the planner's validation, from the runs that validate.py has stored.

python experiments/planner/tables.py
"""

import statistics
from collections import defaultdict

import numpy as np
from evidence import RESULTS, earlier_points
from held_out import DATASETS, stored
from validate import COUNT_BUDGETS

from fedmoo_app.records.point_log import read_log
from fedmoo_app.report.render.markdown import table

PERCENTS = (0.01, 0.03, 0.1)
RUNS = defaultdict(dict)
for (*case, seed), run in stored().items():
    RUNS[tuple(case)][seed] = run
FULL = defaultdict(dict)
for point in earlier_points():
    if point["n_sc"] == 80 and point["settings"]["samples-per-client"] == 100:
        FULL[point["dataset"], point["settings"]["partition"]][point["seed"]] = point["test"]
RECIPE = defaultdict(list)
for point in read_log(RESULTS / "thousandth.jsonl"):
    percent = 1e8 * point["settings"]["budget-mb"] / (80 * 200 * 8 * point["parameters"])
    case = point["dataset"], point["settings"]["partition"], round(percent, 2)
    RECIPE[case].append(point["test"]["accuracy"])


def scores(*case):
    return [run["measured"]["accuracy"] for run in RUNS[case].values()]


def kept(dataset, split, check):
    full, runs = FULL[dataset, split], RUNS[dataset, split, check]
    return [100 * run["measured"]["accuracy"] / full[s]["accuracy"] for s, run in runs.items()]


def spread(values, digits=3):
    if not values:
        return ""
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"


def middle(cells, digits):
    means = [statistics.fmean(cell) for cell in cells if cell]
    return f"{statistics.median(means):.{digits}f}" if means else ""


def by_dataset(columns):
    """`columns` has, by title, what gives a dataset's values and their digits."""
    rows = [[d, *(spread(of(d), digits) for of, digits in columns.values())] for d in DATASETS]
    medians = [middle(map(of, DATASETS), digits) for of, digits in columns.values()]
    return table(["dataset", *columns], [*rows, ["median", *medians]])


def recipe_scores(name, percent):
    return scores(name, "iid", f"recipe {percent}") or RECIPE[name, "iid", percent]


def full_scores(name):
    return [test["accuracy"] for test in FULL[name, "iid"].values()]


def whole_runs():
    columns = {"Full participation": (full_scores, 3)}
    for p in PERCENTS:
        columns[f"Plan, {p}%"] = (lambda d, p=p: scores(d, "iid", f"all {p}"), 3)
        columns[f"Recipe, {p}%"] = (lambda d, p=p: recipe_scores(d, p), 3)
    return by_dataset(columns)


def counts():
    def objective(name, check):
        runs = [(run["settings"], run["measured"]) for run in RUNS[name, "iid", check].values()]
        return [((s["n-ac"] + s["n-sc"]) / 1.6) ** 2 + (100 * m["loss"]) ** 2 for s, m in runs]

    def ratio(name):
        pairs = zip(objective(name, "trade-off"), objective(name, "rule"), strict=False)
        return [own / rule for own, rule in pairs]

    columns = {
        f"kept % at {p}%": (lambda d, p=p: kept(d, "iid", f"counts {p}"), 2) for p in COUNT_BUDGETS
    }
    return by_dataset(columns | {"objective, over the rule's": (ratio, 2)})


def predictions():
    rows = []
    for title, checks in (("`all`", ("all ", "2 MB")), ("`counts`", ("counts", "trade"))):
        runs = [r for case, by in RUNS.items() if case[2].startswith(checks) for r in by.values()]
        if not runs:
            continue
        measured = np.array([run["measured"]["accuracy"] for run in runs])
        errors = np.array([run["predicted_accuracy"] for run in runs]) - measured
        low, high = np.transpose([run["accuracy_interval"] for run in runs])
        covered = np.mean((low <= measured) & (measured <= high))
        figures = np.abs(errors).mean(), errors.mean(), np.abs(errors).max(), np.median(high - low)
        rows.append([title, len(runs), *(f"{each:.3f}" for each in figures), f"{covered:.0%}"])
        if title == "`all`":
            used = [run["measured"]["bytes"] / 1e6 / run["megabytes"] for run in runs]
            whole = [
                run["measured"]["rounds"] == run["settings"]["num-server-rounds"] for run in runs
            ]
            paced = f"{sum(whole)} complete their rounds, on {min(used):.1%} to {max(used):.1%}."
    header = ["plan", "runs", "mean error", "mean excess", "largest", "median width", "covered"]
    return f"{table(header, rows)}\n{paced}"


def mnist():
    rows = [
        [
            *case,
            spread(scores(*case), 4),
            spread([run["predicted_accuracy"] for run in by.values() if "megabytes" in run]),
            f"{np.mean([run['measured']['bytes'] for run in by.values()]) / 1e6:,.1f}",
        ]
        for case, by in RUNS.items()
        if case[2].startswith("2 MB")
    ]
    return table(["dataset", "split", "run", "accuracy", "predicted", "MB"], rows)


if __name__ == "__main__":
    print(whole_runs(), counts(), predictions(), mnist(), sep="\n\n")
