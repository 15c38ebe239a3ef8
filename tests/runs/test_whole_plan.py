"""plan-scope=all."""

import json
import random
import shlex

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from job_kinds import JOBS, job, run_until_round_two
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app import SettingError, server_app
from fedmoo_app.cli.main import app
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.runs.planning import question
from fedmoo_app.runs.sweeps.design_point import point_id, train_point
from fedmoo_app.settings import DEFAULTS, parse_settings

pytestmark = pytest.mark.slow

DIGITS = {"plan-scope": "all", "budget-mb": 0.15, "device": "cpu", "compute-limit": 0.15}


def run(config, **keywords):
    return fedmoo_app.run(config, log=len, **keywords)


def passes(plan, point):
    own, size = point["settings"], plan["inputs"]["samples_per_client"]
    batch = size / np.ceil(size / own["batch-size"])
    trained = point["rounds"] * point["n_sc"] * own["local-steps"] * batch
    return trained / size / plan["inputs"]["partitions"]


@pytest.fixture(scope="module")
def planned():
    return run(DIGITS)


def test_the_run_keeps_to_its_plan_and_is_accurate(planned):
    chosen = planned["plan"]["chosen"]
    assert (planned["stop_reason"], planned["rounds"]) == ("rounds", chosen["rounds"])
    assert 0.85 * 0.15e6 <= planned["cost"]["total_bytes"] <= 0.15e6
    assert chosen["accuracy_interval"][0] < planned["test"]["accuracy"] > 0.92
    assert chosen["settings"].items() <= planned["config"].items()


def test_a_points_settings_and_the_printed_command_reproduce_it(planned, tmp_path):
    settings = planned["plan"]["chosen"]["settings"]
    for config in (settings, DIGITS | settings):
        assert run(config)["weights_sha256"] == planned["weights_sha256"]
    folder = tmp_path / "it's here"
    folder.mkdir()
    pairs = [f"{key}={value}" for key, value in (DIGITS | {"data-dir": folder}).items()]
    command = shlex.split(CliRunner().invoke(app, ["plan", *pairs]).stdout.splitlines()[-1])
    assert command[:2] == ["fedmoo", "run"] and f"data-dir={folder}" in command
    CliRunner().invoke(app, [*command[1:], f"output-dir={tmp_path / 'run'}", "--engine", "local"])
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["weights_sha256"] == planned["weights_sha256"]


def test_the_front_trades_bytes_for_accuracy_and_each_point_runs_in_its_own(planned):
    front = planned["plan"]["front"]
    assert len(front) > 3 and front[-1] == planned["plan"]["chosen"]
    for name in ("megabytes", "predicted_accuracy"):
        assert (np.diff([point[name] for point in front]) > 0).all()
    summary = run(front[1]["settings"])
    assert summary["rounds"] == front[1]["rounds"]
    assert 0.85 < summary["cost"]["total_bytes"] / 1e6 / front[1]["megabytes"] <= 1


SET_BY_THE_USER = {
    "n-ac": [6, 20],
    "n-sc": [1, 5],
    "num-server-rounds": [9],
    "learning-rate": [0.05, 0.01],
    "batch-size": [32, 8],
    "local-epochs": [1, 2],
    "aggregator": ["mean", "mgda"],
    "weight-average": [0.0, 0.5],
    "selector": ["cost-aware", "uniform"],
    "downlink": ["broadcast"],
    "codec": ["dither:4", "lattice"],
    "downlink-codec": ["float32", "dither:6"],
    "eval-every": [0, 10],
    "eval-clients": [0, 3, "all"],
    "optimizer": ["adam"],
    "clip-gradient": [0.0, 1.0],
    "schedule": ["cosine"],
    "upload-share": [0.35],
    "criteria": ["reference:0.1"],
    "required-clients": ["0,1,2,3"],
    "partition": ["dirichlet:0.3"],
}


@pytest.mark.parametrize("seed", range(16))
def test_it_keeps_what_was_set_and_the_smallest_budget_that_it_names_is_enough(seed):
    rng = random.Random(seed)
    own = {key: rng.choice(SET_BY_THE_USER[key]) for key in rng.sample(list(SET_BY_THE_USER), 6)}
    config = DIGITS | {"compute-limit": 0.6 if "num-server-rounds" in own else 0.05} | own
    with pytest.raises(SettingError, match=r"^budget-mb=.*smallest possible budget") as refusal:
        fedmoo_app.plan(config, budget_mb=1e-4)
    budget = refusal.value.args[3] * rng.choice([1, 3])
    summary = run(config, budget_mb=budget)
    assert own.items() <= summary["config"].items()
    assert own.items() <= summary["plan"]["chosen"]["settings"].items()
    assert summary["stop_reason"] == "rounds" and summary["cost"]["total_bytes"] <= 1e6 * budget


