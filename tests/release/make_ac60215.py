"""Write the runs, mostly half finished, and the other files that release ac60215 stores.

Run it with fedmoo, and its `tests/support`, checked out at that commit:

    PYTHONPATH=CHECKOUT:CHECKOUT/tests/support python make_ac60215.py /srv/fedmoo-fixtures
    cp -r /srv/fedmoo-fixtures tests/release/ac60215

Runs record absolute paths, so the target is a neutral folder that does not exist yet. Sites run in
this process, and the sweep starts Ray on loopback. Never edit or remake a release's files.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from fake_grid import FakeGrid
from fedmoo_app.records.settings import DEFAULTS
from flwr.supercore.task_identity import TaskIdentity
from make_fixtures import fedmoo, interrupt
from tiny_models import reviews, text_model

import fedmoo_app
from fedmoo_app.server.server import Server

# A resumed run must name the same schema and base model by the same absolute path. This one
# leads to the working directory, wherever the fixtures lie.
HERE = "/proc/self/cwd"
COMMON = {"label-column": "outcome", "device": "cpu", "num-server-rounds": 6, "eval-every": 2}
TABLE = COMMON | {"dataset": "data/patients.csv", "num-partitions": 4, "n-ac": 4, "n-sc": 3}
CLIENT = {"privacy": "client", "epsilon": 8, "clip": "adaptive"}
CROWD = {"num-partitions": 24, "n-ac": 24, "n-sc": 12, "selector": "uniform"}
SAMPLE = {"privacy": "sample", "epsilon": 2}
SEEDED = {"privacy-seed": "7"}
PUBLIC = {"schema-from": f"{HERE}/data/public.csv"}
MASKED = {"secure-aggregation": True}
RARE_CLASS = {"label-column": "ward"}
ON_SITES = COMMON | {"sites": "3", "n-ac": 3, "n-sc": 3}
LORA = {"dataset": "data/reviews.npz", "model": f"hf:{HERE}/base", "trainable": "lora:2"}
HALF_FINISHED = {
    "lattice": TABLE | {"codec": "lattice", "downlink-codec": "lattice", "weight-average": 0.5},
    "whole-plan": {key: TABLE[key] for key in ("dataset", "label-column", "device")}
    | {"num-partitions": 4, "plan-scope": "all", "budget-mb": 0.02},
    "scaffold": TABLE | {"correction": "scaffold", "partition": "dirichlet:2"},
    "own-head": TABLE | {"personalise": "head"},
    "constraints": TABLE | {"constraints": "parity:sex<=0.02"},
    "lora": TABLE | LORA | {"label-column": "label"},
    "masked": TABLE | MASKED,
    "client": TABLE | CROWD | CLIENT | SEEDED,
    "client-masked": TABLE | CROWD | CLIENT | MASKED | SEEDED,
    "client-cut": TABLE | CROWD | CLIENT,
    "sample": TABLE | SAMPLE | SEEDED,
    "sample-schema": TABLE | SAMPLE | PUBLIC | SEEDED,
    "sample-rare-class": TABLE | SAMPLE | RARE_CLASS | SEEDED,
    "sample-cut": TABLE | SAMPLE | {"n-sc": 4},
    "sites-state": ON_SITES | {"correction": "scaffold", "personalise": "ditto:0.1"},
    "sites-rare-class": ON_SITES | RARE_CLASS,
    "sites-schema": ON_SITES | SAMPLE | PUBLIC | MASKED | SEEDED,
    "sites-terms": ON_SITES | SAMPLE,
}
FINISHED = {
    "personal": TABLE | {"personalise": "finetune", "num-server-rounds": 2},
    "sample-planned": {key: TABLE[key] for key in ("dataset", "label-column", "device")}
    | {"num-partitions": 4, "plan-scope": "all", "num-server-rounds": 4}
    | SAMPLE,
}
SITES = ("east", "north", "south")
TERMS = {
    "east": {"max-epsilon": 5},
    "north": {"max-epsilon": 8, "privacy-file": "home/north-privacy.json", "scores": "none"},
    "south": {"max-epsilon": 8, "privacy": "sample"},
}
SWEEP = """\
format = 1

[settings]
dataset = "data/patients.csv"
label-column = "pulse"
task = "regression"
missing = "drop"
num-partitions = 4
num-server-rounds = 3
device = "cpu"

