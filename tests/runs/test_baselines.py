import json

import numpy as np
import pytest
from patients import hospitals, patients, save_patients

import fedmoo_app
from fedmoo_app.client.baseline import chosen_round
from fedmoo_app.client.model import ClientModel
from fedmoo_app.runs.sweeps.design_point import train_point
from fedmoo_app.settings import parse_settings

pytestmark = pytest.mark.slow

ON_SITES = {"n-ac": 3, "n-sc": 3, "num-server-rounds": 5, "device": "cpu", "baselines": True}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "p.npz"
    return save_patients(path, patients(400, features=30), patients(500, 1, features=30))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"aggregator": "nesterov:0.5", "schedule": "cosine", "criteria": "proximal:1,l2:0.1"},
        {"objectives": "class-weighted", "optimizer": "adam", "threshold": 0.3, "local_epochs": 2},
    ],
)
def test_one_client_is_its_own_baseline(fit, data, settings):
    one = {"num_partitions": 1, "n_ac": 1, "n_sc": 1, "validation_fraction": 0}
    summary = fit(dataset=data, baselines=True, **one, **settings)
    for kind in ("alone", "pooled"):
        assert summary["baselines"][kind] == pytest.approx(summary["test"], rel=1e-5)


def test_baselines_leave_the_run_as_it_is(fit, data):
    common = {"dataset": data, "n_ac": 3, "n_sc": 2, "budget_mb": 0.2, "codec": "topk:0.2"}
    plain, summary = fit(**common), fit(**common, baselines=True)
    assert summary["stop_reason"] == "budget"
    for key in ("weights_sha256", "rounds", "test", "cost"):
        assert summary[key] == plain[key]
    baselines, clients = summary["baselines"], summary["clients"]
    assert baselines["alone"].keys() == baselines["pooled"].keys() == summary["test"].keys()
    assert baselines["clients"].keys() == clients.keys() and baselines["notes"] == []
    sizes = [own["test_samples"] for own in clients.values()]
    for total, each in (
        (baselines["alone"], [own["alone"] for own in baselines["clients"].values()]),
        (baselines["federated"], [own["test"] for own in clients.values()]),
    ):
        assert total["loss"] == pytest.approx(np.average([s["loss"] for s in each], weights=sizes))
    assert "Overall, federating" in summary["log"] and "  pooled   A model" in summary["log"]


def test_baselines_are_spared_overfitting(fit, data, monkeypatch):
    settings = {"dataset": data, "baselines": True, "learning_rate": 0.5, "num_server_rounds": 60}
    chosen = fit(**settings)["baselines"]
    monkeypatch.setattr("fedmoo_app.client.baseline.chosen_round", lambda *_: -1)
    last = fit(**settings)["baselines"]
    for kind in ("alone", "pooled"):
        assert chosen[kind]["loss"] < 0.8 * last[kind]["loss"]


def test_few_local_steps_do_not_starve_the_pooled_model(fit, data, monkeypatch):
    steps, train = [], ClientModel.train_by_itself

    def counted(self, backend, weights, client, number, count, *others):
        steps.append(count)
        return train(self, backend, weights, client, number, count, *others)

    monkeypatch.setattr(ClientModel, "train_by_itself", counted)
    fit(dataset=data, baselines=True, local_steps=2, batch_size=5, num_server_rounds=1)
    assert steps == [8, 8, 8, 8, 32]


def test_a_few_samples_do_not_choose_a_round_by_a_fluke():
    rounds, losses = range(1, 41), np.full(40, 0.5)
    losses[1] = 0.45
    assert 15 < chosen_round(rounds, losses, samples=12) < 25
    assert chosen_round(rounds, losses, samples=1000) == 1
    assert chosen_round(rounds, np.linspace(0.4, 4, 40), samples=12) < 3


@pytest.mark.parametrize(("budget_mb", "is_paid"), [(0, True), (0.2, False)])
def test_weights_that_clients_cannot_build_are_paid_for(fit, data, budget_mb, is_paid):
    common = {"dataset": data, "init_from": fit(dataset=data)["folder"], "budget_mb": budget_mb}
    plain, summary = fit(**common), fit(**common, baselines=True)
    extra = summary["cost"]["total_bytes"] - plain["cost"]["total_bytes"]
    assert extra == is_paid * 4 * 4 * summary["parameters"]
    assert bool(summary["baselines"]["alone"]) == is_paid and summary["baselines"]["pooled"]
    assert ("budget-mb cannot pay" in summary["log"]) != is_paid


