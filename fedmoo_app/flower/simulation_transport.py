"""Simulated clients, many to a message. Any node can host any of them."""

import heapq
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from flwr.app import Message

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import Log
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.flower.channel import Channel
from fedmoo_app.flower.internals.ray_engine import ActorPool
from fedmoo_app.flower.messages import NodeSettings, ReplyMessage, RequestMessage
from fedmoo_app.flower.shared_memory import (
    IS_POSSIBLE,
    OUT_OF_REACH,
    SharedExchange,
    SharedFiles,
)
from fedmoo_app.flower.transport import Dispatch, MessageTransport, failed, fit_for_the_log
from fedmoo_app.protocol.exchange import Reply, Request, Work

# Flower and Ray hold a message several times over; shared memory holds it once.
WAVE_BYTES, _SHARED_WAVES = 256 * 10**6, 3
# A smaller exchange gains nothing by shared memory.
SHARED_FROM_BYTES = 2**16
_RETRIES = 3
# Flower keeps a dead Ray actor in its pool, a stack from which any node borrows. It fails at once,
# so trying is cheap, and only a message that runs beside another is sure to get past it.
_DEAD_ACTOR, _RETRIES_PAST_DEAD_ACTOR, _COPIES = "ActorDiedError", 40, 4


class SimulationTransport(MessageTransport):
    def __init__(
        self,
        channel: Channel,
        for_nodes: NodeSettings,
        round_timeout: float,
        federation: Federation,
        log: Log,
        nodes: Sequence[int],
        model_bytes: int,
        files: SharedFiles | None,
        hosts: int = 0,
    ) -> None:
        """An exchange goes to at most `hosts` of the nodes, or to all if that is 0."""
        super().__init__(channel, for_nodes, round_timeout, federation, log)
        self._nodes, self._model_bytes = list(nodes), model_bytes
        self._at_once = hosts or len(nodes)
        self._files = files

    def exchange(self, request: Request) -> Iterator[Reply]:
        deadline = time.monotonic() + self._timeout(request)
        sizes = {
            client: self._model_bytes if work & (Work.TRAIN | Work.PERSONALISE) else 0
            for client, work in sorted(request.work.items())
        }
        for client in sizes.keys() & request.client_state.keys():
            sizes[client] += 2 * sum(each.nbytes for each in request.client_state[client].values())
        limit = WAVE_BYTES * (_SHARED_WAVES if self._files else 1)
        for wave in waves(sizes, limit, len(self._nodes)):
            due, early = deque(wave), dict[int, Reply]()
            for replies in self._carry(request.only(wave), deadline):
                early |= replies
                replies.clear()
                while due and due[0] in early:
                    yield early.pop(due.popleft())
            early = failed(due, self._too_late(request)) | early
            yield from (early.pop(client) for client in due)

    def dispatches(self, request: Request) -> list[Dispatch]:
        # A backward pass costs about two forward ones.
        loads = {
            client: int(self._roster.sizes[client]) * (3 if Work.TRAIN in work else 1)
            for client, work in request.work.items()
        }
        hands = deal(loads, self._reachable()[: self._at_once])
        return [self._dispatch(request, clients, node) for node, clients in hands.items()]

    def _shared(self, asked: RequestMessage) -> SharedExchange | None:
        if not self._files or self._model_bytes * len(asked.request.work) < SHARED_FROM_BYTES:
            return None
        try:
            (shared := self._files.open_exchange()).write(asked)
        except (OSError, FedmooError):
            self._stop_sharing()
            return None
        return shared

    def _read(self, dispatch: Dispatch, message: Message) -> dict[int, Reply] | str:
        if not dispatch.shared or message.has_error():
            result = super()._read(dispatch, message)
            if isinstance(result, str) and OUT_OF_REACH in result:
                self._stop_sharing()
            return result
        replies = self._written(dispatch)
        if self._files:
            self._files.close_exchange(dispatch.shared)
        return replies

    def _written(self, dispatch: Dispatch) -> dict[int, Reply]:
        """The replies that have appeared in shared memory since it last looked."""
        replies: dict[int, Reply] = {}
        if shared := dispatch.shared:
            before = shared.nbytes
            while part := shared.read(ReplyMessage, lends=True):
                replies |= {reply.client: fit_for_the_log(reply) for reply in part.replies}
            self.message_bytes += shared.nbytes - before
        return replies

    def _stop_sharing(self) -> None:
        if self._files:
            self._log("Note: not every node can share the server's memory, so updates are copied.")
        self._files = None

    def _reachable(self) -> list[int]:
        online = set(self._channel.online())
        return [node for node in self._nodes if node in online] or self._nodes

    def _carry(self, request: Request, deadline: float) -> Iterator[dict[int, Reply]]:
        """Replies as they come, at most one a client."""
        if time.monotonic() >= deadline:
            return
        lost, unanswered = [], set(request.work)
        for dispatch, result in self._deliver(self.dispatches(request), deadline):
            if not isinstance(result, str):
                unanswered -= result.keys()
                yield result
            elif left := sorted(unanswered.intersection(dispatch.clients)):
                lost.append((left, dispatch.node, result))
        if any(_DEAD_ACTOR in reason for _, _, reason in lost):
            # With no more messages than living actors, the dead one sinks out of reach.
            self._at_once = max(1, self._at_once - 1)
        for clients, node, reason in lost:
            yield self._retry(request.only(clients), node, reason, deadline)

    def _retry(self, request: Request, node: int, reason: str, deadline: float) -> dict[int, Reply]:
        clients, all_are_dead = sorted(request.work), _DEAD_ACTOR in reason
        if OUT_OF_REACH not in reason:
            self._log(
                f"Warning: node {node} failed in round {request.server_round}; "
                f"trying its {len(clients)} clients again on another. Cause: {reason}"
            )
        for attempt in range(_RETRIES_PAST_DEAD_ACTOR if _DEAD_ACTOR in reason else _RETRIES):
            if time.monotonic() >= deadline:
                return failed(clients, reason)
            nodes = sorted(self._reachable(), key=lambda each: each == node)
            chosen = nodes[: _COPIES if attempt else 1]
            copies = [self._dispatch(request, clients, each) for each in chosen]
            replies: dict[int, Reply] = {}
            for _, result in self._deliver(copies, deadline):
                replies = replies if isinstance(result, str) else result | replies
                all_are_dead &= isinstance(result, str) and _DEAD_ACTOR in result
            if sorted(replies) == clients:
                return replies
        if all_are_dead:
            # Flower starts no new actor, so every later round would be skipped.
            raise FedmooError(
                f"No Ray worker is left to train the clients in round {request.server_round}. "
                "A worker dies if it runs out of memory or if native code crashes."
            )
        return failed(clients, reason)

    def _deliver(
        self, dispatches: list[Dispatch], deadline: float
    ) -> Iterator[tuple[Dispatch, dict[int, Reply] | str]]:
        """What comes of each dispatch before the deadline; through shared memory, in parts."""
        self._channel.send([dispatch.message for dispatch in dispatches])
        while dispatches and time.monotonic() < deadline:
            self._channel.pause(is_brief=any(d.shared and len(d.clients) > 1 for d in dispatches))
            arrived = self._channel.collect(dispatch.message for dispatch in dispatches)
            for dispatch in dispatches:
                if written := self._written(dispatch):
                    yield dispatch, written
            answered = [dispatch for dispatch in dispatches if dispatch.id in arrived]
            dispatches = [dispatch for dispatch in dispatches if dispatch.id not in arrived]
            for dispatch in answered:
                yield dispatch, self._read(dispatch, arrived.pop(dispatch.id))


def share_out(pool: ActorPool | None, nodes: int, cohort: int) -> tuple[int, int]:
    """Return how many hosts work at once, and the cores of each. 0 leaves either to Flower.

    Further messages would only wait for an actor. The actors that are left over lend their cores.
    """
    if not (pool and nodes):
        return 0, 0
    hosts = min(nodes, pool.actors, cohort) if pool.cores else min(nodes, pool.actors)
    return hosts, pool.cores // hosts


def shared_files(model_bytes: int, cohort: int, nodes: int) -> SharedFiles | None:
    """For Ray's nodes, with room for one's first exchange."""
    wave = min(model_bytes * cohort, WAVE_BYTES * _SHARED_WAVES)
    return SharedFiles(model_bytes + wave // max(1, nodes)) if IS_POSSIBLE else None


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
