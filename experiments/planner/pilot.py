"""Predictions without and with a pilot, against the full runs of pilot-cases.toml.

python experiments/planner/pilot.py DATA NETWORKS
"""

import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from evidence import RESULTS
from held_out import DATASETS, without

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.log import silent
from fedmoo_app.records.point_log import read_log
from fedmoo_app.report.render.markdown import table
from fedmoo_app.runs.planning.pilot import train_pilot
from fedmoo_app.runs.planning.predictors import smoothed_network
from fedmoo_app.runs.planning.question import question_of
from fedmoo_app.runs.planning.traits import traits_of
from fedmoo_app.runs.setup import set_up
from fedmoo_app.settings import parse_settings
from fedmoo_app.surrogate.pilot import Calibrated

CASE_KEYS = ("model", "optimizer", "partition")
ERRORS = ("accuracy error", "with pilot", "error in share kept", "with pilot")


def errors(config, runs):
    """Mean absolute errors in percentage points; shares are of the last, largest run."""
    setup = set_up(parse_settings(config | {"n-ac": "auto", "n-sc": "auto", "data-dir": "."}))
    traits = traits_of(setup)
    question = question_of(setup, traits, "counts")
    network = smoothed_network(setup, question)
    with torch_threads(1):
        pilot = train_pilot(setup.settings, setup.federation, question, silent)
    designs = question.designs([run["n_ac"] for run in runs], [run["n_sc"] for run in runs])
    measured = np.array([run["test"]["accuracy"] for run in runs])
    predicted = [
        each.predict(traits, designs).score
        for each in (network, Calibrated(network, question, pilot.observations))
    ]
    level = [np.abs(each - measured).mean() for each in predicted]
    shape = [np.abs(each / each[-1] - measured / measured[-1])[:-1].mean() for each in predicted]
    return 100 * np.array(level + shape)


def main(data, networks):
    networks, cases, figures = Path(networks).absolute(), defaultdict(list), {}
    os.chdir(data)
    for run in sorted(
        read_log(RESULTS / "pilot-cases.jsonl"), key=lambda r: (r["n_ac"], r["n_sc"])
    ):
        cases[run["dataset"], *(run["settings"][key] for key in CASE_KEYS)].append(run)
    for case, runs in sorted(cases.items()):
        with without(case[0], networks):
            figures[case] = errors(runs[0]["settings"] | {"dataset": DATASETS[case[0]][0]}, runs)
    figures["mean", "", "", ""] = np.mean(list(figures.values()), axis=0)
    rows = [[*case, *(f"{value:.2f}" for value in each)] for case, each in figures.items()]
    print(table(["dataset", *CASE_KEYS, *ERRORS], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
