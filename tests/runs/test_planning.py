import json
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from harness import run_locally, simulated
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app import server_app
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.cli.main import app
from fedmoo_app.records.design_point import Complexity
from fedmoo_app.report.words import traffic_text
from fedmoo_app.runs.planning.plan import choose_counts
from fedmoo_app.runs.setup import set_up
from fedmoo_app.runs.sweeps.design_point import point_id
from fedmoo_app.settings import DEFAULTS, parse_settings
from fedmoo_app.surrogate.paper.complexity import ceiling
from fedmoo_app.surrogate.paper.fitting import fitted, read_surrogate_file
from fedmoo_app.surrogate.paper.points import read_points

pytestmark = pytest.mark.slow

COUNTS = {"plan-scope": "counts"}


def blobs(samples=400):
    rng = np.random.default_rng(0)
    y = np.arange(samples) % 4
    return (rng.normal(size=(samples, 4)) + 3 * np.eye(4)[y]).astype(np.float32), y


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    x, y = blobs()
    np.savez(path, x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])
    return COUNTS | {"dataset": str(path), "model": "mlp", "num-partitions": 10, "device": "cpu"}


def counts_of(config, change=lambda federation: federation):
    settings, lines = parse_settings(config), []
    federation = change(simulated(settings))
    counts = choose_counts(set_up(settings, federation), lines.append)
    return counts, "\n".join(lines)


def as_sites(complexities):
    cards = [SimpleNamespace(size=27, held_out=(3, 10), scores=None)] * 10
    return lambda federation: replace(
        federation, data=None, iid=False, site_complexities=complexities, cards=cards
    )


def invoke(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout


@pytest.mark.parametrize("scope", ["auto", "counts"])
def test_the_default_run_is_planned_and_accurate(tmp_path, scope):
    lines, config = [], {"plan-scope": scope, "output-dir": str(tmp_path / "run")}
    summary = run_locally(parse_settings(config), lines.append)
    chosen = summary["plan"]["chosen"]
    assert summary["planned"]
    assert (summary["n_ac"], summary["n_sc"]) == (chosen["n_ac"], chosen["n_sc"])
    assert summary["test"]["accuracy"] >= 0.93
    assert chosen["cost_percent"] < 70
    assert summary["plan"]["warnings"] == []
    log = "\n".join(lines)
    assert f"Plan: {summary['plan']['reason']}" in log
    assert f"sends about {traffic_text(chosen['megabytes'])}" in log


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"downlink": "selected", "eval-every": 3},
        {"downlink": "selected", "codec": "fedpaq:4", "downlink-codec": "fedpaq:8"},
        {"model": "user_code:Adapted", "codec": "dither:4"},
        {"model": "user_code:unrepeatable"},
        {"model": "user_code:frozen_backbone_in_training", "downlink": "selected"},
        {"criteria": "reference:0.1", "reference-samples": 20, "validation-fraction": 0},
    ],
)
def test_a_budgeted_plan_matches_the_ledger_and_finishes(small, tmp_path, changes):
    config = {**small, "num-server-rounds": 12, **changes}
    everyone = fedmoo_app.plan(config, n_ac=10, n_sc=10)["chosen"]["megabytes"]
    budgeted = {**config, "budget-mb": 0.55 * everyone, "output-dir": str(tmp_path / "run")}
    summary = run_locally(parse_settings(budgeted), lambda line: None)
    assert (summary["rounds"], summary["plan"]["goal"]) == (12, "best")
    assert summary["cost"]["total_bytes"] == round(summary["plan"]["chosen"]["megabytes"] * 1e6)
    assert 0.45 * everyone < summary["cost"]["total_bytes"] / 1e6 <= 0.55 * everyone


def test_the_smallest_budget_named_is_enough(small, tmp_path):
    config = {**small, "num-server-rounds": 5}
    with pytest.raises(SettingError, match="smallest possible budget") as refusal:
        fedmoo_app.plan(config, budget_mb=0.001)
    enough = {"budget-mb": refusal.value.args[3], "output-dir": str(tmp_path / "run")}
    summary = run_locally(parse_settings(config | enough), lambda line: None)
    assert (summary["n_ac"], summary["n_sc"], summary["rounds"]) == (2, 2, 5)


