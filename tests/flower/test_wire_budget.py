"""On real sites, a budget limits all that a run sends. A grid in this process counts the bytes."""

import functools
import json
import re
import zipfile

import numpy as np
import pytest
from flwr.app import Error, Message
from flwr.cli.build import build_fab_from_disk
from flwr.common.serde import recorddict_to_proto
from three_sites import failures, rounds

import fedmoo_app
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.traffic import LONG_POLL, SHORT_POLL, STOCK
from fedmoo_app.flower import channel, wire
from fedmoo_app.flower.internals import LONG_POLL_VARIABLE, MESSAGE_UNAVAILABLE, NodeLink
from fedmoo_app.flower.links import Links
from fedmoo_app.flower.messages import Greeting, RequestMessage
from fedmoo_app.launch.staging import write_thin_app
from fedmoo_app.protocol.tallies import packed, unpacked
from fedmoo_app.server.meter import Meter
from fedmoo_app.settings import parse_settings
from fedmoo_app.tasks.metrics.ranking import Ranking, most_entries, ranks_of, sealed

CONFIG = {"sites": 4, "n-ac": 4, "n-sc": 4, "model": "mlp", "device": "cpu", "eval-every": 2}
# A model so small that all else outweighs it.
CONFIG |= {"trainable": "head"}
LATTICE = {"codec": "lattice", "downlink-codec": "lattice"}
PRIVATE = {"privacy": "client", "epsilon": 50, "privacy-seed": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sites"), np.random.default_rng(0)
    for name in ("a", "b", "c", "d", "public"):
        y = np.arange(300) % 10
        np.savez(folder / f"{name}.npz", x=rng.normal(size=(300, 10)) + 3 * np.eye(10)[y], y=y)
    return folder


@pytest.fixture
def grid_of(make_grid, folder):
    def make(names="abcd"):
        grid = make_grid([{"data-path": str(folder / f"{name}.npz")} for name in names])
        grid.sent, push = [], grid.push_messages
        grid.push_messages = lambda messages: (grid.sent.extend(messages), push(messages))[1]
        return grid

    return make


def on_the_wire(*grids):
    """The content of every message and reply, and Flower's measured share of each exchange."""
    messages = [each for grid in grids for each in (*grid.sent, *grid.received)]
    content = sum(wire.content_bytes(each.content) for each in messages if each.has_content())
    return content + sum(len(grid.sent) for grid in grids) * LONG_POLL.envelope


def assert_true(summary, *grids, most=1.1):
    cost, budget = summary["cost"], 1e6 * summary["config"]["budget-mb"]
    # A proxy has counted up to 1% more than this.
    sent = 1.01 * on_the_wire(*grids)
    assert sent <= cost["total_bytes"] <= min(budget, most * sent)
    assert (
        cost["is_upper_bound"] if most > 2 else sum(cost["parts"].values()) == cost["total_bytes"]
    )


def test_a_paced_run_of_50_kb_sends_no_more(grid_of, on_grid):
    grid, limits = grid_of(), {"budget-mb": 0.05, "pace-mb": 0.05, "num-server-rounds": 20}
    summary = on_grid(
        grid, CONFIG | LATTICE | limits | {"trainable": "all", "model": "cnn"}
    ).summary
    # The greetings are rounded up, and are a fifth of so short a run.
    assert_true(summary, grid, most=1.15)
    assert sum(recorddict_to_proto(each.content).ByteSize() for each in grid.received) < 10_000
    cost = summary["cost"]
    assert cost["down_bytes"] + cost["up_bytes"] == cost["total_bytes"]
    assert sum(each["up_bytes"] for each in summary["clients"].values()) == cost["up_bytes"]
    # The sums still give every score but the AUC.
    assert summary["confusion"] and "auc" not in summary["test"] and not any(failures(summary))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"n-sc": 2, "budget-mb": 0.15},
        {"selector": "power-of-choice", "n-sc": 2, "budget-mb": 0.15},
        {"secure-aggregation": True, "n-sc": 3, "downlink": "selected", "budget-mb": 0.15},
        {"constraints": "worst-loss<=0.5", "baselines": True, "n-sc": 2, "budget-mb": 0.2},
        {"keep-best": True, "pilot": True, "n-sc": 2, "budget-mb": 0.12, **LATTICE},
        {**PRIVATE, "exact-scores": True, "n-sc": 2, "downlink": "selected", "budget-mb": 0.2},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_the_budget_ends_a_run_within_it(grid_of, on_grid, folder, keys):
    grid, is_secret = grid_of(), "privacy" in keys
    keys = keys | ({"schema-from": str(folder / "public.npz")} if is_secret else {})
    summary = on_grid(grid, CONFIG | keys | {"num-server-rounds": 30}).summary
    assert summary["stop_reason"] == "budget" and not any(failures(summary))
    assert_true(summary, grid, most=5 if is_secret else 1.1)
    assert "baselines" not in keys or summary["baselines"]["alone"]


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0, 0.4])
def test_repeats_tell_nothing_of_a_secret_cohort(grid_of, on_grid, folder, budget):
    keys = CONFIG | PRIVATE | {"n-sc": 2, "downlink": "selected", "num-server-rounds": 6}
    keys |= {"budget-mb": budget, "schema-from": str(folder / "public.npz")}
    grid, lost = grid_of(), []
    serve = grid._serve

    def losing(message):
        about = message.metadata
        if about.message_type != "train" or about.group_id:
            return serve(message)
        lost.append(message)
        return Message(Error(MESSAGE_UNAVAILABLE, "lost"), reply_to=message)

    grid._serve = losing
    lossy, sound = (on_grid(each, keys).summary for each in (grid, grid_of()))
    assert [line["bytes"] for line in rounds(lossy)] == [line["bytes"] for line in rounds(sound)]
    assert lossy["cost"]["total_bytes"] == sound["cost"]["total_bytes"]
    repeated = sum(bool(each.metadata.group_id) for each in grid.sent)
    if budget:
        assert 0 < repeated < len(lost) and on_the_wire(grid) <= lossy["cost"]["total_bytes"]
    else:
        assert repeated == len(lost) and lossy["weights_sha256"] == sound["weights_sha256"]


