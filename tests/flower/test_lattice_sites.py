"""The lattice downlink on sites, each of which really gets and adds up its own differences."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedmoo_app.base.errors import SettingError
from fedmoo_app.flower import wire
from fedmoo_app.flower.messages import ReplyMessage
from fedmoo_app.flower.strategy import FedMooStrategy
from fedmoo_app.records.run_folder import read_rounds

pytestmark = pytest.mark.slow

CONFIG = {
    **{"model": "mlp", "n-ac": 3, "n-sc": 2, "num-server-rounds": 6, "device": "cpu"},
    **{"codec": "lattice", "downlink-codec": "lattice", "downlink": "selected"},
    **{"selector": "cyclic", "weight-average": 0.5, "eval-every": 0, "batch-size": 8},
    # These tests compare the ledger with the models and updates in the messages.
    "ledger": "payload",
}
FIRST = 100


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "fedmoo" / "held"


@pytest.fixture
def sites(tmp_path, cache):
    rng, y = np.random.default_rng(0), np.arange(60) % 3
    for name in "abc":
        np.savez(tmp_path / f"{name}.npz", x=2 * np.eye(4)[y] + rng.normal(size=(60, 4)), y=y)
    return [{"data-path": str(tmp_path / f"{name}.npz")} for name in "abc"]


def carried(grid):
    """Each site's bytes, as the messages held them."""
    totals = {name: {"down_bytes": 0, "up_bytes": 0} for name in "abc"}
    for _, order in grid.orders:
        (client,) = order.request.work
        assert not order.request.own_weights
        totals["abc"[client]]["down_bytes"] += order.request.weights.nbytes
    for message in grid.received:
        if message.has_content() and (size := wire.payload_bytes(message.content)):
            (reply,) = wire.unpack(ReplyMessage, message.content).replies
            totals["abc"[reply.client]]["up_bytes"] += size
    return totals


def charged(summary):
    clients = summary["clients"]
    return {name: {key: clients[name][key] for key in ("down_bytes", "up_bytes")} for name in "abc"}


def failures(summary):
    return [why for line in read_rounds(Path(summary["folder"])) for why in line.failures.values()]


@pytest.mark.parametrize("downlink", ["selected", "broadcast"])
@pytest.mark.parametrize("model", ["mlp", "user_code:normed"])
def test_the_ledger_is_what_the_messages_carried(make_grid, on_grid, sites, downlink, model):
    grid = make_grid(sites)
    summary = on_grid(grid, CONFIG | {"downlink": downlink, "model": model}).summary
    assert charged(summary) == carried(grid) and not failures(summary)
    assert summary["cost"]["total_bytes"] == summary["cost"]["message_bytes"]
    assert len(grid.orders) == 3 + 6 * (2 if downlink == "selected" else 3)


@pytest.mark.parametrize("fault", ["wiped", "damaged", "no cache"])
def test_a_site_without_its_base_gets_a_whole_model_and_the_run_pays(
    make_grid, on_grid, sites, cache, fault
):
    def interfere(node, order, serve):
        for file in cache.glob("*/*.point") if order.request.server_round == 4 else ():
            file.unlink() if fault == "wiped" else file.write_bytes(
                file.read_bytes()[:-9] + b"x" * 9
            )
        return serve()

    config = CONFIG | {"n-sc": 3}
    clean, grid = on_grid(make_grid(sites), config).summary, make_grid(sites)
    grid.interfere = interfere
    if fault == "no cache":
        shutil.rmtree(cache)
        cache.write_text("")
    summary = on_grid(grid, config).summary
    assert summary["weights_sha256"] == clean["weights_sha256"] and not failures(summary)
    assert summary["cost"]["down_bytes"] > clean["cost"]["down_bytes"]
    assert charged(summary) == carried(grid)


def test_a_lost_request_and_a_lost_reply_end_alike(make_grid, on_grid, sites):
    def losing(is_served):
        def interfere(node, order, serve):
            if node != FIRST or order.request.server_round not in range(2, 8):
                return serve()
            if is_served:
                serve()
            return "lost"

        grid = make_grid(sites)
        grid.interfere = interfere
        summary = on_grid(grid, CONFIG | {"n-sc": 3, "num-server-rounds": 9}).summary
        assert failures(summary) == ["lost"] * 6 and len(grid.orders) == 30
        assert charged(summary) == carried(grid)
        return summary["weights_sha256"], summary["cost"]["total_bytes"]

    assert losing(is_served=True) == losing(is_served=False)


