"""The public API, as the examples use it."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

import fedmoo_app
from fedmoo_app import FedmooError, Selector, SettingError
from fedmoo_app.launch.superlink import private_superlink, scratch_folder

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
SMALL = {"model": "mlp", "n-ac": 6, "n-sc": 3, "num-server-rounds": 4, "device": "cpu"}


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def cohorts(folder):
    lines = Path(folder, "rounds.jsonl").read_text().splitlines()
    return [json.loads(line)["cohort"] for line in lines]


def test_every_export_exists_is_documented_and_is_lazy():
    manual = (ROOT / "docs" / "reference" / "api.md").read_text()
    assert set(fedmoo_app._EXPORTS) < set(fedmoo_app.__all__)
    for name in fedmoo_app.__all__:
        assert getattr(fedmoo_app, name) and f"`{name}" in manual
    code = "import sys, fedmoo_app; print(*{'torch', 'flwr', 'numpy'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_a_plan_from_arrays_keeps_to_its_budget():
    plan = example("plan_from_arrays")["plan"]
    assert (plan["dataset"], plan["inputs"]["partitions"]) == ("arrays", 40)
    assert 30 < plan["chosen"]["megabytes"] <= 60


def test_a_custom_criterion_is_lowered_and_recorded():
    names = example("custom_criterion")
    summary = names["summary"]
    value = names["group_lasso"](fedmoo_app.load_model(summary["folder"]).module).item()
    (recorded,) = summary["criteria"].values()
    assert recorded == pytest.approx(0.01 * value, rel=1e-4)
    unweighted = fedmoo_app.run(summary["config"], lambda_=0)
    assert recorded < 0.95 * next(iter(unweighted["criteria"].values()))


def test_a_loop_of_ones_own_learns_within_its_budget():
    summary = example("own_loop")["summary"]
    assert summary["rounds"] == 10 and summary["cost"]["total_bytes"] <= 2e6
    assert summary["test"]["accuracy"] > 0.8


def test_the_segmentation_examples_dice_is_that_of_its_predictions(tmp_path):
    names = example("segmentation")
    own = {key: names["summary"]["config"][key] for key in ("model", "task")}
    saved, images, masks = (
        fedmoo_app.load_model(names["summary"]["folder"], **own),
        names["images"],
        names["masks"],
    )
    np.savez(tmp_path / "all.npz", x=images, y=masks)
    dice = f1_score(masks.ravel(), saved.predict(images).ravel())
    assert saved.evaluate(tmp_path / "all.npz")["dice"] == pytest.approx(dice) and dice > 0.9


def test_the_survival_examples_c_index_is_near_the_exact_one(tmp_path):
    names = example("survival")
    own = {key: names["summary"]["config"][key] for key in ("model", "task")}
    saved, x, y = fedmoo_app.load_model(names["summary"]["folder"], **own), names["x"], names["y"]
    np.savez(tmp_path / "all.npz", x=x, y=y)
    risk, (event, days) = saved.predict(x), y.T
    comparable = (event[:, None] > 0) & (days[:, None] < days)
    exact = (risk[:, None] > risk)[comparable].mean()
    assert saved.evaluate(tmp_path / "all.npz")["c_index"] == pytest.approx(exact, abs=0.01)
    assert exact > 0.7


def test_the_next_character_example_learns_a_refrain(tmp_path):
    lines = [f"{role},to be or not to be" for role in ("Hamlet", "Ghost") for _ in range(60)]
    (tmp_path / "shakespeare.csv").write_text("\n".join(["role,text", *lines, "Page,My lord"]))
    summary = fedmoo_app.run(
        dataset="next_character:roles",
        data_dir=tmp_path,
        partition="site",
        task="next_character:NextCharacter",
        model="next_character:Reader",
        optimizer="adam",
        learning_rate=0.01,
        local_steps=15,
        num_server_rounds=3,
    )
    test = summary["test"]
    assert list(summary["clients"]) == ["Ghost", "Hamlet"] and test["accuracy"] > 0.8
    assert test["perplexity"] == pytest.approx(np.exp(test["loss"]), rel=1e-5)


def test_a_custom_selector_takes_turns_and_resumes(tmp_path):
    summary = example("custom_selector")["summary"]
    turns = cohorts(summary["folder"])
    for start in (0, 4, 8):
        assert len({name for cohort in turns[start : start + 4] for name in cohort}) == 12
    fedmoo_app.run(summary["config"], num_server_rounds=6, output_dir=tmp_path)
    resumed = fedmoo_app.run(summary["config"], resume=True, output_dir=tmp_path)
    assert resumed["weights_sha256"] == summary["weights_sha256"]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, "no select method"),
        ({"select": lambda *_: [0]}, "must return a dict"),
        ({"select": lambda *_: {99: 1.0}}, "client 99, which is not among those present"),
        ({"select": lambda _, __, present, ___: {present[0]: float("nan")}}, "the weight nan"),
        ({"select": lambda self, _, present, __: self.averaged(present)}, "returned 6 clients"),
        ({"select": lambda *_: {}, "enrol": lambda _: [1] * 6}, "6 different client numbers"),
        ({"select": lambda *_: {}, "enrol": lambda _: range(15, 21)}, "does not exist"),
        ({"select": lambda *_: {}, "__init__": lambda *_: None}, "must call super"),
    ],
)
def test_a_faulty_selector_is_named(monkeypatch, methods, message):
    faulty = type("Faulty", (Selector,), methods)
    monkeypatch.setattr("custom_selector.Faulty", faulty, raising=False)
    with pytest.raises(FedmooError, match=message):
        fedmoo_app.run(SMALL, selector="custom_selector:Faulty")


def test_a_selector_must_be_a_selector():
    with pytest.raises(SettingError, match="no subclass"):
        fedmoo_app.run(SMALL, selector="custom_criterion:group_lasso")


def test_a_plain_flower_app_runs_the_strategy_with_a_custom_selector(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES), prepend=os.pathsep)
    config = {"selector": "custom_selector:LongestWaiting", "num-server-rounds": 2}
    config["model"] = "mlp"
    overrides = {**config, "output-dir": str(tmp_path / "run")}
    command = [
        *("flwr", "run", ".", "--stream"),
        *("--run-config", " ".join(f"{k}={json.dumps(v)}" for k, v in overrides.items())),
        *("--federation-config", "num-supernodes=1 client-resources-num-cpus=1"),
    ]
    with scratch_folder() as scratch, private_superlink(scratch, tmp_path) as superlink:
        output = subprocess.check_output(
            command, cwd=EXAMPLES / "flower_app", env=superlink.environment, text=True, timeout=900
        )
    assert f"tensors; the run is in {tmp_path / 'run'}" in output, output
    assert "Who was selected when" in (tmp_path / "run" / "report.html").read_text()
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    local = fedmoo_app.run(summary["config"], output_dir="")
    assert summary["weights_sha256"] == local["weights_sha256"]


def test_scaffold_from_outside_gets_the_built_ins_weights():
    names = example("custom_scaffold")
    assert names["own"]["weights_sha256"] == names["built_in"]["weights_sha256"]
    assert names["own"]["weights_sha256"] != names["trained"]("")["weights_sha256"]
    names["TestScaffold"]().check()