[[runs]]
n-ac = 4
n-sc = [2, 4]
"""


def write_data():
    rng = np.random.default_rng(0)
    Path("data/sites").mkdir(parents=True)
    wards = ("day", "night", "weekend")
    write_table("data/patients.csv", 360, wards, rng, rare_rows=2)
    write_table("data/public.csv", 40, wards, rng)
    write_table("data/new-patients.csv", 8, wards, rng)
    for site, rows, own in zip(SITES, (80, 100, 120), (wards[:2], wards[::2], wards), strict=True):
        write_table(f"data/sites/{site}.csv", rows, own, rng, rare_rows=site == "north")
    texts, moods = reviews(60)
    np.savez_compressed("data/reviews.npz", x=texts, y=moods)
    text_model(Path("base"))


def write_table(path, rows, wards, rng, rare_rows=0):
    """It has gaps among the numbers and among the categories."""
    lines = ["age,pulse,sex,ward,outcome"]
    for row in range(rows):
        is_ill = row % 2
        sex = "fm"[int(rng.random() < 0.3 + 0.4 * is_ill)]
        age, pulse = rng.normal(45 + 15 * is_ill, 9), rng.normal(70 + 10 * is_ill, 8)
        cells = [f"{age:.0f}", f"{pulse:.0f}", sex, rng.choice(wards), ("well", "ill")[is_ill]]
        if row % 7 == 3:
            cells[1 if row % 3 else 3] = ""
        if row < rare_rows:
            cells[3] = "isolation"
        lines.append(",".join(cells))
    Path(path).write_text("\n".join(lines) + "\n")


def nodes_of(name):
    terms = TERMS if name == "sites-terms" else {}
    return [{"data-path": f"data/sites/{site}.csv", **terms.get(site, {})} for site in SITES]


def train(config, nodes, log=lambda line: None):
    if "sites" not in config:
        return fedmoo_app.run(config, log=log)
    strategy = fedmoo_app.FedMooStrategy(config, log=log)
    strategy.start(FakeGrid(nodes, on_ray=False))
    return strategy.run_summary


def train_three_rounds(name, config):
    """One that is cut has begun its fourth round, which costs privacy."""
    open_round = Server.open_round

    def stopping(server, transport):
        if server.rounds == 3 and not name.endswith("-cut"):
            raise KeyboardInterrupt
        return open_round(server, transport)

    with mock.patch.object(Server, "open_round", stopping), contextlib.suppress(KeyboardInterrupt):
        train(config | {"output-dir": f"runs/{name}"}, nodes_of(name), interrupt)


@contextlib.contextmanager
def in_a_copy():
    """Whatever runs here leaves the stored runs, and the sites' files, as they are."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(Path.cwd(), Path(scratch, "copy"))
        with contextlib.chdir(copy):
            yield


def write_runs():
    Path("unbroken").mkdir()
    target = Path.cwd()
    # Two earlier runs, so that the sites' privacy files have several.
    nodes, earlier = nodes_of("sites-terms"), ON_SITES | {"num-server-rounds": 2}
    train(earlier | SAMPLE | {"epsilon": 1.5}, nodes)
    train(earlier | CLIENT | {"epsilon": 1, "sites": "2", "n-ac": 2, "n-sc": 2}, nodes[:2])
    shutil.rmtree("home/runs")
    for name, config in FINISHED.items():
        train(config | {"output-dir": f"runs/{name}"}, [])
    for name, config in HALF_FINISHED.items():
        train_three_rounds(name, config)
        if "privacy" not in config or "privacy-seed" in config:
            with in_a_copy():
                model = Path(train(config, nodes_of(name))["folder"], "model.safetensors")
                shutil.copy(model, target / f"unbroken/{name}.safetensors")


def write_planning():
    Path("sweep.toml").write_text(SWEEP)
    fedmoo("sweep", "sweep.toml", "--output", "points.jsonl", "--cores", "1")
    question = COMMON | {"dataset": "data/patients.csv", "num-partitions": 4}
    regression = {"task": "regression", "label-column": "age", "plan-scope": "all"}
    for number, own in ((2, SAMPLE), (3, regression)):
        plan = fedmoo_app.plan(question | own)
        assert plan["format"] == number
        Path(f"plan-{number}.json").write_text(json.dumps(plan) + "\n")


def predictions(name, client=None):
    samples = reviews(8, seed=1)[0] if name == "lora" else "data/new-patients.csv"
    model = fedmoo_app.load_model(f"runs/{name}", client=client)
    return {
        "samples": samples,
        "class_names": model.class_names,
        "feature_names": model.feature_names,
        "probabilities": model.probabilities(samples).astype(float).round(7).tolist(),
    }


def write_answers():
    """What each run was given, and what the release itself makes of it."""
    answers = {}
    for name, config in (HALF_FINISHED | FINISHED).items():
        answers[name] = {"config": config, "nodes": nodes_of(name) if "sites" in config else []}
        answers[name] |= predictions(name)
        if name == "personal":
            answers[name]["client 1"] = predictions(name, "1")["probabilities"]
        if name in HALF_FINISHED:
            with in_a_copy():
                again = config | {"output-dir": f"runs/{name}", "resume": True}
                summary = train(again, nodes_of(name))
            fields = ("rounds", "stop_reason", "privacy", "personal", "constraints")
            answers[name]["resumed"] = {key: summary[key] for key in fields if summary.get(key)}
    Path("answers.json").write_text(json.dumps(answers) + "\n")
    Path("defaults.json").write_text(json.dumps(DEFAULTS, indent=0) + "\n")


def main(target):
    target.mkdir(parents=True)
    os.chdir(target)
    # Flower sets these in a ServerApp's process; no Message can be built without them.
    TaskIdentity._task_id = TaskIdentity._run_id = TaskIdentity._node_id = 1
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEDMOO_HOME"], os.environ["XDG_CACHE_HOME"] = "home", cache
        write_data()
        with mock.patch("fedmoo_app.runs.execute._write_report", lambda folder: ""):
            write_runs()
            write_answers()
        os.environ["FEDMOO_HOME"] = cache
        write_planning()
    # Both of these have the form of a file that stays.
    spare = ("checkpoint.previous.safetensors", "model.best.safetensors")
    for run in Path("runs").iterdir():
        for file in () if run.name == "sample" else spare:
            (run / file).unlink(missing_ok=True)
    for path in [*Path().rglob("*.lock"), *Path("home").rglob("state-1.safetensors")]:
        path.unlink()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
