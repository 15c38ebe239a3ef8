"""Real sites: one message each a round, routed by name as their nodes come and go."""

import time
from collections.abc import Iterator

from fedmoo_app.data.federation import Federation
from fedmoo_app.flower.channel import OFFLINE, Mailbox
from fedmoo_app.flower.handshake import Attendance, Doorman, who
from fedmoo_app.flower.messages import Introduction
from fedmoo_app.flower.transport import MessageTransport, Parcel, failed
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.progress import Log
from fedmoo_app.server.stops import is_quorum

# Each greeting starts a process on the node, so one that failed is not repeated at once.
GREET_AGAIN_SECONDS = 60.0


class SiteDirectory:
    """Which node each site is on. A site that is away must introduce itself again."""

    def __init__(
        self, mailbox: Mailbox, settings: Settings, attendance: Attendance, log: Log
    ) -> None:
        self._mailbox, self._log = mailbox, log
        self._doorman = Doorman(mailbox, settings, wants_complexity=False)
        self._cards = {card.name: card for card in attendance.sites}
        self._online = attendance.nodes
        self.nodes = {card.name: node for node, card in attendance.cards.items()}
        self.why_away: dict[str, str] = {}
        self._ignored_until: dict[int, float] = {}
        for card in attendance.absent:
            self.lose(card.name, "it was missing when the run resumed")

    def refresh(self) -> None:
        """Never waits for a node."""
        before, online = self._online, self._mailbox.online()
        self._online = online
        steady = {node for node, since in online.items() if before.get(node) == since}
        for name, node in list(self.nodes.items()):
            if node not in steady:
                self.lose(name, "it restarted" if node in online else OFFLINE)
        for node in self._doorman.awaited.keys() - steady:
            del self._doorman.awaited[node]
        self._ignored_until = {n: when for n, when in self._ignored_until.items() if n in steady}
        for node, introduction in self._doorman.arrivals().items():
            self._receive(node, introduction)
        known, now = {*self.nodes.values(), *self._doorman.awaited}, time.monotonic()
        self._doorman.greet(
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
        mailbox: Mailbox,
        settings: Settings,
        federation: Federation,
        log: Log,
        attendance: Attendance,
    ) -> None:
        super().__init__(mailbox, settings, federation, log)
        self.sites = attendance.sites
        self._directory = SiteDirectory(mailbox, settings, attendance, log)

    def exchange(self, request: Request) -> Iterator[Reply]:
        waiting = self.parcels(request)
        deadline = time.monotonic() + self._settings.round_timeout
        self._mailbox.send([parcel.message for parcel in waiting])
        replies: dict[int, Reply] = {}
        for client in request.tasks.keys() - {parcel.clients[0] for parcel in waiting}:
            replies |= failed([client], self._directory.why_away[self._roster.names[client]])
        for client in sorted(request.tasks):
            while client not in replies:
                self._mailbox.pause()
                replies |= self._poll(waiting, expired=time.monotonic() >= deadline)
                waiting = [parcel for parcel in waiting if parcel.clients[0] not in replies]
            yield replies.pop(client)

    def parcels(self, request: Request) -> list[Parcel]:
        if request.tasks:
            self._await_quorum()
        nodes, names = self._directory.nodes, self._roster.names
        return [
            self._parcel(request, [client], nodes[names[client]])
            for client in sorted(request.tasks)
            if names[client] in nodes
        ]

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
            self._mailbox.pause()

    def _poll(self, waiting: list[Parcel], expired: bool) -> dict[int, Reply]:
        """The replies of the sites for which there is no more reason to wait."""
        directory = self._directory
        directory.refresh()
        arrived = self._mailbox.collect(parcel.message for parcel in waiting)
        replies: dict[int, Reply] = {}
        for parcel in waiting:
            name = self._roster.names[parcel.clients[0]]
            if parcel.id in arrived:
                result = self._read(parcel, arrived[parcel.id])
            elif name not in directory.nodes:
                result = directory.why_away[name]
            elif directory.nodes[name] != parcel.node:
                result = "it restarted during the round"
            elif expired:
                result = self._too_late
                directory.lose(name, result)
            else:
                continue
            replies |= failed(parcel.clients, result) if isinstance(result, str) else result
        return replies