def test_a_site_is_sent_its_settings_once_and_each_model_once(grid_of, on_grid):
    keys = CONFIG | {"selector": "power-of-choice", "n-sc": 2, "num-server-rounds": 2}
    summary = on_grid(grid := grid_of(), keys).summary
    texts = [
        wire.inflated(each.content["fedmoo"]["json"], known) for each, known in known_texts(grid)
    ]
    assert sum(b"learning_rate" in text for text in texts) == 4
    models = [(n, o.request.server_round) for n, o in grid.orders if o.request.weights.size]
    assert len(models) == len(set(models)) < len(grid.orders)
    assert summary["cost"]["parts"]["models"] == summary["cost"]["message_bytes"]

    def forgetful(node, order, serve):
        grid.contexts[node].state.pop("fedmoo-queried-model", None)
        return serve()

    (grid := grid_of()).interfere = forgetful
    again = on_grid(grid, keys | {"budget-mb": 9}).summary
    assert (
        again["weights_sha256"] == summary["weights_sha256"] and again["cost"]["parts"]["repeats"]
    )
    assert_true(again, grid)


def known_texts(grid):
    kinds = {"query": Greeting}
    return [(m, kinds.get(m.metadata.message_type, RequestMessage).usual_text) for m in grid.sent]


def needed(on_grid, grid, config):
    with pytest.raises(SettingError, match="budget-mb") as refusal:
        on_grid(grid, config)
    return float(re.search(r"need ([\d.]+) MB", str(refusal.value))[1]), str(refusal.value)


def test_too_small_a_budget_is_refused_with_one_that_works(grid_of, on_grid):
    least, said = needed(on_grid, grid := grid_of(), CONFIG | {"budget-mb": 0.005})
    assert "greetings alone" in said and not grid.sent
    # Without `sites`, one node has to show that it is a site.
    said = needed(on_grid, grid := grid_of(), CONFIG | {"budget-mb": 0.005, "sites": ""})[1]
    assert "greetings alone" in said and len(grid.sent) == 1
    least, said = needed(on_grid, grid := grid_of(), CONFIG | {"budget-mb": least})
    assert "one round" in said and not grid.orders
    assert_true(on_grid(grid := grid_of(), CONFIG | {"budget-mb": least}).summary, grid)


