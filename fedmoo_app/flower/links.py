"""What each node has been sent for the whole run, and what its connection costs."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from flwr.app import RecordDict

from fedmoo_app.base.traffic import LONG_POLL, SHORT_POLL, STOCK, Connection
from fedmoo_app.flower import wire
from fedmoo_app.flower.internals import LONG_POLL_VARIABLE, SHORT_POLL_HEARTBEAT, NodeLink
from fedmoo_app.flower.messages import Introduction
from fedmoo_app.server.meter import Meter

# Each file has two zip headers and a line with its hash, and all three have its name.
_FILE_BYTES = 150
# An introduction without a schema.
_SHORTEST_ANSWER = 600


class Links:
    """`app` is the folder of the run's bundle. Without one, the grid is not a SuperLink's, and its
    nodes are charged as if they had fedmoo's long poll.
    """

    def __init__(self, meter: Meter, nodes: Mapping[int, NodeLink], app: Path | None) -> None:
        self._meter, self._nodes = meter, nodes
        if app and not os.environ.get(LONG_POLL_VARIABLE):
            meter.link.connection = SHORT_POLL
        requests = meter.link.connection.app_requests
        self.app_bytes = padded(_bundle_bytes(app) + requests, 1000) if app else 0
        # By node: when it had connected as it was greeted, and the settings that it was sent.
        self._since: dict[int, str] = {}
        self.settings: dict[int, bytes] = {}

    def provide_for(self, nodes: Iterable[int]) -> None:
        """From now on, every exchange is priced at no less than these nodes' connections cost."""
        link = self._meter.link
        link.connection = max([link.connection, *map(self._connection, nodes)])

    def most_bytes(self, greeting: RecordDict, with_app: bool = True) -> int:
        """Of a greeting and its answer, whose schema is about as long as the run's."""
        meter = self._meter
        lengths = wire.content_bytes(greeting), _SHORTEST_ANSWER + meter.briefing_bytes
        return (
            with_app * self.app_bytes + sum(map(padded, lengths)) + meter.link.connection.envelope
        )

    def lacks_app(self, node: int) -> bool:
        """A node keeps the app until it restarts."""
        return self._since.get(node) != self._nodes[node].connected if self.app_bytes else False

    def note_greeted(self, node: int, settings: bytes) -> None:
        if self.lacks_app(node):
            self._meter.add("app", _unnamed(node), self.app_bytes)
            self._since[node] = self._nodes[node].connected
        self.settings[node] = settings

    def note_sent(self, node: int, greeting: RecordDict) -> None:
        half = self._meter.link.connection.envelope // 2
        self._meter.add("greetings", _unnamed(node), padded(wire.content_bytes(greeting)))
        self._meter.add("envelopes", _unnamed(node), half, half)

    def note_answer(self, node: int, content: RecordDict, answer: Introduction | str) -> None:
        """Only a node that has polled shows what kind of connection it has."""
        meter = self._meter
        meter.add("greetings", _unnamed(node), 0, padded(wire.content_bytes(content)))
        if (more := self._connection(node).envelope - meter.link.connection.envelope) > 0:
            meter.add("envelopes", _unnamed(node), more // 2, more // 2)
        if not isinstance(answer, str):
            meter.aliases[_unnamed(node)] = answer.site

    def _connection(self, node: int) -> Connection:
        link = self._nodes.get(node) if self.app_bytes else None
        if link is None or link.has_long_poll:
            return LONG_POLL
        return SHORT_POLL if link.heartbeat_interval == SHORT_POLL_HEARTBEAT else STOCK


def padded(nbytes: float, unit: int = 200) -> int:
    """So that another path or name seldom changes what is left of a budget, and so the weights."""
    return unit * math.ceil(nbytes / unit)


def _unnamed(node: int) -> str:
    # No site's name has a line break.
    return f"\n{node}"


def _bundle_bytes(app: Path) -> int:
    """Flower zips the files without compression. Python has added its caches since."""
    files = [each for each in app.rglob("*") if each.is_file() and each.suffix != ".pyc"]
    names = sum(len(each.relative_to(app).as_posix()) for each in files)
    return sum(each.stat().st_size + _FILE_BYTES for each in files) + 3 * names
