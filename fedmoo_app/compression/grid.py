"""The server's side, as a grid that wraps Flower's."""

import logging
import threading
import time
import uuid
import weakref
from collections.abc import Collection, Iterable
from typing import Any, Self

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.codecs.arrays.pair import patterns
from fedmoo_app.compression import budget
from fedmoo_app.compression.budget import Budget, GridTraffic
from fedmoo_app.compression.exchanges import LOGGER, Exchange, Exchanges


class CompressedGrid(Grid):
    """A grid whose models travel as lattice deltas, to nodes that have `compression_mod`.

    With `budget_mb`, the records of all messages and replies take at most that many megabytes, and
    with `num_rounds` too, the steps are chosen so that the budget lasts that many rounds. Arrays
    and records whose names match a pattern in `exact` are never rounded.

    `traffic` counts the bytes. They are logged when the grid is dropped, or its `with` block ends.
    """

    def __init__(
        self,
        grid: Grid,
        budget_mb: float | None = None,
        num_rounds: int | None = None,
        *,
        exact: Collection[str] = (),
    ) -> None:
        if isinstance(grid, CompressedGrid) or not hasattr(grid, "send_and_receive"):
            raise FedmooError("CompressedGrid takes the Grid that Flower passes to main, once.")
        budget.check(budget_mb, num_rounds)
        self._grid, self.traffic = grid, GridTraffic()
        limit = None if budget_mb is None else Budget(self.traffic, budget_mb, num_rounds)
        self._exchanges = Exchanges(self.traffic, limit, patterns(exact), grid.get_node_ids)
        # Messages that await `pull_messages`, by the id that the caller has.
        self._pushed: dict[str, Exchange] = {}
        # Legacy strategies send from many threads.
        self._lock = threading.RLock()
        self._log_traffic = weakref.finalize(self, _log_traffic, self.traffic)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._log_traffic()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        deadline = time.monotonic() + (timeout or 0.0)
        exchanges = self._opened(messages)
        try:
            # A node that lacks its reference is sent the whole model, in a second pass.
            waiting = [each for each in exchanges if not each.reply]
            while waiting:
                wire = [each.take_message() for each in waiting]
                replies = list(self._grid.send_and_receive(wire, timeout=timeout))
                by_id = {each.wire_id: each for each in waiting}
                waiting = self._received(replies, by_id)
                if timeout is not None and (timeout := deadline - time.monotonic()) <= 0:
                    break
        finally:
            with self._lock:
                for each in exchanges:
                    self._exchanges.release(each)
        return [each.reply for each in exchanges if each.reply]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        exchanges = self._opened(messages)
        if exchanges and exchanges[0].reply:
            ids = [f"unsent-{uuid.uuid4()}" for _ in exchanges]
            pushed = {
                name: self._exchanges.renamed(each, name)
                for name, each in zip(ids, exchanges, strict=True)
            }
        else:
            ids = list(self._grid.push_messages([each.take_message() for each in exchanges]))
            pushed = {each.wire_id: each for each in exchanges}
        with self._lock:
            self._pushed |= pushed
            # An exchange holds its exact model, so one that can get no reply must not stay.
            for name, each in list(self._pushed.items()):
                if each.has_expired or (name in pushed and name not in ids):
                    self._exchanges.release(self._pushed.pop(name))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        with self._lock:
            asked = {name: self._pushed.get(name) for name in message_ids}
        known = {name: each for name, each in asked.items() if each}
        by_id = {each.wire_id: each for each in known.values() if not each.reply}
        others = [name for name in asked if name not in known]
        replies = list(self._grid.pull_messages([*by_id, *others])) if by_id or others else []
        if again := self._received(replies, by_id):
            self._grid.push_messages([each.take_message() for each in again])
        with self._lock:
            for name, each in known.items():
                if each.reply:
                    self._pushed.pop(name, None)
        return [each.reply for each in known.values() if each.reply] + [
            self._exchanges.unexpected(reply)
            for reply in replies
            if reply.metadata.reply_to_message_id not in by_id
        ]

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self._grid.get_nodes()

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return self._grid.create_message(content, message_type, dst_node_id, group_id, ttl)

    def set_run(self, run: Any) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Any:
        return self._grid.run

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._grid, name)

    def _opened(self, messages: Iterable[Message]) -> list[Exchange]:
        listed = list(messages)
        with self._lock:
            return self._exchanges.open(listed)

    def _received(self, replies: list[Message], by_id: dict[str, Exchange]) -> list[Exchange]:
        """Decode the replies, and return the exchanges whose message must be sent again."""
        again = []
        with self._lock:
            for reply in replies:
                if exchange := by_id.get(reply.metadata.reply_to_message_id):
                    self._exchanges.receive(exchange, reply)
                    again += [] if exchange.reply else [exchange]
        return again


def _log_traffic(traffic: GridTraffic) -> None:
    if traffic.plain_bytes:
        LOGGER.log(logging.INFO, "fedmoo sent %s.", traffic)
