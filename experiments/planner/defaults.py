"""Trains the jobs of real_jobs.py as a user would, with networks that never saw the job's family.

python experiments/planner/defaults.py DATA NETWORKS [PART ...]

NETWORKS is the folder that fit.py filled. The part `released` is for a checkout of ac60215, which
must then be first on PYTHONPATH; it uses that release's own networks. Stored runs are not repeated.
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from real_jobs import JOBS, write_files

import fedmoo_app

RUNS = Path(__file__).resolve().parents[1] / "results" / "planner-defaults.jsonl"
SEEDS = (0, 1, 2)
# These figures are of the planner of networks, which `model=auto` does not use for a table.
NETWORK = {"model": "cnn"}
# In bits for each of the model's weights.
BUDGETS = (100, 1000, 10000)
RATES = (0.005, 0.015, 0.05, 0.15, 0.5)
SCORES = ("loss", "accuracy", "auc", "balanced_accuracy", "r2")


def stored():
    """By job, check and seed."""
    lines = RUNS.read_text().splitlines() if RUNS.exists() else []
    return {tuple(run["case"]): run for run in map(json.loads, lines)}


def start_of(name, seed):
    """The run that a warm start continues. With its counts fixed, each release trains it alike."""
    folder = Path("jobs", f"{name} {seed}")
    if not folder.exists():
        fedmoo_app.run(
            NETWORK | JOBS[name].before, seed=seed, output_dir=folder, log=lambda _: None
        )
    return str(folder)


def trained(name, seed, keys):
    job = JOBS[name]
    config = NETWORK | job.keys | keys | ({"init-from": start_of(name, seed)} if job.before else {})
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        summary = fedmoo_app.run(config, seed=seed, output_dir=folder, log=lambda _: None)
    plan = summary["plan"] or {"chosen": {}}
    return {
        "test": {key: round(value, 5) for key in SCORES if (value := summary["test"].get(key))},
        "bytes": summary["cost"]["total_bytes"],
        "cpu_seconds": round(time.process_time() - started, 1),
        **{key: summary[key] for key in ("n_ac", "n_sc", "rounds", "parameters")},
        "learning_rate": (summary.get("pilot") or {}).get(
            "learning_rate", summary["config"]["learning-rate"]
        ),
        "saved_round": summary.get("saved_round"),
        "validation_loss": (summary["validation"] or {}).get("loss"),
        "metric": plan.get("metric"),
        "predicted": plan["chosen"].get("predicted_accuracy"),
        "interval": plan["chosen"].get("accuracy_interval"),
    }


def released():
    checks = {"released bare": {}, "released whole": {"plan-scope": "all"}}
    for seed, name, check in itertools.product(SEEDS, JOBS, checks):
        yield name, check, seed, checks[check]


def default():
    for seed, name in itertools.product(SEEDS, JOBS):
        yield name, "default", seed, {}


def budgets(*budgets, kinds=()):
    names = [name for name, job in JOBS.items() if job.kind in kinds or not kinds]
    for seed, name, bits in itertools.product(SEEDS, names, budgets):
        # A warm start's weights alone take 32 bits for each client.
        if JOBS[name].before and bits == BUDGETS[0]:
            continue
        parameters = stored()[name, "default", seed]["parameters"]
        yield name, f"{bits} bits", seed, {"budget-mb": round(bits * parameters / 8e6, 6)}


def rates():
    names = [name for name, job in JOBS.items() if job.kind == "own models"]
    for seed, name, rate in itertools.product(SEEDS, names, RATES):
        yield name, f"rate {rate}", seed, {"learning-rate": rate}


PARTS = {
    "default": default,
    "rates": rates,
    "budgets": lambda: budgets(*BUDGETS[:2]),
    # These overfit soonest, or have no run at the smallest budget.
    "ample": lambda: budgets(BUDGETS[2], kinds=("rare classes", "warm starts")),
    "released": released,
}


def held_out(name, check, networks):
    if check.startswith("released"):
        return contextlib.nullcontext()
    # Late, as it needs this checkout's code.
    from held_out import without

    return without(JOBS[name].family, networks)


def main(data, networks, *parts):
    networks = Path(networks).absolute()
    os.chdir(data)
    write_files()
    for name, check, seed, keys in (c for part in parts for c in PARTS[part]()):
        if (name, check, seed) not in stored():
            with held_out(name, check, networks):
                record = {"format": 1, "case": [name, check, seed], **trained(name, seed, keys)}
            with RUNS.open("a") as file:
                print(json.dumps(record, separators=(",", ":")), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
