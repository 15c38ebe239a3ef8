"""Whole runs of a table's models: engines, budgets, resuming, saved files and `model=auto`."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import pytest
import xgboost
from clinics import TARGETS, clinics, written
from job_kinds import run_until_round_two

import fedmoo_app
from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.log import silent
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import Greeting, ReplyMessage
from fedmoo_app.runs.job import prepare
from fedmoo_app.runs.planning.table_plan import may_take_tables
from fedmoo_app.settings import parse_settings
from fedmoo_app.tabular import EITHER

SHORT = {"num-server-rounds": 12}


def run(config, **keys):
    return fedmoo_app.run(config, log=silent, **keys)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return written(clinics(), tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="module")
def default(config):
    return run(config | SHORT)


@pytest.fixture
def sites(tmp_path):
    for name, own in clinics().groupby("clinic"):
        own.drop(columns="clinic").to_csv(tmp_path / f"{name}.csv", index=False)
    return [{"data-path": str(path), "light": True} for path in sorted(tmp_path.glob("*.csv"))]


def test_auto_saves_the_one_that_validates_better(default, tmp_path):
    frame = clinics(400)
    straight = run(
        written(frame.assign(cost=3 * frame.age + frame.index % 7), tmp_path, "cost") | SHORT
    )
    for summary, kind in ((default, "trees"), (straight, "linear")):
        losses = summary["fitted"]["validation_losses"]
        assert summary["fitted"]["kind"] == kind == min(losses, key=losses.get) and len(losses) == 2
        assert Path(summary["folder"], "model.xgboost.json").exists() == (kind == "trees")
    assert straight["fitted"]["coefficients"][1]["estimate"] == pytest.approx(3, 0.02)


def test_a_table_too_small_to_validate_gets_the_linear_model(tmp_path):
    frame = clinics(30).assign(cost=lambda own: 3 * own.age + own.index % 7).drop(columns="clinic")
    config = written(frame, tmp_path, "cost") | {"partition": "iid", "num-partitions": 8}
    config |= {"keep-columns": "age"}
    summary = run(config)
    assert summary["fitted"]["kind"] == "linear" and summary["stop_reason"] == "converged"
    assert summary["test"]["r2"] > 0.95 and summary["rounds"] < 5
    # These clients would withhold all their sums.
    assert run(config, min_category_rows=5, num_server_rounds=1)["config"]["model"] != EITHER


@pytest.mark.parametrize(
    ("keys", "takes_tables"),
    [
        ({"budget-mb": 1, "num-server-rounds": 9, "lambda": 0.3, "baselines": True}, True),
        ({"secure-aggregation": True, "objectives": "focal:2", "pilot": False}, True),
        ({"model": "cnn"}, False),
        ({"learning-rate": 0.05}, False),
        ({"n-sc": 2}, False),
        ({"plan-scope": "counts"}, False),
        ({"plan-goal": "trade-off"}, False),
        ({"personalise": "finetune"}, False),
        ({"constraints": "parity:ward<=0.1"}, False),
        ({"criteria": "proximal"}, False),
        ({"privacy": "sample", "epsilon": 1}, False),
        ({"task": "multilabel"}, False),
    ],
)
def test_a_key_that_needs_a_network_selects_one(keys, takes_tables):
    settings = parse_settings(keys)
    assert may_take_tables(settings) == may_take_tables(parse_settings(settings.as_config()))
    assert may_take_tables(settings) == takes_tables


@pytest.mark.parametrize(
    "keys",
    [
        {"learning-rate": 0.1},
        {"codec": "lattice"},
        {"downlink-codec": "dither:4"},
        {"aggregator": "median"},
        {"correction": "scaffold"},
        {"personalise": "finetune"},
        {"weight-average": 0.9},
        {"criteria": "proximal"},
        {"constraints": "worst-loss<=1"},
        {"selector": "oort"},
        {"trainable": "head"},
        {"plan-goal": "best"},
        {"privacy": "client", "epsilon": 4},
        {"clip": "adaptive", "privacy": "sample", "epsilon": 4},
        {"privacy": "sample", "epsilon": 4, "model": "linear"},
        {"criteria": "l1", "model": "linear"},
        {"n-sc": 2, "model": "linear"},
    ],
)
def test_what_does_not_apply_is_refused_by_name(config, keys):
    with pytest.raises(SettingError, match=f"^{next(iter(keys))}=.*model=(trees|linear)"):
        prepare(parse_settings(config | {"model": "trees"} | keys), silent)


def test_images_are_refused_and_a_plain_plan_says_which_model_it_is_for(config):
    with pytest.raises(SettingError, match='model="trees": needs a table'):
        prepare(parse_settings({"model": "trees"}), silent)
    plan = fedmoo_app.plan(config, model="trees", budget_mb=0.2)
    assert plan["chosen"]["megabytes"] <= 0.2 and plan["chosen"]["settings"]["model"] == "trees"


def test_a_plan_for_the_network_says_so_first_and_its_settings_select_it(config):
    plan = fedmoo_app.plan(config)
    assert plan["reason"].startswith("This plan is for the network, model=cnn")
    assert plan["chosen"]["settings"]["model"] == "cnn"


def test_a_network_key_with_init_from_of_a_default_run_starts_a_network(config, default):
    own = config | {"init-from": default["folder"], "num-server-rounds": 2}
    summary = run(own, learning_rate=0.1)
    assert summary["config"]["model"] == "cnn" and "cnn starts afresh" in " ".join(summary["notes"])
    with pytest.raises(SettingError, match="trainable would freeze random ones"):
        run(own, trainable="head")


def test_a_real_site_refuses_exact_sums_with_a_lone_row(make_grid, on_grid, sites):
    frame = pd.read_csv(path := sites[0]["data-path"])
    frame.assign(age=frame.age.mask(frame.index < 3)).to_csv(path, index=False)
    with pytest.raises(FedmooError, match=r'column "age". Set secure-aggregation=true'):
        on_grid(make_grid(sites), TARGETS["ill"] | {"model": "linear"})


def test_linear_defaults_survive_a_stored_config():
    for keys, due in (({}, (0, 0)), ({"lambda": 0.1, "validation-fraction": 0.1}, (0.1, 0.1))):
        stored = parse_settings(parse_settings(keys | {"model": "linear"}).as_config())
        assert (stored.lambda_, stored.validation_fraction) == due
    ruled = parse_settings({"model": "linear", "threshold": "balanced", "criteria": "l2:1"})
    assert (ruled.lambda_, ruled.validation_fraction) == (0.1, 0.1)


@pytest.mark.parametrize("keys", [{}, {"ledger": "wire"}, {"secure-aggregation": True}])
def test_the_choice_and_the_trees_keep_to_a_budget_and_use_most_of_it(config, keys):
    megabytes = 0.2 if keys else 0.05
    done = harness.run(parse_settings(config | keys | {"budget-mb": megabytes}))
    assert 0.6 * megabytes < done.ledger.total_bytes / 1e6 <= megabytes
    assert done.records[-1]["test"]["auc"] > 0.8


def test_the_ledger_charges_each_record_once_and_every_upload(config):
    done = harness.run(parse_settings(config | SHORT))
    sent = sum(
        len(r.update) for _, replies in done.exchanges for r in replies if r.update is not None
    )
    received = len(done.server.model_to_save) + 8 * len(done.exchanges)
    assert done.ledger.total_bytes == sent + 4 * received


def test_ray_and_a_resumed_run_agree(make_grid, on_grid, config, default, monkeypatch, tmp_path):
    own = config | SHORT | {"output-dir": str(tmp_path)}
    run_until_round_two(lambda: run(own), monkeypatch)
    for other in (run(own, resume=True), on_grid(make_grid(2), config | SHORT).summary):
        assert other["weights_sha256"] == default["weights_sha256"]
        assert other["cost"]["total_bytes"] == default["cost"]["total_bytes"]


def test_a_finished_run_goes_on_by_resuming_and_by_init_from(config, default, tmp_path):
    shutil.copytree(default["folder"], tmp_path / "run")
    longer = run(config, num_server_rounds=16, resume=True, output_dir=tmp_path / "run")
    warm = run(config, num_server_rounds=2, init_from=default["folder"])
    assert longer["rounds"] == 16 and warm["fitted"]["leaves"] >= default["fitted"]["leaves"]
    for other in (longer, warm):
        assert other["validation"]["loss"] < default["validation"]["loss"] + 0.01


@pytest.mark.parametrize("target", TARGETS)
def test_plain_xgboost_and_the_saved_model_give_the_runs_answers(tmp_path, target):
    config = written(clinics(), tmp_path, target) | SHORT | {"model": "trees"}
    summary, table = run(config), harness.simulated(parse_settings(config)).data.dataset
    saved = fedmoo_app.load_model(summary["folder"])
    frame = pd.DataFrame(table.x_test, columns=table.feature_names)
    frame["ward"] = frame[["ward=a", "ward=b", "ward=c"]].idxmax(axis=1).str[-1]
    frame = frame[["age", "dose", "ward"]]
    booster = xgboost.Booster(model_file=Path(summary["folder"], "model.xgboost.json"))
    assert tuple(json.loads(booster.attr("features"))) == saved.feature_names
    answers, y = booster.predict(xgboost.DMatrix(table.x_test)).astype(float), table.y_test
    if target == "cost":
        own, loss = saved.predict(frame), np.mean((answers - y.ravel()) ** 2)
        loss /= table.schema.target_std[0] ** 2
    else:
        answers = np.column_stack([1 - answers, answers]) if target == "ill" else answers
        own, loss = saved.probabilities(frame), -np.log(answers[range(len(y)), y]).mean()
    np.testing.assert_allclose(own.reshape(answers.shape), answers, 1e-4, 1e-6)
    assert loss == pytest.approx(summary["test"]["loss"], 1e-5)
    pooled = sum(own["test_samples"] * own["test"]["loss"] for own in summary["clients"].values())
    assert pooled / len(y) == pytest.approx(loss, 1e-5)


def test_a_saved_linear_model_evaluates_and_has_baselines(config):
    summary = run(config, model="linear", baselines=True)
    scores = fedmoo_app.load_model(summary["folder"]).evaluate(config["dataset"])
    assert scores["samples"] == 1200 and abs(scores["loss"] - summary["test"]["loss"]) < 0.05
    assert summary["baselines"]["pooled"]["loss"] == pytest.approx(summary["test"]["loss"], 1e-5)
    assert summary["baselines"]["alone"]["auc"] > 0.6


SITE_PROCESS = """
import pickle, sys
sys.modules["torch"] = sys.modules["scipy"] = sys.modules["xgboost"] = None
from flwr.app import Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from fedmoo_app.client_app import app
from fedmoo_app.flower import messages, wire

TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
config, greeting, order = pickle.load(sys.stdin.buffer)
context = Context(1, 2, config, RecordDict(), {})
ask = lambda content, kind: app(Message(wire.pack(content), 2, kind), context).content
assert wire.unpack(messages.Introduction, ask(greeting, "query")).card
(reply,) = wire.unpack(messages.ReplyMessage, ask(order, "train")).replies
print(reply.update.tobytes().hex())
"""


@pytest.mark.slow
def test_light_sites_fit_a_regression_by_default_and_survive_a_lost_cache(
    make_grid, on_grid, sites
):
    config, grid = TARGETS["cost"] | {"num-server-rounds": 7, "sites": "4"}, make_grid(sites)
    whole, forgetful = on_grid(grid, config).summary, make_grid(sites)

    def forget(node, order, serve):
        if order.request.server_round == 4:
            shutil.rmtree(locations.user_cache() / "fedmoo" / "held", ignore_errors=True)
        return serve()

    forgetful.interfere = forget
    again = on_grid(forgetful, config).summary
    assert again["weights_sha256"] == whole["weights_sha256"] and whole["test"]["r2"] > 0.3
    assert again["cost"]["parts"]["repeats"] > whole["cost"]["parts"]["repeats"]
    order, (reply,) = grid.orders[0][1], wire.unpack(ReplyMessage, grid.received[4].content).replies
    greeting = Greeting(code=order.briefing.code, settings=order.briefing.settings)
    given = pickle.dumps((sites[0], greeting, order))
    said = subprocess.check_output([sys.executable, "-c", SITE_PROCESS], input=given)
    assert said.decode().strip() == reply.update.tobytes().hex()


@pytest.mark.slow
def test_sites_with_terms_grow_private_trees_under_masks(make_grid, on_grid, sites, tmp_path):
    terms = {"privacy": "sample", "max-epsilon": 8, "secure-aggregation": True}
    nodes = [s | terms | {"privacy-file": str(tmp_path / f"{n}.json")} for n, s in enumerate(sites)]
    keys = {"model": "trees", "privacy": "sample", "epsilon": 8, "secure-aggregation": True}
    summary = on_grid(make_grid(nodes), TARGETS["ill"] | keys | {"num-server-rounds": 3}).summary
    (grant,) = json.loads((tmp_path / "0.json").read_text())["runs"].values()
    assert (grant["taken"], grant["steps"], grant["sampling_rate"]) == (3, 1, 1)
    assert summary["privacy"]["noised_scores"] and summary["skipped_rounds"] == 0


def test_a_round_that_only_counts_for_the_bins_has_the_untrained_loss(tmp_path):
    rng = np.random.default_rng(0)
    keys = {"model": "trees", "num_server_rounds": 2, "num_partitions": 2, "output_dir": tmp_path}
    fedmoo_app.run(x=rng.normal(size=(200, 2)), y=np.arange(200) % 2, **keys)
    first = json.loads((tmp_path / "rounds.jsonl").read_text().splitlines()[0])
    assert first["train_loss"] == pytest.approx(np.log(2), abs=0.01)
