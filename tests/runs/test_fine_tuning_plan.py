"""What a pretrained model trains by default, and how its run is planned."""

import numpy as np
import pytest
from job_kinds import run_until_round_two, token_job
from safetensors.numpy import load_file
from tiny_models import image_model, pictures, reviews, text_model

import fedmoo_app
from fedmoo_app import SettingError
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.records.stored_config import _ALWAYS_STORED
from fedmoo_app.report.seeds import with_defaults
from fedmoo_app.runs.planning import adapter
from fedmoo_app.runs.sweeps.design_point import train_point
from fedmoo_app.settings import DEFAULTS, parse_settings

pytestmark = pytest.mark.slow

HOW = ("trainable", "optimizer", "precision")
ADAPTED, PLAIN = ("lora:4", "adamw", "frozen-16-bit"), ("all", "sgd", "float32")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, (texts, moods) = tmp_path_factory.mktemp("job"), reviews(200)
    np.savez(folder / "d.npz", x=texts, y=moods)
    return {"dataset": str(folder / "d.npz"), "model": text_model(folder / "m")}


@pytest.fixture
def job(files, monkeypatch):
    monkeypatch.setattr(adapter, "_LARGE", 100)
    return files | {"num-partitions": 4, "device": "cpu"}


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


def test_adam_leaves_the_embeddings_that_no_sample_uses(job, tmp_path):
    job |= {"trainable": "all", "optimizer": "adam", "learning-rate": 0.01}
    job |= {"n-ac": 2, "n-sc": 1, "num-server-rounds": 1, "local-steps": 10}

    def last_position(state):
        return next(each[-1] for name, each in state.items() if "position_emb" in name)

    def trained(name, **keys):
        fedmoo_app.run(job, output_dir=tmp_path / name, **keys)
        return last_position(load_file(tmp_path / name / "model.safetensors"))

    base = last_position(load_file(job["model"].removeprefix("hf:") + "/model.safetensors"))
    assert np.array_equal(trained("default"), base)
    assert not np.allclose(trained("chosen", criteria="l2:0.001"), base, atol=1e-3)


def test_the_config_of_an_earlier_release_still_trains_all_weights():
    config = {key: DEFAULTS[key] for key in _ALWAYS_STORED} | {"model": "hf:any/model"}
    assert tuple(parse_settings(config).as_config()[key] for key in HOW) == PLAIN
    # Its app can be given a task that it did not know.
    config |= {"trainable": "all", "task": "language-model"}
    assert tuple(parse_settings(config).as_config()[key] for key in HOW) == ADAPTED


@pytest.mark.parametrize(
    "edit", [{"learning-rate": 0.001}, {"precision": "float32"}, {"optimizer": "sgd"}], ids=str
)
def test_an_edit_to_a_stored_config_changes_that_key_and_no_other(edit):
    stored = parse_settings({"model": "hf:any/model", "trainable": "lora:2"}).as_config()
    used = parse_settings(stored | edit).as_config()
    assert used | {"auto-keys": ""} == stored | edit | {"auto-keys": ""}


def test_a_stored_config_takes_the_defaults_of_another_model():
    assert parse_settings(DEFAULTS | {"model": "hf:any/model"}).trainable == "lora:4"


def test_an_app_that_plans_the_whole_run_keeps_what_it_says_of_the_model():
    own = dict(zip(HOW, PLAIN, strict=True)) | {"schedule": "constant", "warmup-rounds": 0}
    strategy = fedmoo_app.FedMooStrategy({"model": "hf:any/model", "plan-scope": "all"} | own)
    assert strategy.settings.as_listed().items() >= own.items()


def test_a_larger_budget_buys_a_higher_rank_at_a_lower_rate(job, monkeypatch):
    small, large = (planned(job, budget_mb=each) for each in (0.003, 1))
    assert (small["trainable"], large["trainable"]) == ("lora:1", "lora:8")
    assert small["learning-rate"] == pytest.approx(8**0.5 * large["learning-rate"], rel=0.05)
    assert small["optimizer"] == "adamw" and small["schedule"] == "cosine"
    assert small["clip-gradient"] == 1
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
    assert "schedule" not in planned(job, learning_rate_decay=0.9)
    with pytest.raises(SettingError, match="smallest possible budget"):
        planned(job, trainable="lora:64", budget_mb=0.001)


