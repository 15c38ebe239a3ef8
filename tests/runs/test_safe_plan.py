import numpy as np
import pytest

import fedmoo_app

X = np.random.default_rng(0).normal(size=(600, 2, 9))
JOB = {"x": X, "y": X[:, 0, 0], "task": "regression", "input_kind": "table", "num_partitions": 30}
AUTO = {"n_ac": "auto", "n_sc": "auto"}


@pytest.mark.parametrize(
    ("changes", "novelty"),
    [
        ({}, "task=regression"),
        ({"task": "classification", "y": X[:, 0, 0] > 0, "input_kind": "signal"}, "signal inputs"),
        (
            {"x": None, "y": None, "task": "classification", "dataset": "own_code:generated"},
            "lazily",
        ),
    ],
)
def test_it_says_so_and_predicts_nothing(changes, novelty):
    plan = fedmoo_app.plan(pilot=True, **JOB | changes)
    chosen, (warning,) = plan["chosen"], plan["warnings"]
    assert (chosen["n_ac"], chosen["n_sc"], chosen["predicted_accuracy"]) == (30, 10, None)
    assert "no evidence" in warning and novelty in warning and "No pilot" in plan["notes"][0]


@pytest.mark.parametrize("downlink", ["broadcast", "selected"])
@pytest.mark.parametrize("budget", [0.3, 2, 5, 7, 0])
def test_its_bytes_are_the_runs_and_keep_to_a_budget(fit, downlink, budget):
    summary = fit(**JOB, **AUTO, downlink=downlink, budget_mb=budget, num_server_rounds=30)
    plan, spent = summary["plan"], summary["cost"]["total_bytes"] / 1e6
    assert "predicts no score" in summary["log"] and spent <= (budget or np.inf)
    assert bool(plan["notes"]) == (summary["stop_reason"] == "budget")
    assert plan["notes"] or plan["chosen"]["megabytes"] == pytest.approx(spent)
    assert summary["rounds"] >= 19 or summary["n_ac"] == 2


def test_fixed_counts_stay():
    assert fedmoo_app.plan(**JOB, n_ac=4)["chosen"]["n_sc"] == 4
    assert fedmoo_app.plan(**JOB, n_sc=25)["chosen"]["n_ac"] == 30