def test_computation_stays_within_full_participations_unless_more_is_allowed():
    config = {"plan-scope": "all", "budget-mb": 5, "num-server-rounds": 10}
    usual, more = (fedmoo_app.plan(config, compute_limit=limit) for limit in (1, 8))
    assert all(passes(usual, point) <= 10 for point in usual["front"])
    assert 10 < passes(more, more["chosen"]) <= 80
    with pytest.raises(SettingError, match=r"^compute-limit=1e-05: leaves too little"):
        fedmoo_app.plan(config, compute_limit=1e-5)


def test_keeping_a_share_costs_a_sliver_of_full_participation():
    most, less = (fedmoo_app.plan(plan_scope="all", plan_goal=f"keep:{s}") for s in (0.99, 0.9))
    assert less["chosen"]["megabytes"] < most["chosen"]["megabytes"]
    assert most["chosen"]["accuracy_kept"] >= 0.99 and most["chosen"]["cost_percent"] < 1
    full = 2 * 20 * 200 * 4 * most["inputs"]["parameters"] / 1e6
    assert most["chosen"]["cost_percent"] == pytest.approx(100 * most["chosen"]["megabytes"] / full)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("key", "field", "limit"),
    [("budget-spend", "spend", 0.2), ("budget-seconds", "modelled_seconds", 25)],
)
def test_money_and_time_bind_too(key, field, limit, seed):
    config = DIGITS | {"budget-mb": 0, "client-costs": "lognormal:0.7", key: limit, "seed": seed}
    summary = run(config)
    assert summary["plan"]["goal"] == "best" and summary["plan"]["chosen"][field] <= limit
    assert 0.5 * limit < summary["cost"][field] <= limit
    assert summary["rounds"] >= 0.8 * summary["plan"]["chosen"]["rounds"]
    with pytest.raises(SettingError, match=f"^{key}=.*smallest possible budget"):
        fedmoo_app.plan(config | {key: 1e-6})
    with pytest.raises(SettingError, match=f"^{key}=.*needs plan-scope=all"):
        fedmoo_app.plan(config, plan_scope="counts")


@pytest.mark.parametrize("clash", [{"regressor": "svm"}, {"surrogate": "a.json"}])
def test_the_keys_of_a_counts_plan_are_refused(clash):
    with pytest.raises(SettingError, match=f"^{next(iter(clash))}=.*is for plan-scope=counts"):
        fedmoo_app.plan(DIGITS | clash)


def test_a_stop_on_validation_scores_gets_its_evaluations():
    settings = fedmoo_app.plan(DIGITS, patience=3, budget_mb=1)["chosen"]["settings"]
    assert 0 < settings["eval-every"] <= settings["num-server-rounds"] / 5
    assert settings["eval-clients"] >= 8


def test_a_budgeted_counts_plan_and_its_refusal_say_what_all_would_reach():
    def sentence(budget):
        reach = fedmoo_app.plan(plan_scope="all", budget_mb=budget)["chosen"]["predicted_accuracy"]
        return f"With plan-scope=all, a run is predicted to reach accuracy {reach:.3f}"

    assert sentence(40) in fedmoo_app.plan(plan_scope="counts", budget_mb=40)["notes"][-1]
    with pytest.raises(SettingError, match="smallest possible budget") as refusal:
        fedmoo_app.plan(plan_scope="counts", budget_mb=0.5)
    assert sentence(0.5) in str(refusal.value)


def test_a_budgeted_counts_plan_paces_its_lattice():
    config = {"codec": "lattice", "downlink-codec": "lattice", "num-server-rounds": 20}
    summary = run(config, budget_mb=0.7, plan_scope="counts")
    assert summary["rounds"] == 20 and 0.85 * 0.7e6 < summary["cost"]["total_bytes"] <= 0.7e6
    assert run(summary["plan"]["chosen"]["settings"])["test"] == summary["test"]


