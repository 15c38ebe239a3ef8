"""Waiting for the nodes, and learning what each one is before anything is trained."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from flwr.app import Message, MessageType, RecordDict

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.log import Log
from fedmoo_app.flower import wire
from fedmoo_app.flower.channel import OFFLINE, Channel, addressed, one_line, opened
from fedmoo_app.flower.fingerprint import code_fingerprint
from fedmoo_app.flower.messages import Greeting, Introduction, NodeSettings
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.server.keys import NodeKeys

# With `sites` empty, SuperNodes count as complete once none has come or gone for this long.
SETTLE_SECONDS = 5.0
# What Flower or `wire.unpack` says when another ClientApp than fedmoo's gets the greeting.
_SIGNS_OF_ANOTHER_APP = (
    "No query function registered",
    "Invalid message type: query",
    "malformed message (no 'fedmoo')",
)
_ANOTHER_APP = (
    "it runs another ClientApp than fedmoo's. To keep your training loop, run "
    "`fedmoo_app.client_app:app` on the nodes and set trainer=module:function. To keep your "
    "ClientApp, use your own strategy with `CompressedGrid` and `compression_mod` in place of "
    "FedMooStrategy"
)


class WaitSettings(NodeKeys):
    quorum: float


@dataclass(frozen=True)
class Attendance:
    """As `Channel.online`: either all nodes simulate clients, or all are sites and have a card."""

    nodes: dict[int, str]
    cards: dict[int, SiteCard]
    # Sites of a resumed run that it goes on without, until they are back.
    absent: list[SiteCard] = field(default_factory=list)
    validates: bool = True
    # By site: the columns that the run drops, and that it does not have.
    lacked: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def sites(self) -> list[SiteCard]:
        return [*self.cards.values(), *self.absent]


class Greeter:
    """Greets nodes without waiting for them."""

    def __init__(
        self,
        channel: Channel,
        for_nodes: NodeSettings,
        timeout: float,
        wanted_scores: tuple[str, ...],
        agreed: Schema | None = None,
    ) -> None:
        self._channel, self._timeout = channel, timeout
        self._greeting = Greeting(
            code=code_fingerprint(), settings=for_nodes, wanted_scores=wanted_scores, agreed=agreed
        )
        self._settings = for_nodes.model_dump_json().encode()
        self.awaited: dict[int, Message] = {}

    @property
    def most_bytes(self) -> int:
        """Of greeting a node that has just started."""
        return self._channel.links.most_bytes(wire.pack(self._greeting))

    def greet(self, nodes: list[int]) -> None:
        """Leaves out those that the budget cannot pay for greeting and briefing."""
        links, meter, new = self._channel.links, self._channel.meter, {}
        for node in nodes:
            content = wire.pack(self._greeting)
            nbytes = links.most_bytes(content, links.lacks_app(node))
            if meter.allows(nbytes + meter.briefing_bytes):
                links.note_greeted(node, self._settings)
                links.note_sent(node, content)
                new[node] = addressed(content, node, MessageType.QUERY, self._timeout)
        self._channel.send(new.values())
        self.awaited |= new

    def arrivals(self) -> dict[int, Introduction]:
        """Those who answered since the last call. Every fault is in `problem`."""
        replies = self._channel.collect(self.awaited.values())
        arrived = {
            node: _checked(_read(self._channel, node, replies[sent.metadata.message_id]))
            for node, sent in self.awaited.items()
            if sent.metadata.message_id in replies
        }
        for node in arrived:
            del self.awaited[node]
        return arrived


def _read(channel: Channel, node: int, reply: Message) -> Introduction | str:
    answer = opened(Introduction, reply)
    if reply.has_content():
        channel.links.note_answer(node, reply.content, answer)
    return answer


def _follow_up(greeting: Greeting) -> RecordDict:
    """For a site that has the settings."""
    return wire.pack(greeting.model_copy(update={"settings": None}))


def who(node: int, introduction: Introduction) -> str:
    return f"Site {introduction.site!r}" if introduction.site else f"Node {node}"


def gather(
    channel: Channel,
    for_nodes: NodeSettings,
    settings: WaitSettings,
    log: Log,
    known: Mapping[str, SiteCard],
    wanted_scores: tuple[str, ...],
    late: int = 0,
    require: Callable[[int], None] = lambda nbytes: None,
) -> Attendance:
    """`known` has the sites of the run to resume, of which so many joined `late`.

    `require` raises if the budget cannot pay for so many bytes of greetings.
    """
    count, names = expected_sites(settings.sites)
    if known and not names and count in (0, len(known), len(known) - late):
        count, names = len(known), list(known)
    greeter = Greeter(channel, for_nodes, settings.wait_timeout, wanted_scores)
    settle = 0.0 if channel.on_ray else min(SETTLE_SECONDS, settings.wait_timeout / 2)
    started = changed = time.monotonic()
    online: dict[int, str] = {}
    greeted: set[int] = set()
    welcome: dict[int, Introduction] = {}
    if count:
        require(count * greeter.most_bytes)
    if not channel.on_ray:
        log(f"Waiting up to {settings.wait_timeout:g} s for {_wanted(count, names)}.")
    while True:
        before, online = online, channel.online()
        if online != before:
            changed = time.monotonic()
            # A node that comes back under its old id is greeted anew.
            greeted = {node for node in greeted if online.get(node) == before[node]}
            welcome = {node: each for node, each in welcome.items() if node in greeted}
        if new := [node for node in online if node not in greeted]:
            try:
                require(len(new) * greeter.most_bytes)
            except SettingError:
                if count or any(each.card for each in welcome.values()):
                    raise
                # Hosts of simulated clients are not charged, so one node is asked what it is.
                new = new if welcome else new[: not greeter.awaited.keys() & online.keys()]
            greeter.greet(new)
            greeted.update(new)
        for node, introduction in greeter.arrivals().items():
            if introduction.problem == OFFLINE or node not in online:
                continue
            if _admit(node, introduction, names, log):
                welcome[node] = introduction
        present = {node: welcome[node] for node in online if node in welcome}
        silent = [node for node in online if node in greeter.awaited and node not in present]
        cards = {node: each.card for node, each in present.items() if each.card}
        _refuse_mixture(present, cards)
        if count:
            complete = len(cards) >= count and set(names) <= {card.name for card in cards.values()}
        else:
            has_settled = greeted >= online.keys() and time.monotonic() - changed >= settle
            complete = bool(present) and not silent and has_settled
        nodes = {node: online[node] for node in present}
        if complete:
            for backend in sorted({each.backend for each in present.values()} - {""}):
                log(f"Backend: {backend}.")
            validates = any(each.validates for each in present.values())
            lacked = {each.site: each.lacked for each in present.values() if each.site}
            return Attendance(nodes, cards, [], validates, lacked)
        if time.monotonic() - started >= settings.wait_timeout:
            can_go_on = cards and len(cards) >= settings.quorum * len(known)
            if not (known and set(names) == known.keys() and can_go_on):
                raise _gave_up(settings, count, names, present, silent)
            absent = sorted(known.keys() - {card.name for card in cards.values()})
            return Attendance(nodes, cards, [known[name] for name in absent])
        channel.pause()


def inquire(
    channel: Channel,
    greetings: Mapping[int, Greeting],
    sites: Mapping[int, str],
    timeout: float,
    require: Callable[[int], None],
) -> dict[str, Introduction]:
    """The answers to further greetings, by the sites' names and in their order."""
    contents = {node: _follow_up(greeting) for node, greeting in greetings.items()}
    require(sum(channel.links.most_bytes(each, with_app=False) for each in contents.values()))
    sent = {}
    for node, content in contents.items():
        channel.links.note_sent(node, content)
        sent[node] = addressed(content, node, MessageType.QUERY, timeout)
    channel.send(sent.values())
    found: dict[int, Introduction] = {}
    deadline = time.monotonic() + timeout
    while waiting := {node: each for node, each in sent.items() if node not in found}:
        replies = channel.collect(waiting.values())
        for node, message in waiting.items():
            answer: Introduction | str = f"no reply within {timeout:g} s (round-timeout)"
            if reply := replies.get(message.metadata.message_id):
                answer = _read(channel, node, reply)
            elif time.monotonic() < deadline:
                continue
            if isinstance(answer, str) or answer.problem:
                problem = answer if isinstance(answer, str) else one_line(answer.problem)
                raise FedmooError(f"Site {sites[node]!r} cannot take part: {problem.rstrip('.')}.")
            found[node] = answer
        if len(found) < len(sent):
            channel.pause(len(waiting))
    return {sites[node]: found[node] for node in sorted(found, key=sites.__getitem__)}


