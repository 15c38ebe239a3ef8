import json

import pytest
import torch
from harness import build_model, run_locally
from safetensors.torch import load_file

from fedmoo_app.base.errors import DivergenceError, SettingError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.settings import parse_settings
from fedmoo_app.strategies.aggregators.base import Mean

CONFIG = {"n-ac": 6, "n-sc": 3, "num-server-rounds": 12, "device": "cpu"}


def test_the_folder_holds_the_model_that_the_summary_scores(tmp_path):
    lines = []
    run_locally(parse_settings(CONFIG | {"output-dir": str(tmp_path)}), lines.append)
    summary = json.loads((tmp_path / "summary.json").read_text())
    model = build_model("cnn", (1, 8, 8), 10)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    digits = load_dataset("digits")
    x = torch.from_numpy(digits.standardised(digits.x_test)).permute(0, 3, 1, 2)
    loss = torch.nn.functional.cross_entropy(model(x), torch.tensor(digits.y_test))
    assert summary["test"]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert (summary["format"], summary["rounds"], summary["stop_reason"]) == (1, 12, "rounds")
    assert summary["planned"] is False
    assert 8 * summary["cost"]["train_bytes"] == summary["cost"]["modelled_bits"]
    assert summary["cost"]["message_bytes"] < summary["cost"]["total_bytes"]
    local = [client["test"]["accuracy"] for client in summary["clients"].values()]
    assert (len(local), min(local)) == (6, summary["worst_client_accuracy"])
    rounds = [json.loads(line) for line in (tmp_path / "rounds.jsonl").read_text().splitlines()]
    assert [record["round"] for record in rounds] == list(range(1, 13))
    assert sum(line.startswith("round") for line in lines) == 12
    assert any(str(tmp_path) in line for line in lines[-3:])


def test_an_existing_folder_is_never_overwritten(tmp_path):
    (tmp_path / "summary.json").write_text("mine")
    with pytest.raises(SettingError, match="output-dir"):
        run_locally(parse_settings(CONFIG | {"output-dir": str(tmp_path)}), print)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_runs_without_an_output_dir_get_folders_of_their_own():
    first, second = (run_locally(parse_settings(CONFIG), print) for _ in range(2))
    assert first["folder"] != second["folder"]
    assert first["weights_sha256"] == second["weights_sha256"]


def test_a_continuation_that_diverges_keeps_the_finished_model(tmp_path, monkeypatch):
    config = CONFIG | {"output-dir": str(tmp_path)}
    run_locally(parse_settings(config), print)
    finished = (tmp_path / "model.safetensors").read_bytes()
    monkeypatch.setattr(Mean, "result", lambda self, rescale: self._total * float("nan"))
    with pytest.raises(DivergenceError):
        run_locally(parse_settings(config | {"resume": True, "num-server-rounds": 13}), print)
    assert (tmp_path / "model.safetensors").read_bytes() == finished

    # Without a summary that says so, the model is not known to be finished.
    (tmp_path / "summary.finished.json").unlink()
    with pytest.raises(DivergenceError):
        run_locally(parse_settings(config | {"resume": True, "num-server-rounds": 13}), print)
    assert not (tmp_path / "model.safetensors").exists()
    assert (tmp_path / "model.earlier.safetensors").read_bytes() == finished
