"""Requests as Flower messages. Node ids stop here."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from flwr.app import Message, MessageType

from fedmoo_app.base.log import Log
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.data.sites.agreement import Agreement
from fedmoo_app.flower import wire
from fedmoo_app.flower.channel import Channel, addressed, by_request, one_line, opened
from fedmoo_app.flower.fingerprint import code_fingerprint
from fedmoo_app.flower.links import padded
from fedmoo_app.flower.messages import Briefing, NodeSettings, ReplyMessage, RequestMessage
from fedmoo_app.flower.shared_memory import SharedExchange
from fedmoo_app.protocol.exchange import NO_REPLY, Reply, Request, Work

# Bytes in base64 deflate to a little more than they were.
_BASE64 = 1.15


@dataclass(frozen=True)
class Dispatch:
    """One message, and the clients that its reply must speak for."""

    message: Message
    clients: list[int]
    server_round: int
    # Where its request and its replies lie, if not in the messages.
    shared: SharedExchange | None = None

    @property
    def node(self) -> int:
        return self.message.metadata.dst_node_id

    @property
    def id(self) -> str:
        return self.message.metadata.message_id


class MessageTransport:
    """What simulated clients and real sites share: writing requests and reading replies."""

    def __init__(
        self,
        channel: Channel,
        for_nodes: NodeSettings,
        round_timeout: float,
        federation: Federation,
        log: Log,
    ) -> None:
        self._channel, self._log = channel, log
        self._for_nodes, self._round_timeout = for_nodes, round_timeout
        self.message_bytes = 0
        # Whether the run has had its last round.
        self.is_closing: Callable[[], bool] = lambda: False
        self._brief(federation)

    def _brief(self, federation: Federation) -> None:
        self._roster, agreement = (
            federation.roster,
            None if federation.data else Agreement.of(federation),
        )
        self._briefing = Briefing(
            code=code_fingerprint(), settings=self._for_nodes, agreement=agreement
        )
        self._text = self._briefing.model_dump_json().encode()
        self._name = hashlib.sha256(self._text).hexdigest()[:16]
        # Paid in advance, so that the ledger does not tell when a site was first selected.
        self._prepaid = set() if federation.data else set(range(len(self._roster.addresses)))
        meter, held = self._channel.meter, {*self._channel.links.settings.values()}
        meter.briefing_bytes = len(wire.deflated(self._text)) if self._prepaid else 0
        longest = max((len(wire.deflated(self._text, each)) for each in held), default=0)
        for client in sorted(self._prepaid):
            meter.add("greetings", self._roster.addresses[client], padded(_BASE64 * longest))

    def _briefed(self, asked: RequestMessage, client: int, node: int) -> RequestMessage:
        """A site's first briefing has only what its greeting did not. A later one is whole."""
        meter, held = self._channel.meter, self._channel.links.settings.get(node)
        if client in self._prepaid and held:
            self._prepaid.remove(client)
            return asked.model_copy(update={"amendment": wire.deflated(self._text, held)})
        nbytes = meter.briefing_bytes
        if nbytes and not meter.repeat(self._roster.addresses[client], nbytes):
            # After most failures, it still has it.
            return asked
        return asked.model_copy(update={"briefing": self._briefing})

    def exchange(self, request: Request) -> Iterator[Reply]:
        raise NotImplementedError

    def dispatches(self, request: Request) -> list[Dispatch]:
        """The whole request at once, for whoever can be reached."""
        raise NotImplementedError

    def replies(
        self, request: Request, dispatches: Sequence[Dispatch], received: Iterable[Message]
    ) -> list[Reply]:
        """One reply a client, from messages that the caller exchanged itself."""
        arrived = by_request(received)
        replies = failed(request.work, "it cannot be reached")
        for dispatch in dispatches:
            result = (
                self._read(dispatch, arrived[dispatch.id]) if dispatch.id in arrived else "no reply"
            )
            replies |= failed(dispatch.clients, result) if isinstance(result, str) else result
        return [replies[client] for client in sorted(replies)]

    def _timeout(self, request: Request) -> float:
        return self._round_timeout * request.span

    def _too_late(self, request: Request) -> str:
        times = f"{request.span} times " * (request.span > 1)
        return f"{NO_REPLY} {self._timeout(request):g} s ({times}round-timeout)"

    def _dispatch(
        self, request: Request, clients: list[int], node: int, is_briefed: bool = False
    ) -> Dispatch:
        part = request.only(clients)
        self._channel.links.provide_for([node])
        trains = part.baseline or any(Work.TRAIN in work for work in part.work.values())
        asked = RequestMessage(
            name=self._name, briefing=None, request=part, is_closing=self.is_closing()
        )
        asked = asked if is_briefed else self._briefed(asked, clients[0], node)
        shared = self._shared(asked)
        content = shared.name() if shared else wire.pack(asked)
        kind = MessageType.TRAIN if trains else MessageType.EVALUATE
        self.message_bytes += shared.nbytes if shared else wire.payload_bytes(content)
        message = addressed(content, node, kind, self._timeout(request))
        return Dispatch(message, clients, request.server_round, shared)

    def _shared(self, asked: RequestMessage) -> SharedExchange | None:
        """One that it has been written to."""
        return None

    def _read(self, dispatch: Dispatch, message: Message) -> dict[int, Reply] | str:
        """The replies by client, or why the message is of no use."""
        if message.has_content():
            self.message_bytes += wire.payload_bytes(message.content)
        answer = opened(ReplyMessage, message)
        if isinstance(answer, str):
            return answer
        if answer.server_round != dispatch.server_round:
            return f"its reply is for round {answer.server_round}"
        if sorted(reply.client for reply in answer.replies) != dispatch.clients:
            return "its reply is for other clients" if answer.replies else "its reply is empty"
        return {reply.client: fit_for_the_log(reply) for reply in answer.replies}


def fit_for_the_log(reply: Reply) -> Reply:
    return (
        Reply(reply.client, failure=one_line(reply.failure) or "it failed")
        if reply.failure
        else reply
    )


def failed(clients: Iterable[int], reason: str) -> dict[int, Reply]:
    return {client: Reply(client, failure=reason) for client in clients}
