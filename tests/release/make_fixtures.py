"""Write one of everything that fedmoo stores, for later releases to open.

Run it with fedmoo checked out at the release's commit:

    python tests/release/make_fixtures.py /srv/fedmoo-fixtures
    cp -r /srv/fedmoo-fixtures tests/release/COMMIT

Runs record absolute paths, so the target is a neutral folder that does not exist yet. It starts
Flower and Ray on loopback and takes a few minutes. Never edit or remake a release's files.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fedmoo_app

SITES = ("east", "north", "south")
FROZEN = "release_code:frozen"
TABLE = {"dataset": "data/visits.csv", "label-column": "outcome", "device": "cpu"}
IMAGES = {"dataset": "data/shapes.npz", "device": "cpu"}
SHORT = {"num-partitions": 6, "num-server-rounds": 4, "eval-every": 2}
FINISHED = {
    "images": IMAGES | SHORT | {"n-sc": 3},
    "table": TABLE | SHORT | {"model": "mlp", "budget-mb": 1.2},
}
STATEFUL = TABLE | {
    "partition": "dirichlet:2",
    "num-partitions": 6,
    "n-ac": 5,
    "n-sc": 3,
    "num-server-rounds": 6,
    "eval-every": 2,
    "criteria": "l2:0.001,proximal:0.05",
    "aggregator": "momentum:0.8",
    "codec": "topk:0.25",
}
INTERRUPTED = {
    "divfl": STATEFUL | {"selector": "divfl"},
    "oort": STATEFUL | {"selector": "oort", "client-costs": "lognormal:1", "patience": 5},
    "frozen": STATEFUL | {"selector": "uniform", "model": FROZEN},
}
QUESTION = TABLE | {"num-partitions": 8, "num-server-rounds": 10, "plan-goal": "keep:0.9"}
SWEEP = """\
format = 1

[settings]
dataset = "digits"
num-partitions = 8
num-server-rounds = 10
eval-every = 5
device = "cpu"

[[runs]]
n-ac = [1, 2, 4, 6, 8]
n-sc = [1, 2, 4, 8]

[[runs]]
n-ac = 4
n-sc = 2
lambda = [0, 0.5]
seed = [0, 1]
criteria = "l2:0.01"
partition = "dirichlet:0.5"
selector = "power-of-choice:2"
aggregator = "nesterov"
codec = "fedpaq:8"
downlink = "selected"
budget-mb = 50
"""


def write_data():
    rng = np.random.default_rng(0)
    Path("data/sites").mkdir(parents=True)
    y = np.arange(180) % 3
    x = rng.integers(0, 160, (180, 8, 8, 3))
    x[y == 0, 3:5] += 60
    x[y == 1, :, 3:5] += 60
    x[y == 2, 2:6, 2:6, 0] += 60
    x = x.astype(np.uint8)
    splits = {"x_train": x[:144], "y_train": y[:144], "x_test": x[144:], "y_test": y[144:]}
    np.savez_compressed("data/shapes.npz", class_names=["bar", "pole", "spot"], **splits)
    write_table("data/visits.csv", 240, ("day", "night", "weekend"), rng)
    write_table("data/new-visits.csv", 30, ("day", "night", "weekend"), rng)
    shifts = (("day", "night"), ("day", "weekend"), ("day", "night", "weekend"))
    for site, rows, own in zip(SITES, (75, 90, 105), shifts, strict=True):
        write_table(f"data/sites/{site}.csv", rows, own, rng)


def write_table(path, rows, shifts, rng):
    lines = ["age,pulse,shift,outcome"]
    for label in np.arange(rows) % 3:
        age, pulse = rng.normal(40 + 12 * label, 9), rng.normal(70 + 15 * (label == 1), 8)
        outcome = ("home", "ward", "surgery")[label]
        lines.append(f"{age:.1f},{pulse:.1f},{rng.choice(shifts)},{outcome}")
    Path(path).write_text("\n".join(lines) + "\n")


def fedmoo(*arguments, config=None):
    pairs = [f"{key}={value}" for key, value in (config or {}).items()]
    command = [sys.executable, "-m", "fedmoo_app", *arguments, *pairs]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def keep_model_alone(config, name):
    model = Path(fedmoo_app.run(config)["folder"], "model.safetensors")
    Path("models").mkdir(exist_ok=True)
    shutil.copy(model, f"models/{name}.safetensors")


def interrupt(line):
    if line.startswith("round 3/"):
        raise KeyboardInterrupt


def write_simulations():
    for name, config in FINISHED.items():
        fedmoo_app.run(config, output_dir=f"runs/{name}")
    keep_model_alone(IMAGES | SHORT | {"model": "lenet", "n-ac": 4, "n-sc": 2}, "lenet")
    for name, config in INTERRUPTED.items():
        try:
            fedmoo_app.run(config, output_dir=f"runs/{name}", log=interrupt)
        except KeyboardInterrupt:
            keep_model_alone(config, f"{name}-unbroken")


def write_federations():
    terms = ("", "objective=focal:2 price=0.02", "priority=2 bandwidth=5 speed=200")
    sites = [
        f"--site=data-path=data/sites/{site}.csv {own}"
        for site, own in zip(SITES, terms, strict=True)
    ]
    shared = {"label-column": "outcome", "device": "cpu", "num-server-rounds": 2, "eval-every": 1}
    for name, own in (("sites", {"aggregator": "momentum"}), ("sites-budget", {"budget-mb": 0.03})):
        fedmoo("federation", *sites, config=shared | own | {"output-dir": f"runs/{name}"})


def write_planning():
    Path("sweep.toml").write_text(SWEEP)
    fedmoo("sweep", "sweep.toml", "--output", "points.jsonl", "--cores", "1")
    fedmoo("surrogate", "fit", "points.jsonl", "--output", "surrogate.json")
    Path("plan.json").write_text(fedmoo("plan", "--json", config=QUESTION))
    own = QUESTION | {"surrogate": "surrogate.json"}
    Path("surrogate-plan.json").write_text(fedmoo("plan", "--json", config=own))


def write_answers():
    """What the release's own readers make of each model."""
    answers = {}
    for path in [*sorted(Path("runs").iterdir()), Path("models/lenet.safetensors")]:
        model = fedmoo_app.load_model(path, model=FROZEN if path.name == "frozen" else "")
        data = "data/new-visits.csv" if model.feature_names else "data/shapes.npz"
        samples = data if model.feature_names else np.load(data)["x_test"]
        answers[path.as_posix()] = {
            "data": data,
            "class_names": model.class_names,
            "feature_names": model.feature_names,
            "probabilities": model.probabilities(samples).astype(float).round(7).tolist(),
            "evaluation": model.evaluate(data),
        }
    Path("answers.json").write_text(json.dumps(answers) + "\n")


def main(target):
    target.mkdir(parents=True)
    os.chdir(target)
    with tempfile.TemporaryDirectory() as home:
        os.environ["FEDMOO_HOME"] = os.environ["XDG_CACHE_HOME"] = home
        write_data()
        write_simulations()
        write_planning()
        write_federations()
        write_answers()
    for path in [*Path().rglob("report.html"), *Path().rglob("*.lock")]:
        path.unlink()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