def test_under_flwr_run_a_default_is_not_set(planned, make_grid, tmp_path, monkeypatch):
    monkeypatch.setitem(question._ROUND_SECONDS, "flower", question._ROUND_SECONDS["local"])
    declared = DIGITS | {"aggregator": "mean", "codec": "float32", "output-dir": str(tmp_path)}
    server_app.app(make_grid(2), Context(1, 0, {}, RecordDict(), declared))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["weights_sha256"] == planned["weights_sha256"]
    assert fedmoo_app.plan(DEFAULTS | DIGITS)["chosen"] == planned["plan"]["chosen"]


def test_a_larger_budget_goes_on_at_the_planned_pace(planned, tmp_path):
    config = DIGITS | {"output-dir": str(tmp_path), "resume": True}
    assert run(config)["rounds"] == run(config)["rounds"] == planned["rounds"]
    for _ in range(2):
        more = run(config, budget_mb=0.3)
        assert more["rounds"] == 2 * planned["rounds"] and more["plan"] == planned["plan"]
        assert 0.27e6 < more["cost"]["total_bytes"] <= 0.3e6
    with pytest.raises(SettingError, match=r"^learning-rate=0\.5: differs from the run to resume"):
        run(config, budget_mb=0.3, learning_rate=0.5)


@pytest.mark.parametrize("limit", [{"budget-spend": 0.1}, {"budget-seconds": 8}, {"pace-mb": 0.1}])
def test_any_larger_limit_lengthens_a_resumed_run(tmp_path, limit):
    config = DIGITS | {"budget-mb": 5, "output-dir": str(tmp_path), "resume": True} | limit
    first = run(config)
    assert run(config | {key: 2 * each for key, each in limit.items()})["rounds"] > first["rounds"]


@pytest.mark.parametrize("seed", range(3))
def test_a_pool_of_cheap_clients_gets_all_the_bytes_that_the_money_buys(seed):
    config = DIGITS | {"budget-mb": 0, "client-costs": "lognormal:2", "budget-spend": 0.2}
    plan = fedmoo_app.plan(config, selector="cost-aware", seed=seed)
    assert 0.95 * 0.2 < plan["chosen"]["spend"] <= 0.2


def costs_file(folder, column, values):
    rows = (f"{client},{value}" for client, value in enumerate(values))
    (folder / "costs.csv").write_text("\n".join([f"client,{column}", *rows]))
    return DIGITS | {"budget-mb": 0, "client-costs": str(folder / "costs.csv")}


@pytest.mark.parametrize("price", [0, 0.01])
def test_a_dear_clients_magnified_update_does_not_wreck_the_model(tmp_path, price):
    config = costs_file(tmp_path, "price", [price] * 5 + [1] * 15)
    assert run(config, budget_spend=0.03)["test"]["accuracy"] > 0.9


def test_the_smallest_spend_is_that_of_the_cheapest_clients():
    config, least = DIGITS | {"client-costs": "lognormal:2", "budget-spend": 1e-9}, []
    for selector in ({}, {"selector": "cost-aware"}):
        with pytest.raises(SettingError, match="smallest possible budget") as refusal:
            fedmoo_app.plan(config | selector)
        least.append(refusal.value.args[3])
    assert least[0] == least[1]
    assert fedmoo_app.plan(config, budget_spend=least[0])["chosen"]["spend"] <= least[0]


def test_one_straggler_does_not_leave_the_time_unspent(tmp_path):
    summary = run(costs_file(tmp_path, "speed", [500] * 19 + [10]), budget_seconds=30)
    assert 0.85 * 30 < summary["cost"]["modelled_seconds"] <= 30


def unequal_sites(folder, sizes):
    x = np.random.default_rng(0).normal(size=(sum(sizes), 2))
    sites = np.repeat(range(len(sizes)), sizes)
    rows = (f"{a},{b},{int(a > b)},s{site}" for (a, b), site in zip(x, sites, strict=True))
    (folder / "sites.csv").write_text("\n".join(["a,b,label,site", *rows]))
    config = {"dataset": str(folder / "sites.csv"), "partition": "site:site"}
    return config | {"plan-scope": "all", "model": "cnn"}


def test_local_epochs_take_as_long_as_the_largest_client_needs(tmp_path):
    config = unequal_sites(tmp_path, [900] + [30] * 5)
    summary = run(config, budget_seconds=30, local_epochs=1, n_sc=3, num_server_rounds=20)
    planned = summary["plan"]["chosen"]["modelled_seconds"]
    assert summary["cost"]["modelled_seconds"] == pytest.approx(planned, rel=0.2)


