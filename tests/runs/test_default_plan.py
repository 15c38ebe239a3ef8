"""What a run gets when it sets neither count, and what it takes from `init-from`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from judged_runs import run
from patients import hospitals

import fedmoo_app
from fedmoo_app.records.checkpoint import read_checkpoint
from fedmoo_app.records.stored_config import AUTO_KEYS
from fedmoo_app.runs.folder import RunFolder
from fedmoo_app.runs.inherited_keys import with_inherited_keys
from fedmoo_app.runs.sweeps.design_point import point_id, point_settings
from fedmoo_app.settings import parse_settings

pytestmark = pytest.mark.slow

OWN_MODEL = {"model": "own_loops:normalised"}


@pytest.fixture(scope="module")
def job(small):
    return {key: small[key] for key in ("dataset", "model", "device")} | {
        "num-partitions": 4,
        "compute-limit": 0.1,
    }


@pytest.mark.parametrize(
    ("config", "scope", "goal"),
    [
        ({}, "all", "diminishing-returns"),
        ({"budget-mb": 5}, "all", "best"),
        ({"plan-goal": "keep:0.99"}, "all", "keep:0.99"),
        ({"n-ac": 4}, "counts", "keep:0.99"),
        ({"n-sc": 4}, "counts", "keep:0.99"),
        ({"regressor": "linear"}, "counts", "keep:0.99"),
        ({"plan-scope": "counts"}, "counts", "keep:0.99"),
        ({"secure-aggregation": True}, "all", "diminishing-returns"),
    ],
)
def test_the_scope_and_the_goal_follow_the_keys_and_outlast_being_stored(config, scope, goal):
    settings = parse_settings(config)
    for stored in (config, settings.as_config(), settings.as_listed(), point_settings(settings)):
        again = parse_settings(stored)
        assert (again.scope, again.goal) == (scope, goal)
        assert not again.chosen_keys & {"keep-best", "pilot", "patience"}


@pytest.mark.parametrize("config", [{}, {"secure-aggregation": True}])
def test_a_sweep_does_not_take_a_point_of_the_counts_for_a_whole_run(config):
    scopes = ("auto", "all", "counts")
    auto, whole, counts = (point_id(parse_settings(config | {"plan-scope": s})) for s in scopes)
    assert auto == whole != counts


def test_a_run_whose_counts_were_planned_by_default_resumes_by_the_same_command(job, tmp_path):
    config, counts = job | {"num-server-rounds": 4}, {"plan-scope": "counts", "weight-average": 0}
    run(config | counts, output_dir=tmp_path, num_server_rounds=2)
    saved, later = read_checkpoint(tmp_path), {AUTO_KEYS, "keep-best", "plan-scope"}
    folder = RunFolder(str(tmp_path), True)
    old = {key: value for key, value in saved.config.items() if key not in later}
    folder.write_checkpoint(replace(saved, config=old))
    folder.close()
    resumed = run(config, output_dir=tmp_path, resume=True)
    unbroken = run(config, n_ac=resumed["n_ac"], n_sc=resumed["n_sc"])
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert parse_settings(resumed["config"]).scope == "counts"


def test_a_plan_of_both_counts_averages_the_weights_unless_told_otherwise(job):
    def average(**keys):
        settings = fedmoo_app.plan(job, plan_scope="counts", **keys)["chosen"]["settings"]
        return settings.get("weight-average", 0)

    assert average() > 0 == average(weight_average=0) == average(n_ac=4)


@pytest.mark.parametrize(
    "keys",
    [
        {"num-server-rounds": 1},
        {"num-partitions": 1},
        {"validation-fraction": 0, **OWN_MODEL},
        {"constraints": "l2<=10", **OWN_MODEL},
        {"personalise": "ditto", **OWN_MODEL},
        {"eval-clients": 0, **OWN_MODEL},
        {"selector": "power-of-choice"},
        {"downlink": "broadcast", "baselines": True},
        {"aggregator": "median", "num-server-rounds": 5},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_command_that_sets_no_count_trains_with_its_own_keys(job, keys):
    summary = run(job | keys)
    assert keys.items() <= summary["config"].items() and summary["plan"]["scope"] == "all"
    assert summary["test"]["accuracy"] > (0.6 if summary["rounds"] > 1 else 0.4)


def test_an_unfamiliar_model_races_only_a_rate_that_was_left_out(job):
    config = job | OWN_MODEL | {"budget-mb": 0.3, "compute-limit": 0.3, "num-server-rounds": 30}
    summary = run(config)
    assert summary["pilot"]["trials"] and summary["config"]["keep-best"]
    assert summary["rounds"] == 30 and summary["cost"]["total_bytes"] <= 0.3e6
    for again in (summary["plan"]["chosen"]["settings"], summary["config"] | {"output-dir": ""}):
        assert run(again)["weights_sha256"] == summary["weights_sha256"]
    given = fedmoo_app.plan(config, learning_rate=summary["config"]["learning-rate"])
    assert not any(point["settings"].get("pilot") for point in given["front"])


def test_a_rare_class_is_planned_for_by_its_auc():
    rng = np.random.default_rng(0)
    y = (rng.random(3000) < 0.03) * 1
    x = rng.normal(size=(3000, 10)) + 0.8 * y[:, None]
    summary = run({"num-partitions": 6, "device": "cpu", "compute-limit": 0.2}, x=x, y=y)
    assert summary["plan"]["metric"] == "auc" and summary["test"]["auc"] > 0.85


def test_one_class_at_each_client_comes_near_its_prediction():
    y = np.arange(600) % 5
    x = np.random.default_rng(0).normal(size=(600, 5)) + 4 * np.eye(5)[y]
    config = {"num-partitions": 5, "partition": "labels:0/1/2/3/4", "device": "cpu"}
    summary = run(config | {"compute-limit": 0.2}, x=x, y=y)
    least = max(0.9, summary["plan"]["chosen"]["accuracy_interval"][0] - 0.05)
    assert summary["n_ac"] == 5 and summary["test"]["accuracy"] > least


def test_unequal_prices_get_cost_aware_selection(job):
    plan = fedmoo_app.plan(job, client_costs="lognormal:0.5", num_partitions=10)
    assert plan["chosen"]["settings"]["selector"] == "cost-aware"


def test_real_sites_get_few_rounds_because_each_is_slow(make_grid, on_grid, tmp_path):
    summary = on_grid(make_grid(hospitals(tmp_path)), {"device": "cpu"}).summary
    assert summary["plan"]["scope"] == "all" and summary["rounds"] < 100
    assert summary["test"]["auc"] > 0.75


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run on a table that needs its keys."""
    path, rng = tmp_path_factory.mktemp("data") / "visits.csv", np.random.default_rng(0)
    rows = (
        f"{'ill' if a + b > 0 else 'well'},{a},{b},{c},s{number % 3}"
        for number, (a, b, c) in enumerate(rng.normal(size=(300, 3)))
    )
    path.write_text("\n".join(["state,a,b,other,ward", *rows]))
    keys = {"label-column": "state", "drop-columns": "other", "partition": "site:ward"}
    keys |= {"positive-class": "well", "model": "mlp"}
    config = {"dataset": str(path), "device": "cpu"}
    summary = run(config | keys, n_ac=3, n_sc=3, num_server_rounds=20)
    return summary, keys, config | {"init-from": summary["folder"]}