@pytest.mark.parametrize("kind", ["text", "image", "language-model"])
def test_a_planned_run_resumes_with_its_adapter_when_the_budget_grows(
    job, kind, tmp_path, monkeypatch
):
    if kind == "image":
        job["dataset"] = str(tmp_path / "d.npz")
        np.savez(job["dataset"], **dict(zip("xy", pictures(60), strict=True)))
        job["model"] = image_model(tmp_path / "images")
    elif kind != "text":
        job |= {key: token_job(kind, tmp_path)[key] for key in ("dataset", "task", "model")}
    monkeypatch.setattr(adapter, "_SAMPLES", 48)
    monkeypatch.setattr(adapter, "VISITS", 10**4)
    job |= {"budget-mb": 0.2, "resume": True}
    lines = []
    whole = fedmoo_app.run(job, output_dir=tmp_path / "whole", log=lines.append)
    assert any(line.startswith("Time: the run should take") for line in lines)
    assert tuple(whole["config"][key] for key in HOW) == ("lora:1", *ADAPTED[1:])
    assert whole["cost"]["total_bytes"] <= 0.2e6
    again = parse_settings(whole["config"])
    assert again.as_config() == whole["config"] and {"trainable", "n-sc"} <= again.chosen_keys
    job["output-dir"] = str(tmp_path / "cut")
    run_until_round_two(lambda: fedmoo_app.run(job), monkeypatch)
    # The stored config of the whole run must describe this run too.
    config = whole["config"] | {"output-dir": job["output-dir"]} if kind == "text" else job
    assert fedmoo_app.run(config)["weights_sha256"] == whole["weights_sha256"]
    assert fedmoo_app.run(job, budget_mb=1e4)["config"]["trainable"] == "lora:1"


def test_a_warm_start_keeps_the_earlier_adapter(job, tmp_path):
    job |= {"n-ac": 2, "n-sc": 1, "num-server-rounds": 1, "local-steps": 1}
    for earlier, due in (("lora:2", "lora:2"), ("head", "all")):
        first = fedmoo_app.run(job, trainable=earlier, output_dir=tmp_path / earlier[:4])
        second = fedmoo_app.run(job, init_from=first["folder"], output_dir=tmp_path / due[:3])
        assert second["config"]["trainable"] == due


@pytest.mark.parametrize(
    "guard", [{"secure-aggregation": True}, {"privacy": "client"}, {"privacy": "sample"}], ids=str
)
def test_a_guarded_plan_keeps_its_cohort_and_limits_its_computation(job, guard, monkeypatch):
    monkeypatch.setattr(adapter, "_SAMPLES", 800)
    job |= guard | ({"epsilon": 64} if "privacy" in guard else {})
    keys = planned(job)
    size = 200 * 0.8 * 0.9 / 4
    batch = size / np.ceil(size / keys["batch-size"])
    assert 2400 < samples_of(keys | {"batch-size": batch}) <= 4 * 800
    assert keys["n-sc"] == 4
    keys = planned(job, compute_limit=0.1)
    assert keys["num-server-rounds"] == 10 and keys["n-sc"] < 4


def test_a_sweeps_point_records_what_trained(job, monkeypatch):
    monkeypatch.setattr(adapter, "_LARGE", 10**6)
    job |= {"n-ac": 2, "n-sc": 1, "num-server-rounds": 1, "local-steps": 1}
    point = train_point(parse_settings(job)).model_dump()
    assert tuple(point["planned_settings"][key] for key in HOW) == PLAIN
    (shown,) = with_defaults([point], DEFAULTS)
    assert {shown["settings"][key] for key in (*HOW, "learning-rate")} == {"auto"}


@pytest.mark.parametrize(("large", "due"), [(100, ("lora:8", *ADAPTED[1:])), (10**6, PLAIN)])
def test_real_sites_train_what_the_server_chose(
    job, large, due, make_grid, on_grid, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapter, "_LARGE", large)
    job |= {"n-ac": 2, "n-sc": 2, "num-server-rounds": 1, "local-steps": 1, "budget-mb": 9}
    settings, sites = split_into_sites(parse_settings(job), 2, tmp_path / "sites")
    nodes = [site.model_dump(by_alias=True, exclude_unset=True) for site in sites]
    used = on_grid(make_grid(nodes), settings.as_listed()).summary["config"]
    assert tuple(used[key] for key in HOW) == due
