"""Requests as Flower messages. Node ids stop here."""

import heapq
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import Message, MessageType

from fedmoo_app.data.federation import Federation
from fedmoo_app.data.sites import Agreement
from fedmoo_app.flower import wire
from fedmoo_app.flower.channel import Mailbox, addressed, by_request, one_line, opened
from fedmoo_app.flower.messages import Answer, Order, code_fingerprint
from fedmoo_app.protocol.exchange import Reply, Request, Task
from fedmoo_app.records.settings import Settings
from fedmoo_app.runs.progress import Log

WAVE_BYTES = 256 * 10**6
_RETRIES = 3
# Flower keeps a dead Ray actor in its pool, a stack from which any node borrows. It fails at once,
# so trying is cheap, and only a message that runs beside another is sure to get past it.
_DEAD_ACTOR, _RETRIES_PAST_DEAD_ACTOR, _COPIES = "ActorDiedError", 40, 4


@dataclass(frozen=True)
class Parcel:
    """One message, and the clients that its reply must speak for."""

    message: Message
    clients: list[int]
    server_round: int

    @property
    def node(self) -> int:
        return self.message.metadata.dst_node_id

    @property
    def id(self) -> str:
        return self.message.metadata.message_id


class MessageTransport:
    """What simulated clients and real sites share: writing orders and checking answers."""

    def __init__(
        self, mailbox: Mailbox, settings: Settings, federation: Federation, log: Log
    ) -> None:
        self._mailbox, self._settings, self._log = mailbox, settings, log
        self._roster, self._classes = federation.roster, len(federation.class_names)
        self._agreement = None if federation.holding else Agreement.of(federation)
        self._too_late = f"no reply within {settings.round_timeout:g} s (round-timeout)"
        self.message_bytes = 0

    def exchange(self, request: Request) -> Iterator[Reply]:
        raise NotImplementedError

    def parcels(self, request: Request) -> list[Parcel]:
        """The whole request at once, for whoever can be reached."""
        raise NotImplementedError

    def replies(
        self, request: Request, parcels: Sequence[Parcel], received: Iterable[Message]
    ) -> list[Reply]:
        """One reply a client, from messages that the caller exchanged itself."""
        arrived = by_request(received)
        replies = failed(request.tasks, "it cannot be reached")
        for parcel in parcels:
            result = self._read(parcel, arrived[parcel.id]) if parcel.id in arrived else "no reply"
            replies |= failed(parcel.clients, result) if isinstance(result, str) else result
        return [replies[client] for client in sorted(replies)]

    def _parcel(self, request: Request, clients: list[int], node: int) -> Parcel:
        part = request.only(clients)
        trains = any(Task.TRAIN in task for task in part.tasks.values())
        message = addressed(
            Order(code_fingerprint(), self._settings, part, self._agreement),
            node,
            MessageType.TRAIN if trains else MessageType.EVALUATE,
            self._settings.round_timeout,
        )
        self.message_bytes += wire.payload_bytes(message.content)
        return Parcel(message, clients, request.server_round)

    def _read(self, parcel: Parcel, message: Message) -> dict[int, Reply] | str:
        """The replies by client, or why the message is of no use."""
        if message.has_content():
            self.message_bytes += wire.payload_bytes(message.content)
        answer = opened(Answer, message)
        if isinstance(answer, str):
            return answer
        if answer.server_round != parcel.server_round:
            return f"its reply is for round {answer.server_round}"
        if sorted(reply.client for reply in answer.replies) != parcel.clients:
            return "its reply is for other clients" if answer.replies else "its reply is empty"
        return {reply.client: self._vetted(reply) for reply in answer.replies}

    def _vetted(self, reply: Reply) -> Reply:
        if reply.failure:
            return Reply(reply.client, failure=one_line(reply.failure) or "it failed")
        if not all(tally.is_possible(self._classes) for tally in reply.tallies.values()):
            return Reply(reply.client, failure="its scores do not add up")
        return reply


