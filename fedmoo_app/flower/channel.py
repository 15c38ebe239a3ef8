"""Messages out and replies in, matched by message id and polled at a pace that suits the grid."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

import httpx
from flwr.app import DEFAULT_TTL, Error, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower import wire
from fedmoo_app.flower.internals import (
    MESSAGE_UNAVAILABLE,
    NODE_UNAVAILABLE,
    NodeLink,
    app_folder,
    explained,
    is_simulation,
    run_overrides,
)
from fedmoo_app.flower.internals.ray_engine import ActorPool, RayEngine
from fedmoo_app.flower.links import Links
from fedmoo_app.flower.repeats import PROBE, REPEAT
from fedmoo_app.server.meter import Meter

# The Ray engine's grid is a dictionary in this process; a SuperLink's is a web service.
_RAY_PAUSE, _LEAST_PAUSE, _PAUSE_A_MESSAGE, _LONGEST_PAUSE = 0.003, 0.1, 0.04, 2.0
# Where a reply wakes the server, it looks only this often for a request to stop.
_RAY_WAIT = 0.05
# A pull that takes longer goes on beside the run.
_PULL_SECONDS = 0.5
_MOST_TRIES = 10
_LONGEST_REASON = 600
_MOST_REPEATS = 5
# A node is probed after twice its usual time, within these bounds.
_LEAST_PATIENCE, _MOST_PATIENCE, _PROBE_SECONDS = 10.0, 60.0, 20.0
OFFLINE, LOST = "it is offline", "a message was lost, and could not be sent again"

_Answer = TypeVar("_Answer")


@dataclass
class _Delivery:
    """A message on its way. `id` is that of its latest copy."""

    id: str
    # When its node had connected.
    connected: str
    sent_at: float
    repeats: int = 0
    # The probe that is on its way, and how many have been sent since the latest copy.
    probe: str = ""
    probes: int = 0
    # The node has answered a probe, and a pull for the reply has begun since.
    is_node_free: bool = False
    is_last_pull: bool = False


class Channel:
    """A message that is lost on its way to a SuperNode or back is sent again.

    With the long poll, the SuperLink reports the loss. Otherwise a late node is sent a probe. A
    node takes its messages in order, so an answer to the probe alone shows a loss. A probe expires
    on the SuperLink while its node is busy, so a slow site receives only the last.
    """

    def __init__(self, grid: Grid, should_stop: Callable[[], bool] = lambda: False) -> None:
        self._grid, self._should_stop = grid, should_stop
        self.on_ray = is_simulation(grid)
        self._engine = RayEngine.behind(grid) if self.on_ray else None
        self._pulls: dict[str, Future[dict[str, Message]]] = {}
        self.overrides = run_overrides(grid)
        self.meter = Meter()
        # By node: its site's name once that is known, and its link as last listed.
        self.names: dict[int, str] = {}
        self.connections: dict[int, NodeLink] = {}
        self.links = Links(self.meter, self.connections, None if self.on_ray else app_folder(grid))
        self._deliveries = WeakKeyDictionary[Message, _Delivery]()
        self._usual_seconds: dict[tuple[int, str], float] = {}

    def online(self) -> dict[int, str]:
        """When each node last connected. With a key, a node keeps its id across restarts."""
        if self.on_ray:
            return dict.fromkeys(sorted(self._grid.get_node_ids()), "")
        links = {node.node_id: NodeLink.of(node) for node in _retried(self._grid.get_nodes)}
        self.connections |= links
        return {node: links[node].connected for node in sorted(links)}

    def actor_pool(self, timeout: float) -> ActorPool | None:
        """Wait for Ray to start, and return None if its actors cannot be seen from here."""
        deadline = time.monotonic() + timeout
        while self._engine and self._engine.is_starting():
            if time.monotonic() >= deadline:
                raise FedmooError(f"Gave up waiting for Ray after {timeout:g} s (wait-timeout).")
            self.pause()
        return self._engine.pool() if self._engine else None

    def send(self, messages: Collection[Message]) -> None:
        """Flower writes each message's id into it; `collect` finds the replies by those."""
        if self._engine:
            self._engine.push(messages)
        elif messages:
            _retried(lambda: self._grid.push_messages(list(messages)))
        for each in () if self.on_ray else messages:
            link = self.connections.get(each.metadata.dst_node_id)
            connected = link.connected if link else ""
            self._deliveries[each] = _Delivery(
                each.metadata.message_id, connected, time.monotonic()
            )

    def collect(self, sent: Iterable[Message], is_needed: bool = True) -> dict[str, Message]:
        """The replies that have arrived, each handed out once, by the ids of the messages.

        A lost message gets an error for a reply if it is not needed, or cannot be sent again.
        """
        if self._engine and not self._engine.has_replies():
            return {}
        if self.on_ray:
            ids = [message.metadata.message_id for message in sent]
            return by_request(self._grid.pull_messages(ids)) if ids else {}
        replies = {each.metadata.message_id: self._reply_to(each, is_needed) for each in sent}
        return {name: reply for name, reply in replies.items() if reply}

    def pause(self, awaited: int = 0, is_brief: bool = False) -> None:
        """A pause `is_brief` for a caller that also looks for replies in shared memory."""
        if self._should_stop():
            raise KeyboardInterrupt
        if self._engine:
            self._engine.wait(_RAY_PAUSE if is_brief else _RAY_WAIT)
            return
        seconds = min(max(_LEAST_PAUSE, _PAUSE_A_MESSAGE * awaited), _LONGEST_PAUSE)
        time.sleep(_RAY_PAUSE if self.on_ray else seconds)

    def _reply_to(self, message: Message, is_needed: bool) -> Message | None:
        delivery = self._deliveries[message]
        delivery.is_last_pull |= delivery.is_node_free and delivery.id not in self._pulls
        reply = self._pulled(delivery.id)
        if reply and _error_code(reply) != MESSAGE_UNAVAILABLE:
            self._usual_seconds[_kind(message)] = time.monotonic() - delivery.sent_at
            return reply
        if reply or (delivery.is_last_pull and delivery.id not in self._pulls):
            if not (is_needed and self._repeat(message, delivery)):
                return Message(Error(MESSAGE_UNAVAILABLE, LOST), reply_to=message)
        elif not delivery.is_node_free:
            self._probe(message, delivery)
        return None

    def _repeat(self, message: Message, delivery: _Delivery) -> bool:
        """A node that has restarted no longer knows what it has done, and so gets no repeat."""
        about, node = message.metadata, message.metadata.dst_node_id
        if delivery.repeats >= _MOST_REPEATS or self.online().get(node) != delivery.connected:
            return False
        group = REPEAT + about.message_id
        copy = Message(message.content, node, about.message_type, ttl=about.ttl, group_id=group)
        if not self._pay_for(copy):
            return False
        _retried(lambda: self._grid.push_messages([copy]))
        self._deliveries[message] = _Delivery(
            copy.metadata.message_id, delivery.connected, time.monotonic(), delivery.repeats + 1
        )
        return True

    def _probe(self, message: Message, delivery: _Delivery) -> None:
        node = message.metadata.dst_node_id
        if delivery.probe:
            if answer := self._pulled(delivery.probe):
                delivery.probe = ""
                delivery.is_node_free = answer.has_content()
            return
        usual = self._usual_seconds.get(_kind(message), _LEAST_PATIENCE)
        patience = min(max(2 * usual, _LEAST_PATIENCE), _MOST_PATIENCE)
        link = self.connections.get(node)
        if not link or link.has_long_poll or time.monotonic() < delivery.sent_at + patience:
            return
        life = min(_PROBE_SECONDS * (delivery.probes + 1), _MOST_PATIENCE)
        probe = Message(RecordDict(), node, MessageType.QUERY, ttl=life, group_id=PROBE)
        # A later probe takes the place of one that has expired.
        if delivery.probes or self._pay_for(probe):
            _retried(lambda: self._grid.push_messages([probe]))
            delivery.probe, delivery.probes = probe.metadata.message_id, delivery.probes + 1

    def _pay_for(self, message: Message) -> bool:
        about, meter = message.metadata, self.meter
        reply_bytes = 0 if about.message_type == MessageType.QUERY else meter.reply_bytes
        down, up = wire.content_bytes(message.content), reply_bytes + meter.link.connection.envelope
        return meter.repeat(self.names.get(about.dst_node_id, ""), down, up)

    def _pulled(self, message_id: str) -> Message | None:
        if message_id not in self._pulls:
            self._pulls[message_id] = self._pulling(message_id)
            # In turn, since every pull locks the SuperLink's database.
            wait([self._pulls[message_id]], _PULL_SECONDS)
        if self._pulls[message_id].done():
            return self._pulls.pop(message_id).result().get(message_id)
        return None

    def _pulling(self, message_id: str) -> Future[dict[str, Message]]:
        """Flower blocks for minutes on a reply whose sender died halfway through it, and holds
        back all others of that call. Such a thread must not keep the process alive either.
        """
        future: Future[dict[str, Message]] = Future()

        def pull() -> None:
            try:
                replies = _retried(lambda: self._grid.pull_messages([message_id]))
                future.set_result(by_request(replies))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=pull, daemon=True).start()
        return future


