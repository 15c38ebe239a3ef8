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

# The pause between two polls is this share of the wait so far, within these seconds.
_PAUSE_PER_WAIT, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 0.01, 3.0
# It is also this many times as long as a poll, so that polls take little of the SuperLink's time.
_PAUSE_PER_POLL = 20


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

    def __exit__(self, kind: object, *_: object) -> None:
        self._log_traffic()
        # A legacy server takes an exception for one node's failure, and goes on.
        if self._exchanges.failure and kind is None:
            raise self._exchanges.failure

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        exchanges = self._opened(messages)
        waiting = [each for each in exchanges if not each.reply]
        # Another kind of grid may do more in this method than to push and pull.
        is_flowers = getattr(self._grid.send_and_receive, "__module__", "").startswith("flwr.")
        try:
            (self._poll if is_flowers and waiting[1:] else self._delegate)(waiting, timeout)
        finally:
            with self._lock:
                for each in exchanges:
                    self._exchanges.give_up(each)
        return [each.reply for each in exchanges if each.reply]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        exchanges = self._opened(messages)
        sent, pushed = [each for each in exchanges if not each.reply], {}
        accepted = self._push(sent)
        for each in exchanges:
            if each.reply:
                name = f"unsent-{uuid.uuid4()}"
                pushed[name] = self._exchanges.renamed(each, name)
            elif each.wire_id in accepted:
                pushed[each.wire_id] = each
        with self._lock:
            # An exchange holds its exact model, so one that can get no reply must not stay.
            for name, each in list(self._pushed.items()):
                if time.time() > each.expiry:
                    self._exchanges.give_up(self._pushed.pop(name), may_be_pulled=True)
            self._pushed |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        with self._lock:
            asked = {name: self._pushed.get(name) for name in message_ids}
        known = {name: each for name, each in asked.items() if each}
        by_id = {each.wire_id: each for each in known.values() if not each.reply}
        others = [name for name in asked if name not in known]
        replies = list(self._grid.pull_messages([*by_id, *others])) if by_id or others else []
        self._push(self._received(replies, by_id))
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
            # Replies that came too late are counted, which frees the rest of their reservations.
            if overdue := self._exchanges.overdue_ids():
                for reply in self._grid.pull_messages(overdue):
                    self._exchanges.unexpected(reply)
            return self._exchanges.open(listed)

    def _delegate(self, waiting: list[Exchange], timeout: float | None) -> None:
        deadline = time.monotonic() + (timeout or 0.0)
        # A node that lacks its reference is sent the whole model, in a second pass.
        while waiting:
            wire = [each.take_message() for each in waiting]
            replies = list(self._grid.send_and_receive(wire, timeout=timeout))
            waiting = self._received(replies, {each.wire_id: each for each in waiting})
            if timeout is not None and (timeout := deadline - time.monotonic()) <= 0:
                break

    def _poll(self, unsent: list[Exchange], timeout: float | None) -> None:
        """Decode each reply as it comes, while other nodes still train."""
        accepted = self._push(unsent)
        awaited = {each.wire_id: each for each in unsent if each.wire_id in accepted}
        # As in Flower's grids, the time runs from the end of the push.
        start = time.monotonic()
        while awaited:
            waited = time.monotonic() - start
            replies = list(self._grid.pull_messages(list(awaited)))
            again = self._received(replies, awaited)
            # The last poll begins after the timeout, so that slow decoding loses no timely reply.
            if timeout is not None and waited >= timeout:
                return
            for reply in replies:
                awaited.pop(reply.metadata.reply_to_message_id, None)
            accepted = self._push(again)
            awaited |= {each.wire_id: each for each in again if each.wire_id in accepted}
            if not replies:
                polled = time.monotonic() - start - waited
                pause = max(_PAUSE_PER_WAIT * waited, _PAUSE_PER_POLL * polled, _SHORTEST_PAUSE)
                time.sleep(min(pause, _LONGEST_PAUSE))

    def _push(self, exchanges: list[Exchange]) -> set[str]:
        """Return the ids of the messages that the grid accepted."""
        wire = [each.take_message() for each in exchanges]
        try:
            accepted = set(self._grid.push_messages(wire)) if wire else set()
        except BaseException:
            with self._lock:
                for each in exchanges:
                    self._exchanges.give_up(each)
            raise
        with self._lock:
            for each in exchanges:
                if each.wire_id not in accepted:
                    self._exchanges.withdraw(each)
        return accepted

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
