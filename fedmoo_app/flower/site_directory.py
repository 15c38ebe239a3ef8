"""Which real sites are there, as their nodes come and go."""

import time

from fedmoo_app.base.log import Log
from fedmoo_app.client.site.data_watch import CHANGED
from fedmoo_app.flower.channel import OFFLINE, Channel
from fedmoo_app.flower.handshake import Attendance, Greeter, WaitSettings, expected_sites, who
from fedmoo_app.flower.messages import Introduction, NodeSettings
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.site_cards import SiteCard

# Each greeting starts a process on the node, so one that failed is not repeated at once.
GREET_AGAIN_SECONDS = 60.0


class SiteDirectory:
    """Which node each site is on. A site that is away must introduce itself again."""

    def __init__(
        self,
        channel: Channel,
        for_nodes: NodeSettings,
        settings: WaitSettings,
        attendance: Attendance,
        agreed: Schema,
        log: Log,
    ) -> None:
        self._channel, self._log = channel, log
        self._greeter = Greeter(channel, for_nodes, settings.wait_timeout, (), agreed)
        self._is_closed = bool(expected_sites(settings.sites)[1])
        self._newcomers: dict[str, tuple[int, SiteCard]] = {}
        self.cards = {card.name: card for card in attendance.sites}
        self.online = attendance.nodes
        self.nodes = {card.name: node for node, card in attendance.cards.items()}
        self.why_away: dict[str, str] = {}
        # For the summary, by site: on those whose data changed.
        self.warnings: dict[str, str] = {}
        # The nodes that are known to hold the run's briefing.
        self.briefed: set[int] = set()
        self._ignored_until: dict[int, float] = {}
        for card in attendance.absent:
            self.lose(card.name, "it was missing when the run resumed")

    def refresh(self) -> None:
        """Never waits for a node."""
        before, online = self.online, self._channel.online()
        self.online = online
        self._channel.names |= {node: name for name, node in self.nodes.items()}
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
        self._newcomers = {k: each for k, each in self._newcomers.items() if each[0] in steady}
        waiting = [node for node, _ in self._newcomers.values()]
        known, now = {*self.nodes.values(), *self._greeter.awaited, *waiting}, time.monotonic()
        self._greeter.greet(
            [n for n in online if n not in known and self._ignored_until.get(n, now) <= now]
        )

    def newcomers(self) -> list[SiteCard]:
        """Each waits to be admitted or turned away."""
        self.refresh()
        return [card for _, (_, card) in sorted(self._newcomers.items())]

    def admit(self, name: str) -> None:
        self.nodes[name], self.cards[name] = self._newcomers.pop(name)
        self.briefed.clear()

    def turn_away(self, name: str, reason: str) -> None:
        self._ignored_until[self._newcomers.pop(name)[0]] = float("inf")
        self._log(f"Site {name!r} came after the run began, and is left out: {reason.rstrip('.')}.")

    def lose(self, name: str, reason: str) -> None:
        self.nodes.pop(name, None)
        self.why_away[name] = reason
        self._log(f"Site {name!r} is away: {reason}. It trains again once it is back.")

    def note_change(self, name: str) -> None:
        if name in self.cards and name not in self.warnings:
            self.warnings[name] = (
                f"The data of site {name!r} changed during the run. It neither trained nor was "
                "scored while they differed from those that it began with."
            )
            self._log(f"Warning: the data of site {name!r} {CHANGED}.")

    def _receive(self, node: int, introduction: Introduction) -> None:
        name, card, label = introduction.site, introduction.card, who(node, introduction)
        if introduction.problem:
            self._ignored_until[node] = time.monotonic() + GREET_AGAIN_SECONDS
            self._log(f"{label} cannot take part: {introduction.problem.rstrip('.')}.")
            if CHANGED in introduction.problem:
                self.note_change(name)
        elif card is None:
            self._ignored_until[node] = float("inf")
            self._log(f"{label} has no `data-path`; it is left out.")
        elif name not in self.cards:
            if name in self._newcomers:
                self.turn_away(name, "another node has come under its name")
            self._newcomers[name] = node, card
            if self._is_closed:
                self.turn_away(name, "`sites` does not name it")
            elif introduction.misfit:
                self.turn_away(name, f"its data do not fit the run ({introduction.misfit})")
        elif not card.has_same_data(self.cards[name]):
            self._ignored_until[node] = float("inf")
            self._log(f"{label} is back with other data than when the run began; it is left out.")
            self.note_change(name)
        else:
            if name in self.nodes:
                # Should the old node still live, the two must not take turns for ever.
                self._ignored_until[self.nodes[name]] = float("inf")
            self._log(f"{label} {'has restarted' if name in self.nodes else 'is back'}.")
            self.nodes[name] = node
