"""A Flower grid in this process, and the fixtures that use it."""

import collections
import contextlib
import copy
import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.client_app import app
from fedmoo_app.flower import channel, handshake, wire
from fedmoo_app.flower.internals import LONG_POLL_HEARTBEAT
from fedmoo_app.flower.messages import RequestMessage
from fedmoo_app.flower.shared_memory import SharedExchange
from fedmoo_app.flower.site_node import briefing_for
from fedmoo_app.flower.strategy import FedMooStrategy


class FakeGrid:
    """Runs the real ClientApp on each message as it is pushed.

    `interfere(node, order, serve)` decides each order's fate: it returns a reply, a reason for an
    error reply, or None for silence.
    """

    def __init__(self, node_configs, on_ray):
        self.run = SimpleNamespace(
            primary_task_type="flwr-simulation" if on_ray else "other", override_config={}
        )
        self.contexts, self.orders, self.received, self.mute = {}, [], [], set()
        self.restarts, self.heartbeat_interval = collections.Counter(), LONG_POLL_HEARTBEAT
        self.interfere = lambda node, order, serve: serve()
        self._replies, self._ids = {}, itertools.count(100)
        for config in node_configs:
            self.join(config)

    def join(self, node_config):
        node = next(self._ids)
        self.contexts[node] = Context(1, node, node_config, RecordDict(), {})
        return node

    def get_node_ids(self):
        return list(self.contexts)

    def get_nodes(self):
        return [
            SimpleNamespace(
                node_id=node,
                last_activated_at=str(self.restarts[node]),
                heartbeat_interval=self.heartbeat_interval,
                online_until=time.time() + 2 * self.heartbeat_interval,
            )
            for node in self.contexts
        ]

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(next(self._ids))
            reply = self._serve(message)
            if isinstance(reply, str):
                reply = Message(Error(0, reply), reply_to=message)
            if reply is not None:
                self.received.append(reply)
                self._replies[message.metadata.message_id] = reply
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, ids):
        return [self._replies.pop(each) for each in reversed(list(ids)) if each in self._replies]

    def send_and_receive(self, messages, timeout=None):
        return self.pull_messages(self.push_messages(list(messages)))

    def _serve(self, message):
        node = message.metadata.dst_node_id
        if node in self.mute:
            return None
        if message.metadata.message_type == "query":
            return app(message, self.contexts[node])
        shared = SharedExchange.named_in(message.content)
        order = (
            shared.read(RequestMessage) if shared else wire.unpack(RequestMessage, message.content)
        )
        if order.amendment:
            with contextlib.suppress(FedmooError):
                briefing = briefing_for(order, copy.deepcopy(self.contexts[node]))
                order = order.model_copy(update={"briefing": briefing, "amendment": b""})
        self.orders.append((node, order))
        return self.interfere(node, order, lambda: app(message, self.contexts[node]))


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only while the server waits, so that no test depends on the machine."""
    from fedmoo_app.flower import simulation_transport, site_directory, site_transport

    fake = SimpleNamespace(now=0.0, perf_counter=time.perf_counter, time=time.time)
    fake.monotonic = lambda: fake.now
    fake.sleep = lambda seconds: setattr(fake, "now", fake.now + seconds)
    for module in (handshake, channel, simulation_transport, site_transport, site_directory):
        monkeypatch.setattr(module, "time", fake)
    return fake


@pytest.fixture
def make_grid(monkeypatch, clock):
    # Flower sets these in a ServerApp's process; no Message can be built without them.
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)

    def make(nodes):
        # Real nodes are new processes in every run.
        monkeypatch.setattr("fedmoo_app.flower.simulation_node._hosts", {})
        if isinstance(nodes, int):
            configs = [{"partition-id": n, "num-partitions": nodes} for n in range(nodes)]
            return FakeGrid(configs, on_ray=True)
        return FakeGrid(nodes, on_ray=False)

    return make


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The run config of a very small simulation."""
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    rng = np.random.default_rng(0)
    y = np.arange(400) % 3
    np.savez(path, x_train=rng.normal(size=(400, 5)) + 2 * np.eye(5)[y], y_train=y)
    return {
        "dataset": str(path),
        "model": "mlp",
        "partition": "dirichlet:2",
        "num-partitions": 8,
        "n-ac": 6,
        "n-sc": 4,
        "num-server-rounds": 3,
        "eval-every": 2,
        "device": "cpu",
    }


@pytest.fixture
def on_grid():
    def run(grid, config, **arguments):
        lines = []
        strategy = FedMooStrategy(config, log=lines.append)
        result = strategy.start(grid, **arguments)
        return SimpleNamespace(summary=strategy.run_summary, result=result, log="\n".join(lines))

    return run