def notify(channel: Channel, greetings: Mapping[int, Greeting], timeout: float) -> None:
    """Waits for the answers only because Flower drops a run's messages when it ends.

    The server has paid for these in advance.
    """
    waiting = [
        addressed(_follow_up(greeting), node, MessageType.QUERY, timeout)
        for node, greeting in greetings.items()
    ]
    channel.send(waiting)
    deadline = time.monotonic() + timeout
    while waiting and time.monotonic() < deadline:
        replies = channel.collect(waiting)
        if waiting := [each for each in waiting if each.metadata.message_id not in replies]:
            channel.pause(len(waiting))


def expected_sites(sites: str) -> tuple[int, list[str]]:
    """How many sites `sites` asks for, and their names if it gives them."""
    text = sites.strip()
    if text.lstrip("-").replace(".", "").isdecimal():
        if not text.isdecimal() or int(text) < 1:
            raise SettingError("sites", sites, "must be 1 or more, or names", "3")
        return int(text), []
    names = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    return len(names), names


def _checked(introduction: Introduction | str) -> Introduction:
    if isinstance(introduction, str):
        is_foreign = any(sign in introduction for sign in _SIGNS_OF_ANOTHER_APP)
        return Introduction(code="", problem=_ANOTHER_APP if is_foreign else introduction)
    site, card, problem = introduction.site, introduction.card, one_line(introduction.problem)
    if introduction.code != code_fingerprint():
        origin = f", from {one_line(introduction.location)}" if introduction.location else ""
        problem = (
            f"it runs other fedmoo code than the server{origin}. Flower's daemon outlives "
            "`flwr run`, and clients import from the directory in which it was first started. "
            "End the `flower-superlink` process by its pid and run again, or use `fedmoo run` or "
            "`scripts/run`, which start their own. On a SuperNode, start it in another directory"
        )
    elif not problem and site != (card.name if card else ""):
        problem = "its card is missing or bears another name"
    texts = {"backend": introduction.backend, "misfit": introduction.misfit}
    checked = {"card": None if problem else card, "problem": problem, "location": ""}
    return introduction.model_copy(update=checked | {k: one_line(v) for k, v in texts.items()})


