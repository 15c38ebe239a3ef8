"""What a pretrained model trains by default, and how its run is planned."""

import numpy as np
import pytest
from job_kinds import run_until_round_two, token_job
from tiny_models import image_model, pictures, reviews, text_model

import fedmoo_app
from fedmoo_app import SettingError
from fedmoo_app.records.stored_config import _ALWAYS_STORED
from fedmoo_app.runs.planning import adapter
from fedmoo_app.settings import DEFAULTS, parse_settings

pytestmark = pytest.mark.slow

HOW = ("trainable", "optimizer", "precision")
ADAPTED, PLAIN = ("lora:4", "adamw", "frozen-16-bit"), ("all", "sgd", "float32")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(adapter, "_LARGE", 100)
    texts, moods = reviews(200)
    np.savez(tmp_path / "d.npz", x=texts, y=moods)
    model = text_model(tmp_path / "m")
    return {
        "dataset": str(tmp_path / "d.npz"),
        "model": model,
        "num-partitions": 4,
        "device": "cpu",
    }


def planned(job, **keys):
    return fedmoo_app.plan(job, **keys)["chosen"]["settings"]


def samples_of(keys):
    return keys["num-server-rounds"] * keys["n-sc"] * keys["local-steps"] * keys["batch-size"]


@pytest.mark.parametrize(
    ("keys", "due"),
    [
        ({}, ADAPTED),
        ({"trainable": "lora:4"}, ADAPTED),
        ({"trainable": "lora:4", "learning-rate": 0.1}, ("lora:4", "sgd", "frozen-16-bit")),
        ({"trainable": "head"}, ("head", "sgd", "float32")),
        ({"optimizer": "adamw", "learning-rate": 5e-5}, ("all", "adamw", "float32")),
        ({"learning-rate": 0.01}, PLAIN),
        ({"correction": "scaffold"}, PLAIN),
        ({"personalise": "batchnorm"}, PLAIN),
        ({"model": "cnn"}, PLAIN),
    ],
    ids=str,
)
def test_a_pretrained_model_trains_adapters_unless_a_key_is_meant_for_all_weights(keys, due):
    settings = parse_settings({"model": "timm:any"} | keys)
    for config in (settings.as_config(), settings.as_listed()):
        assert tuple(parse_settings(config).as_config()[key] for key in HOW) == due


def test_the_config_of_an_earlier_release_still_trains_all_weights():
    config = {key: DEFAULTS[key] for key in _ALWAYS_STORED} | {"model": "hf:any/model"}
    assert tuple(parse_settings(config).as_config()[key] for key in HOW) == PLAIN


def test_a_larger_budget_buys_a_higher_rank_at_a_lower_rate(job, monkeypatch):
    small, large = (planned(job, budget_mb=each) for each in (0.003, 1))
    assert (small["trainable"], large["trainable"]) == ("lora:1", "lora:8")
    assert small["learning-rate"] == pytest.approx(8**0.5 * large["learning-rate"], rel=0.05)
    assert small["optimizer"] == "adamw" and small["schedule"] == "cosine"
    assert 2 <= small["warmup-rounds"] < small["num-server-rounds"]
    monkeypatch.setattr(adapter, "FEWEST_VISITS", 10_000)
    assert planned(job, budget_mb=0.1)["trainable"] == "head"
    monkeypatch.setattr(adapter, "_LARGE", 10**6)
    assert planned(job, budget_mb=1)["trainable"] == "all"


def test_the_plan_keeps_to_its_computation_and_to_the_users_keys(job, monkeypatch):
    monkeypatch.setattr(adapter, "_SAMPLES", 400)
    job["batch-size"] = 2
    assert 300 < samples_of(planned(job)) <= 400 < samples_of(planned(job, compute_limit=2)) <= 800
    own = {"trainable": "lora:3", "batch-size": 4, "schedule": "constant", "local-steps": 5}
    assert planned(job | own).items() >= own.items()
    with pytest.raises(SettingError, match="smallest possible budget"):
        planned(job, trainable="lora:64", budget_mb=0.001)


@pytest.mark.parametrize("kind", ["text", "image", "language-model"])
def test_a_planned_run_resumes_with_its_adapter_when_the_budget_grows(
    job, kind, tmp_path, monkeypatch
):
    if kind == "image":
        np.savez(job["dataset"], **dict(zip("xy", pictures(200), strict=True)))
        job["model"] = image_model(tmp_path / "images")
    elif kind != "text":
        job |= {key: token_job(kind, tmp_path)[key] for key in ("dataset", "task", "model")}
    monkeypatch.setattr(adapter, "_SAMPLES", 96)
    monkeypatch.setattr(adapter, "VISITS", 10**4)
    job |= {"budget-mb": 0.2, "resume": True}
    lines = []
    whole = fedmoo_app.run(job, output_dir=tmp_path / "whole", log=lines.append)
    assert any(line.startswith("Time: the run should take") for line in lines)
    assert tuple(whole["config"][key] for key in HOW) == ("lora:1", *ADAPTED[1:])
    assert whole["cost"]["total_bytes"] <= 0.2e6
    assert (
        fedmoo_app.run(whole["config"], output_dir=tmp_path / "again")["weights_sha256"]
        == (whole["weights_sha256"])
    )
    job["output-dir"] = str(tmp_path / "cut")
    run_until_round_two(lambda: fedmoo_app.run(job), monkeypatch)
    assert fedmoo_app.run(job)["weights_sha256"] == whole["weights_sha256"]
    assert fedmoo_app.run(job, budget_mb=1e4)["config"]["trainable"] == "lora:1"


def test_a_warm_start_keeps_the_earlier_adapter(job, tmp_path):
    job |= {"n-ac": 2, "n-sc": 1, "num-server-rounds": 1, "local-steps": 1}
    for earlier, due in (("lora:2", "lora:2"), ("head", "all")):
        first = fedmoo_app.run(job, trainable=earlier, output_dir=tmp_path / earlier[:4])
        second = fedmoo_app.run(job, init_from=first["folder"], output_dir=tmp_path / due[:3])
        assert second["config"]["trainable"] == due