def _kind(message: Message) -> tuple[int, str]:
    return message.metadata.dst_node_id, message.metadata.message_type


def _error_code(reply: Message) -> int | None:
    return reply.error.code if reply.has_error() else None


def _retried(call: Callable[[], _Answer]) -> _Answer:
    """Flower repeats no call that a loaded SuperLink has answered with an error of its own."""
    for _ in range(_MOST_TRIES):
        try:
            return call()
        except httpx.HTTPStatusError as error:
            if not error.response.is_server_error:
                raise
            status = error.response.status_code
            time.sleep(1)
    raise FedmooError(
        f"The SuperLink answered with status {status} {_MOST_TRIES} times in a row; see its log."
    )


def addressed(content: RecordDict, node: int, message_type: str, timeout: float) -> Message:
    return Message(content, node, message_type, ttl=max(DEFAULT_TTL, timeout))


def by_request(replies: Iterable[Message]) -> dict[str, Message]:
    # Not by sender: the SuperLink answers in its own name for a node that has died.
    return {reply.metadata.reply_to_message_id: reply for reply in replies}


def opened(kind: type[wire.Kind], reply: Message) -> wire.Kind | str:
    """The content of a reply, or the reason that there is none."""
    if reply.has_error():
        if reply.error.code == NODE_UNAVAILABLE:
            return OFFLINE
        return one_line(explained(reply.error.reason or f"Flower error {reply.error.code}"))
    try:
        return wire.unpack(kind, reply.content)
    except wire.MalformedError as error:
        return one_line(str(error))


def one_line(text: str) -> str:
    """A node's words, made fit for the log. A traceback names its cause at the end."""
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    half = _LONGEST_REASON // 2
    return line if len(line) <= _LONGEST_REASON else f"{line[:half]} ... {line[-half:]}"
