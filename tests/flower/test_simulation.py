import json
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.serverapp.strategy import Strategy
from harness import build_model
from safetensors.torch import load_file

import fedmoo_app
from fedmoo_app import server_app
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.codecs import CODECS
from fedmoo_app.flower import node, simulation_transport, wire
from fedmoo_app.flower.internals.ray_engine import ActorPool
from fedmoo_app.flower.messages import ReplyMessage
from fedmoo_app.flower.strategy import FedMooStrategy
from fedmoo_app.runs.folder import weights_sha256
from fedmoo_app.strategies.aggregators import AGGREGATORS
from fedmoo_app.strategies.selectors import SELECTORS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def local(small):
    return fedmoo_app.run(small, log=lambda line: None)


def rounds_of(summary):
    lines = Path(summary["folder"], "rounds.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("nodes", [1, 3, 9])
def test_any_number_of_nodes_gives_the_local_weights(make_grid, on_grid, small, local, nodes):
    summary = on_grid(make_grid(nodes), small).summary
    for key in ("weights_sha256", "test", "clients"):
        assert summary[key] == local[key]
    # Three rounds of 4 updates; one model a message, with 4, 4, 6 and 6 clients to deal.
    models = sum(min(nodes, len(order)) for order in _addressees(summary))
    assert summary["cost"]["message_bytes"] == (12 + models) * 4 * summary["parameters"]


def _addressees(summary):
    first, second, _ = (record["cohort"] for record in rounds_of(summary))
    return first, second, range(6), range(6)


def test_waves_bound_each_message_and_change_nothing(make_grid, on_grid, small, local, monkeypatch):
    monkeypatch.setattr(simulation_transport, "WAVE_BYTES", 1)
    grid = make_grid(2)
    assert on_grid(grid, small).summary["weights_sha256"] == local["weights_sha256"]
    assert [len(order.request.work) for _, order in grid.orders[:8]] == [1] * 8


def test_waves_are_consecutive_and_within_the_limit():
    sizes = {0: 4, 1: 0, 2: 4, 3: 4, 4: 20, 5: 4}
    assert list(simulation_transport.waves(sizes, limit=8, smallest=1)) == [
        [0, 1, 2],
        [3],
        [4],
        [5],
    ]
    assert list(simulation_transport.waves(sizes, limit=8, smallest=2)) == [[0, 1, 2], [3, 4], [5]]


def test_clients_are_dealt_by_load():
    assert simulation_transport.deal({0: 1, 1: 10, 2: 4, 3: 5}, [7, 8]) == {7: [1], 8: [0, 2, 3]}
    assert simulation_transport.deal({3: 1}, [7, 8]) == {7: [3]}


@pytest.mark.parametrize(
    ("pool", "nodes", "cohort", "hosts_and_cores"),
    [
        (ActorPool(8, 16), 8, 50, (8, 2)),
        (ActorPool(8, 16), 8, 1, (1, 16)),
        (ActorPool(8, 16), 8, 3, (3, 5)),
        # Flower's default of 2 nodes, on 16 cores and on 2.
        (ActorPool(8, 16), 2, 50, (2, 8)),
        (ActorPool(1, 2), 2, 50, (1, 2)),
        # With GPUs or several machines, evaluation still needs every actor.
        (ActorPool(8, 0), 8, 1, (8, 0)),
        (None, 8, 1, (0, 0)),
    ],
)
def test_the_busy_hosts_share_all_cores(pool, nodes, cohort, hosts_and_cores):
    assert simulation_transport.share_out(pool, nodes, cohort) == hosts_and_cores


def test_a_dead_nodes_clients_are_retried_elsewhere_and_it_is_said(
    make_grid, on_grid, small, local
):
    grid = make_grid(2)
    grid.interfere = lambda node, order, serve: "actor died" if node == 100 else serve()
    run = on_grid(grid, small)
    assert run.summary["weights_sha256"] == local["weights_sha256"]
    assert "node 100 failed in round 1" in run.log and "actor died" in run.log


def test_a_dead_ray_actor_is_outlasted_and_then_avoided(make_grid, on_grid, small, local):
    grid = make_grid(2)
    grid.interfere = lambda _, order, serve: (
        "ActorDiedError" if 2 <= len(grid.orders) <= 20 else serve()
    )
    assert on_grid(grid, small).summary["weights_sha256"] == local["weights_sha256"]
    later = [order.request.server_round for _, order in grid.orders]
    assert later[later.index(2) :] == [2, 3, 4]


def test_a_run_without_a_living_actor_fails_and_resumes(make_grid, on_grid, small, local, tmp_path):
    grid, config = make_grid(2), small | {"output-dir": str(tmp_path / "run"), "resume": True}
    grid.interfere = lambda _, order, serve: (
        "ActorDiedError" if order.request.server_round >= 2 else serve()
    )
    with pytest.raises(FedmooError, match=r"No Ray worker is left .* round 2"):
        on_grid(grid, config)
    assert on_grid(make_grid(2), config).summary["weights_sha256"] == local["weights_sha256"]


@pytest.mark.parametrize(
    ("key", "name"),
    [
        *(("selector", name) for name in SELECTORS),
        *(("codec", name) for name in CODECS),
        *(("aggregator", name) for name in AGGREGATORS),
    ],
)
def test_every_method_travels_with_probes_state_and_packed_models(
    make_grid, on_grid, small, key, name
):
    hardest = {"selector": "divfl", "codec": "topk:0.1", "downlink-codec": "dither:8"}
    config = {**small, **hardest, "reference-samples": 30, "n-sc": 5, key: name}
    expected = fedmoo_app.run(config, log=lambda line: None)
    summary = on_grid(make_grid(3), config).summary
    assert summary["weights_sha256"] == expected["weights_sha256"]
    assert summary["cost"]["total_bytes"] == expected["cost"]["total_bytes"]


def test_a_round_without_tasks_needs_no_messages(make_grid, small):
    config = {**small, "selector": "divfl"}
    strategy, grid = FedMooStrategy(config, log=lambda line: None), make_grid(2)
    # The first probe has brought every update.
    assert strategy.configure_train(1, ArrayRecord(), ConfigRecord(), grid) == []
    arrays, _ = strategy.aggregate_train(1, [])
    expected = fedmoo_app.run({**config, "num-server-rounds": 1}, log=lambda line: None)
    assert weights_sha256(arrays.to_torch_state_dict()) == expected["weights_sha256"]


def test_with_every_node_dead_the_run_fails_with_the_cause(make_grid, on_grid, small):
    grid = make_grid(2)
    grid.interfere = lambda node, order, serve: "actor died"
    with pytest.raises(FedmooError, match="actor died"):
        on_grid(grid, small)


def rewritten(change):
    def spoil(reply):
        reply.content = wire.pack(change(wire.unpack(ReplyMessage, reply.content)))
        return reply

    return spoil


def with_each_reply(**fields):
    return rewritten(
        lambda a: a.model_copy(update={"replies": [replace(each, **fields) for each in a.replies]})
    )


def emptied(reply):
    reply.content = RecordDict()
    return reply


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda reply: None, "no reply within 2 s (round-timeout)"),
        (lambda reply: "out of\nmemory", "out of memory"),
        (emptied, "malformed message"),
        (rewritten(lambda answer: answer.model_copy(update={"server_round": 9})), "is for round 9"),
        (rewritten(lambda answer: answer.model_copy(update={"replies": []})), "is empty"),
        (with_each_reply(client=99), "is for other clients"),
        (with_each_reply(update=np.zeros(3, np.uint8)), "it has 3 bytes"),
    ],
)
def test_a_bad_reply_fails_only_its_own_clients(make_grid, on_grid, small, spoil, reason):
    grid = make_grid(8)

    def interfere(node, order, serve):
        is_target = order.request.server_round == 1 and 3 in order.request.work
        return spoil(serve()) if is_target else serve()

    grid.interfere = interfere
    summary = on_grid(grid, {**small, "n-ac": 8, "n-sc": 8, "round-timeout": 2}).summary
    first, second, _ = rounds_of(summary)
    assert list(first["failures"]) == ["3"] and reason in first["failures"]["3"]
    assert second["failures"] == {}