class FlowerTransport(MessageTransport):
    """Simulated clients, many to a message. Any node can host any of them."""

    def __init__(
        self,
        mailbox: Mailbox,
        settings: Settings,
        federation: Federation,
        log: Log,
        nodes: Sequence[int],
        model_bytes: int,
    ) -> None:
        super().__init__(mailbox, settings, federation, log)
        self._nodes, self._model_bytes = list(nodes), model_bytes
        self._at_once = len(nodes)

    def exchange(self, request: Request) -> Iterator[Reply]:
        deadline = time.monotonic() + self._settings.round_timeout
        sizes = {
            client: self._model_bytes if Task.TRAIN in task else 0
            for client, task in sorted(request.tasks.items())
        }
        for client in sizes.keys() & request.client_state.keys():
            sizes[client] += 2 * request.client_state[client].nbytes
        for wave in waves(sizes, WAVE_BYTES, len(self._nodes)):
            replies = self._carry(request.only(wave), deadline)
            yield from (replies.pop(client) for client in wave)

    def parcels(self, request: Request) -> list[Parcel]:
        # A backward pass costs about two forward ones.
        loads = {
            client: int(self._roster.sizes[client]) * (3 if Task.TRAIN in task else 1)
            for client, task in request.tasks.items()
        }
        hands = deal(loads, self._reachable()[: self._at_once])
        return [self._parcel(request, clients, node) for node, clients in hands.items()]

    def _reachable(self) -> list[int]:
        online = set(self._mailbox.online())
        return [node for node in self._nodes if node in online] or self._nodes

    def _carry(self, request: Request, deadline: float) -> dict[int, Reply]:
        replies = failed(request.tasks, self._too_late)
        if time.monotonic() >= deadline:
            return replies
        lost = []
        for parcel, result in self._deliver(self.parcels(request), deadline):
            if isinstance(result, str):
                lost.append((parcel.clients, parcel.node, result))
            else:
                replies |= result
        if any(_DEAD_ACTOR in reason for _, _, reason in lost):
            # With no more messages than living actors, the dead one sinks out of reach.
            self._at_once = max(1, self._at_once - 1)
        for clients, node, reason in lost:
            replies |= self._retry(request.only(clients), node, reason, deadline)
        return replies

    def _retry(self, request: Request, node: int, reason: str, deadline: float) -> dict[int, Reply]:
        clients = sorted(request.tasks)
        self._log(
            f"Warning: node {node} failed in round {request.server_round}; "
            f"trying its {len(clients)} clients again on another. Cause: {reason}"
        )
        for attempt in range(_RETRIES_PAST_DEAD_ACTOR if _DEAD_ACTOR in reason else _RETRIES):
            if time.monotonic() >= deadline:
                break
            nodes = sorted(self._reachable(), key=lambda each: each == node)
            chosen = nodes[: _COPIES if attempt else 1]
            copies = [self._parcel(request, clients, each) for each in chosen]
            for _, result in list(self._deliver(copies, deadline)):
                if not isinstance(result, str):
                    return result
        return failed(clients, reason)

    def _deliver(
        self, parcels: list[Parcel], deadline: float
    ) -> Iterator[tuple[Parcel, dict[int, Reply] | str]]:
        """Each parcel that is answered before the deadline."""
        self._mailbox.send([parcel.message for parcel in parcels])
        while parcels and time.monotonic() < deadline:
            self._mailbox.pause()
            arrived = self._mailbox.collect(parcel.message for parcel in parcels)
            answered = [parcel for parcel in parcels if parcel.id in arrived]
            parcels = [parcel for parcel in parcels if parcel.id not in arrived]
            for parcel in answered:
                yield parcel, self._read(parcel, arrived.pop(parcel.id))


def failed(clients: Iterable[int], reason: str) -> dict[int, Reply]:
    return {client: Reply(client, failure=reason) for client in clients}


def waves(sizes: Mapping[int, int], limit: int, smallest: int) -> Iterator[list[int]]:
    """Consecutive runs of clients within `limit` bytes, but of at least `smallest` clients."""
    wave: list[int] = []
    total = 0
    for client, size in sizes.items():
        if size and total + size > limit and len(wave) >= smallest:
            yield wave
            wave, total = [], 0
        wave.append(client)
        total += size
    if wave:
        yield wave


def deal(loads: Mapping[int, int], nodes: Sequence[int]) -> dict[int, list[int]]:
    """Heaviest client first, each to the node with the least so far. Idle nodes are left out."""
    lightest = sorted((0, node) for node in nodes)
    hands: dict[int, list[int]] = {}
    for client in sorted(loads, key=lambda client: (-loads[client], client)):
        load, node = lightest[0]
        heapq.heapreplace(lightest, (load + loads[client], node))
        hands.setdefault(node, []).append(client)
    return {node: sorted(clients) for node, clients in hands.items()}
