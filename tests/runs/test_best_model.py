import json
from pathlib import Path

import pytest
from harness import simulated
from patients import patients, save_patients

import fedmoo_app
from fedmoo_app.records.checkpoint import read_checkpoint
from fedmoo_app.records.run_folder import BEST_MODEL, read_rounds
from fedmoo_app.settings import parse_settings


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "p.npz"
    return {
        "dataset": save_patients(path, patients(300, features=30), patients(50, 1, features=30)),
        **{"num_server_rounds": 30, "eval_every": 2, "learning_rate": 0.5},
        **{"validation_fraction": 0.4, "threshold": "sensitivity:0.8"},
    }


@pytest.mark.parametrize("codec", ["float32", "dither:4"])
def test_the_best_model_is_the_one_that_was_scored(fit, overfitting, tmp_path, codec):
    summary = fit(**overfitting, downlink_codec=codec)
    folder, best = Path(summary["folder"]), summary["best"]
    losses = {line.round: line.validation.loss for line in read_rounds(folder) if line.validation}
    assert best["round"] == min(losses, key=losses.get) < 20
    assert f"round {best['round']} had the lowest validation loss" in summary["log"]
    data = simulated(parse_settings(summary["config"])).data
    rows = [row for client in data.clients.values() for row in client.shard.validation]
    x, y = (each[rows] for each in patients(300, features=30))
    saved = fedmoo_app.load_model(folder / BEST_MODEL)
    scores = saved.evaluate(save_patients(tmp_path / "validation.npz", (x, y), (x, y)))
    assert scores["loss"] == pytest.approx(best["validation_loss"], rel=1e-5)
    assert saved.threshold == best["threshold"] != summary["threshold"]
    assert 0.8 <= scores["sensitivity"] < 0.9


@pytest.mark.parametrize("stop", [3, 20])
def test_the_best_model_outlasts_an_interruption(fit, overfitting, tmp_path, stop):
    def interrupt(line):
        if line.startswith(f"round {stop:2}/"):
            raise KeyboardInterrupt

    unbroken = fit(**overfitting)
    with pytest.raises(KeyboardInterrupt):
        fedmoo_app.run(unbroken["config"], output_dir=tmp_path, log=interrupt)
    salvaged = json.loads((tmp_path / "summary.json").read_text())
    assert fedmoo_app.load_model(tmp_path / BEST_MODEL).threshold == salvaged["best"]["threshold"]
    assert salvaged["threshold"] == 0.5 and "has the threshold 0.5" in salvaged["warnings"][0]
    assert fit(**overfitting, output_dir=tmp_path, resume=True)["best"] == unbroken["best"]


def test_a_checkpoint_holds_no_weights_twice(fit):
    summary = fit(num_server_rounds=3, eval_every=1)
    state = read_checkpoint(Path(summary["folder"])).server
    assert state["best"]["download"] == "previous_weights" and state["start"] is None
    assert summary["best"]["weights_sha256"] == summary["weights_sha256"]


def test_without_validation_samples_no_model_is_the_best(fit):
    summary = fit(num_server_rounds=1, validation_fraction=0)
    assert "best" not in summary and not Path(summary["folder"], BEST_MODEL).exists()