def _admit(node: int, introduction: Introduction, names: list[str], log: Log) -> bool:
    name, problem = who(node, introduction), introduction.problem.rstrip(".")
    if names and introduction.site not in names:
        log(f"{name} is left out: {problem or 'it is not one of the sites of this run'}.")
        return False
    if problem:
        raise FedmooError(f"{name} cannot take part: {problem}.")
    if introduction.card:
        log(f"{name} is here, with {introduction.card.size:,} training samples.")
    return True


def _refuse_mixture(present: dict[int, Introduction], cards: dict[int, SiteCard]) -> None:
    simulating = [node for node in present if node not in cards]
    if cards and simulating:
        raise FedmooError(
            f"Site {next(iter(cards.values())).name!r} has data of its own, but node "
            f"{simulating[0]} has no `data-path` and would simulate clients. Give every node a "
            "`data-path`, or name the sites to use in `sites`."
        )


def _wanted(count: int, names: list[str]) -> str:
    return f"the sites {', '.join(names)}" if names else f"{count} sites" if count else "nodes"


def _gave_up(
    settings: WaitSettings,
    count: int,
    names: list[str],
    present: dict[int, Introduction],
    silent: list[int],
) -> FedmooError:
    here = sorted(each.site for each in present.values() if each.site)
    parts = [f"Gave up waiting for {_wanted(count, names)} after {settings.wait_timeout:g} s"]
    parts[0] += " (wait-timeout)"
    if count:
        missing = ", ".join(name for name in names if name not in here) or f"{count - len(here)}"
        parts.append(f"Missing: {missing}")
    if here:
        parts.append(f"Here: {', '.join(here)}")
    elif present and count:
        parts.append("The nodes that answered have no `data-path`")
    if silent:
        parts.append(f"Connected but silent: node {', '.join(map(str, silent))}")
    if not (present or silent or count):
        parts.append("None connected")
    return FedmooError(". ".join(parts) + ".")
