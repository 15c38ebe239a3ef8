"""Whole runs of each kind on a GPU, against the same runs on the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from applicants import offices, save_applicants
from job_kinds import FIXED, JOBS, job, run_until_round_two, token_job
from tiny_models import image_model, pictures

import fedmoo_app
from fedmoo_app.runs import job as jobs
from fedmoo_app.tasks.keys import FINE_TUNED

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

PRIVATE = {"epsilon": 8.0, "privacy-seed": "7"}
NORMED = {"model": "user_code:normed"}
RECURRENT, FLATTENING = {"model": "gpu_models:Recurrent"}, {"model": "gpu_models:Flattening"}
# Adam would magnify the rounding of the smallest gradients.
PLAIN_STEPS = {"optimizer": "sgd", "precision": "float32"}
# Each is a kind of job and changes to it.
CASES = {name: (name, {}) for name in JOBS if name != "half"} | {
    "table": ("table", {}),
    "baselines": ("table", {"baselines": True}),
    "fairness": ("table", {"constraints": "parity:sex<=0.01"}),
    "limits": ("table", {"constraints": "worst-loss<=0.1,l2<=1"}),
    "cnn": ("digits", {"augment": "flip,crop", "momentum": 0.9}),
    "unequal": ("digits", NORMED | {"partition": "dirichlet:1", "samples-per-client": 0}),
    "adam": ("regression", {"optimizer": "adamw", "weight-decay": 0.01}),
    "objectives": ("digits", {"objectives": "class-weighted/focal:2/cross-entropy"}),
    "chebyshev": ("digits", {"scalarization": "chebyshev", "criteria": "reference:1,l1"}),
    "oort": ("digits", {"selector": "oort", "aggregator": "qffl"}),
    "divfl": ("digits", {"selector": "divfl", "criteria": "rate,proximal"}),
    "lattice up": ("digits", NORMED | {"codec": "lattice:1e-7"}),
    "lattice down": ("digits", {"downlink-codec": "lattice:1e-7"}),
    "scaffold": ("digits", {"correction": "scaffold"}),
    "feddyn": ("digits", {"correction": "feddyn", "codec": "lattice:1e-7"}),
    "ditto": ("digits", {"personalise": "ditto"}),
    "finetune": ("digits", {"personalise": "finetune"}),
    "own head": ("digits", {"personalise": "head"}),
    "own norms": ("digits", NORMED | {"personalise": "batchnorm"}),
    "attack": ("digits", {"attack": "label-flip:0.4", "n-sc": 3, "aggregator": "median"}),
    "private clients": ("digits", PRIVATE | {"privacy": "client"}),
    "private samples": ("digits", PRIVATE | {"privacy": "sample"}),
    "private lora": ("hf lora", PRIVATE | {"privacy": "sample"}),
    "secure": ("digits", {"secure-aggregation": True, "n-sc": 3}),
    "lstm": ("signal", RECURRENT),
    "lstm reference": ("signal", RECURRENT | {"criteria": "reference:1"}),
    "lstm lora": ("signal", RECURRENT | {"trainable": "lora:2"}),
    "gru": ("signal", FLATTENING | {"criteria": "reference:1", "scalarization": "chebyshev"}),
    "attention": ("tokens", {"model": "gpu_models:Attending"}),
    "float64": ("half", {"model": "own_code:float64"}),
    "timm all": ("timm head", {"trainable": "all", "learning-rate": 0.001}),
    "timm lora": ("timm head", {"trainable": "lora:2"}),
    "vit lora": ("vit", {"trainable": "lora:2"}),
    "language model": ("language-model", PLAIN_STEPS),
    "whole language model": ("language-model", PLAIN_STEPS | {"trainable": "all"}),
    "private language model": ("language-model", PLAIN_STEPS | PRIVATE | {"privacy": "sample"}),
    "tagger": ("token-classification", PLAIN_STEPS),
}


def config_of(name, folder):
    kind, changes = CASES.get(name, (name, {}))
    if kind == "table":
        return save_applicants(folder)[0] | {"num-server-rounds": 3, "eval-every": 1} | changes
    if kind == "digits":
        return FIXED | {"samples-per-client": 100} | changes
    if kind == "vit":
        x, y = pictures(90)
        np.savez(folder / "data.npz", x=x, y=y)
        own = {"dataset": str(folder / "data.npz"), "model": image_model(folder / "m", "vit")}
        return FIXED | own | changes
    return (token_job if kind in FINE_TUNED else job)(kind, folder) | changes


@pytest.fixture
def run(monkeypatch, caplog):
    prepared, prepare = [], jobs.prepare
    monkeypatch.setattr(
        jobs, "prepare", lambda *a, **k: prepared.append(prepare(*a, **k)) or prepared[-1]
    )

    def run(config, **changes):
        lines = []
        summary = fedmoo_app.run(config, log=lines.append, **changes)
        server, log = prepared[-1].server, "\n".join(lines)
        print(log)
        assert ("on the CPU" in log) == (changes["device"] == "cpu")
        assert not summary["skipped_rounds"] and "failed" not in log + caplog.text
        step = (server.weights - server.model.initial_weights)[: server.model.layout.parameters]
        return SimpleNamespace(summary=summary, step=step, log=log)

    return run


def error(found, expected):
    relative = np.linalg.norm(found.step - expected.step) / np.linalg.norm(expected.step)
    print(f"Relative error: {relative:.2g}")
    return relative


def test_the_comparison_also_runs_without_a_gpu(run, tmp_path):
    """The others are mostly skipped, so they would not show that `run` had gone out of date."""
    config = config_of("regression", tmp_path)
    assert error(run(config, device="cpu"), run(config, device="cpu")) == 0


@pytest.mark.parametrize("name", CASES)
@on_a_gpu
def test_a_run_takes_the_cpus_steps_and_its_saved_model_has_its_scores(run, tmp_path, name):
    config = config_of(name, tmp_path)
    expected, found = run(config, device="cpu"), run(config, device="cuda")
    assert error(found, expected) < 0.01
    summary = found.summary
    assert summary["test"]["loss"] == pytest.approx(expected.summary["test"]["loss"], 0.01)
    own = {key: str(summary["config"][key]) for key in ("model", "task")}
    own |= {"client": "0"} if config.get("personalise") in ("head", "batchnorm") else {}
    saved = [fedmoo_app.load_model(each.summary["folder"], **own) for each in (expected, found)]
    saved[1].module.cuda()
    due, loss = (each.evaluate(summary["config"]["dataset"])["loss"] for each in saved)
    assert loss == pytest.approx(due, 0.01)


ALONE = ["lstm", "hf lora", "language model"]


@pytest.mark.parametrize("name", ["cnn", "unequal", "text", "attention", *ALONE])
@on_a_gpu
def test_mixed_precision_stays_near(run, tmp_path, name):
    config = config_of(name, tmp_path)
    exact, mixed = (run(config, device="cuda", precision=each) for each in ("float32", "bfloat16"))
    assert 1e-5 < error(mixed, exact) < 0.2
    assert ("Backend: clients in batches" in mixed.log) == (name not in ALONE)


@pytest.mark.parametrize("name", ["cnn", "lattice up", "scaffold", "lstm", "hf lora"])
@pytest.mark.parametrize("then", ["cuda", "cpu"])
@on_a_gpu
def test_a_run_resumes_on_either_device(run, monkeypatch, tmp_path, name, then):
    config = config_of(name, tmp_path)
    whole = run(config, device="cuda")
    config |= {"output-dir": str(tmp_path / "run"), "resume": True}
    run_until_round_two(lambda: run(config, device="cuda"), monkeypatch)
    assert error(run(config, device=then), whole) < 0.01


@pytest.mark.parametrize(
    "changes",
    [
        {"codec": "lattice", "downlink-codec": "lattice"},
        {"model": "user_code:dropping"},
        {"model": "own_code:ordinary", "precision": "bfloat16"},
        {"model": "own_code:bfloat16"},
        {"model": "own_code:float16"},
    ],
    ids=str,
)
@on_a_gpu
def test_where_draws_or_rounding_differ_it_learns_as_well(run, changes):
    config = FIXED | {"learning-rate": 0.05, "num-server-rounds": 20} | changes
    due, found = (run(config, device=each).summary["test"]["accuracy"] for each in ("cpu", "cuda"))
    assert found > 0.85 and found == pytest.approx(due, abs=0.03)


@on_a_gpu
def test_a_saved_model_predicts_alike_on_either_device(run, tmp_path):
    saved = fedmoo_app.load_model(
        run(config_of("table", tmp_path), device="cuda").summary["folder"]
    )
    expected = saved.probabilities(tmp_path / "test.csv")
    saved.module.cuda()
    np.testing.assert_allclose(saved.probabilities(tmp_path / "test.csv"), expected, atol=1e-5)


@pytest.mark.parametrize("has_sites", [False, True])
@on_a_gpu
def test_flowers_nodes_train_as_on_the_cpu(make_grid, on_grid, small, tmp_path, has_sites):
    config = {"n-ac": 3, "n-sc": 3, "num-server-rounds": 3, "sites": 3} if has_sites else small
    nodes = offices(tmp_path) if has_sites else 2
    due, found = (on_grid(make_grid(nodes), config | {"device": each}) for each in ("cpu", "cuda"))
    assert found.summary["test"] == pytest.approx(due.summary["test"], abs=0.005)
