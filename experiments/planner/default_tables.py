"""The tables of default runs on real jobs, from the runs that defaults.py has stored.

python experiments/planner/default_tables.py
"""

from collections import defaultdict

import numpy as np
from defaults import BUDGETS, RATES, stored
from real_jobs import JOBS
from tables import spread

from fedmoo_app.report.render.markdown import table

RUNS = defaultdict(list)
for (name, check, _), run in sorted(stored().items()):
    RUNS[name, check].append(run)
EARLIER = ("released bare", "released whole")


def scores(name, check):
    return [run["test"][JOBS[name].metric] for run in RUNS[name, check]]


def ratio(name, field):
    own, bare = ([run[field] for run in RUNS[name, check]] for check in ("default", EARLIER[0]))
    return np.mean(own) / np.mean(bare)


def defaults():
    rows, leads = [], {}
    for name, job in JOBS.items():
        best = max(np.mean(scores(name, check)) for check in EARLIER)
        leads[name] = 100 * (np.mean(scores(name, "default")) - best)
        cells = [spread(scores(name, check)) for check in (*EARLIER, "default")]
        costs = f"{100 * ratio(name, 'bytes'):.1f}", f"{ratio(name, 'cpu_seconds'):.1f}"
        rows.append([job.kind, name, job.metric, *cells, f"{leads[name]:+.1f}", *costs])
    medians = [
        np.median([ratio(name, field) for name in JOBS]) for field in ("bytes", "cpu_seconds")
    ]
    last = f"{np.median(list(leads.values())):+.1f}", f"{100 * medians[0]:.1f}", f"{medians[1]:.1f}"
    header = ["Kind", "Job", "Score", "Counts only", "Earlier whole run", "Default", "Lead, points"]
    return table([*header, "% of the bytes", "CPU time"], [*rows, ["median", *[""] * 5, *last]])


def budgets():
    rows = [[name, *(spread(scores(name, f"{bits} bits")) for bits in BUDGETS)] for name in JOBS]
    return table(["Job", *(f"{bits:,} bits" for bits in BUDGETS)], rows)


def rates():
    rows = []
    for name in (name for name, job in JOBS.items() if job.kind == "own models"):
        won = ", ".join(f"{run['learning_rate']:.2g}" for run in RUNS[name, "default"])
        given = [spread(scores(name, f"rate {rate}")) for rate in RATES]
        rows.append([name, *given, spread(scores(name, "default")), won])
    return table(["Job", *map(str, RATES), "Race", "Its rates"], rows)


def predictions():
    by_kind = defaultdict(list)
    for (name, check), runs in RUNS.items():
        if check == "default" or check.endswith("bits"):
            own = [[r["test"][r["metric"]], r["predicted"], *r["interval"]] for r in runs]
            by_kind[JOBS[name].kind] += own
    by_kind["all"] = [each for rows in by_kind.values() for each in rows]
    rows = []
    for kind, values in by_kind.items():
        measured, predicted, low, high = np.transpose(values)
        errors, covered = predicted - measured, (low <= measured) & (measured <= high)
        figures = np.abs(errors).mean(), errors.mean(), np.median(high - low)
        rows.append([kind, len(values), *(f"{x:.3f}" for x in figures), f"{covered.mean():.0%}"])
    return table(["Kind", "Runs", "Mean error", "Bias", "Median width", "Coverage"], rows)


if __name__ == "__main__":
    print(defaults(), budgets(), rates(), predictions(), sep="\n\n")
