"""Real sites: one message each a round, routed by name as their nodes come and go."""

import time
from collections.abc import Iterator

from flwr.app import Message

from fedmoo_app.base.log import Log
from fedmoo_app.data.federation import Federation
from fedmoo_app.flower.channel import OFFLINE, Channel
from fedmoo_app.flower.handshake import Attendance, Greeter, WaitSettings, who
from fedmoo_app.flower.messages import Introduction, NodeSettings
from fedmoo_app.flower.transport import Dispatch, MessageTransport, failed
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.server.stops import is_quorum

# Each greeting starts a process on the node, so one that failed is not repeated at once.
GREET_AGAIN_SECONDS = 60.0


class SiteDirectory:
    """Which node each site is on. A site that is away must introduce itself again."""

    def __init__(
        self,
        channel: Channel,
        for_nodes: NodeSettings,
        wait_timeout: float,
        attendance: Attendance,
        log: Log,
    ) -> None:
        self._channel, self._log = channel, log
        self._greeter = Greeter(channel, for_nodes, wait_timeout, wanted_scores=())
        self._cards = {card.name: card for card in attendance.sites}
        self._online = attendance.nodes
        self.nodes = {card.name: node for node, card in attendance.cards.items()}
        self.why_away: dict[str, str] = {}
        # The nodes that are known to hold the run's briefing.
        self.briefed: set[int] = set()
        self._ignored_until: dict[int, float] = {}
        for card in attendance.absent:
            self.lose(card.name, "it was missing when the run resumed")

    def refresh(self) -> None:
        """Never waits for a node."""
        before, online = self._online, self._channel.online()
        self._online = online
        steady = {node for node, since in online.items() if before.get(node) == since}
        self.briefed &= steady
        for name, node in list(self.nodes.items()):
            if node not in steady:
                self.lose(name, "it restarted" if node in online else OFFLINE)
        for node in self._greeter.awaited.keys() - steady:
            del self._greeter.awaited[node]
        self._ignored_until = {n: when for n, when in self._ignored_until.items() if n in steady}
        for node, introduction in self._greeter.arrivals().items():
            self._receive(node, introduction)
        known, now = {*self.nodes.values(), *self._greeter.awaited}, time.monotonic()
        self._greeter.greet(
            [n for n in online if n not in known and self._ignored_until.get(n, now) <= now]
        )

    def lose(self, name: str, reason: str) -> None:
        self.nodes.pop(name, None)
        self.why_away[name] = reason
        self._log(f"Site {name!r} is away: {reason}. It trains again once it is back.")

    def _receive(self, node: int, introduction: Introduction) -> None:
        name, card, label = introduction.site, introduction.card, who(node, introduction)
        if introduction.problem:
            self._ignored_until[node] = time.monotonic() + GREET_AGAIN_SECONDS
            self._log(f"{label} cannot take part: {introduction.problem.rstrip('.')}.")
        elif card is None or name not in self._cards:
            self._ignored_until[node] = float("inf")
            self._log(f"{label} was not among the sites when the run began; it is left out.")
        elif not card.has_same_data(self._cards[name]):
            self._ignored_until[node] = float("inf")
            self._log(f"{label} is back with other data than when the run began; it is left out.")
        else:
            if name in self.nodes:
                # Should the old node still live, the two must not take turns for ever.
                self._ignored_until[self.nodes[name]] = float("inf")
            self._log(f"{label} {'has restarted' if name in self.nodes else 'is back'}.")
            self.nodes[name] = node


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
        self.sites, self._settings = attendance.sites, settings
        self._directory = SiteDirectory(channel, for_nodes, settings.wait_timeout, attendance, log)

    def exchange(self, request: Request) -> Iterator[Reply]:
        waiting = self.dispatches(request)
        deadline = time.monotonic() + self._timeout(request)
        self._channel.send([dispatch.message for dispatch in waiting])
        replies: dict[int, Reply] = {}
        for client in request.work.keys() - {dispatch.clients[0] for dispatch in waiting}:
            replies |= failed([client], self._directory.why_away[self._roster.names[client]])
        for client in sorted(request.work):
            while client not in replies:
                self._channel.pause()
                replies |= self._poll(request, waiting, expired=time.monotonic() >= deadline)
                waiting = [dispatch for dispatch in waiting if dispatch.clients[0] not in replies]
            yield replies.pop(client)

    def dispatches(self, request: Request) -> list[Dispatch]:
        if request.work:
            self._await_quorum()
        nodes, names, briefed = self._directory.nodes, self._roster.names, self._directory.briefed
        return [
            self._dispatch(request, [client], node, node in briefed)
            for client in sorted(request.work)
            if (node := nodes.get(names[client])) is not None
        ]

    def _read(self, dispatch: Dispatch, message: Message) -> dict[int, Reply] | str:
        result, briefed = super()._read(dispatch, message), self._directory.briefed
        (briefed.discard if isinstance(result, str) else briefed.add)(dispatch.node)
        return result

    def _await_quorum(self) -> None:
        """Rounds without one are skipped at once, and would use up the run in a short outage."""
        directory, settings = self._directory, self._settings

        def enough() -> bool:
            directory.refresh()
            return is_quorum(len(directory.nodes), len(self._roster), settings.quorum)

        if enough():
            return
        self._log(f"Too many sites are away; waiting up to {settings.wait_timeout:g} s for them.")
        deadline = time.monotonic() + settings.wait_timeout
        while time.monotonic() < deadline and not enough():
            self._channel.pause()

    def _poll(self, request: Request, waiting: list[Dispatch], expired: bool) -> dict[int, Reply]:
        """The replies of the sites for which there is no more reason to wait."""
        directory = self._directory
        directory.refresh()
        arrived = self._channel.collect(dispatch.message for dispatch in waiting)
        replies: dict[int, Reply] = {}
        for dispatch in waiting:
            name = self._roster.names[dispatch.clients[0]]
            if dispatch.id in arrived:
                result = self._read(dispatch, arrived[dispatch.id])
            elif name not in directory.nodes:
                result = directory.why_away[name]
            elif directory.nodes[name] != dispatch.node:
                result = "it restarted during the round"
            elif expired:
                result = self._too_late(request)
                directory.lose(name, result)
            else:
                continue
            replies |= failed(dispatch.clients, result) if isinstance(result, str) else result
        return replies
