"""Real sites: one message each a round, routed by name as their nodes come and go."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping

import httpx
from flwr.app import Message

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import Log
from fedmoo_app.base.text import listed
from fedmoo_app.client.site.data_watch import CHANGED
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.flower import wire
from fedmoo_app.flower.channel import Channel
from fedmoo_app.flower.handshake import Attendance, WaitSettings, notify
from fedmoo_app.flower.messages import Greeting, NodeSettings
from fedmoo_app.flower.repeats import RESTARTED
from fedmoo_app.flower.site_directory import SiteDirectory
from fedmoo_app.flower.transport import Dispatch, MessageTransport, failed
from fedmoo_app.protocol.exchange import (
    LATE,
    ROUND_TRIP_SECONDS,
    Closing,
    Reply,
    Request,
    Work,
    is_quorum,
)
from fedmoo_app.records.run_folder import SiteState
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.server.stops import MOST_SKIPS_IN_A_ROW

# A site that does not hear of the run's end only keeps its state.
_FAREWELL_SECONDS = 30.0


class SiteTransport(MessageTransport):
    def __init__(
        self,
        channel: Channel,
        for_nodes: NodeSettings,
        settings: WaitSettings,
        federation: Federation,
        log: Log,
        attendance: Attendance,
    ) -> None:
        super().__init__(channel, for_nodes, settings.round_timeout, federation, log)
        self._settings = settings
        self.directory = SiteDirectory(
            channel, for_nodes, settings, attendance, federation.schema, log
        )
        # By client: what it was sent for a round that has closed, and when to give it up.
        self._overdue: dict[int, tuple[Dispatch, float]] = {}
        self._waits_in_vain = 0
        # The clients that have been sent a closing request.
        self._closed: set[int] = set()
        # The clients whose replies the current exchange waits for.
        self._working: set[int] = set()
        # By round: when its training requests left, and each site's seconds until its reply.
        self._trained_from: dict[int, float] = {}
        self._seconds = defaultdict[int, dict[str, float]](dict)
        self._replied_at: dict[str, float] = {}
        self._nodes_by_name = dict(self.directory.nodes)
        self.site_states: Mapping[str, SiteState] = {}
        self._note_states()

    @property
    def sites(self) -> list[SiteCard]:
        return list(self.directory.cards.values())

    def training_seconds(self, server_round: int) -> dict[str, float]:
        self._trained_from.pop(server_round, None)
        return dict(sorted(self._seconds.pop(server_round, {}).items()))

    def welcome(self, card: SiteCard, federation: Federation) -> None:
        self.directory.admit(card.name)
        self._brief(federation)

    def finish(self, state_tags: Mapping[int, str]) -> None:
        """Tell the sites that keep a state and had no closing request. This cannot fail the run."""
        names = tuple(self._roster.addresses)
        greeting = Greeting(code=self._briefing.code, settings=self._for_nodes, finished_by=names)
        greetings = {
            node: greeting.model_copy(update={"finished_state": tag})
            for client, tag in state_tags.items()
            if client not in self._closed
            and (node := self.directory.nodes.get(names[client])) is not None
        }
        with contextlib.suppress(FedmooError, OSError, httpx.HTTPError):
            notify(self._channel, greetings, min(_FAREWELL_SECONDS, self._round_timeout))

    def away(self, pool: set[int], or_busy: bool) -> set[int]:
        """While too few are there, all count as away for a round, so that no few train alone."""
        # Each that is still busy with a closed round answers or is lost within `round-timeout`.
        while or_busy and pool & self._overdue.keys() and not self._has_quorum(pool, is_free=True):
            self._channel.pause()
        if not self._await_quorum(pool) and or_busy:
            self._waits_in_vain += 1
            if self._waits_in_vain >= MOST_SKIPS_IN_A_ROW:
                names = sorted(self._roster.addresses[each] for each in self._missing(pool, False))
                raise FedmooError(
                    f"{MOST_SKIPS_IN_A_ROW} rounds in a row had too few sites for quorum="
                    f"{self._settings.quorum:g}. Away: {listed(names)}."
                )
            return pool
        self._waits_in_vain = 0
        return self._missing(pool, or_busy)

    def exchange(self, request: Request) -> Iterator[Reply]:
        waiting, began = self.dispatches(request), time.monotonic()
        self._channel.send([dispatch.message for dispatch in waiting])
        replies: dict[int, Reply] = {}
        for client in request.work.keys() - {dispatch.clients[0] for dispatch in waiting}:
            replies |= failed([client], self.directory.why_away[self._roster.addresses[client]])
        due, trained = deque(sorted(request.work)), 0
        self._working = {dispatch.clients[0] for dispatch in waiting}
        trainers = {client for client, work in request.work.items() if Work.TRAIN in work}
        if trainers:
            self._trained_from[request.server_round] = began
        while due:
            if due[0] in replies:
                yield replies.pop(due.popleft())
                continue
            self._channel.pause(len(waiting))
            arrived = self._poll(request, waiting, time.monotonic() - began)
            waiting = [dispatch for dispatch in waiting if dispatch.clients[0] not in arrived]
            trained += sum(reply.update is not None for reply in arrived.values())
            elapsed = time.monotonic() - began
            for dispatch in _too_late(request, waiting, trained, elapsed):
                waiting.remove(dispatch)
                self._overdue[dispatch.clients[0]] = dispatch, began + self._timeout(request)
                arrived |= failed(dispatch.clients, LATE)
            for reply in arrived.values() if request.is_timed else ():
                reply.metrics[ROUND_TRIP_SECONDS] = elapsed
            for client in arrived.keys() & trainers:
                if arrived[client].failure in ("", LATE):
                    self._time(request.server_round, client)
            replies |= arrived
            self._working -= arrived.keys()
            self._note_states()

    def dispatches(self, request: Request) -> list[Dispatch]:
        self._refresh()
        closed = (client for client, work in request.work.items() if Work.DESCRIBE not in work)
        self._closed.update(closed if self.is_closing() else ())
        nodes, names, briefed = self.directory.nodes, self._roster.addresses, self.directory.briefed
        return [
            self._dispatch(request, [client], node, node in briefed)
            for client in sorted(request.work)
            if (node := nodes.get(names[client])) is not None
        ]

    def _read(self, dispatch: Dispatch, message: Message) -> dict[int, Reply] | str:
        result, briefed = super()._read(dispatch, message), self.directory.briefed
        if message.has_content():
            self._replied_at[self._roster.addresses[dispatch.clients[0]]] = time.time()
        (briefed.discard if isinstance(result, str) else briefed.add)(dispatch.node)
        if isinstance(result, str) and CHANGED in result:
            self.directory.note_change(self._roster.addresses[dispatch.clients[0]])
        return result

    def _missing(self, pool: set[int], or_busy: bool) -> set[int]:
        names, nodes = self._roster.addresses, self.directory.nodes
        absent = {client for client in pool if names[client] not in nodes}
        return absent | (pool & self._overdue.keys() if or_busy else set())

    def _refresh(self) -> None:
        """A late reply is dropped, and only shows that its site is free again."""
        self.directory.refresh()
        arrived = self._channel.collect(
            [each.message for each, _ in self._overdue.values()], is_needed=False
        )
        for client, (dispatch, limit) in list(self._overdue.items()):
            name, message = self._roster.addresses[client], arrived.get(dispatch.id)
            if message and message.has_content():
                self.message_bytes += wire.payload_bytes(message.content)
                self._replied_at[name] = time.time()
                if name in self._seconds.get(dispatch.server_round, ()):
                    self._time(dispatch.server_round, client)
            if message is None and self.directory.nodes.get(name) == dispatch.node:
                if time.monotonic() < limit:
                    continue
                self.directory.lose(name, "no reply within round-timeout")
            del self._overdue[client]
        self._note_states()

    def _time(self, server_round: int, client: int) -> None:
        seconds = time.monotonic() - self._trained_from[server_round]
        self._seconds[server_round][self._roster.addresses[client]] = round(seconds, 2)

    def _note_states(self) -> None:
        directory, states = self.directory, {}
        self._nodes_by_name |= directory.nodes
        for client, name in enumerate(self._roster.addresses):
            node, reason = self._nodes_by_name.get(name, 0), None
            if name in directory.nodes:
                is_late, is_working = client in self._overdue, client in self._working
                state = "late" if is_late else "working" if is_working else "idle"
            else:
                state = "away" if node in directory.online else "offline"
                reason = directory.why_away.get(name) if state == "away" else None
            link = self._channel.connections.get(node)
            contact = max(self._replied_at.get(name, 0), link.last_heartbeat if link else 0)
            fields = {"state": state, "reason": reason, "last_contact": contact or None}
            states[name] = SiteState.model_validate(fields)
        self.site_states = states

    def _has_quorum(self, pool: set[int], is_free: bool = False) -> bool:
        self._refresh()
        there = pool - self._missing(pool, or_busy=is_free)
        return is_quorum(len(there), len(pool), self._settings.quorum)

    def _await_quorum(self, pool: set[int]) -> bool:
        """Rounds without one are skipped at once, and would use up the run in a short outage."""
        settings = self._settings
        if self._has_quorum(pool):
            return True
        self._log(f"Too many sites are away; waiting up to {settings.wait_timeout:g} s for them.")
        deadline = time.monotonic() + settings.wait_timeout
        while time.monotonic() < deadline:
            self._channel.pause()
            if self._has_quorum(pool):
                return True
        return False

    def _poll(self, request: Request, waiting: list[Dispatch], elapsed: float) -> dict[int, Reply]:
        """The replies of the sites for which there is no more reason to wait."""
        directory = self.directory
        self._refresh()
        arrived = self._channel.collect(dispatch.message for dispatch in waiting)
        replies: dict[int, Reply] = {}
        for dispatch in waiting:
            name = self._roster.addresses[dispatch.clients[0]]
            if dispatch.id in arrived:
                result = self._read(dispatch, arrived[dispatch.id])
            elif name not in directory.nodes:
                result = directory.why_away[name]
            elif directory.nodes[name] != dispatch.node:
                result = RESTARTED
            elif elapsed >= self._timeout(request):
                result = self._too_late(request)
                directory.lose(name, result)
            else:
                continue
            replies |= failed(dispatch.clients, result) if isinstance(result, str) else result
        return replies


def _too_late(
    request: Request, waiting: list[Dispatch], trained: int, elapsed: float
) -> list[Dispatch]:
    """Those that the round closes on. Enough updates do not end the wait for scores."""
    needed, seconds = request.closing or Closing()
    if 0 < seconds <= elapsed:
        return list(waiting)
    has_enough = 0 < needed <= trained
    return [each for each in waiting if has_enough and Work.TRAIN in request.work[each.clients[0]]]