def test_an_explicit_default_goal_holds_within_a_budget(small):
    unset = fedmoo_app.plan(small, budget_mb=1e6)
    explicit = fedmoo_app.plan(small, budget_mb=1e6, plan_goal="keep:0.99")
    assert (unset["goal"], explicit["goal"]) == ("best", "keep:0.99")
    for config, keywords in (
        ({**small, "plan-goal": "keep:0.99"}, {}),
        (DEFAULTS | small, {"plan_goal": "keep:0.99", "plan_scope": "counts"}),
    ):
        assert fedmoo_app.plan(config, budget_mb=1e6, **keywords) == explicit
    listed = fedmoo_app.plan(DEFAULTS | small, budget_mb=1e6, plan_scope="counts")
    assert listed == unset
    del explicit["chosen"]["settings"]["budget-mb"]
    assert explicit["chosen"] == fedmoo_app.plan(small)["chosen"]
    assert explicit["chosen"]["n_sc"] < unset["chosen"]["n_sc"]


@pytest.mark.parametrize("goal", [{}, {"plan-goal": "keep:0.99"}])
def test_a_summarys_config_repeats_and_resumes_a_budgeted_run(small, tmp_path, goal):
    config = {**small, **goal, "budget-mb": 1e6, "num-server-rounds": 30}
    first = fedmoo_app.run(config, output_dir=tmp_path)
    assert first["plan"]["goal"] == goal.get("plan-goal", "best")
    assert (
        fedmoo_app.run(first["config"], output_dir="")["plan"]["chosen"] == first["plan"]["chosen"]
    )
    for rounds, again in ((31, first["config"]), (32, config)):
        resumed = fedmoo_app.run(again, output_dir=tmp_path, resume=True, num_server_rounds=rounds)
        assert (resumed["rounds"], resumed["plan"]) == (rounds, first["plan"])


@pytest.mark.parametrize(
    ("overrides", "goal"), [({}, "best"), ({"plan-goal": "keep:0.99"}, "keep:0.99")]
)
def test_flwr_run_sets_a_default_only_by_naming_it(small, make_grid, tmp_path, overrides, goal):
    grid = make_grid(1)
    grid.run.override_config = overrides
    changes = {"budget-mb": 1e6, "num-server-rounds": 2, "output-dir": str(tmp_path)}
    server_app.app(grid, Context(1, 0, {}, RecordDict(), DEFAULTS | small | changes))
    assert json.loads((tmp_path / "summary.json").read_text())["plan"]["goal"] == goal


def test_an_explicit_default_goal_is_another_design_point_only_where_it_matters():
    def ids(config):
        return {
            point_id(parse_settings(COUNTS | config | goal))
            for goal in ({}, {"plan-goal": "keep:0.99"})
        }

    assert len(ids({"budget-mb": 9})) == len(ids({"plan-scope": "auto"})) == 2
    assert len(ids({})) == len(ids({"budget-mb": 9, "n-ac": 4, "n-sc": 2})) == 1


def test_full_participation_costs_all_of_it_with_buffers_too(small):
    plan = fedmoo_app.plan(small, model="user_code:normed", n_ac=10, n_sc=10)
    assert plan["chosen"]["cost_percent"] == 100


def test_a_changed_goal_holds_within_a_budget(small):
    plan = fedmoo_app.plan(small, budget_mb=1e6, plan_goal="trade-off")
    assert plan["chosen"] == plan["trade_off"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"n-ac": 7, "n-sc": 3}, (7, 3)),
        ({"num-partitions": 1}, (1, 1)),
        ({"n-ac": 1}, (1, 1)),
        ({"num-partitions": 2, "excluded-clients": "0"}, (1, 1)),
    ],
)
def test_counts_that_need_no_plan(small, changes, expected):
    counts, _ = counts_of(small | changes)
    assert (counts.n_ac, counts.n_sc, counts.plan) == (*expected, None)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"n-ac": 6}, (6, 6)),
        ({"n-sc": 1}, (10, 1)),
        ({"excluded-clients": "0,1,2"}, (7, 7)),
        ({"required-clients": "0,1,2,3,4", "plan-goal": "keep:0.01"}, (5, 2)),
    ],
)
def test_limits_on_the_counts(small, changes, expected):
    counts, _ = counts_of({**small, "plan-goal": "best", "regressor": "scaling-law", **changes})
    assert (counts.n_ac, counts.n_sc) == expected


def test_a_skewed_split_gets_a_real_plan_in_which_a_small_pool_keeps_less():
    config = COUNTS | {"num-partitions": 40, "plan-goal": "keep:0.99"}
    even, skewed = (fedmoo_app.plan(config, partition=p) for p in ("iid", "dirichlet:0.1"))
    assert even["warnings"] == skewed["warnings"] == []
    assert (
        even["inputs"]["traits"]["target_skew"] < 0.05 < skewed["inputs"]["traits"]["target_skew"]
    )
    assert skewed["chosen"]["n_ac"] < 40
    assert skewed["front"][0]["accuracy_kept"] < even["front"][0]["accuracy_kept"]


