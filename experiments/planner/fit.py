"""Fits the planner's network to the evidence, and takes its intervals from held-out families.

python experiments/planner/fit.py [FOLDER]

It needs no data. FOLDER gets each fold's network, for validate.py. Such a network has seen nothing
of its fold's families, and its intervals are the errors of the other folds.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from descent import PLAIN_TUNING, TUNING, fitted
from errors import errors_of, held_out_errors
from evidence import all_examples, all_runs, stored_jobs, stored_traits

from fedmoo_app.records.network_file import NetworkFile
from fedmoo_app.settings import DEFAULTS
from fedmoo_app.surrogate.designs import design_values
from fedmoo_app.surrogate.keys import RANGED
from fedmoo_app.surrogate.probe.network import SHIPPED, Network
from fedmoo_app.surrogate.probe.outside import sizes_of

# Each has one family of images, and most have another.
FOLDS = (
    *(("mnist", "adult"), ("usps", "parkinsons", "top"), ("digits", "har", "bc5cdr")),
    *(("kannada", "heart", "california"), ("notmnist", "tcga", "shakespeare")),
    *(("fashion", "cancer"), ("stl10", "diabetes", "diabetes130"), ("eurosat", "sst2")),
    *(("devanagari", "covertype"), ("cifar", "synthetic")),
)
NO_ERRORS = {"score": (0, 0), "log_loss": (0, 0), "kept": (0, 0)}


def network_of(examples, tuning=TUNING):
    """Without its ranges and its errors."""
    torch.set_num_threads(1)
    known = {"runs": len(set(examples.run)), "families": sorted(set(examples.family)), "ranges": {}}
    errors = dict.fromkeys(("errors", "regression_errors", "count_errors"), NO_ERRORS)
    errors["error_weights"] = (0, 0, 0)
    return Network(NetworkFile(format=1, **known, **errors, **fitted(examples, tuning)))


def ranges_of(examples):
    jobs, traits, rows, used = stored_jobs(), stored_traits(), [], set(examples.run)
    for run in all_runs():
        job, own = jobs[run["job"]], traits[run["job"]]
        if f"{run['job']} {run['run']}" in used:
            values = design_values(DEFAULTS | job["settings"] | run["settings"], own)
            row = sizes_of(own) | {field: values[field] for field in RANGED.values()}
            rows += [row | {"rounds": score[0]} for score in run["scores"]]
    ends = {name: np.quantile([row[name] for row in rows], (0, 1)) for name in rows[0]}
    return {name: [float(f"{end:.3g}") for end in pair] for name, pair in ends.items()}


def save(network, examples, residuals, path):
    known = network.file.plain() | errors_of(residuals) | {"ranges": ranges_of(examples)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(NetworkFile(**known).plain(), separators=(",", ":")) + "\n")


def fit_one(name, examples, tuning, folder, folds):
    networks, residuals = {}, {}
    for fold in folds:
        is_held = np.isin(examples.family, fold)
        networks[fold] = network_of(examples.rows(~is_held), tuning)
        residuals[fold] = held_out_errors(networks[fold], examples.rows(is_held))
    for fold in folds if folder else ():
        others = [residuals[other] for other in folds if other != fold]
        seen = examples.rows(~np.isin(examples.family, fold))
        for family in fold:
            save(networks[fold], seen, others, Path(folder, family, f"{name}.json"))
    save(network_of(examples, tuning), examples, list(residuals.values()), SHIPPED / f"{name}.json")


def main(folder=""):
    examples = all_examples()
    fit_one("plain", examples.rows(examples.is_plain), PLAIN_TUNING, folder, FOLDS)
    fit_one("general", examples, TUNING, folder, FOLDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
