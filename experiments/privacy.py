"""Accuracy against epsilon under the default settings, with the cost of the noised schema.

python experiments/privacy.py [DATA]

The noise is the system's, so no run repeats exactly. Finished runs are not repeated.
"""

import csv
import itertools
import json
import sys
import tempfile
from pathlib import Path

from flwr.supercore.task_identity import TaskIdentity
from standard_case import HERE, spread, trained

import fedmoo_app

sys.path.append(str(HERE.parent / "tests" / "support"))
from fake_grid import FakeGrid

EPSILONS = (4, 1, 8)
CLIENTS = {"dataset": "mnist.npz", "num-partitions": 1000, "privacy": "client"}
HOSPITALS = {"dataset": "heart", "partition": "site:hospital", "privacy": "sample"}
ON_SITES = HERE / "results" / "privacy-sites.jsonl"


def simulated(config, epsilon, seeds, data):
    configs = [config | {"epsilon": epsilon, "seed": seed} for seed in range(seeds)]
    points = trained(configs, "privacy.jsonl", data)
    first, scores = points[0], [spread(p["test"][n] for p in points) for n in ("accuracy", "auc")]
    print(
        f"{config['dataset']}, epsilon {epsilon}: accuracy and AUC {scores}; n-sc {first['n_sc']}, "
        f"{first['rounds']} rounds, {first['planned_settings']}, {first['privacy']}"
    )


def as_sites(data, folder):
    """Each hospital's node config, with its rows in `folder`."""
    for split in ("train", "test"):
        with Path(data, "heart", f"{split}.csv").open() as file:
            header, *rows = csv.reader(file)
        for name in (names := sorted({row[-1] for row in rows})):
            (folder / name).mkdir(exist_ok=True)
            own = [header, *(row for row in rows if row[-1] == name)]
            (folder / name / f"{split}.csv").write_text("\n".join(",".join(r[:-1]) for r in own))
    return [{"data-path": str(folder / name)} for name in names]


def on_sites(epsilon, seed, data):
    """The sites' own ClientApp answers in this process, so each site adds its own noise."""
    TaskIdentity._task_id = TaskIdentity._run_id = TaskIdentity._node_id = 1
    with tempfile.TemporaryDirectory() as folder:
        config = {"sites": "4", "privacy": "sample", "epsilon": epsilon, "seed": seed}
        strategy = fedmoo_app.FedMooStrategy(config | {"output-dir": f"{folder}/run"}, log=len)
        strategy.start(FakeGrid(as_sites(data, Path(folder)), on_ray=False))
        summary, model = strategy.run_summary, fedmoo_app.load_model(f"{folder}/run")
        exact = model.evaluate(Path(data, "heart", "test.csv"))
    return {
        **{"epsilon": epsilon, "seed": seed, "rounds": summary["rounds"]},
        **{"accuracy": exact["accuracy"], "auc": exact["auc"], "columns": len(model.feature_names)},
        "noised_accuracy": summary["test"]["accuracy"],
        "statistics_noise_multiplier": summary["privacy"]["statistics_noise_multiplier"],
    }


def sites(data, seeds=10):
    ON_SITES.touch()
    runs = list(map(json.loads, ON_SITES.read_text().splitlines()))
    for epsilon, seed in itertools.product(EPSILONS if data else (), range(seeds)):
        if not any((run["epsilon"], run["seed"]) == (epsilon, seed) for run in runs):
            runs.append(on_sites(epsilon, seed, data))
            with ON_SITES.open("a") as file:
                print(json.dumps(runs[-1]), file=file)
    for epsilon in EPSILONS:
        own = [run for run in runs if run["epsilon"] == epsilon]
        names = ("accuracy", "auc", "noised_accuracy", "columns")
        print(f"sites, epsilon {epsilon}:", {n: spread(run[n] for run in own) for n in names})


def main(data=""):
    for epsilon in EPSILONS:
        simulated(HOSPITALS, epsilon, 10, data)
    sites(data)
    for epsilon in EPSILONS:
        simulated(CLIENTS, epsilon, 3, data)


if __name__ == "__main__":
    main(*sys.argv[1:])
