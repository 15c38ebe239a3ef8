"""Messages out and replies in, matched by message id and polled at a pace that suits the grid."""

import time
from collections.abc import Callable, Collection, Iterable

from flwr.app import DEFAULT_TTL, Message, RecordDict
from flwr.serverapp import Grid

from fedmoo_app.flower import wire
from fedmoo_app.flower.foreign_privacy import explained

# The Ray engine's grid is a dictionary in this process; a SuperLink's is a web service.
_RAY_PAUSE, _SUPERLINK_PAUSE = 0.003, 0.5
_LONGEST_REASON = 600
# Flower's code for the reply that a SuperLink makes for a node that has died.
_NODE_UNAVAILABLE = 5
OFFLINE = "it is offline"


class Channel:
    def __init__(self, grid: Grid, should_stop: Callable[[], bool] = lambda: False) -> None:
        self._grid, self._should_stop = grid, should_stop
        self.on_ray = grid.run.primary_task_type == "flwr-simulation"
        # The keys that `--run-config` named.
        self.overridden = set(getattr(grid.run, "override_config", ()))

    def online(self) -> dict[int, str]:
        """When each node last connected. With a key, a node keeps its id across restarts."""
        if self.on_ray:
            return dict.fromkeys(sorted(self._grid.get_node_ids()), "")
        nodes = sorted(self._grid.get_nodes(), key=lambda node: node.node_id)
        return {node.node_id: node.last_activated_at for node in nodes}

    def send(self, messages: Collection[Message]) -> None:
        """Flower writes each message's id into it; `collect` finds the replies by those."""
        if messages:
            self._grid.push_messages(list(messages))

    def collect(self, sent: Iterable[Message]) -> dict[str, Message]:
        """The replies that have arrived, each handed out once."""
        ids = [message.metadata.message_id for message in sent]
        return by_request(self._grid.pull_messages(ids)) if ids else {}

    def pause(self) -> None:
        if self._should_stop():
            raise KeyboardInterrupt
        time.sleep(_RAY_PAUSE if self.on_ray else _SUPERLINK_PAUSE)


def addressed(content: RecordDict, node: int, message_type: str, timeout: float) -> Message:
    return Message(content, node, message_type, ttl=max(DEFAULT_TTL, timeout))


def by_request(replies: Iterable[Message]) -> dict[str, Message]:
    # Not by sender: the SuperLink answers in its own name for a node that has died.
    return {reply.metadata.reply_to_message_id: reply for reply in replies}


def opened(kind: type[wire.Kind], reply: Message) -> wire.Kind | str:
    """The content of a reply, or the reason that there is none."""
    if reply.has_error():
        if reply.error.code == _NODE_UNAVAILABLE:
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
