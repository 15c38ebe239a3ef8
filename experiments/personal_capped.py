"""`personal.toml` on a split drawn by PFLlib's rule.

python experiments/personal_capped.py DATA

There, a client that has reached the mean size gets none of the remaining classes, and each client
tests on a quarter of its own samples.
"""

import sys
import tomllib
from pathlib import Path

import numpy as np
from standard_case import HERE, spread, trained

from fedmoo_app.data.loading import load_dataset

CLIENTS, ALPHA, FEWEST, SEEDS = 20, 0.1, 40, range(3)


def owners(labels, rng):
    owner = np.full(len(labels), -1)
    for label in np.unique(labels):
        sizes = np.bincount(owner[owner >= 0], minlength=CLIENTS)
        chances = rng.dirichlet([ALPHA] * CLIENTS) * (sizes < len(labels) / CLIENTS)
        owner[labels == label] = rng.choice(
            CLIENTS, (labels == label).sum(), p=chances / chances.sum()
        )
    return owner if np.bincount(owner, minlength=CLIENTS).min() >= FEWEST else owners(labels, rng)


def split(data, seed):
    path = Path(data, f"fashion-capped-{seed}.npz")
    if not path.exists():
        dataset, rng = load_dataset("fashion-mnist", data), np.random.default_rng(seed)
        x = np.concatenate([dataset.x_train, dataset.x_test])[..., 0]
        y = np.concatenate([dataset.y_train, dataset.y_test])
        arrays, is_test = {"x": x, "y": y, "client": owners(y, rng)}, rng.random(len(y)) < 0.25
        parts = {f"{name}_train": each[~is_test] for name, each in arrays.items()}
        np.savez(path, **parts, **{f"{name}_test": each[is_test] for name, each in arrays.items()})
    return {"dataset": path.name, "partition": "site", "seed": seed}


def main(data):
    sweep = tomllib.loads((HERE / "personal.toml").read_text())
    for run in sweep["runs"]:
        configs = [sweep["settings"] | run | split(data, seed) for seed in SEEDS]
        points = trained(configs, "personal-capped.jsonl", data)
        scores = [p["baselines"]["alone"] if p.get("baselines") else p["personal"] for p in points]
        print(run, spread(each["accuracy"] for each in scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