def test_a_warm_start_reads_its_data_as_before_and_ends_no_worse(first):
    before, keys, config = first
    summary = run(config, compute_limit=0.1)
    assert keys.items() <= summary["config"].items() and summary["config"]["keep-best"]
    assert summary["plan"]["chosen"]["predicted_accuracy"] is not None
    assert summary["validation"]["loss"] <= 1.01 * before["validation"]["loss"]
    assert summary["validation"]["accuracy"] >= before["validation"]["accuracy"]


def test_a_warm_start_of_a_built_in_model_takes_the_planned_rate_without_a_race(first):
    before, _, config = first
    settings = fedmoo_app.plan(config, budget_mb=1)["chosen"]["settings"]
    assert settings["keep-best"] and not settings.get("pilot")
    assert settings["learning-rate"] != before["config"]["learning-rate"]


def test_a_warm_start_of_another_model_races_around_the_rate_that_trained_it(job):
    before = run(job | OWN_MODEL, n_ac=4, n_sc=2, num_server_rounds=1, learning_rate=0.3)
    config = job | OWN_MODEL | {"init-from": before["folder"], "compute-limit": 1}
    same, adam = (
        fedmoo_app.plan(config, optimizer=name)["chosen"]["settings"] for name in ("sgd", "adam")
    )
    assert same["pilot"] and same["learning-rate"] == 0.3 and adam["learning-rate"] == 0.001


@pytest.mark.parametrize(
    ("own", "dropped"),
    [
        ({"model": "cnn"}, set()),
        ({"label-column": "other"}, {"drop-columns", "positive-class"}),
        ({"num-partitions": 7}, {"partition"}),
        ({"n-ac": 50}, {"partition"}),
    ],
)
def test_no_key_is_inherited_that_would_contradict_the_users(first, own, dropped):
    _, keys, config = first
    settings = with_inherited_keys(parse_settings(config | own))
    assert not settings.chosen_keys & dropped
    kept = {key: value for key, value in keys.items() if key not in dropped}
    assert (kept | own).items() <= settings.as_config().items()


def test_a_warm_start_from_a_simulation_goes_on_at_real_sites(first, make_grid, on_grid, tmp_path):
    _, _, config = first
    head, *rows = Path(config["dataset"]).read_text().splitlines()
    nodes = []
    for name in ("s0", "s1"):
        own = [row for row in rows if row.endswith(name)]
        text = "\n".join(line.rpartition(",")[0] for line in (head, *own))
        (tmp_path / f"{name}.csv").write_text(text)
        nodes.append({"data-path": str(tmp_path / f"{name}.csv")})
    keys = {"init-from": config["init-from"], "n-ac": 2, "n-sc": 2, "num-server-rounds": 1}
    done = on_grid(make_grid(nodes), keys | {"device": "cpu"})
    assert done.summary["test"]["accuracy"] > 0.85 and "Path: label-column" not in done.log
