import numpy as np
import pytest

import fedmoo_app

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(600, 2, 9))
JOB = {"x": X, "y": X[:, 0] > 0, "task": "multilabel", "input_kind": "table", "num_partitions": 30}
JOB["plan_scope"] = "counts"
AUTO = {"n_ac": "auto", "n_sc": "auto"}
REGRESSION = {"task": "regression", "y": X[:, 0, 0]}


@pytest.mark.parametrize(
    ("changes", "metric"),
    [
        (REGRESSION, "r2"),
        ({"task": "classification", "y": X[:, 0, 0] > 0, "input_kind": "signal"}, "accuracy"),
        (
            {"x": None, "y": None, "task": "classification", "dataset": "own_code:generated"},
            "accuracy",
        ),
    ],
)
def test_regression_signals_and_lazy_data_get_a_prediction_for_everyone(changes, metric):
    plan = fedmoo_app.plan(**JOB | changes)
    chosen = plan["chosen"]
    assert (plan["format"], plan["metric"], chosen["n_ac"]) == (3, metric, 30)
    assert chosen["accuracy_interval"][0] < chosen["predicted_accuracy"] < 1


def test_a_regression_whose_budget_is_too_small_for_its_rounds_ends_early(fit):
    summary = fit(**JOB | REGRESSION, **AUTO, budget_mb=0.3, num_server_rounds=30)
    assert summary["stop_reason"] == "budget" and summary["cost"]["total_bytes"] <= 0.3e6
    assert "With plan-scope=all, a run is predicted to reach r2" in summary["log"]


@pytest.mark.parametrize(
    ("changes", "novelty"),
    [({}, "task=multilabel"), (REGRESSION | {"regressor": "linear"}, "task=regression")],
)
def test_it_says_so_and_predicts_nothing(changes, novelty):
    plan = fedmoo_app.plan(**JOB | changes)
    chosen, (warning,) = plan["chosen"], plan["warnings"]
    assert (chosen["n_ac"], chosen["n_sc"], chosen["predicted_accuracy"]) == (30, 10, None)
    assert "no evidence" in warning and novelty in warning


@pytest.mark.parametrize("downlink", ["broadcast", "selected"])
@pytest.mark.parametrize("budget", [0.3, 2, 5, 7, 0])
def test_its_bytes_are_the_runs_and_keep_to_a_budget(fit, downlink, budget):
    summary = fit(**JOB, **AUTO, downlink=downlink, budget_mb=budget, num_server_rounds=30)
    plan, spent = summary["plan"], summary["cost"]["total_bytes"] / 1e6
    assert "predicts no score" in summary["log"] and spent <= (budget or np.inf)
    ends_early = "The budget ends the run" in " ".join(plan["notes"])
    assert ends_early == (summary["stop_reason"] == "budget")
    assert ends_early or plan["chosen"]["megabytes"] == pytest.approx(spent)
    assert summary["rounds"] >= 19 or summary["n_ac"] == 2


def test_fixed_counts_stay():
    assert fedmoo_app.plan(**JOB, n_ac=4)["chosen"]["n_sc"] == 4
    assert fedmoo_app.plan(**JOB, n_sc=25)["chosen"]["n_ac"] == 30