def test_clients_of_their_own_are_all_enrolled_unless_there_is_a_budget():
    x, y = blobs()
    job = {"x": x, "y": y, "clients": np.arange(len(y)) // 40, "plan_goal": "keep:0.01"}
    job |= {"model": "mlp", "plan_scope": "counts"}
    plan = fedmoo_app.plan(**job)
    assert (plan["chosen"]["n_ac"], plan["chosen"]["n_sc"], plan["warnings"]) == (10, 2, [])
    assert "Every client is enrolled" in plan["notes"][0]
    assert fedmoo_app.plan(**job, budget_mb=1e6)["chosen"]["n_ac"] == 2


@pytest.mark.parametrize("regressor", ["", "scaling-law"])
def test_every_input_outside_the_evidence_is_named_in_one_warning(small, regressor):
    odd = {"lambda": 0.6, "criteria": "l1:0.001", "learning-rate-decay": 0.9, "optimizer": "adam"}
    config = small | {"regressor": regressor, "model": "cnn"}
    plan = fedmoo_app.plan(config | odd)
    (warning,) = plan["warnings"]
    assert all(f"{key}={value}" in warning for key, value in odd.items())
    assert ("a table" in warning) == bool(regressor)


def test_outside_the_evidence_a_plan_is_less_sure_and_more_cautious():
    usual, odd = (
        fedmoo_app.plan(COUNTS, num_partitions=60, model=m) for m in ("mlp", "user_code:normed")
    )
    assert "measured runs do not cover model=user_code:normed." in odd["warnings"][0]
    assert odd["chosen"]["accuracy_kept"] >= 0.995 > usual["chosen"]["accuracy_kept"] >= 0.99
    assert np.ptp(odd["chosen"]["accuracy_interval"]) > np.ptp(usual["chosen"]["accuracy_interval"])


def test_sites_scores_are_combined_by_samples(small):
    most = np.array(list(asdict(ceiling(4)).values()))
    scores = [asdict(Complexity(*(share * most))) for share in (0.1, 0.5)]

    def unequal(federation):
        label_counts = federation.roster.label_counts.copy()
        label_counts[:2] = [[30], [10]]
        roster = replace(federation.roster, label_counts=label_counts)
        return as_sites([*scores, *[None] * 8])(replace(federation, roster=roster))

    counts, _ = counts_of(small, unequal)
    assert counts.n_ac == 10
    assert counts.plan.inputs.complexity.csg == pytest.approx(0.2 * 3)


def test_sites_without_scores(small):
    counts, log = counts_of(small, as_sites([None] * 10))
    assert counts.n_ac == 10
    assert "measured runs do not cover sites that gave no scores." in log


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"plan_goal": "cheap"}, "^plan-goal="),
        ({"regressor": "forest"}, "^regressor="),
        ({"surrogate": "missing.json"}, "^surrogate="),
        ({"num_partitions": 1}, "^num-partitions=1: one client leaves nothing to plan"),
        ({"n_ac": 11}, "^n-ac=11"),
        ({"pilot": True, "validation_fraction": 0}, "^validation-fraction="),
        ({"x": [[0.0]]}, "both x and y"),
    ],
)
def test_a_bad_request(small, changes, message):
    with pytest.raises(FedmooError, match=message):
        fedmoo_app.plan(small, **changes)


def test_arrays_with_gaps_in_their_labels_plan_as_a_file_does(tmp_path):
    x, y = blobs()
    np.savez(tmp_path / "same.npz", x_train=x, y_train=y)
    from_file = fedmoo_app.plan(COUNTS, dataset=tmp_path / "same.npz", model="mlp")
    for point in from_file["front"]:
        del point["settings"]["dataset"]
    assert fedmoo_app.plan(COUNTS, x=x, y=10 * y + 3, model="mlp")["front"] == from_file["front"]


def test_the_plan_command(small):
    pairs = [f"{key}={value}" for key, value in small.items()]
    plan = json.loads(invoke("plan", *pairs, "regressor=adaboost", "--json"))
    assert plan == fedmoo_app.plan(small, regressor="adaboost")
    assert (plan["format"], plan["regressors"]["loss"]["regressor"]) == (1, "adaboost")
    for point in (plan["trade_off"], plan["diminishing_returns"], *plan["front"]):
        assert point["cost_percent"] == pytest.approx(5 * (point["n_ac"] + point["n_sc"]))
    assert "diminishing returns" in invoke("plan", *pairs)