def test_a_baseline_that_diverges_leaves_a_note(fit, data, monkeypatch):
    monkeypatch.setattr(
        ClientModel, "train_by_itself", lambda _, __, weights, *___: (weights, np.nan)
    )
    summary = fit(dataset=data, baselines=True)
    baselines = summary["baselines"]
    assert summary["stop_reason"] == "rounds" and baselines["alone"] is baselines["pooled"] is None
    assert ["diverged in round 1" in note for note in baselines["notes"]] == [True, True]


def test_interrupted_baselines_leave_a_finished_run(fit, data, tmp_path):
    def interrupt(line):
        if line.startswith("Baselines: the pooled"):
            raise KeyboardInterrupt

    unbroken = fit(dataset=data, baselines=True)
    with pytest.raises(KeyboardInterrupt):
        fedmoo_app.run(unbroken["config"], output_dir=tmp_path, log=interrupt)
    left = json.loads((tmp_path / "summary.json").read_text())
    assert left["test"] == unbroken["test"] and left["baselines"]["alone"] is None
    resumed = fit(dataset=data, baselines=True, output_dir=tmp_path, resume=True)
    assert resumed["baselines"] == unbroken["baselines"]


@pytest.mark.parametrize("stop", [{}, {"budget_mb": 0.2}, {"patience": 1, "eval_every": 1}])
def test_a_finished_run_gets_its_baselines_by_a_resume(fit, data, tmp_path, stop):
    common = {"dataset": data, "num_server_rounds": 30, "learning_rate": 0.5, **stop}
    plain, unbroken = fit(**common, output_dir=tmp_path), fit(**common, baselines=True)
    assert (plain["stop_reason"] == "rounds") == (not stop)
    resumed = fit(**common, baselines=True, output_dir=tmp_path, resume=True)
    assert resumed["baselines"] == unbroken["baselines"] and resumed["baselines"]["alone"]
    for key in ("weights_sha256", "rounds", "test"):
        assert resumed[key] == plain[key], key
    assert resumed["cost"]["total_bytes"] == plain["cost"]["total_bytes"]


@pytest.mark.parametrize("model", ["cnn", "user_code:normed", "user_code:dropping"])
def test_the_engines_agree_on_the_baselines(make_grid, on_grid, model):
    config = ON_SITES | {"model": model, "num-partitions": 4, "samples-per-client": 40}
    local = fedmoo_app.run(config)["baselines"]
    assert local["alone"] and on_grid(make_grid(2), config).summary["baselines"] == local


def test_sites_train_their_own_and_send_only_scores(make_grid, on_grid, tmp_path):
    from fedmoo_app.flower import wire

    grid = make_grid(hospitals(tmp_path))
    summary = on_grid(grid, ON_SITES | {"threshold": "specificity:0.5"}).summary
    baselines = summary["baselines"]
    assert baselines["pooled"] is None and baselines["alone"]["auc"] > 0.7
    assert baselines["federated"] == summary["test"]
    assert baselines["validation"]["alone"]["specificity"] >= 0.5
    assert baselines["alone"]["sensitivity"] > 0.7
    assert [len(order.request.baseline.steps) for _, order in grid.orders[-3:]] == [1, 1, 1]
    assert [wire.payload_bytes(reply.content) for reply in grid.received[-3:]] == [0, 0, 0]


def test_a_silent_site_gets_a_timeout_for_each_round(make_grid, on_grid, tmp_path):
    grid = make_grid(hospitals(tmp_path))
    grid.interfere = lambda node, order, serve: (
        None if order.request.baseline and 1 in order.request.work else serve()
    )
    summary = on_grid(grid, ON_SITES | {"round-timeout": 10}).summary
    baselines = summary["baselines"]
    assert [bool(own["alone"]) for own in baselines["clients"].values()] == [True, False, True]
    assert summary["stop_reason"] == "rounds" and baselines["alone"] is None
    assert baselines["notes"] == [
        "Client 'b' has no scores alone: no reply within 50 s (5 times round-timeout)."
    ]


def test_a_design_point_has_the_runs_baselines(fit, data):
    summary = fit(dataset=data, baselines=True)
    point = train_point(parse_settings(summary["config"] | {"output-dir": ""})).plain()
    assert point["baselines"] == summary["baselines"] and point["test"] == summary["test"]
    assert point["clients"]["0"]["test"] == summary["clients"]["0"]["test"]
    assert "confusion" not in json.dumps(point) and "auc" not in json.dumps(point["curve"])