def test_hosts_of_simulated_clients_do_not_pay_for_the_app(make_grid, on_grid, small, app):
    grid = make_grid([{"partition-id": n, "num-partitions": 3} for n in range(3)])
    run = on_grid(grid, small | {"budget-mb": 0.2, "trainable": "head", "num-server-rounds": 1})
    assert "3 nodes hosting" in run.log and run.summary["rounds"] == 1


@pytest.fixture
def app(tmp_path, monkeypatch):
    """A bundle with a module of 100 kB, as Flower unpacks it for the ServerApp."""
    write_thin_app(parse_settings({}), tmp_path / "app")
    (tmp_path / "app" / "own.py").write_text("#" * 100_000)
    (tmp_path / "app.fab").write_bytes(build_fab_from_disk(tmp_path / "app"))
    zipfile.ZipFile(tmp_path / "app.fab").extractall(
        tmp_path / "unpacked",
        ["own.py", "pyproject.toml", *(f"staged_{n}_app.py" for n in ("client", "server"))],
    )
    monkeypatch.setenv(LONG_POLL_VARIABLE, "1")
    monkeypatch.setattr(channel, "app_folder", lambda grid: tmp_path / "unpacked")
    monkeypatch.setattr(NodeLink, "has_long_poll", True)
    return tmp_path / "app.fab"


def test_the_app_counts_for_each_site_and_again_after_a_restart(grid_of, on_grid, app):
    least, said = needed(on_grid, grid := grid_of(), CONFIG | {"budget-mb": 0.4})
    assert 0.43 < least < 0.46 and "fedmoo federation-app" in said and not grid.sent

    def restarting(node, order, serve):
        grid.restarts[100] |= (node, order.request.server_round) == (103, 1)
        return serve()

    each = app.stat().st_size + LONG_POLL.app_requests
    for budget, fetches in ((1, 5), (0.55, 4)):
        (grid := grid_of()).interfere = restarting
        keys = {"budget-mb": budget, "num-server-rounds": 2}
        cost = on_grid(grid, CONFIG | keys).summary["cost"]
        assert fetches * each <= cost["parts"]["app"] <= fetches * (each + 1100)
        assert cost["total_bytes"] <= 1e6 * budget


def test_exchanges_are_priced_by_the_most_expensive_connection(tmp_path, monkeypatch):
    monkeypatch.setenv(LONG_POLL_VARIABLE, "1")
    nodes = {n: NodeLink("", 0, interval) for n, interval in enumerate((36.0, 37.0, 30.0))}
    links = Links(meter := Meter(), nodes, tmp_path)
    for node, connection in ((0, LONG_POLL), (1, SHORT_POLL), (2, STOCK), (0, STOCK)):
        links.provide_for([node])
        assert meter.link.connection == connection


def test_the_count_of_bytes_is_written_only_when_it_changes(tmp_path):
    (meter := Meter()).keep_in(tmp_path)
    meter.promise(100)
    meter.add("repeats", "", 20)
    assert Meter().keep_in(tmp_path) == 120
    (tmp_path / "traffic.json").unlink()
    meter.taken()
    meter.promise(120)
    assert not (tmp_path / "traffic.json").exists()


def test_only_sites_that_wait_or_work_for_long_poll_in_vain():
    assert LONG_POLL.idle_bytes([4] * 100, sites=4, cohort=3) == 0
    # In each round, one site polls three times, and three send a heartbeat.
    assert LONG_POLL.idle_bytes([60] * 10, sites=4, cohort=3) == 10 * 6 * LONG_POLL.poll_bytes
    assert LONG_POLL.idle_bytes([4] * 10, sites=11, cohort=1) == 10 * 2 * LONG_POLL.poll_bytes


def test_a_late_site_joins_within_the_budget(grid_of, on_grid, folder):
    def arrival(node, order, serve):
        if (node, order.request.server_round) == (100, 1):
            grid.join({"data-path": str(folder / "d.npz")})
        return serve()

    (grid := grid_of("abc")).interfere = arrival
    summary = on_grid(grid, CONFIG | {"sites": 3, "n-ac": 3, "n-sc": 3, "budget-mb": 0.2}).summary
    assert len(rounds(summary)[-1]["cohort"]) == 4 and summary["stop_reason"] == "budget"
    assert_true(summary, grid)


