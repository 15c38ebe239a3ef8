"""Lost messages, failed and restarted nodes, corrupt bytes, and a budget that runs out."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server.superlink.linkstate.utils import (
    MESSAGE_UNAVAILABLE_ERROR_REASON,
    create_message_error_unavailable_ins_message,
)
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from wire_grid import (
    WireGrid,
    arrays_of,
    averaged,
    client_app,
    distance,
    echo_app,
    exchange,
    messages,
    model,
    nbytes,
    record,
    stepped,
)

from fedmoo_app import CompressedGrid, FedmooError, compression_mod
from fedmoo_app.compression.records import payload_in

WAY = distance(model(), model(1))


def push_and_pull(grid, weights):
    """Return the replies by their nodes, as a loop that polls would get them."""
    batch = messages(grid, weights)
    ids, replies = grid.push_messages(batch), []
    for _ in range(2):
        answered = {each.metadata.reply_to_message_id for each in replies}
        replies += grid.pull_messages(set(ids) - answered)
    nodes = dict(zip(ids, grid.get_node_ids(), strict=True))
    assert all(nodes[r.metadata.reply_to_message_id] == r.metadata.src_node_id for r in replies)
    return {reply.metadata.src_node_id: reply for reply in replies}


def flip_a_bit(record):
    (array,) = record.values()
    array.data = array.data[:-9] + bytes([array.data[-9] ^ 4]) + array.data[-8:]


def once(fault, node=10):
    """Apply `fault` to the first message to or from `node`."""
    done = []

    def interfere(message):
        if done or node not in (message.metadata.src_node_id, message.metadata.dst_node_id):
            return message
        done.append(True)
        return fault(message)

    return interfere


def raising(message, context):
    raise RuntimeError("out of memory")


def cause(fault, inner):
    def corrupted(message):
        flip_a_bit(message.content["arrays"])
        return message

    def failed(message):
        return Message(metadata=message.metadata, error=Error(5, "unavailable"))

    if fault == "restart":
        inner.states[10] = RecordDict()
    elif fault == "corrupt state":
        flip_a_bit(*inner.states[10].values())
    elif fault == "exception":
        inner.apps[10] = echo_app(raising)
    else:
        kind, direction = fault.split()
        action = {"lost": lambda message: None, "corrupt": corrupted, "failed": failed}[kind]
        setattr(inner, f"on_{direction}", once(action))


@pytest.mark.parametrize("send", [exchange, push_and_pull])
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("lost request", None),
        ("lost reply", None),
        ("failed reply", "unavailable"),
        ("exception", "out of memory"),
        ("corrupt reply", "checksum is wrong"),
        ("corrupt request", ""),
        ("corrupt state", ""),
        ("restart", ""),
    ],
)
def test_after_any_fault_a_node_gets_the_right_model_or_an_error(send, fault, outcome):
    seen, weights = [], model()
    inner = WireGrid(app := client_app(seen=seen), 2)
    grid = CompressedGrid(inner)
    for number in range(4):
        inner.apps[10] = app
        if number == 1:
            cause(fault, inner)
        seen.clear()
        replies = send(grid, weights)
        if number == 1 and outcome is None:
            assert 10 not in replies
        elif number == 1 and outcome:
            assert outcome in replies.pop(10).error.reason
        else:
            assert len(seen) == 2 and distance(*seen) == 0
        assert distance(seen[-1], weights) < 0.04 * WAY
        for node, reply in replies.items():
            assert distance(arrays_of(reply.content["arrays"]), stepped(weights, node)) < 0.04 * WAY
        weights = averaged(replies)
    assert max(inner.requests[-2:]) < inner.requests[0] / 4
    assert grid.traffic.total_bytes == sum(inner.requests + inner.replies)


def test_flowers_own_grid_is_polled_until_each_reply_has_come_or_the_time_is_up(monkeypatch):
    now, inner = [0.0], WireGrid(client_app(), 3)
    clock = {"monotonic": lambda: now[0], "sleep": lambda pause: now.append(now.pop() + pause)}
    monkeypatch.setattr("fedmoo_app.compression.grid.time", SimpleNamespace(**clock))
    inner.send_and_receive = Grid.send_and_receive
    grid = CompressedGrid(inner, 0.3, 4)
    weights = averaged(exchange(grid, model()))
    inner.states[10], inner.on_reply = RecordDict(), once(lambda reply: None, node=11)
    restarted, other = grid.send_and_receive(messages(grid, weights), timeout=60)
    for node, reply in ((10, restarted), (12, other)):
        assert distance(arrays_of(reply.content["arrays"]), stepped(weights, node)) < 0.04 * WAY
    assert 60 <= now[0] < 63 and len(inner.requests) == 7


@pytest.mark.parametrize("slow", ["push_messages", "pull_messages"])
def test_a_slow_push_or_a_slow_first_reply_loses_no_other_reply(monkeypatch, slow):
    now, inner = [0.0], WireGrid(client_app(), 2)
    clock = SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr("fedmoo_app.compression.grid.time", clock)
    inner.send_and_receive, pull = Grid.send_and_receive, inner.pull_messages
    inner.pull_messages = lambda ids: pull(ids[:1])
    prompt = getattr(inner, slow)
    setattr(inner, slow, lambda batch: now.append(now.pop() + 100) or prompt(batch))
    grid = CompressedGrid(inner)
    replies = grid.send_and_receive(messages(grid, model()), timeout=60)
    assert [each.has_content() for each in replies] == [True, True]


def test_the_superlinks_error_for_a_reply_that_it_lost_passes_unchanged():
    inner = WireGrid(client_app(), 2)
    grid = CompressedGrid(inner)
    inner.send_and_receive = Grid.send_and_receive
    inner.on_reply = lambda reply: create_message_error_unavailable_ins_message(
        reply.metadata.reply_to_message_id, 1
    )
    reasons = [each.error.reason for each in grid.send_and_receive(messages(grid, model()))]
    assert reasons == [MESSAGE_UNAVAILABLE_ERROR_REASON] * 2
    # The nodes have kept a model that the server takes for lost.
    inner.on_reply = lambda reply: reply
    found = arrays_of(exchange(grid, model(2))[10].content["arrays"])
    assert distance(found, stepped(model(2), 10)) < 0.04 * WAY


def test_a_link_that_always_corrupts_gives_an_error_after_one_more_try():
    inner = WireGrid(client_app(), 1)
    inner.on_request = lambda message: flip_a_bit(message.content["arrays"]) or message
    assert "checksum is wrong" in exchange(CompressedGrid(inner), model())[10].error.reason
    assert len(inner.requests) == 2


def test_a_late_reply_is_rebuilt_on_the_model_that_it_was_trained_from():
    grid, later = CompressedGrid(WireGrid(client_app(), 2)), model()
    ids = grid.push_messages(messages(grid, model(), [10]))
    for _ in range(8):
        later = averaged(exchange(grid, later, [11]))
    (reply,) = grid.pull_messages(ids)
    assert distance(arrays_of(reply.content["arrays"]), stepped(model(), 10)) < 0.01 * WAY


def test_a_model_may_change_its_shapes_and_its_keys():
    seen = []
    grid = CompressedGrid(WireGrid(client_app(seen=seen), 1))
    turned = model() | {"new": model(4)["w1"].T.copy()}
    for weights in (model(), model(0, 64), turned, turned | {"new": model(4)["w1"]}, model()):
        found = averaged(exchange(grid, weights))
        assert list(found) == list(seen[-1]) == list(weights)
        assert all(np.abs(seen[-1][k] - v).max() < 0.02 for k, v in weights.items())
        assert distance(found, stepped(weights, 10)) < 0.04 * WAY


def test_a_reply_of_another_shape_is_exact():
    grid = CompressedGrid(WireGrid(client_app(lambda *_: model(0, 64)), 1))
    assert exchange(grid, model())[10].content["arrays"] == record(model(0, 64))


@pytest.mark.parametrize(
    "app",
    [
        client_app(mods=[]),
        echo_app(lambda content, _: content, []),
        echo_app(lambda content, _: RecordDict({"arrays": record(model(3))}), []),
        echo_app(lambda content, _: content["arrays"]["w1"], []),
    ],
)
def test_a_node_without_the_mod_is_told_to_add_it(app):
    inner = WireGrid(client_app(), 2)
    inner.apps[11] = app
    grid = CompressedGrid(inner)
    for _ in range(2):
        replies = exchange(grid, model())
        assert "ClientApp(mods=[compression_mod" in replies[11].error.reason
        assert replies[10].has_content()


def test_the_mod_without_the_grid_changes_nothing():
    reply = exchange(WireGrid(client_app(), 1), model())[10]
    assert reply.content["arrays"] == record(stepped(model(), 10))


def test_an_error_that_the_handler_returns_passes_and_costs_no_whole_model():
    refusing = ClientApp(mods=[compression_mod])
    refusing.train()(lambda message, _: Message(Error(7, "no data"), reply_to=message))
    inner = WireGrid(app := client_app(), 1)
    grid = CompressedGrid(inner)
    weights = averaged(exchange(grid, model()))
    inner.apps[10] = refusing
    assert exchange(grid, weights)[10].error == Error(7, "no data")
    inner.apps[10] = app
    assert exchange(grid, weights)[10].has_content() and len(inner.requests) == 3


@pytest.mark.parametrize(
    ("budget_mb", "nodes", "fractions"),
    [(0.12, 4, (1, 0)), (0.5, 4, (1, 1)), (0.3, 8, (0.25, 0.25))],
)
def test_a_budget_lasts_all_rounds_and_is_mostly_spent(budget_mb, nodes, fractions):
    inner = WireGrid(client_app(), nodes)
    result = FedAvg(*fractions).start(CompressedGrid(inner, budget_mb, 12), record(model()), 12)
    assert 0.8e6 * budget_mb < sum(inner.requests + inner.replies) <= 1e6 * budget_mb
    assert len(result.train_metrics_clientapp) == 12
    assert len(result.evaluate_metrics_clientapp) == 12 * bool(fractions[1])
    left = distance(arrays_of(result.arrays), model(1))
    assert left == pytest.approx(0.98**12 * WAY, rel=0.03)


def test_an_evaluation_takes_nothing_from_the_second_rounds_uploads():
    inner = WireGrid(client_app())
    FedAvg().start(CompressedGrid(inner, 0.14, 8), record(model()), 3)
    first, second, third = inner.replies[::8]
    assert second == pytest.approx((first + third) / 2, rel=0.2)


@pytest.mark.parametrize("num_rounds", [None, 2])
def test_when_a_budget_runs_out_the_strategy_keeps_its_last_model(num_rounds, caplog):
    inner, models = WireGrid(client_app()), []
    result = FedAvg(fraction_evaluate=0).start(
        CompressedGrid(inner, 0.12, num_rounds),
        record(model()),
        12,
        evaluate_fn=lambda number, arrays: models.append(arrays),
    )
    done = len(result.train_metrics_clientapp)
    assert 2 <= done < 12 and sum(inner.requests + inner.replies) <= 120_000
    assert result.arrays is models[done] is models[-1]
    assert sum(each.startswith("fedmoo: budget_mb=0.12 ran out") for each in caplog.messages) == 1


def test_a_loop_that_polls_gets_an_error_for_each_message_beyond_the_budget():
    grid, weights = CompressedGrid(WireGrid(client_app(), 2), 0.05), model()
    for _ in range(12):
        if (replies := push_and_pull(grid, weights))[10].has_content():
            weights = averaged(replies)
    replies = push_and_pull(grid, weights)
    assert len(replies) == 2 and all("budget_mb" in each.error.reason for each in replies.values())


def test_a_restart_that_the_budget_cannot_pay_for_does_not_stop_the_other_nodes():
    inner = WireGrid(client_app(), 2)
    grid, weights = CompressedGrid(inner, 0.08, 12), model()
    for number in range(12):
        if number == 10:
            inner.states[10] = RecordDict()
        replies = exchange(grid, weights, [11] if number > 10 else None)
        assert replies[11].has_content()
        assert number != 10 or "whole model" in replies[10].error.reason
        weights = averaged(replies)
    assert sum(inner.requests + inner.replies) <= 80_000


def test_a_budget_allows_several_messages_to_a_node_before_any_reply():
    grid = CompressedGrid(WireGrid(client_app(), 2), 0.5, 10)
    ids = [
        name
        for kind in ("train", "evaluate", "train")
        for name in grid.push_messages(messages(grid, model(), kind=kind))
    ]
    assert [each.has_content() for each in grid.pull_messages(ids)] == [True] * 6


def test_a_budget_allows_a_message_while_no_node_is_listed():
    inner = WireGrid(client_app(), 1)
    inner.get_node_ids = list
    reply = exchange(CompressedGrid(inner, 0.5, 10), model(), [10])[10]
    assert distance(arrays_of(reply.content["arrays"]), stepped(model(), 10)) < 0.01 * WAY


def test_a_reply_that_cannot_be_compressed_does_not_break_the_budget():
    def answer(content, context):
        masked = ConfigRecord({"masked": bytes(content["config"]["length"])})
        return RecordDict({"masked": masked, "metrics": MetricRecord({"n": 1})})

    inner = WireGrid(echo_app(answer), 2)
    grid = CompressedGrid(inner, 0.01)
    fitting, too_long = (
        exchange(grid, RecordDict({"config": ConfigRecord({"length": length})}), kind="query")
        for length in (2000, 3000)
    )
    assert all(list(each.content) == ["masked", "metrics"] for each in fitting.values())
    assert all("budget_mb" in each.error.reason for each in too_long.values())
    assert sum(inner.requests + inner.replies) <= 10_000


def sent_by_nodes(inner):
    """Count each reply as it leaves its node, whether or not the server ever pulls it."""
    sizes = []
    inner.on_reply = lambda reply: (reply.has_content() and sizes.append(nbytes(reply))) or reply
    return sizes


@pytest.mark.parametrize("is_ever_pulled", [True, False])
@pytest.mark.parametrize("num_rounds", [None, 12])
def test_replies_that_come_after_their_timeout_are_within_the_budget(is_ever_pulled, num_rounds):
    inner = WireGrid(client_app())
    sizes, pull = sent_by_nodes(inner), inner.pull_messages
    inner.send_and_receive = lambda batch, timeout: pull(inner.push_messages(batch)[:2])
    if not is_ever_pulled:
        inner.pull_messages = lambda ids: []
    grid = CompressedGrid(inner, 0.2, num_rounds)
    result = FedAvg(fraction_evaluate=0).start(grid, record(model()), num_rounds or 40)
    assert sum(inner.requests + sizes) <= 200_000
    if is_ever_pulled:
        assert sum(sizes[:-2]) <= grid.traffic.up_bytes and grid.traffic.total_bytes > 170_000
        assert not num_rounds or len(result.train_metrics_clientapp) == num_rounds


def test_a_push_that_raises_takes_nothing_from_the_budget():
    def refusing(batch):
        raise ConnectionError

    inner = WireGrid(client_app(), 2)
    grid, inner.push_messages = CompressedGrid(inner, 0.06, 3), refusing
    for send in (grid.push_messages, grid.send_and_receive) * 2:
        with pytest.raises(ConnectionError):
            send(messages(grid, model()))
    del inner.push_messages
    assert grid.traffic.total_bytes == grid.traffic.plain_bytes == 0
    assert all(each.has_content() for each in exchange(grid, model()).values())
    assert len(inner.requests) == 2


@pytest.mark.parametrize("send", [exchange, push_and_pull])
def test_under_a_budget_a_node_without_the_mod_is_sent_only_one_message(send):
    inner = WireGrid(client_app(), 2)
    inner.apps[11] = echo_app(lambda *_: RecordDict({"arrays": record(model(3))}), [])
    grid = CompressedGrid(inner, 0.15, 6)
    for _ in range(6):
        replies = send(grid, model())
        assert "mods=[compression_mod" in replies[11].error.reason and replies[10].has_content()
    assert len(inner.requests) == 7 and sum(inner.requests + inner.replies) <= 150_000


@pytest.mark.parametrize("budget", [(0.2, 6), (0.2, None), ()])
def test_under_central_noise_what_nodes_are_sent_depends_only_on_the_noised_models(budget):
    def requests(train):
        inner, sent = WireGrid(client_app(train), 3), []
        inner.on_request = lambda each: sent.append(payload_in(each.content)) or each
        grid, weights = CompressedGrid(inner, *budget), model()
        for number in range(6):
            exchange(grid, weights)
            weights = stepped(weights, 20 + number)
        return sent

    def with_one_idle_node(arrays, node):
        return stepped(arrays, node) | ({"w1": arrays["w1"]} if node == 10 else {})

    assert requests(stepped) == requests(with_one_idle_node)


def test_a_budget_that_cannot_pay_for_the_first_round_is_refused():
    inner = WireGrid(client_app())
    with pytest.raises(FedmooError, match=r"budget_mb=0.01 cannot pay for the first round"):
        exchange(CompressedGrid(inner, 0.01, 5), model())
    assert not inner.requests


@pytest.mark.parametrize(
    "arguments",
    [
        *({"budget_mb": each} for each in (0, -1, float("nan"), "20", True)),
        *({"num_rounds": each} for each in (0, 2.5)),
        {"exact": [3]},
    ],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(FedmooError, match=f"^{next(iter(arguments))}="):
        CompressedGrid(WireGrid(None), **arguments)
