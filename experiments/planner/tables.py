"""The tables of the planner's validation, from the runs that validate.py has stored.

python experiments/planner/tables.py
"""

import statistics
from collections import defaultdict

import numpy as np
from evidence import RESULTS, earlier_points
from held_out import DATASETS, stored
from validate import COUNT_BUDGETS, PAIRS, RIVALS, SPLITS

from fedmoo_app.records.point_log import read_log
from fedmoo_app.report.render.markdown import table

PERCENTS = (0.01, 0.03, 0.1, 1)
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


def whole_runs(split):
    checks = ["all 0.01", "recipe 0.01", "all 0.03", "all 0.1", "all 1", "recipe 1"]
    columns = {
        "full participation": (lambda d: [t["accuracy"] for t in FULL[d, split].values()], 3)
    }
    return by_dataset(columns | {c: (lambda d, c=c: scores(d, split, c), 3) for c in checks})


def recipe_scores(name, split, percent):
    return scores(name, split, f"recipe {percent}") or RECIPE[name, split, percent]


def against_rivals():
    rows = []
    for split in SPLITS:
        for percent in PERCENTS:
            leads, gaps, rivals = [], [], []
            for name in DATASETS:
                own = scores(name, split, f"all {percent}")
                recipe = recipe_scores(name, split, percent)
                if own and recipe:
                    others = [recipe, *(scores(name, split, f"{r} {percent}") for r in RIVALS)]
                    means = [np.mean(each) for each in others if each]
                    leads.append(100 * (np.mean(own) - means[0]))
                    gaps.append(100 * max(0, max(means) - np.mean(own)))
                    rivals.append(len(means))
            if leads:
                wins = f"{sum(lead > 0 for lead in leads)} of {len(leads)}"
                figures = [f"{np.median(leads):+.1f}", f"{min(leads):+.1f}", wins, min(rivals)]
                rows.append(
                    [split, percent, *figures, f"{np.median(gaps):.1f}", f"{max(gaps):.1f}"]
                )
    header = ["split", "% of the bytes", "points over the recipe: median", "least", "ahead on"]
    return table([*header, "rivals", "points behind the best: median", "most"], rows)


def keeping():
    columns = {}
    for split in SPLITS:
        costs = lambda d, s=split: [run["cost_percent"] for run in RUNS[d, s, "keep"].values()]  # noqa: E731
        columns[f"{split}: cost %"] = (lambda d, of=costs: of(d) and [np.mean(of(d))], 3)
        columns[f"{split}: kept %"] = (lambda d, s=split: kept(d, s, "keep"), 1)
    shares = [np.mean(each) for d in DATASETS for s in SPLITS if (each := kept(d, s, "keep"))]
    return f"{by_dataset(columns)}\n{sum(s >= 98.5 for s in shares)} of {len(shares)} keep 98.5%."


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
    pairs = {f"kept % by {both}": name for name, both in PAIRS.items()}
    columns |= {title: (lambda d, n=name: kept(d, "iid", n), 2) for title, name in pairs.items()}
    return by_dataset(columns | {"objective, over the rule's": (ratio, 2)})


def predictions():
    rows = []
    for title, checks in (("`all`", ("all ", "keep", "2 MB")), ("`counts`", ("counts", "trade"))):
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


def single_cases():
    rows = [
        [
            *case,
            spread(scores(*case), 4),
            spread([run["predicted_accuracy"] for run in by.values() if "megabytes" in run]),
            f"{np.mean([run['measured']['bytes'] for run in by.values()]) / 1e6:,.1f}",
        ]
        for case, by in RUNS.items()
        if case[2].startswith(("2 MB", "resnet"))
    ]
    return table(["dataset", "split", "run", "accuracy", "predicted", "MB"], rows)


if __name__ == "__main__":
    parts = (*map(whole_runs, SPLITS), against_rivals(), keeping(), counts(), predictions())
    print(*parts, single_cases(), sep="\n\n")
