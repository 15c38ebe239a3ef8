"""Trains the plans of networks that never saw the dataset's family. tables.py prints the outcome.

python experiments/planner/validate.py DATA NETWORKS [PART ...]

NETWORKS is the folder that fit.py filled. The parts are those of PARTS; by default, all.
Stored runs are not trained again, so after a new fit remove those that have a prediction.
"""

import functools
import itertools
import os
import sys
import tomllib
from pathlib import Path

from held_out import DATASETS, planned, train_missing, without

import fedmoo_app
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.tasks.networks.models import cnn

SEEDS, SPLITS = (0, 1, 2), ("iid", "dirichlet:0.3")
STANDARD = {"num-partitions": 80, "samples-per-client": 100, "validation-fraction": 0.0}
RECIPE = tomllib.loads(Path(__file__).parents[1].joinpath("thousandth.toml").read_text())[
    "settings"
]
COUNT_BUDGETS = (38.75, 63.125)


@functools.cache
def full_megabytes(dataset):
    schema = load_dataset(DATASETS[dataset][0], ".").schema
    parameters = sum(
        p.numel() for p in cnn(schema.input_shape, len(schema.class_names)).parameters()
    )
    return 80 * 200 * 2 * 4 * parameters / 1e6


def job(dataset, seed):
    return STANDARD | {"dataset": DATASETS[dataset][0], "partition": "iid", "seed": seed}


def within(dataset, percent):
    return {"budget-mb": round(full_megabytes(dataset) * percent / 100, 6)}


def plan_of(networks, dataset, config, point="chosen"):
    with without(DATASETS[dataset][1], networks):
        found = planned(config, point)
    found["settings"].pop("data-dir")
    # The server's scores before the end change nothing, and take long.
    is_free = found["settings"].get("validation-fraction") == 0
    return found | {"settings": found["settings"] | ({"eval-every": 0} if is_free else {})}


def whole(networks, dataset, config, percent):
    limit = within(dataset, percent) if percent else {}
    return plan_of(networks, dataset, config | limit)


def counts(networks, dataset, config, percent):
    config = config | {"num-server-rounds": 200, "plan-scope": "counts"}
    if not percent:
        return plan_of(networks, dataset, config, "trade_off")
    everyone = fedmoo_app.plan(config, n_ac=80, n_sc=80, data_dir=".")["chosen"]["megabytes"]
    return plan_of(networks, dataset, config | {"budget-mb": round(everyone * percent / 100, 6)})


def pair(_, __, config, n_ac, n_sc):
    own = {"n-ac": n_ac, "n-sc": n_sc, "num-server-rounds": 200, "eval-every": 0}
    # The same as a plan of the counts takes for so many rounds.
    return {"settings": config | own | {"weight-average": 0.91}}


def recipe(_, dataset, config, percent):
    return {"settings": RECIPE | config | within(dataset, percent) | {"num-server-rounds": 9999}}


def standard(checks):
    for seed, dataset, name in itertools.product(SEEDS, DATASETS, checks):
        make, *more = checks[name]
        yield (dataset, "iid", name, seed), make, job(dataset, seed), more


def mnist():
    for seed, split in itertools.product(SEEDS, SPLITS):
        config = {"dataset": "mnist.npz", "budget-mb": 2, "partition": split, "seed": seed}
        yield ("mnist", split, "2 MB", seed), whole, config, [0]


TIGHT = {f"all {percent}": (whole, percent) for percent in (0.01, 0.03, 0.1)}
COUNTS = {f"counts {percent}": (counts, percent) for percent in COUNT_BUDGETS}
PARTS = {
    "mnist": mnist,
    "tight": lambda: standard(TIGHT | {"recipe 0.01": (recipe, 0.01)}),
    "counts": lambda: standard(COUNTS | {"trade-off": (counts, 0), "rule": (pair, 40, 5)}),
}


def main(data, networks, *parts):
    networks = Path(networks).absolute()
    os.chdir(data)
    train_missing(
        (case, functools.partial(make, networks, case[0], config, *more))
        for part in parts or PARTS
        for case, make, config, more in PARTS[part]()
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