@pytest.mark.slow
def test_a_resume_counts_what_was_lost_and_paces_as_before(grid_of, on_grid, tmp_path):
    keys = CONFIG | LATTICE | {"n-sc": 2, "downlink": "selected", "num-server-rounds": 5}
    keys |= {"pace-mb": 0.08, "budget-mb": 0.12, "trainable": "all"}
    unbroken = on_grid(grid_of(), keys).summary

    def interrupting(node, order, serve):
        if order.request.server_round == 3:
            raise KeyboardInterrupt
        return serve()

    (first := grid_of()).interfere = interrupting
    keys |= {"output-dir": str(tmp_path / "run"), "resume": True}
    with pytest.raises(KeyboardInterrupt):
        on_grid(first, keys)
    assert json.loads((tmp_path / "run/summary.json").read_text())["cost"]["parts"]["repeats"]
    resumed = on_grid(second := grid_of(), keys).summary
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert_true(resumed, first, second, most=1.2)
    assert "the traffic so far" in needed(on_grid, third := grid_of(), keys)[1]
    assert on_the_wire(first, second, third) <= 120_000


def test_a_simulation_counts_as_sites_would_only_if_asked(train):
    train = functools.partial(train, model="mlp", trainable="head", downlink="selected")
    plain, wired = (train(ledger=ledger) for ledger in ("", "wire"))
    assert (plain.weights == wired.weights).all() and not plain.ledger.parts
    assert wired.ledger.by_part["models"] == plain.ledger.total_bytes < wired.ledger.total_bytes
    budget = 0.8 * wired.ledger.total_bytes
    for key, limit in (
        ("budget_mb", budget / 1e6),
        ("budget_seconds", 0.8 * wired.ledger.modelled_seconds),
    ):
        short = train(ledger="wire", **{key: limit})
        used = (
            short.ledger.total_bytes / 1e6 if key == "budget_mb" else short.ledger.modelled_seconds
        )
        assert short.server.stop_reason == "budget" and used <= limit


@pytest.mark.slow
def test_a_plan_pays_for_each_exchange_and_its_run_keeps_to_it(tmp_path):
    job = {"num-partitions": 4, "budget-mb": 0.4, "model": "mlp", "device": "cpu"}
    payload = fedmoo_app.plan(job)["chosen"]
    summary = fedmoo_app.run(job, ledger="wire", output_dir=tmp_path, log=lambda line: None)
    chosen = summary["plan"]["chosen"]
    assert chosen["rounds"] * chosen["n_sc"] < payload["rounds"] * payload["n_sc"]
    assert (
        chosen["modelled_seconds"] > 4 * chosen["rounds"] and summary["rounds"] == chosen["rounds"]
    )
    assert 0.9 * chosen["megabytes"] < summary["cost"]["total_bytes"] / 1e6 <= 0.4


@pytest.mark.parametrize("samples", [1, 40, 5000])
@pytest.mark.parametrize("positives", [0.02, 0.5])
def test_ranks_are_packed_without_loss_and_thinned_within_their_bound(samples, positives):
    rng = np.random.default_rng(0)
    is_positive = rng.random((samples, 1)) < positives
    exact = ranks_of(rng.normal(size=(samples, 1)) + 2 * is_positive, is_positive)
    assert unpacked(packed(exact)) == exact and unpacked(packed(exact + b"odd")) == exact + b"odd"
    for fineness in (8, 128, np.inf):
        thinned = sealed(exact, fineness)
        assert unpacked(packed(thinned)) == thinned
        assert len(packed(thinned)) <= 30 + 4.2 * len(thinned) / 8
        assert len(thinned) / 8 <= most_entries(np.array(samples), fineness)
    if samples > 1000:
        coarse, fine = (Ranking.of(each).scores() for each in (sealed(exact, 8), exact))
        assert coarse == pytest.approx(fine, abs=0.01)
    with pytest.raises(ValueError, match="cut short"):
        unpacked(packed(exact)[:-5])