def test_a_node_with_other_code_is_refused_with_the_remedy(make_grid, on_grid, small, monkeypatch):
    monkeypatch.setattr(node, "code_fingerprint", lambda: "another checkout")
    grid = make_grid(2)
    with pytest.raises(FedmooError, match=r"other fedmoo code.*End the `flower-superlink`"):
        on_grid(grid, small)
    assert grid.orders == []


def test_a_node_without_a_gpu_says_so_before_training(
    make_grid, on_grid, small, monkeypatch, tmp_path
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(FedmooError, match='device="cuda": torch sees no GPU'):
        on_grid(make_grid(2), {**small, "device": "cuda", "output-dir": str(tmp_path / "run")})
    assert not (tmp_path / "run").exists()


def test_waiting_for_nodes_has_a_limit(make_grid, on_grid, small):
    with pytest.raises(FedmooError, match=r"after 2 s \(wait-timeout\). None connected"):
        on_grid(make_grid(0), {**small, "wait-timeout": 2})


@pytest.mark.parametrize("key", ["dataset", "data-dir", "client-costs", "surrogate"])
def test_a_missing_relative_path_is_explained(
    make_grid, on_grid, small, monkeypatch, tmp_path, key
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SettingError) as raised:
        on_grid(make_grid(1), {**small, key: "nowhere"})
    assert f'{key}="nowhere"' in str(raised.value)
    assert f"daemon resolves relative paths against {tmp_path}" in str(raised.value)


def test_a_relative_path_is_logged_and_reaches_nodes_absolute(
    make_grid, on_grid, small, monkeypatch
):
    monkeypatch.chdir(Path(small["dataset"]).parent)
    grid = make_grid(1)
    log = on_grid(grid, {**small, "dataset": "blobs.npz"}).log
    assert f'dataset="blobs.npz" is {small["dataset"]}' in log
    assert grid.orders[0][1].briefing.settings.data.dataset == small["dataset"]


def test_start_honours_flowers_arguments(make_grid, on_grid, small):
    initial = build_model("mlp", (5,), 3, seed=99).state_dict()
    seen = {}

    def evaluate(server_round, arrays):
        seen[server_round] = weights_sha256(arrays.to_torch_state_dict())
        return MetricRecord({"twice": 2 * server_round})

    run = on_grid(
        make_grid(2), small, initial_arrays=ArrayRecord(initial), num_rounds=2, evaluate_fn=evaluate
    )
    result, summary = run.result, run.summary
    assert list(seen) == [0, 1, 2] and summary["rounds"] == 2
    assert (seen[0], seen[2]) == (weights_sha256(initial), summary["weights_sha256"])
    saved = load_file(Path(summary["folder"], "model.safetensors"))
    assert weights_sha256(result.arrays.to_torch_state_dict()) == weights_sha256(saved)
    assert result.evaluate_metrics_serverapp[2]["twice"] == 4
    assert list(result.train_metrics_clientapp) == [1, 2]
    assert result.evaluate_metrics_clientapp[2]["test_accuracy"] == summary["test"]["accuracy"]
    assert on_grid(make_grid(2), small, num_rounds=2).summary["weights_sha256"] != seen[2]


def test_arrays_of_another_model_are_refused(make_grid, on_grid, small):
    with pytest.raises(FedmooError, match="do not fit the model 'mlp'"):
        on_grid(make_grid(1), small, initial_arrays=ArrayRecord({"w": torch.zeros(2)}))


def test_flowers_own_loop_over_the_hooks_trains_the_same_model(make_grid, small, local):
    strategy = FedMooStrategy(small, log=lambda line: None)
    result = Strategy.start(strategy, make_grid(2), ArrayRecord(), num_rounds=3)
    assert weights_sha256(result.arrays.to_torch_state_dict()) == local["weights_sha256"]
    assert result.evaluate_metrics_clientapp[3]["test_accuracy"] == local["test"]["accuracy"]


def test_a_stop_request_saves_the_run(make_grid, small, tmp_path):
    grid = make_grid(1)
    config = {**small, "output-dir": str(tmp_path)}
    strategy = FedMooStrategy(config, log=lambda _: None, should_stop=lambda: len(grid.orders) > 2)
    with pytest.raises(KeyboardInterrupt):
        strategy.start(grid)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["stop_reason"], summary["rounds"]) == ("interrupted", 2)


def test_the_server_app_shows_one_message_and_still_raises(make_grid, capsys, monkeypatch):
    logger = logging.getLogger("flwr")
    monkeypatch.setattr(logger, "filters", [])
    with pytest.raises(SettingError) as raised:
        server_app.app(make_grid(1), Context(1, 0, {}, RecordDict(), {"lambda": 1}))
    assert capsys.readouterr().out == f"Error: {raised.value}\n"
    for error, is_shown in ((raised.value, False), (KeyError(), True)):
        record = logging.makeLogRecord({"msg": "raised", "exc_info": (type(error), error, None)})
        assert bool(logger.filter(record)) == is_shown
