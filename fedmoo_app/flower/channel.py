"""Messages out and replies in, matched by message id and polled at a pace that suits the grid."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, wait
from typing import TypeVar

import httpx
from flwr.app import DEFAULT_TTL, Message, RecordDict
from flwr.serverapp import Grid

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower import wire
from fedmoo_app.flower.internals import NODE_UNAVAILABLE, explained, is_simulation, run_overrides

# The Ray engine's grid is a dictionary in this process; a SuperLink's is a web service.
_RAY_PAUSE, _LEAST_PAUSE, _PAUSE_A_MESSAGE, _LONGEST_PAUSE = 0.003, 0.1, 0.04, 2.0
# A pull that takes longer goes on beside the run.
_PULL_SECONDS = 0.5
_MOST_TRIES = 10
_LONGEST_REASON = 600
OFFLINE = "it is offline"

_Answer = TypeVar("_Answer")


class Channel:
    def __init__(self, grid: Grid, should_stop: Callable[[], bool] = lambda: False) -> None:
        self._grid, self._should_stop = grid, should_stop
        self.on_ray = is_simulation(grid)
        self._pulls: dict[str, Future[dict[str, Message]]] = {}
        self.overrides = run_overrides(grid)

    def online(self) -> dict[int, str]:
        """When each node last connected. With a key, a node keeps its id across restarts."""
        if self.on_ray:
            return dict.fromkeys(sorted(self._grid.get_node_ids()), "")
        nodes = sorted(_retried(self._grid.get_nodes), key=lambda node: node.node_id)
        return {node.node_id: node.last_activated_at for node in nodes}

    def send(self, messages: Collection[Message]) -> None:
        """Flower writes each message's id into it; `collect` finds the replies by those."""
        if messages:
            _retried(lambda: self._grid.push_messages(list(messages)))

    def collect(self, sent: Iterable[Message]) -> dict[str, Message]:
        """The replies that have arrived, each handed out once."""
        ids = [message.metadata.message_id for message in sent]
        if self.on_ray:
            return by_request(self._grid.pull_messages(ids)) if ids else {}
        replies: dict[str, Message] = {}
        for each in ids:
            if each not in self._pulls:
                self._pulls[each] = self._pulling(each)
                # In turn, since every pull locks the SuperLink's database.
                wait([self._pulls[each]], _PULL_SECONDS)
            if self._pulls[each].done():
                replies |= self._pulls.pop(each).result()
        return replies

    def pause(self, awaited: int = 0) -> None:
        if self._should_stop():
            raise KeyboardInterrupt
        seconds = min(max(_LEAST_PAUSE, _PAUSE_A_MESSAGE * awaited), _LONGEST_PAUSE)
        time.sleep(_RAY_PAUSE if self.on_ray else seconds)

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