def test_a_few_real_clients_are_all_scored_by_a_run_that_leaves_bytes_unspent(tmp_path):
    plan = fedmoo_app.plan(unequal_sites(tmp_path, [60] * 4), budget_mb=5)
    assert {point["settings"]["eval-clients"] for point in plan["front"]} == {"all"}


def test_a_fine_upload_step_costs_rounds_and_not_the_downloads():
    with_step = run(DIGITS, codec="lattice:0.001", budget_mb=0.3)
    assert with_step["cost"]["total_bytes"] <= 0.3e6 and with_step["test"]["accuracy"] > 0.93


def test_one_very_dear_client_does_not_end_a_run_that_has_money_left():
    config = DIGITS | {"budget-mb": 0, "client-costs": "lognormal:2", "budget-spend": 0.3}
    summary = run(config, partition="dirichlet:0.1")
    assert summary["stop_reason"] == "rounds" and 0.2 < summary["cost"]["spend"] <= 0.3
    assert summary["test"]["accuracy"] > 0.7


def test_a_strategy_keeps_a_default_that_its_start_is_given(make_grid, on_grid):
    config = DIGITS | {"compute-limit": 0.03}
    assert on_grid(make_grid(1), config, num_rounds=100).summary["rounds"] == 100


def whole(name, folder):
    config = job(name, folder)
    for key in ("n-ac", "n-sc", "eval-every", "learning-rate", "lambda", "reference-samples"):
        del config[key]
    return {"model": "cnn"} | config | {"plan-scope": "all", "num-server-rounds": 4}


@pytest.mark.parametrize("name", JOBS)
def test_each_kind_of_job_is_planned_alike_on_nodes_and_across_a_resume(
    make_grid, on_grid, monkeypatch, tmp_path, name
):
    # A plan counts the time of a round, which differs between the engines.
    monkeypatch.setitem(question._ROUND_SECONDS, "flower", question._ROUND_SECONDS["local"])
    config = whole(name, tmp_path)
    unbroken = run(config)
    is_predicted = name not in ("multilabel", "own task", "tokens", "hf lora")
    assert (unbroken["plan"]["chosen"]["predicted_accuracy"] is not None) == is_predicted
    if not is_predicted:
        due = 0.0057 if name == "hf lora" else DEFAULTS["learning-rate"]
        assert unbroken["config"]["learning-rate"] == due
    config |= {"output-dir": str(tmp_path / "run"), "resume": True}
    run_until_round_two(lambda: on_grid(make_grid(2), config), monkeypatch)
    resumed = run(config)
    assert resumed["rounds"] == 4 and resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert resumed["cost"]["total_bytes"] == unbroken["cost"]["total_bytes"]


def test_real_sites_probe_their_own_data_and_all_score_the_model(make_grid, on_grid, tmp_path):
    config = DIGITS | {"budget-mb": 0.3, "partition": "dirichlet:0.5"}
    settings, sites = split_into_sites(parse_settings(config), 4, tmp_path / "sites")
    nodes = [site.model_dump(by_alias=True, exclude_unset=True) for site in sites]
    summary = on_grid(make_grid(nodes), settings.as_config()).summary
    plan, traits = summary["plan"], summary["plan"]["inputs"]["traits"]
    assert traits["target_skew"] > 0.03 and 200 < traits["learnability"]["samples"] < 500
    assert (summary["n_ac"], summary["config"]["eval-clients"]) == (4, "all")
    assert summary["n_sc"] > 1 and summary["rounds"] == plan["chosen"]["rounds"]
    assert 0.85 * 0.3e6 < summary["cost"]["total_bytes"] <= 0.3e6
    assert plan["chosen"]["accuracy_interval"][0] < summary["test"]["accuracy"] > 0.9


def test_a_sweeps_point_keeps_what_was_planned(planned):
    point = train_point(parse_settings(DIGITS))
    assert (point.format, point.rounds) == (2, planned["rounds"])
    assert point.planned_settings["pace-mb"] == planned["config"]["pace-mb"]
    assert point.id != point_id(parse_settings(DIGITS | {"aggregator": "mean"}))


def test_scaffold_is_planned_without_the_lattice():
    summary = run(DIGITS, correction="scaffold", budget_mb=3, compute_limit=0.02)
    assert summary["config"]["codec"] == summary["config"]["downlink-codec"] == "float32"
    assert summary["stop_reason"] == "rounds" and summary["cost"]["total_bytes"] <= 3e6
