"""Measures the traits of every job of the evidence, so that fitting needs no data.

python experiments/planner/describe.py DATA
"""

import json
import os
import sys

from evidence import JOBS, earlier_points, job_of, stored_jobs
from jobs import all_jobs
from tasks import TASKS

from fedmoo_app.runs.planning.traits import traits_of
from fedmoo_app.runs.setup import set_up
from fedmoo_app.settings import parse_settings

# Of the whole datasets, where the family is not the name itself.
FAMILIES = {"mnist-m": "mnist", "cifar10": "cifar", "cifar100": "cifar"}
FAMILIES |= {"fashion-mnist": "fashion", "kannada-mnist": "kannada"}
FILES = {"digits": "digits", "fashion-mnist": "fashion-mnist", "cifar10": "./cifar10"}


def main(data):
    os.chdir(data)
    jobs = {name: (TASKS[name.split("/")[0]].family, job) for name, job in all_jobs().items()}
    for point in earlier_points():
        name, config = job_of(point)
        config["dataset"] = FILES.get(point["dataset"], f"{point['dataset']}.npz")
        jobs.setdefault(name, (FAMILIES.get(point["dataset"], point["dataset"]), config))
    known = stored_jobs()
    for name, (family, config) in jobs.items():
        if name not in known:
            traits = traits_of(set_up(parse_settings(config | {"data-dir": "."})))
            record = {"format": 1, "job": name, "family": family, "settings": config}
            with JOBS.open("a") as file:
                print(json.dumps(record | {"traits": traits.plain()}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