def test_the_complexity_command(tmp_path):
    x, y = blobs()
    np.savez(tmp_path / "apart.npz", x_train=x + 100 * y[:, None], y_train=y)
    printed = invoke("complexity", str(tmp_path / "apart.npz"), "--embedding", "none", "--json")
    assert [json.loads(printed)[key] for key in ("csg", "auls", "cmsauls")] == [0, 0, 0]


def test_a_surrogate_of_ones_own(small, tmp_path):
    points, output = tmp_path / "points.jsonl", tmp_path / "own.json"
    own = [point for point in read_points() if point.dataset == "usps"]
    points.write_text("\n".join(point.model_dump_json() for point in own))
    arguments = [str(points), "--regressor", "linear"]
    invoke("surrogate", "fit", *arguments, "--output", str(output))
    evaluation = json.loads(invoke("surrogate", "evaluate", *arguments, "--json"))
    assert (evaluation["held_out"], len(evaluation["scores"])) == ("points", 8)
    plan = fedmoo_app.plan(small, surrogate=output)
    assert plan["regressors"] == evaluation["chosen"]
    with pytest.raises(FedmooError, match="is no surrogate"):
        invoke("surrogate", "fit", *arguments, "--output", str(points))


def test_the_shipped_surrogate_belongs_to_the_shipped_points(caplog):
    fitted(read_surrogate_file(), None)
    assert not caplog.records


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("selector", "nope"),
        ("aggregator", "nope"),
        ("client-costs", "absent.csv"),
        ("excluded-clients", "1,2,3,4,5,6,7,8,9"),
    ],
)
def test_a_plan_names_a_bad_setting(small, key, value):
    with pytest.raises(SettingError, match=f'^{key}="{value}"'):
        fedmoo_app.plan({**small, key: value})


def test_fewer_scorers_never_raise_the_smallest_budget(small, tmp_path):
    config = {**small, "num-server-rounds": 6, "downlink": "selected", "eval-every": 2}

    def smallest(scorers):
        with pytest.raises(SettingError, match="smallest possible budget") as refusal:
            fedmoo_app.plan(config, budget_mb=0.001, eval_clients=scorers)
        return refusal.value.args[3]

    assert smallest(0) < smallest(1) <= smallest(8) == smallest("all")
    summary = fedmoo_app.run(config, budget_mb=smallest(8), eval_clients=8, output_dir=tmp_path)
    assert (summary["n_ac"], summary["n_sc"], summary["rounds"]) == (2, 2, 6)
    assert summary["cost"]["total_bytes"] == round(summary["plan"]["chosen"]["megabytes"] * 1e6)


@pytest.mark.parametrize("downlink", ["broadcast", "selected"])
def test_a_safe_plan_leaves_room_for_a_start_that_must_travel(fit, downlink):
    first = fit(num_server_rounds=1)
    given = {"codec": "lattice", "downlink_codec": "lattice", "init_from": first["folder"]}
    given |= {"n_ac": "auto", "n_sc": "auto", "num_partitions": 20, "downlink": downlink}
    given["plan_scope"] = "counts"
    budget = 15 * 4 * first["parameters"]
    summary = fit(**given, num_server_rounds=4, budget_mb=budget / 1e6)
    assert summary["rounds"] == 4 and 0.5 * budget < summary["cost"]["total_bytes"] <= budget


def test_a_plan_says_that_a_lattices_bytes_are_a_guess(small):
    def warnings(**changes):
        return " ".join(fedmoo_app.plan(small, **changes)["warnings"])

    assert "automatic steps" not in warnings(codec="lattice", downlink_codec="lattice")
    given = warnings(codec="lattice:0.01", weight_average=0.9)
    assert "With codec=lattice:0.01 the run may" in given
    assert "weight-average=0.9 (" in warnings(weight_average=0.9, regressor="linear")
    assert "With saved-step=0.1 the run may" in warnings(
        downlink_codec="lattice", saved_step=0.1, trainable="head"
    )
    with pytest.raises(SettingError, match=r"usual sizes, a plan needs .* With n-ac and n-sc set"):
        fedmoo_app.plan(small, codec="lattice", budget_mb=0.001)


def test_a_private_plan_needs_no_label_counts(small):
    def undisclosed(federation):
        roster = federation.roster
        roster = replace(roster, label_counts=0 * roster.label_counts, unnamed=tuple(roster.sizes))
        return as_sites([None] * 10)(replace(federation, roster=roster))

    config = small | {"privacy": "client", "epsilon": 4, "plan-scope": "auto"}
    disclosed, _ = counts_of(config, as_sites([None] * 10))
    assert counts_of(config, undisclosed)[0] == disclosed
