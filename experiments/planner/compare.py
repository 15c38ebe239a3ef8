"""The networks against the regressors and complexity measures, on the counts of held-out families.

python experiments/planner/compare.py NETWORKS

All predict the saved model's scores for the pairs that were measured on the standard case.
"""

import sys
from pathlib import Path

import numpy as np
from errors import grids, measured_grids
from evidence import stored_jobs
from held_out import DATASETS

from fedmoo_app.records.design_point import Measurement
from fedmoo_app.records.network_file import NetworkFile
from fedmoo_app.records.surrogate_file import TARGETS
from fedmoo_app.report.render.markdown import table
from fedmoo_app.surrogate.paper.complexity import MEASURES
from fedmoo_app.surrogate.paper.evaluation import regret
from fedmoo_app.surrogate.paper.features import examples_of, inputs_of
from fedmoo_app.surrogate.paper.points import read_points
from fedmoo_app.surrogate.paper.regressors import REGRESSORS, fit_model
from fedmoo_app.surrogate.predictor import from_badness
from fedmoo_app.surrogate.probe.network import Network


def figures(grid, predicted):
    """The error in accuracy, and the regrets for accuracy and loss."""
    regrets = [regret(t, grid["cost"], grid[t], predicted[t]) for t in reversed(TARGETS)]
    return [np.abs(predicted["accuracy"] - grid["accuracy"]).mean(), *regrets]


def main(networks):
    found, corpus = {}, read_points()
    for name, (_, family) in DATASETS.items():
        network = Network(NetworkFile.load(Path(networks, family, "plain.json")))
        jobs = {job for job in stored_jobs() if job.startswith(f"whole {name}/iid 80 100 ")}
        others = examples_of([point for point in corpus if DATASETS[point.dataset][1] != family])
        for grid, (_, pairs) in zip(grids(network, jobs), measured_grids(jobs), strict=True):
            own = {target: grid[f"predicted {target}"] for target in TARGETS}
            found.setdefault(("networks", "probe"), []).append(figures(grid, own))
            inputs = inputs_of([Measurement.model_validate(each[0]) for each in pairs.values()])
            for rival in ((r, measure) for r in REGRESSORS for measure in MEASURES):
                models = {target: fit_model(others, target, *rival) for target in TARGETS}
                own = {t: from_badness(t, model.predict(inputs)) for t, model in models.items()}
                found.setdefault(rival, []).append(figures(grid, own))
    means = {rival: np.mean(each, axis=0) for rival, each in found.items()}
    best = {r: min((k for k in means if k[0] == r), key=lambda k: means[k][1]) for r, _ in means}
    rows = [
        [*k, f"{means[k][0]:.3f}", *(f"{100 * m:.2f}" for m in means[k][1:])] for k in best.values()
    ]
    header = ["surrogate", "measure", "error in accuracy", "regret, points", "regret in loss, %"]
    print(table(header, rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
