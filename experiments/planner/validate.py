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

import numpy as np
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
# They cost what the plans within the smaller of those budgets do.
PAIRS = {f"pair {n_ac}": (n_ac, 61 - n_ac) for n_ac in (57, 53, 47)}
# How far each rival of a plan moves a key, as a factor.
RIVALS = {
    "more clients": {"n-sc": 2, "num-server-rounds": 0.5},
    "more work": {"local-steps": 2, "learning-rate": 0.6},
    "fewer bits": {"num-server-rounds": 1.6, "local-steps": 0.6},
}
RESNET = {"dataset": "kannada-mnist.npz", "model": "resnet18", "num-partitions": 20}
RESNET |= {"validation-fraction": 0.0, "samples-per-client": 200, "num-server-rounds": 12}


@functools.cache
def full_megabytes(dataset):
    schema = load_dataset(DATASETS[dataset][0], ".").schema
    parameters = sum(
        p.numel() for p in cnn(schema.input_shape, len(schema.class_names)).parameters()
    )
    return 80 * 200 * 2 * 4 * parameters / 1e6


def job(dataset, split, seed):
    return STANDARD | {"dataset": DATASETS[dataset][0], "partition": split, "seed": seed}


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
    return plan_of(networks, dataset, config | limit | {"plan-scope": "all"})


def counts(networks, dataset, config, percent):
    config = config | {"num-server-rounds": 200}
    if not percent:
        return plan_of(networks, dataset, config, "trade_off")
    everyone = fedmoo_app.plan(config, n_ac=80, n_sc=80, data_dir=".")["chosen"]["megabytes"]
    return plan_of(networks, dataset, config | {"budget-mb": round(everyone * percent / 100, 6)})


def pair(_, __, config, n_ac, n_sc):
    own = {"n-ac": n_ac, "n-sc": n_sc, "num-server-rounds": 200, "eval-every": 0}
    return {"settings": config | own}


def recipe(_, dataset, config, percent):
    return {"settings": RECIPE | config | within(dataset, percent) | {"num-server-rounds": 9999}}


def rival(networks, dataset, config, percent, name):
    settings = whole(networks, dataset, config, percent)["settings"]
    for key, factor in RIVALS[name].items():
        settings[key] = type(settings[key])(np.round(factor * settings[key], 3)) or 1
    memory = RIVALS[name].get("num-server-rounds", 1) / (1 - settings["weight-average"])
    return {"settings": settings | {"weight-average": round(max(0, 1 - 1 / memory), 3)}}


def standard(checks, splits=SPLITS, seeds=SEEDS):
    for seed, dataset, split, name in itertools.product(seeds, DATASETS, splits, checks):
        make, *more = checks[name]
        yield (dataset, split, name, seed), make, job(dataset, split, seed), more


def mnist():
    for seed, split in itertools.product(SEEDS, SPLITS):
        config = {"dataset": "mnist.npz", "budget-mb": 2, "partition": split, "seed": seed}
        yield ("mnist", split, "2 MB", seed), whole, config, [0]


def resnet():
    reference = RESNET | {"n-ac": 20, "n-sc": 20, "eval-every": 0, "eval-clients": 0}
    yield ("kannada-mnist", "iid", "resnet float32", 0), lambda *_: {"settings": reference}, {}, []
    free = {key: value for key, value in RESNET.items() if key != "num-server-rounds"}
    for megabytes in (100, 300, 1000):
        config = free | {"budget-mb": megabytes, "compute-limit": 0.12}
        yield ("kannada-mnist", "iid", f"resnet {megabytes} MB", 0), whole, config, [0]


TIGHT = {f"all {percent}": (whole, percent) for percent in (0.01, 0.03, 0.1)}
COUNTS = {f"counts {percent}": (counts, percent) for percent in COUNT_BUDGETS}
PARTS = {
    "mnist": mnist,
    "fixed": lambda: itertools.chain(
        standard({"recipe 0.01": (recipe, 0.01)}), standard({"rule": (pair, 40, 5)}, ["iid"])
    ),
    "tight": lambda: standard(TIGHT | {"keep": (whole, 0)}),
    "counts": lambda: standard(COUNTS | {"trade-off": (counts, 0)}, ["iid"]),
    "pairs": lambda: standard({name: (pair, *both) for name, both in PAIRS.items()}, ["iid"]),
    "resnet": resnet,
    "ample recipe": lambda: standard({"recipe 1": (recipe, 1)}, seeds=[0]),
    "ample": lambda: standard({"all 1": (whole, 1)}),
    "rivals": lambda: standard(
        {f"{name} {p}": (rival, p, name) for p in (0.01, 0.03, 0.1) for name in RIVALS}, seeds=[0]
    ),
    "ample rival": lambda: standard({"more clients 1": (rival, 1, "more clients")}, seeds=[0]),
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
