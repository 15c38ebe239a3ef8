"""Simulated clients, many to a message. Any node can host any of them."""

import heapq
import time
from collections.abc import Iterator, Mapping, Sequence

from fedmoo_app.base.log import Log
from fedmoo_app.data.federation import Federation
from fedmoo_app.flower.channel import Channel
from fedmoo_app.flower.messages import NodeSettings
from fedmoo_app.flower.transport import Dispatch, MessageTransport, failed
from fedmoo_app.protocol.exchange import Reply, Request, Work

WAVE_BYTES = 256 * 10**6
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
    ) -> None:
        super().__init__(channel, for_nodes, round_timeout, federation, log)
        self._nodes, self._model_bytes = list(nodes), model_bytes
        self._at_once = len(nodes)

    def exchange(self, request: Request) -> Iterator[Reply]:
        deadline = time.monotonic() + self._timeout(request)
        sizes = {
            client: self._model_bytes if work & (Work.TRAIN | Work.PERSONALISE) else 0
            for client, work in sorted(request.work.items())
        }
        for client in sizes.keys() & request.client_state.keys():
            sizes[client] += 2 * sum(each.nbytes for each in request.client_state[client].values())
        for wave in waves(sizes, WAVE_BYTES, len(self._nodes)):
            replies = self._carry(request.only(wave), deadline)
            yield from (replies.pop(client) for client in wave)

    def dispatches(self, request: Request) -> list[Dispatch]:
        # A backward pass costs about two forward ones.
        loads = {
            client: int(self._roster.sizes[client]) * (3 if Work.TRAIN in work else 1)
            for client, work in request.work.items()
        }
        hands = deal(loads, self._reachable()[: self._at_once])
        return [self._dispatch(request, clients, node) for node, clients in hands.items()]

    def _reachable(self) -> list[int]:
        online = set(self._channel.online())
        return [node for node in self._nodes if node in online] or self._nodes

    def _carry(self, request: Request, deadline: float) -> dict[int, Reply]:
        replies = failed(request.work, self._too_late(request))
        if time.monotonic() >= deadline:
            return replies
        lost = []
        for dispatch, result in self._deliver(self.dispatches(request), deadline):
            if isinstance(result, str):
                lost.append((dispatch.clients, dispatch.node, result))
            else:
                replies |= result
        if any(_DEAD_ACTOR in reason for _, _, reason in lost):
            # With no more messages than living actors, the dead one sinks out of reach.
            self._at_once = max(1, self._at_once - 1)
        for clients, node, reason in lost:
            replies |= self._retry(request.only(clients), node, reason, deadline)
        return replies

    def _retry(self, request: Request, node: int, reason: str, deadline: float) -> dict[int, Reply]:
        clients = sorted(request.work)
        self._log(
            f"Warning: node {node} failed in round {request.server_round}; "
            f"trying its {len(clients)} clients again on another. Cause: {reason}"
        )
        for attempt in range(_RETRIES_PAST_DEAD_ACTOR if _DEAD_ACTOR in reason else _RETRIES):
            if time.monotonic() >= deadline:
                break
            nodes = sorted(self._reachable(), key=lambda each: each == node)
            chosen = nodes[: _COPIES if attempt else 1]
            copies = [self._dispatch(request, clients, each) for each in chosen]
            for _, result in list(self._deliver(copies, deadline)):
                if not isinstance(result, str):
                    return result
        return failed(clients, reason)

    def _deliver(
        self, dispatches: list[Dispatch], deadline: float
    ) -> Iterator[tuple[Dispatch, dict[int, Reply] | str]]:
        """Each dispatch that is answered before the deadline."""
        self._channel.send([dispatch.message for dispatch in dispatches])
        while dispatches and time.monotonic() < deadline:
            self._channel.pause()
            arrived = self._channel.collect(dispatch.message for dispatch in dispatches)
            answered = [dispatch for dispatch in dispatches if dispatch.id in arrived]
            dispatches = [dispatch for dispatch in dispatches if dispatch.id not in arrived]
            for dispatch in answered:
                yield dispatch, self._read(dispatch, arrived.pop(dispatch.id))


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
