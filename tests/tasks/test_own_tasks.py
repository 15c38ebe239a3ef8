import json
from pathlib import Path

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app import FedmooError, SettingError

X = np.random.default_rng(0).normal(size=(300, 4))
Y = 30 * X[:, 0]
OWN = {"x": X, "y": Y, "task": "own_code:Absolute"}


def test_a_metric_that_falls_stops_the_run_and_finds_the_worst_client(fit):
    summary = fit(**OWN, target_accuracy=5, eval_every=1, num_server_rounds=60)
    lines = Path(summary["folder"], "rounds.jsonl").read_text().splitlines()
    *earlier, last = (json.loads(line)["validation"]["error"] for line in lines)
    assert summary["stop_reason"] == "target" and last <= 5 < min(earlier)
    errors = [client["test"]["error"] for client in summary["clients"].values()]
    assert summary["worst_client_accuracy"] == max(errors) and not summary["higher_is_better"]


def test_a_large_loss_is_no_divergence(fit):
    assert fit(**OWN | {"y": 1e6 + Y}, num_server_rounds=1)["test"]["loss"] > 9e5


def test_loading_needs_the_task_named_again(fit):
    folder = fit(**OWN)["folder"]
    with pytest.raises(FedmooError, match="--task 'own_code:Absolute'"):
        fedmoo_app.load_model(folder)
    assert fedmoo_app.load_model(folder, task="own_code:Absolute").predict(X).shape == (300, 1)


def test_a_task_may_read_all_of_a_models_outputs(fit):
    names = {"task": "own_code:TwoHeads", "model": "own_code:named"}
    labels = np.where(Y > 0, "up", "down")
    summary = fit(x=X, y=labels, selector="oort", **names)
    assert (summary["metric"], summary["higher_is_better"]) == ("loss", False)
    assert (fedmoo_app.load_model(summary["folder"], **names).predict(X) == labels).mean() > 0.85


def test_sums_of_another_shape_fail_their_client(train, tmp_path):
    def spoil(request, reply):
        if reply.client == 0 and "validation" in reply.tallies:
            reply.tallies["validation"].sums["error"].append(1.0)
        return reply

    np.savez(tmp_path / "a.npz", x=X, y=Y)
    run = train(tamper=spoil, dataset=tmp_path / "a.npz", task="own_code:Absolute", n_ac=8)
    assert run.records[-1]["failures"] == {"0": "its validation counts are impossible"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Averaging", "'count' does not double with the batch"),
        ("Misnamed", "main_metric 'dice' is not among its scores, loss, error"),
        ("Unreduced", r"loss must be a scalar tensor, not shape \(2,\)"),
        ("Lossless", "cannot be built.*loss"),
        ("dense", "no subclass of fedmoo_app.Task"),
    ],
)
def test_a_faulty_task_is_named_before_training(fit, name, message):
    with pytest.raises(SettingError, match=f"task=.*{message}"):
        fit(**OWN | {"task": f"own_code:{name}"})