def test_a_restarted_site_goes_on_from_its_disk(make_grid, on_grid, sites):
    def interfere(node, order, serve):
        if (node, order.request.server_round) == (FIRST + 2, 3):
            grid.restarts[FIRST] += 1
            grid.contexts[FIRST].state = RecordDict()
        return serve()

    grid = make_grid(sites)
    grid.interfere = interfere
    summary = on_grid(grid, CONFIG | {"n-sc": 3}).summary
    own = [order for node, order in grid.orders if node == FIRST]
    rounds = [order.request.server_round for order in own]
    assert len(rounds) == len(set(rounds)) and summary["clients"]["a"]["test"]
    assert sum(order.briefing is not None for order in own) == 2


def test_a_site_that_loses_its_briefing_fails_once(make_grid, on_grid, sites):
    def interfere(node, order, serve):
        if (node, order.request.server_round) == (FIRST, 3):
            grid.contexts[FIRST].state = RecordDict()
        return serve()

    grid = make_grid(sites)
    grid.interfere = interfere
    assert failures(on_grid(grid, CONFIG | {"n-sc": 3}).summary) == [
        "it has lost the run's settings"
    ]


def test_a_whole_model_is_not_sent_past_the_budget(make_grid, on_grid, sites, cache):
    config = CONFIG | {"n-sc": 3, "num-server-rounds": 50, "budget-mb": 0.1}
    cache.parent.mkdir(parents=True)
    cache.write_text("")
    summary = on_grid(make_grid(sites), config).summary
    assert summary["cost"]["total_bytes"] == summary["cost"]["message_bytes"] <= 100_000
    assert summary["stop_reason"] == "budget"
    assert all("budget-mb cannot pay for a whole one" in why for why in failures(summary))


def test_a_given_start_travels_once_to_each_site(make_grid, on_grid, sites):
    first = on_grid(make_grid(sites), CONFIG).summary
    grid = make_grid(sites)
    summary = on_grid(grid, CONFIG | {"init-from": first["folder"]}).summary
    is_long = [order.request.weights.nbytes > 4 * first["parameters"] for _, order in grid.orders]
    assert sum(is_long) == 3 and len(is_long) == 15
    assert charged(summary) == carried(grid) and not failures(summary)


def test_a_site_that_builds_another_start_is_sent_the_servers(
    make_grid, on_grid, sites, monkeypatch
):
    from fedmoo_app.client import host
    from fedmoo_app.client.site import light

    clean, build = on_grid(make_grid(sites), CONFIG).summary, host.DeltaDecoder
    for module in (host, light):
        monkeypatch.setattr(module, "DeltaDecoder", lambda built, files: build(built + 1, files))
    grid = make_grid(sites)
    summary = on_grid(grid, CONFIG).summary
    assert summary["weights_sha256"] == clean["weights_sha256"]
    assert len(grid.orders) == 15 + 3 and charged(summary) == carried(grid)


@pytest.mark.parametrize("keeps_cache", [True, False])
def test_a_resumed_run_has_the_same_weights(
    make_grid, on_grid, sites, cache, tmp_path, keeps_cache
):
    whole = on_grid(make_grid(sites), CONFIG).summary
    shutil.rmtree(cache)
    config = CONFIG | {"output-dir": str(tmp_path / "run"), "resume": True}
    on_grid(make_grid(sites), config | {"num-server-rounds": 4})
    if not keeps_cache:
        shutil.rmtree(cache)
    resumed = on_grid(make_grid(sites), config).summary
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert (charged(resumed) == charged(whole)) == keeps_cache


def test_sites_must_score_since_the_server_cannot(make_grid, on_grid, sites):
    with pytest.raises(SettingError, match="eval-clients=0: needs simulated clients"):
        on_grid(make_grid(sites), CONFIG | {"eval-clients": 0})
    summary = on_grid(make_grid(sites), CONFIG | {"eval-clients": 2, "baselines": True}).summary
    assert "cover 2 of the 3 sites" in summary["warnings"][-1] and summary["baselines"]["federated"]


@pytest.mark.parametrize("budget", [0, 0.03])
def test_a_loop_of_ones_own_ends_with_the_saved_model(make_grid, on_grid, sites, budget):
    config, grid = CONFIG | {"budget-mb": budget}, make_grid(sites)
    whole = on_grid(make_grid(sites), config)
    assert whole.summary["stop_reason"] == ("budget" if budget else "rounds")
    strategy, arrays = FedMooStrategy(config, log=lambda line: None), ArrayRecord()
    for number in range(1, 7):
        messages = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        arrays = strategy.aggregate_train(number, grid.send_and_receive(messages))[0] or arrays
        messages = strategy.configure_evaluate(number, arrays, ConfigRecord(), grid)
        strategy.aggregate_evaluate(number, grid.send_and_receive(messages))
    for name, array in whole.result.arrays.items():
        assert np.array_equal(array.numpy(), arrays[name].numpy())
