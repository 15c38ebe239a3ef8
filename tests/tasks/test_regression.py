import numpy as np
import pytest
import torch
from sklearn import metrics

import fedmoo_app
from fedmoo_app import FedmooError, Schema, SettingError
from fedmoo_app.tasks.regression import Regression

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 4))
PRICE, SHARE = 300_000 + 50_000 * X[:, 0], 0.5 + 0.001 * X[:, 1]


def task_of(y):
    flat = y.reshape(len(y), -1)
    scaling = {"target_mean": flat.mean(axis=0).tolist(), "target_std": flat.std(axis=0).tolist()}
    inputs = {"input_shape": (1,), "mean": (0,), "std": (1,)}
    return Regression(Schema(target_kind="real", target_shape=y.shape[1:], **inputs, **scaling))


def test_merged_sums_give_scikit_learns_scores():
    y = np.column_stack([1e7 + 10 * X[:, 0], SHARE]).astype(np.float32).astype(float)
    task, outputs, targets = task_of(y), torch.tensor(X[:, :2] + X[:, 2:] / 3), torch.tensor(y)
    parts = [task.tally(outputs[rows], targets[rows]) for rows in (slice(7), slice(7, None))]
    scores, predicted = task.scores(parts[0] + parts[1]), task.predictions(outputs).numpy()
    oracles = {
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
    }
    for name, oracle in oracles.items():
        assert scores[name] == pytest.approx(oracle(y, predicted))
        assert scores[f"{name}:1"] == pytest.approx(oracle(y[:, 1], predicted[:, 1]))


def test_a_target_that_does_not_vary_has_no_r2():
    task = task_of(PRICE)
    scores = task.scores(task.tally(torch.zeros(3, 1), torch.full((3,), 310_000.0)))
    assert np.isnan(scores["r2"]) and scores["mae"] == pytest.approx(310_000 - PRICE.mean())


@pytest.fixture
def houses(tmp_path):
    rows = [";".join(f"{each:.6f}" for each in row) for row in np.column_stack([X, PRICE, SHARE])]
    (tmp_path / "houses.csv").write_text("\n".join(["a;b;c;d;Price, net;share", *rows]))
    return tmp_path / "houses.csv"


def test_targets_of_any_size_train_and_are_predicted_in_their_units(fit, houses):
    summary = fit(
        dataset=houses, task="regression", label_column="share, price, net", keep_columns="a,b"
    )
    assert (summary["metric"], summary["test"]["r2"] > 0.97) == ("r2", True)
    assert 500 < summary["test"]["rmse:price,_net"] < 10_000 and "test r2 0.9" in summary["log"]
    model = fedmoo_app.load_model(summary["folder"])
    assert model.target_names == ("share", "price,_net") and model.feature_names == tuple("abcd")
    predicted = model.predict(houses)
    assert model.evaluate(houses)["r2"] == pytest.approx(
        metrics.r2_score(np.column_stack([SHARE, PRICE]), predicted), abs=1e-4
    )
    with pytest.raises(FedmooError, match="no probabilities"):
        model.probabilities(houses)


@pytest.mark.parametrize("model", ["own_code:squeezed", "own_code:positive", "own_code:pair"])
def test_one_target_is_predicted_as_a_vector(fit, model):
    summary = fit(x=X, y=PRICE, task="regression", model=model, batch_size=8, num_server_rounds=30)
    saved = fedmoo_app.load_model(summary["folder"], model=model)
    assert summary["test"]["r2"] > 0.9 and saved.predict(X[0]).shape == (1,)
    assert metrics.r2_score(PRICE, saved.predict(X)) > 0.9


def test_an_own_objective_gets_standardised_targets_in_the_outputs_shape(fit):
    summary = fit(x=X, y=PRICE, task="regression", objectives="own_code:huber")
    assert summary["test"]["r2"] > 0.9 and summary["objective"] < 0.1


def test_a_target_stops_the_run_by_r2(fit):
    summary = fit(x=X, y=PRICE, task="regression", target_accuracy=0.8, eval_every=1)
    assert summary["stop_reason"] == "target" and summary["validation"]["r2"] >= 0.8


def test_dirichlet_skews_the_targets(settings_of, tmp_path):
    from harness import simulated

    np.savez(tmp_path / "a.npz", x=X, y=PRICE)
    spreads = {}
    for rule in ("iid", "dirichlet:0.05"):
        settings = settings_of(dataset=tmp_path / "a.npz", task="regression", partition=rule)
        data = simulated(settings).data
        spreads[rule] = np.std(
            [data.dataset.y_train[c.shard.train].mean() for c in data.clients.values()]
        )
    assert spreads["dirichlet:0.05"] > 2 * spreads["iid"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objectives": "focal:2"}, "is for task=classification"),
        ({"partition": "labels:1/2"}, "needs a task with classes"),
        ({"y": np.array(["a", "b"] * 200)}, "needs numbers"),
        ({"y": np.where(X[:, 0] > 2, np.nan, 1)}, "holds NaN"),
        ({"task": "regresion"}, "is not one of classification, regression"),
    ],
)
def test_what_does_not_suit_it_is_named(fit, changes, message):
    with pytest.raises(FedmooError, match=message):
        fit(**{"x": X, "y": PRICE, "task": "regression"} | changes)


def test_quantities_taken_as_classes_suggest_it(fit, houses, caplog):
    with pytest.raises(SettingError, match="set task=regression"):
        fit(dataset=houses, label_column="share")
    with pytest.raises(SettingError, match="task=multilabel or task=regression"):
        fit(dataset=houses, label_column="share,a")
    fit(x=X, y=np.rint(50 + 10 * X[:, 0]), num_server_rounds=1)
    assert "if they are quantities, set task=regression" in caplog.text
    caplog.clear()
    fit(x=X, y=np.arange(400) % 40, num_server_rounds=1)
    assert "regression" not in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_the_default_settings_do_not_diverge(fit, seed):
    assert fit(dataset="digits", task="regression", seed=seed)["test"]["r2"] > 0.4


def test_targets_in_another_order_are_refused(fit, make_grid, on_grid, tmp_path):
    for name, order in (("a", ["sys", "dia"]), ("b", ["dia", "sys"])):
        np.savez(tmp_path / f"{name}.npz", x=X, y=X[:, :2], target_names=order)
    saved = fedmoo_app.load_model(fit(dataset=tmp_path / "a.npz", task="regression")["folder"])
    grid = make_grid([{"data-path": str(path)} for path in tmp_path.iterdir()])
    for attempt in (
        lambda: saved.evaluate(tmp_path / "b.npz"),
        lambda: fit(dataset=tmp_path, partition="site", task="regression"),
        lambda: on_grid(grid, {"task": "regression"}),
    ):
        with pytest.raises(FedmooError, match="must be in the order sys, dia"):
            attempt()


def test_tiny_scores_are_legible_and_targets_beyond_float32_are_told(fit, caplog):
    assert "e-0" in fit(x=X, y=1e-6 * X[:, 0], task="regression")["log"]
    assert "float32" not in caplog.text
    fit(x=X, y=1.7e9 + 100 * X[:, 0], task="regression")
    assert "vary too little for float32" in caplog.text
