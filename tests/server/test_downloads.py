"""The lattice downlink, its budgets and its schedule, on simulated clients."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedmoo_app
from fedmoo_app.base.errors import SettingError
from fedmoo_app.protocol.exchange import Reply, Work
from fedmoo_app.strategies.selectors.cost_aware import CostAware

pytestmark = pytest.mark.slow

LATTICE = {"codec": "lattice", "downlink_codec": "lattice", "downlink": "selected"}
STEP = 2**-7
FIXED = LATTICE | {"codec": "lattice:0.004", "downlink_codec": f"lattice:{STEP}"}


def received(run):
    return [run.hosts[0].downloaded(request.weights) for request, _ in run.exchanges]


def test_clients_get_the_nearest_point_and_rounding_does_not_pile_up(train):
    run = train(**FIXED, num_server_rounds=20)
    start = run.server.model.initial_weights
    for got, exact in zip(received(run), [start, *run.models], strict=True):
        steps = (got - start) / STEP
        assert np.abs(steps - np.rint(steps)).max() < 1e-4
        assert np.abs(got - exact).max() <= 0.5001 * STEP


def test_the_saved_step_refines_the_saved_model_alone(train):
    plain, fine = train(**FIXED), train(**FIXED, saved_step=STEP / 8)
    assert np.array_equal(plain.weights, fine.weights)
    assert np.abs(fine.server.model_to_save - fine.weights).max() <= 0.5001 * STEP / 8
    assert fine.ledger.train_bytes == plain.ledger.train_bytes
    assert fine.ledger.total_bytes > plain.ledger.total_bytes


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optimizer": "adam", "learning_rate": 0.002},
        {"learning_rate": 0.002, "local_epochs": 3},
        {"model": "mlp", "downlink": "broadcast"},
    ],
    ids=str,
)
def test_automatic_steps_keep_the_progress_on_a_tenth_of_the_bytes(train, changes):
    common = {"downlink": "selected", "num_server_rounds": 20, "eval_every": 0} | changes
    exact, coded = train(**common), train(**LATTICE | common)
    start = exact.server.model.test_scores(exact.server.model.initial_weights)["loss"]
    gains = [start - run.records[-1]["test"]["loss"] for run in (exact, coded)]
    assert gains[1] > 0.93 * gains[0] > 0
    assert coded.ledger.total_bytes < 0.1 * exact.ledger.total_bytes


def test_a_broadcast_keeps_everyone_a_short_way_from_the_model(train):
    turns = {"selector": "cyclic", "n_sc": 1}
    runs = [
        train(**FIXED | {"downlink": downlink}, num_server_rounds=18, eval_every=0, **turns)
        for downlink in ("broadcast", "selected")
    ]
    each = [run.ledger.directions.down.sum() / n for run, n in zip(runs, (114, 24), strict=True)]
    assert np.array_equal(runs[0].weights, runs[1].weights) and each[0] < 0.7 * each[1]


def test_a_failed_reply_leaves_the_client_its_earlier_base(train):
    def failing(request, reply):
        return Reply(reply.client, failure="lost") if reply.client == victim else reply

    common = FIXED | {"n_ac": 3, "n_sc": 3, "eval_every": 0}
    victim = int(train(**common).server.selector.pool[0])
    run = train(**common, tamper=failing)
    assert run.ledger.directions.down[victim] == sum(r.weights.nbytes for r, _ in run.exchanges)
    assert sorted(run.ledger.directions.down)[-2] < 0.8 * run.ledger.directions.down[victim]


def test_a_start_that_clients_cannot_build_is_paid_for_once(fit):
    first = fit(num_server_rounds=2)
    summary = fit(**FIXED, init_from=first["folder"], num_server_rounds=4)
    model = 4 * summary["parameters"]
    assert all(model < each["down_bytes"] < 1.3 * model for each in summary["clients"].values())
    assert summary["test"]["loss"] < first["test"]["loss"]


@pytest.mark.parametrize("seed", range(24))
def test_a_budget_is_hard_and_mostly_used(train, seed):
    rng = np.random.default_rng(seed)
    choices = {
        "codec": ["lattice", "lattice:0.01", "lattice:1e-5", "dither:2"],
        "downlink_codec": ["lattice", "lattice:0.02", "lattice:0.001"],
        "downlink": ["selected", "broadcast"],
        "selector": ["cyclic", "cost-aware", "power-of-choice"],
        "eval_clients": ["all", 2, 0],
        "weight_average": [0, 0.8],
        "warmup_rounds": [0, 6],
        "model": ["cnn", "user_code:normed"],
    }
    changes = {key: values[rng.integers(len(values))] for key, values in choices.items()}
    budget = rng.uniform(0.5, 0.95) * train(**changes, num_server_rounds=16).ledger.total_bytes
    run = train(**changes, num_server_rounds=16, budget_mb=budget / 1e6)
    assert run.server.stop_reason == "budget" and 0.7 * budget < run.ledger.total_bytes <= budget
    assert not any(record["failures"] for record in run.records)


def test_a_tight_budget_coarsens_the_uploads_and_the_saved_model(train):
    fine = {"codec": "lattice:1e-7", "downlink_codec": "lattice:1e-7"}
    run = train(**LATTICE | fine, budget_mb=0.025)
    (request, replies), _ = run.exchanges
    assert all(0.5 < reply.update.nbytes / request.upload_cap <= 1 for reply in replies)
    assert 0.02e6 < run.ledger.total_bytes <= 0.025e6
    error = run.server.model_to_save - run.weights
    assert 1e-6 < error.std() < 0.5 * (run.weights - run.server.model.initial_weights).std()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda update: np.tile(update, 9), "and its cap was"),
        (lambda update: update[:-4], "checksum is wrong"),
        (lambda update: update[:3], "cut short"),
        (lambda update: update ^ (np.arange(len(update)) == 40), "checksum is wrong"),
    ],
)
def test_a_long_short_or_corrupt_update_is_a_failed_reply(train, spoil, reason):
    def tamper(request, reply):
        is_hit = reply.update is not None and reply.client == min(request.work)
        return replace(reply, update=spoil(reply.update)) if is_hit else reply

    run = train(**LATTICE, tamper=tamper, budget_mb=0.04, eval_every=0)
    assert all(reason in why for record in run.records for why in record["failures"].values())
    assert all(len(record["failures"]) == 1 for record in run.records)
    assert run.ledger.total_bytes <= 40_000


def test_the_saved_model_is_the_running_average(train):
    plain, run = train(), train(weight_average=0.7)
    assert np.array_equal(plain.weights, run.weights)
    expected = np.average(run.models, axis=0, weights=0.7 ** np.arange(7)[::-1])
    np.testing.assert_allclose(run.server.model_to_save, expected, atol=1e-6)
    assert np.array_equal(run.exchanges[-1][0].weights, run.server.model_to_save)
    assert run.records[-1]["test"] == run.server.model.test_scores(run.server.model_to_save)


@pytest.mark.parametrize("changes", [{}, LATTICE, FIXED | {"saved_step": 0.003}], ids=str)
def test_a_target_saves_the_model_that_met_it(train, changes):
    run = train(**changes, weight_average=0.9, target_accuracy=0.6, num_server_rounds=60)
    assert run.server.stop_reason == "target"
    scored, final = received(run)[-2:]
    assert np.array_equal(scored, final) and np.array_equal(final, run.server.model_to_save)
    assert run.records[-1]["validation"]["accuracy"] >= 0.6
    assert run.records[-1]["test"] == run.server.model.test_scores(final)


@pytest.mark.parametrize("count", [0, 2, 99])
def test_the_same_few_clients_score_each_time(train, count):
    run = train(eval_clients=count, downlink="selected")
    asked = [{c for c, w in r.work.items() if Work.VALIDATE in w} for r, _ in run.exchanges]
    scorers = [each for each in asked if each]
    assert [len(each) for each in scorers] == [min(count, 6)] * (3 if count else 0)
    assert all(each == scorers[0] for each in scorers)
    assert (run.ledger.total_bytes == run.ledger.train_bytes) == (count == 0)
    assert run.records[-1]["test"] == train(downlink="selected").records[-1]["test"]


@pytest.mark.parametrize("scorers", [0, 2])
def test_the_summary_has_every_byte_and_the_scores_of_the_saved_file(fit, tmp_path, scorers):
    x, data = np.random.default_rng(0).normal(size=(400, 64)), tmp_path / "data.npz"
    y = x[:, :3].argmax(axis=1)
    np.savez(data, x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])
    summary = fit(**LATTICE, dataset=data, weight_average=0.8, eval_clients=scorers, budget_mb=0.1)
    cost, clients = summary["cost"], summary["clients"].values()
    assert cost["down_bytes"] + cost["up_bytes"] == cost["total_bytes"] <= 100_000
    for key in ("down_bytes", "up_bytes"):
        assert sum(each[key] for each in clients) == cost[key] > 0
    assert sum("test" in each for each in clients) == scorers
    scores = fedmoo_app.load_model(summary["folder"]).evaluate(data)
    assert scores["loss"] == pytest.approx(summary["test"]["loss"], rel=1e-5)


def test_the_best_model_is_a_lattice_point_too(fit):
    summary = fit(**FIXED, eval_every=2)
    last, best = (load_file(f"{summary['folder']}/model{n}.safetensors") for n in ("", ".best"))
    steps = torch.cat([(last[name] - best[name]).ravel() for name in last]) / STEP
    assert (steps - steps.round()).abs().max() < 1e-4


def test_cyclic_gives_each_client_one_turn_a_pass(train):
    run = train(selector="cyclic", n_ac=7, n_sc=3, num_server_rounds=14, eval_every=0)
    cohorts, turns = [record["cohort"] for record in run.records], Counter()
    for cohort in cohorts:
        turns.update(cohort)
        assert len(set(cohort)) == 3 and max(turns.values()) - min(turns.values()) <= 1
    assert set(turns.values()) == {6} and cohorts[:7] != cohorts[7:]


def test_cost_aware_selection_prefers_short_downloads(enrol):
    class Probe:
        def bytes_if_selected(self, clients):
            return np.where(clients < 2, 100.0, 900.0)

    enrolment = enrol([50] * 4, 4, 1)
    enrolment.update_path.downlink_codec.sends_differences = True
    selector, times, weights = CostAware(enrolment), np.zeros(4), np.zeros(4)
    for number in range(1, 1201):
        ((client, weight),) = selector.select(number, selector.pool, Probe()).items()
        times[client] += 1
        weights[client] += weight
    assert times / 1200 == pytest.approx([0.375, 0.375, 0.125, 0.125], abs=0.04)
    assert weights / 1200 == pytest.approx([0.25] * 4, abs=0.05)


def test_the_estimate_of_a_download_is_near_its_length(train):
    run = train(**FIXED, selector="cyclic", n_sc=1, num_server_rounds=15, eval_clients=0)
    download, pool = run.server._downlink.download(run.weights, 16), run.server.selector.pool
    lengths = download.nbytes(pool)
    assert lengths.max() > 2 * lengths.min()
    assert download.estimated_nbytes(pool) == pytest.approx(lengths, rel=0.25, abs=80)


def test_the_rate_criterion_is_soft_thresholding_and_shortens_uploads(train):
    one_step = {"local_steps": 1, "num_server_rounds": 1, "learning_rate": 0.1}
    plain = train(**one_step, lambda_=0)
    priced = train(**one_step, lambda_=0.5, criteria="rate:0.004")
    free, shrunk = (run.exchanges[0][1][0].update.view(np.float32) for run in (plain, priced))
    expected = np.sign(free) * (np.abs(free) - 0.1 * 0.004).clip(0)
    np.testing.assert_allclose(shrunk, expected, atol=1e-7)
    assert 0.2 < (shrunk == 0).mean() < 1
    up = [
        train(**FIXED, criteria="rate:0.02", lambda_=each).ledger.directions.up.sum()
        for each in (0, 0.3, 0.7)
    ]
    assert up[0] > 1.1 * up[1] > 1.21 * up[2]


def test_objectives_that_an_aggregator_asks_for_are_no_scores(train, tmp_path):
    costs = tmp_path / "costs.csv"
    costs.write_text("client,availability\n" + "".join(f"{n},0.5\n" for n in range(8)))
    run = train(aggregator="qffl", eval_clients=1, eval_every=1, client_costs=str(costs))
    (scorer,) = map(str, run.server.scorers)
    scored = [[n for n, own in r["clients"].items() if "objective" in own] for r in run.records]
    assert {tuple(each) for each in scored} == {(), (scorer,)}


def test_baselines_are_scored_by_the_same_few(fit):
    summary = fit(eval_clients=1, baselines=True, num_server_rounds=2, samples_per_client=70)
    (scorer,) = (name for name, own in summary["clients"].items() if "test" in own)
    assert list(summary["baselines"]["clients"]) == [scorer]
    assert "worst" not in summary["log"], "one client's score is no worst score"
    everyone = fit(baselines=True, num_server_rounds=2, samples_per_client=70)
    few, whole = (each["baselines"] for each in (summary, everyone))
    assert few["pooled"] == whole["pooled"]
    assert few["validation"]["pooled"]["loss"] != whole["validation"]["pooled"]["loss"]
    assert f"Client {everyone['worst_client']} has the worst" in everyone["log"]


def test_a_stop_is_refused_if_no_scorer_has_validation_samples():
    x, y = np.random.default_rng(0).normal(size=(300, 4)), np.arange(300) % 2
    clients = np.minimum(np.arange(300) // 3, 9)
    common = {"x": x, "y": y, "clients": clients, "n_ac": 10, "n_sc": 2, "num_server_rounds": 1}
    common["seed"] = 1
    with pytest.raises(SettingError, match=r"eval-clients=1: draws no client .* patience=2 needs"):
        fedmoo_app.run(**common, eval_clients=1, patience=2)
    assert fedmoo_app.run(**common, eval_clients=10, patience=2)["validation"]


@pytest.mark.parametrize(
    ("changes", "blamed"),
    [
        ({"codec": "lattice:1e6"}, "codec=lattice:1e6"),
        ({"downlink_codec": "lattice:1"}, "downlink-codec=lattice:1"),
        ({"saved_step": 2, "budget_mb": 9}, "saved-step=2, or a larger budget-mb"),
        ({}, None),
    ],
)
def test_a_step_that_rounds_all_training_away_is_named(fit, changes, blamed):
    warnings = fit(**FIXED | changes, num_server_rounds=2)["warnings"]
    unmoved = [each for each in warnings if "the parameters that the run started with" in each]
    assert [each.partition("a finer step than ")[2] for each in unmoved] == (
        [f"{blamed}."] if blamed else []
    )


def test_the_log_shows_a_small_run_in_kilobytes(fit):
    summary = fit(**LATTICE, model="mlp", num_server_rounds=9)
    down, up = (summary["cost"][key] / 1e6 for key in ("down_bytes", "up_bytes"))
    assert up < 0.1 < down < 1
    assert f"{1000 * down:.0f} kB to the clients and {1000 * up:.1f} kB to the" in summary["log"]
