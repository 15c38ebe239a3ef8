"""A real SuperLink, grid and connection in this process, with requests that fail in set ways."""

import contextlib
import socket
import threading
import time
from collections import Counter
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import uvicorn
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.app.message import array
from flwr.common.constant import NOOP_FLWR_AID
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
)
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.primitives.asymmetric import generate_key_pairs
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid.http_grid import HttpGrid
from flwr.superlink.main import create_app

from fedmoo_app.flower import channel
from fedmoo_app.flower.internals import LONG_POLL_PATH, UPLOAD_CHUNK_BYTES, connection
from fedmoo_app.flower.internals.long_poll import Poll, Upload
from fedmoo_app.flower.internals.superlink import LongPolling
from fedmoo_app.flower.repeats import at_most_once

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def superlink():
    """One port serves the long poll, and the same paths under /stock lack it."""
    app = create_app()
    front = LongPolling(app)

    async def both(scope, receive, send):
        path = scope.get("path", "")
        own = scope | {"path": path.removeprefix("/stock")}
        await (app if path.startswith("/stock") else front)(own, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(both, lifespan="off", log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        state = app.state.linkstate_factory.state()
        yield SimpleNamespace(address=f"127.0.0.1:{listener.getsockname()[1]}", state=state)
        server.should_exit = True
        thread.join()


class Network(httpx.HTTPTransport):
    """`fault(name, request, response)` is asked before a request, and again with its response."""

    def __init__(self):
        super().__init__(verify=False)
        self.fault, self.requests = lambda *_: False, []

    def handle_request(self, request):
        name = request.url.path.rpartition("/")[2]
        self.requests.append((name, request))
        if self.fault(name, request, None):
            return httpx.Response(500)
        response = super().handle_request(request)
        response.read()
        if self.fault(name, request, response):
            raise httpx.ReadError("lost")
        return response


class Site:
    """Its reply is the request's content, and how often it has worked."""

    def __init__(self, address):
        self.network, self.worked, self.stopping = Network(), 0, threading.Event()
        self.before_work = lambda: None
        self.client = httpx.Client(base_url=f"http://{address}", transport=self.network)
        self.link = connection.Connection(self.client, None)
        self.context = Context(1, 1, {"data-path": "north.csv"}, RecordDict(), {})
        greeting = Message(RecordDict(), 1, "query")
        greeting.metadata.__dict__["_message_id"] = "greeting"
        at_most_once(greeting, self.context, lambda each, _: Message(RecordDict(), reply_to=each))

    def work(self, message, context):
        self.before_work()
        self.worked += 1
        message.content["own"]["worked"] = self.worked
        return Message(message.content, reply_to=message)

    def serve(self):
        while not self.stopping.is_set():
            if received := self.link.receive():
                self.answer(*received)

    def answer(self, envelope, tree):
        link, run = self.link, envelope.metadata.run_id
        message = pull_and_inflate_object_from_tree(
            tree, lambda name: link.pull_object(run, name), lambda name: link.confirm(run, name)
        )
        message.metadata.__dict__["_message_id"] = tree.object_id
        reply = at_most_once(message, self.context, self.work)
        reply.metadata.__dict__["_message_id"] = reply.object_id
        objects, tree = get_all_nested_objects(reply), get_object_tree(reply)
        names = [each.object_id for each in iterate_object_tree(tree)]
        link.send(Upload.of(reply, tree, {name: objects[name].deflate() for name in names}))


@pytest.fixture
def federation(superlink, monkeypatch):
    state = superlink.state
    run = state.create_run(
        "", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
    )
    (info,) = state.get_run_info(run_ids=[run])
    grid = HttpGrid(superlink.address, True, token=state.claim_task(info.primary_task_id))
    state.activate_task(info.primary_task_id)
    grid.set_run(info)
    for name, value in (("_task_id", info.primary_task_id), ("_run_id", run), ("_node_id", 1)):
        monkeypatch.setattr(TaskIdentity, name, value)
    # A site's messages change this for the whole process.
    monkeypatch.setattr(array, "FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", 5 * 2**20)
    monkeypatch.setattr(connection, "poll_pause", lambda _: 0.05)
    monkeypatch.setattr(connection, "_backoff", lambda _: 0.01)
    monkeypatch.setattr(connection, "_WAIT_IN_A_RUN", 1)
    monkeypatch.setattr(channel, "_MOST_PATIENCE", 3600.0)
    monkeypatch.setattr(channel, "_LEAST_PATIENCE", 3600.0)
    server = channel.Channel(grid)

    def start(has_long_poll):
        site = Site(superlink.address + "/stock" * (not has_long_poll))
        stack.enter_context(site.link.activated())
        threading.Thread(target=serve, args=[site], daemon=True).start()
        stack.callback(site.stopping.set)
        node = site.link.node.node_id
        until(lambda: server.online() and server.connections[node].has_long_poll == has_long_poll)
        return site

    def serve(site):
        # Its last poll fails once it has left.
        with contextlib.suppress(httpx.HTTPError):
            site.serve()

    def exchange(site, content=None, **options):
        content = RecordDict({"own": ConfigRecord({"text": "x" * 1000}), **(content or {})})
        message = channel.addressed(content, site.link.node.node_id, "train", 60)
        server.send([message])
        return until(lambda: server.collect([message], **options))[message.metadata.message_id]

    with contextlib.ExitStack() as stack:
        stack.callback(grid.close)
        yield SimpleNamespace(start=start, exchange=exchange, server=server, grid=grid)


def until(found):
    deadline = time.monotonic() + 120
    while not (value := found()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def once(wanted, is_lost):
    """The first request that is `wanted` loses its response, or is else answered with 500."""
    hits = []

    def fault(name, request, response):
        if hits or bool(response) != is_lost or not wanted(name, request, response):
            return False
        hits.append(name)
        return True

    fault.hits = hits
    return fault


def brings_a_message(name, request, response):
    return name in ("next", "pull-messages") and response.is_success and response.content


def has_a_reply(name, request, response):
    return name == "next" and Poll.decoded(request.content).upload


def named(wanted):
    return lambda name, *_: name == wanted


def repeats(server):
    return sum(charge.part == "repeats" for charge in server.meter.taken())


def test_an_exchange_takes_one_request(federation):
    site = federation.start(has_long_poll=True)
    site.network.requests.clear()
    assert [federation.exchange(site).content["own"]["worked"] for _ in range(3)] == [1, 2, 3]
    assert {name for name, _ in site.network.requests} == {"next"}
    carriers = [each for name, each in site.network.requests if has_a_reply(name, each, None)]
    assert len(carriers) == 3 and all(1000 < len(each.content) < 1500 for each in carriers)
    assert not repeats(federation.server)


@pytest.mark.parametrize("has_long_poll", [True, False])
def test_a_lost_message_is_sent_again_and_paid_for(federation, monkeypatch, has_long_poll):
    site = federation.start(has_long_poll)
    site.network.fault = once(brings_a_message, is_lost=True)
    monkeypatch.setattr(channel, "_LEAST_PATIENCE", 0.1)
    assert federation.exchange(site).content["own"]["worked"] == 1
    assert site.network.fault.hits and site.worked == 1
    # Without the long poll, it also pays for a probe.
    assert repeats(federation.server) == 1 if has_long_poll else repeats(federation.server) > 1


@pytest.mark.parametrize("is_needed", [True, False])
def test_it_fails_at_once_if_it_is_not_needed_or_cannot_be_paid_for(federation, is_needed):
    site = federation.start(has_long_poll=True)
    site.network.fault = once(brings_a_message, is_lost=True)
    if is_needed:
        federation.server.meter.spare = 100
    assert federation.exchange(site, is_needed=is_needed).error.reason == channel.LOST
    assert site.worked == 0 and not repeats(federation.server)


@pytest.mark.parametrize(
    ("request_name", "is_lost"),
    [
        *[("next", False), ("confirm-message-received", False)],
        *[(name, True) for name in ("next", "pull-object", "push-messages", "push-object")],
    ],
)
def test_any_other_request_is_repeated_by_the_site_alone(federation, request_name, is_lost):
    site, has_arrays = federation.start(has_long_poll=True), request_name != "next"
    fault = once(named(request_name) if has_arrays else has_a_reply, is_lost)

    def slowly(name, request, response):
        is_hit = fault(name, request, response)
        # Time for the ServerApp to take the reply's envelope, which the SuperLink then forgets.
        time.sleep(0.2 * (is_hit and name == "push-messages"))
        return is_hit

    site.network.fault = slowly
    arrays = {"arrays": ArrayRecord([np.arange(9)])} if has_arrays else {}
    assert federation.exchange(site, arrays).content["own"]["worked"] == 1
    until(lambda: fault.hits)
    assert federation.exchange(site).content["own"]["worked"] == 2
    assert not repeats(federation.server)


def test_a_reply_that_the_server_lost_is_sent_again_without_new_work(federation, monkeypatch):
    site, pull, lost = federation.start(has_long_poll=True), federation.grid.pull_messages, []

    def losing(ids):
        replies = pull(ids)
        if replies and not lost:
            lost.extend(replies)
            return []
        return replies

    monkeypatch.setattr(federation.grid, "pull_messages", losing)
    assert federation.exchange(site).content["own"] == lost[0].content["own"]
    assert site.worked == 1 and repeats(federation.server) == 1


@pytest.mark.parametrize("has_long_poll", [True, False])
def test_a_slow_site_gets_at_most_one_probe_and_no_repeat(federation, monkeypatch, has_long_poll):
    site, push, sent = federation.start(has_long_poll), federation.grid.push_messages, Counter()
    monkeypatch.setattr(channel, "_LEAST_PATIENCE", 0.0)
    monkeypatch.setattr(
        federation.grid,
        "push_messages",
        lambda messages: sent.update(each.metadata.group_id for each in messages) or push(messages),
    )
    site.before_work = lambda: time.sleep(0.5)
    assert federation.exchange(site).content["own"]["worked"] == 1
    assert sent == Counter({"": 1, "probe": int(not has_long_poll)})


def test_a_large_update_is_uploaded_in_chunks_that_a_slow_uplink_can_finish(federation):
    site, values = federation.start(has_long_poll=True), np.arange(200_000, dtype=np.float64)
    reply = federation.exchange(site, {"arrays": ArrayRecord([values])})
    assert (reply.content["arrays"].to_numpy_ndarrays()[0] == values).all()
    pushes = [each for name, each in site.network.requests if name == "push-object"]
    largest = max(pushes, key=lambda each: len(each.content))
    assert UPLOAD_CHUNK_BYTES < len(largest.content) < UPLOAD_CHUNK_BYTES + 1000
    # Two at a time at 100 kbit/s, within the SuperLink's limit and the request's own.
    assert 2 * len(largest.content) / 12_500 < min(180, largest.extensions["timeout"]["read"])


def test_heartbeats_go_on_after_an_error(federation):
    site = federation.start(has_long_poll=True)
    site.network.fault = once(named("send-node-heartbeat"), is_lost=False)

    def until_two_heartbeats():
        site.link._beat_due = 0
        until(lambda: [name for name, _ in site.network.requests].count("send-node-heartbeat") > 1)

    site.before_work = until_two_heartbeats
    assert federation.exchange(site).has_content() and site.network.fault.hits


def test_a_long_poll_needs_the_nodes_own_signature_and_a_sound_body(federation, superlink):
    site, url = federation.start(has_long_poll=True), f"http://{superlink.address}{LONG_POLL_PATH}"
    body = Poll(site.link.node.node_id, 1, "").encoded()
    for headers in ({}, connection.signature(generate_key_pairs())):
        assert site.client.post(url, content=body, headers=headers).status_code == 401
    for bad in (b"", b"text", body[:-3], Poll(-1, 1, "").encoded()):
        assert site.client.post(url, content=bad).status_code == 400
    assert federation.exchange(site).has_content()


def test_asking_whether_a_key_is_registered_changes_nothing(federation, superlink):
    site = federation.start(has_long_poll=True)
    before = federation.server.online()
    for (key, _), status in ((site.link._keys, 400), (generate_key_pairs(), 412)):
        path, body, headers = connection.registration_request(key)
        headers["content-type"] = "application/protobuf"
        assert site.client.post(path, content=body, headers=headers).status_code == status
    assert federation.server.online() == before


def test_without_the_long_poll_an_idle_site_polls_ever_less_often():
    idle, polls = 0.0, []
    while idle < 86_400:
        polls.append(idle := idle + connection.poll_pause(idle))
    assert polls[:4] == [1, 3, 6, 9] and len(polls) < 2000
