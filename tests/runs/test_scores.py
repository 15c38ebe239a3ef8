import json
from pathlib import Path

import numpy as np
import pytest
from patients import hospitals, patients, save_patients
from sklearn import metrics

import fedmoo_app
from fedmoo_app import SettingError
from fedmoo_app.server import round_result

TEST = patients(4000, seed=1)
ON_SITES = {"n-ac": 3, "n-sc": 3, "num-server-rounds": 10, "device": "cpu"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_patients(tmp_path_factory.mktemp("data") / "p.npz", patients(1600), TEST)


@pytest.mark.parametrize(
    ("threshold", "positive"),
    [("0.5", ""), (0.2, ""), ("sensitivity:0.9", ""), ("balanced", "well")],
)
def test_everything_goes_by_one_threshold(fit, data, tmp_path, threshold, positive):
    summary = fit(dataset=data, threshold=threshold, positive_class=positive)
    saved, (x, y), positive = fedmoo_app.load_model(summary["folder"]), TEST, positive or "ill"
    said, chances = saved.predict(x), saved.probabilities(x)[:, saved.class_names.index(positive)]
    assert f"The positive class is {positive!r}" in summary["log"]
    assert (saved.positive_class, saved.threshold) == (positive, summary["threshold"])
    assert np.array_equal(np.array(said) == positive, chances > summary["threshold"])
    assert summary["confusion"] == metrics.confusion_matrix(y, said).tolist()
    clients = summary["clients"].values()
    assert np.sum([own["confusion"] for own in clients], axis=0).tolist() == summary["confusion"]
    assert sum(own["test_samples"] for own in clients) == summary["test_samples"] == len(y)
    assert summary["test"]["sensitivity"] == metrics.recall_score(y, said, pos_label=positive)
    precision = metrics.average_precision_score(y == positive, chances)
    assert summary["test"]["average_precision"] == pytest.approx(precision, abs=1e-4)
    evaluated = saved.evaluate(data)
    assert {name: evaluated[name] for name in summary["test"]} == pytest.approx(
        summary["test"], 1e-4
    )
    assert evaluated["confusion"] == summary["confusion"]
    assert evaluated["intervals"]["auc"] == pytest.approx(summary["intervals"]["auc"], 1e-4)
    exported = json.loads((saved.export(tmp_path / "out") / "schema.json").read_text())
    assert (exported["positive_class"], exported["threshold"]) == (positive, summary["threshold"])
    assert summary["warnings"] == []
    assert "confusion" not in Path(summary["folder"], "rounds.jsonl").read_text()
    if threshold == "sensitivity:0.9":
        assert 0.9 <= summary["validation"]["sensitivity"] < 0.95


def test_sites_choose_a_threshold_without_a_further_exchange(make_grid, on_grid, tmp_path):
    sites = hospitals(tmp_path)
    grids = make_grid(sites), make_grid(sites)
    plain = on_grid(grids[0], ON_SITES).summary
    ruled = on_grid(grids[1], ON_SITES | {"threshold": "sensitivity:0.9"}).summary
    assert ruled["weights_sha256"] == plain["weights_sha256"]
    assert len(grids[0].orders) == len(grids[1].orders)
    assert ruled["test"]["sensitivity"] > plain["test"]["sensitivity"]
    own = fedmoo_app.load_model(ruled["folder"]).evaluate(sites[1]["data-path"])
    assert own["confusion"] == ruled["clients"]["b"]["confusion"]
    assert ruled["warnings"][0].startswith("Too few validation samples are 'ill'")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threshold": "1"}, "^threshold=.*not a probability"),
        ({"threshold": "sensitivity:90"}, "^threshold=.*needs a share"),
        ({"threshold": "0.3", "dataset": "digits"}, "^threshold=.*has 10 classes"),
        ({"positive_class": "1", "dataset": "digits"}, "^positive-class=.*has 10 classes"),
        ({"threshold": "0.3", "dataset": "digits", "task": "regression"}, "has task=regression"),
        ({"threshold": "balanced", "validation_fraction": 0}, "which threshold=balanced needs"),
        ({"positive_class": "sick"}, "^positive-class=.*not one of the classes, ill, well"),
    ],
)
def test_what_cannot_work_is_refused_before_training(fit, data, tmp_path, settings, message):
    with pytest.raises(SettingError, match=message):
        fit(**{"dataset": data, "output_dir": tmp_path / "run"} | settings)
    assert not (tmp_path / "run").exists()


def test_a_rule_without_its_class_gives_way(fit, tmp_path):
    x, y = patients(200, share=0)
    y[0] = "ill"
    summary = fit(dataset=save_patients(tmp_path / "p.npz", (x, y), TEST), threshold="balanced")
    assert summary["threshold"] == 0.5
    assert "gave way to 0.5" in summary["warnings"][0]


def test_a_constant_model_is_warned_of_and_a_useful_one_is_not(fit, tmp_path):
    rare = save_patients(tmp_path / "p.npz", patients(2000, share=0.03), patients(1000, 1, 0.02))
    constant = fit(dataset=rare, num_server_rounds=3)
    guessing, unsaid = constant["warnings"]
    assert "no better than always guessing" in guessing
    assert "never predicts the rarer class 'ill'" in unsaid and "class-weighted" in unsaid
    assert constant["log"].count("Warning: the model") == 2
    useful = fit(dataset=rare, objectives="class-weighted")
    assert useful["test"]["accuracy"] < constant["test"]["accuracy"]
    assert useful["warnings"] == [] and "Warning" not in useful["log"]


def test_a_site_with_reversed_labels_is_named(make_grid, on_grid, tmp_path):
    sites = hospitals(tmp_path, (400, 400, 100))
    (x, y), swapped = patients(200, 9), {"ill": "well", "well": "ill"}
    y = np.array([swapped[name] for name in y])
    save_patients(tmp_path / "c.npz", (x[:100], y[:100]), (x[100:], y[100:]))
    (warning,) = (w for w in on_grid(make_grid(sites), ON_SITES).summary["warnings"] if "AUC" in w)
    assert warning.startswith("At client 'c' ") and "label-map" in warning


def test_a_large_pool_has_its_auc_only_overall(fit, data, monkeypatch):
    monkeypatch.setattr(round_result, "MOST_CLIENTS_DETAILED", 3)
    summary = fit(dataset=data)
    assert summary["test"]["auc"] > 0.8 and summary["validation"]["auc"] > 0.7
    for own in summary["clients"].values():
        assert own["test_samples"] == 1000
        assert not {"auc", "confusion", "intervals"} & {*own, *own["test"]}


@pytest.mark.parametrize("rounds", [3, 6])
def test_a_resume_may_change_the_threshold_but_not_the_positive_class(fit, data, tmp_path, rounds):
    fit(dataset=data, num_server_rounds=3, output_dir=tmp_path)
    ruled = {"dataset": data, "num_server_rounds": rounds, "threshold": "sensitivity:0.9"}
    with pytest.raises(SettingError, match=r"^positive-class=.*differs from the run to resume"):
        fit(**ruled, positive_class="well", output_dir=tmp_path, resume=True)
    unbroken, resumed = fit(**ruled), fit(**ruled, output_dir=tmp_path, resume=True)
    for key in ("weights_sha256", "threshold", "test", "clients", "best"):
        assert resumed[key] == unbroken[key], key
    assert resumed["cost"]["total_bytes"] == unbroken["cost"]["total_bytes"]
    assert fedmoo_app.load_model(tmp_path).threshold == unbroken["threshold"] < 0.5
