import os

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower import node, shared_memory, simulation_transport
from fedmoo_app.flower.messages import ReplyMessage
from fedmoo_app.flower.shared_memory import SharedExchange, SharedFile, SharedFiles
from fedmoo_app.protocol import recycling
from fedmoo_app.protocol.exchange import Reply

pytestmark = pytest.mark.skipif(not shared_memory.IS_POSSIBLE, reason="needs Linux")


@pytest.fixture(autouse=True)
def for_small_models_too(monkeypatch):
    monkeypatch.setattr(simulation_transport, "SHARED_FROM_BYTES", 0)
    monkeypatch.setattr(shared_memory, "_FASTER_MAPPED", 100)
    monkeypatch.setattr(recycling, "_FEWEST_VALUES", 1)


def outcome(summary):
    return summary["weights_sha256"], summary["clients"], summary["cost"]["total_bytes"]


@pytest.mark.parametrize(
    ("nodes", "changes"),
    [
        (1, {}),
        (3, {"aggregator": "median", "selector": "divfl", "personalise": "ditto"}),
        (2, {"codec": "topk:0.1", "downlink-codec": "lattice", "baselines": True}),
        (2, {"secure-aggregation": True}),
    ],
)
def test_it_changes_nothing(make_grid, on_grid, small, monkeypatch, nodes, changes):
    grid = make_grid(nodes)
    shared = on_grid(grid, small | changes).summary
    assert all(list(reply.content) == ["fedmoo-shared"] for reply in grid.received[nodes:])
    monkeypatch.setattr(simulation_transport, "SHARED_FROM_BYTES", 10**9)
    monkeypatch.setattr(recycling, "_FEWEST_VALUES", 10**9)
    copied = on_grid(make_grid(nodes), small | changes).summary
    assert outcome(shared) == outcome(copied)
    assert shared["cost"]["message_bytes"] == copied["cost"]["message_bytes"]


def test_a_node_on_another_machine_gets_messages(make_grid, on_grid, small, monkeypatch):
    class Elsewhere(SharedExchange):
        @classmethod
        def named_in(cls, content):
            return "fedmoo-shared" in content and SharedFile.at(f"/proc/1/fd/0 fedmoo-{'0' * 32}")

    monkeypatch.setattr(node, "SharedExchange", Elsewhere)
    run = on_grid(make_grid(2), small)
    assert outcome(run.summary) == outcome(fedmoo_app.run(small))
    assert run.log.count("updates are copied") == 1 and "Warning" not in run.log


def test_only_the_unanswered_clients_of_a_dying_node_train_again(
    make_grid, on_grid, small, monkeypatch
):
    grid, write, written = make_grid(1), SharedExchange.write, []

    def dying(exchange, value):
        written.append(value)
        if len(written) == 3:
            raise FedmooError("it died")
        write(exchange, value)

    monkeypatch.setattr(SharedExchange, "write", dying)
    assert outcome(on_grid(grid, small).summary) == outcome(fedmoo_app.run(small))
    assert [len(order.request.work) for _, order in grid.orders[:2]] == [4, 3]


def test_a_file_is_used_again_only_when_nothing_of_it_is_held():
    files, update = SharedFiles(), np.arange(200, dtype=np.uint8)
    first = files.open_exchange()
    SharedExchange.named_in(first.name()).write(
        ReplyMessage(server_round=1, replies=[Reply(0, update)])
    )
    held = first.read(ReplyMessage, lends=True).replies[0].update[8:].view(np.float32)
    files.close_exchange(first)
    assert files.open_exchange().file is not first.file
    del held
    again = files.open_exchange()
    assert again.file is first.file and again.read(ReplyMessage) is None


def test_no_other_file_can_be_named(tmp_path):
    with (tmp_path / "private").open("w") as file, pytest.raises(FedmooError, match="its reach"):
        SharedFile.at(f"/proc/{os.getpid()}/fd/{file.fileno()} fedmoo-{'0' * 32}")
