"""How long the baselines train, and the exchange in which each client trains its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import (
    LACKS_START,
    BaselinePlan,
    Reply,
    Transport,
    Work,
    digest_of,
)
from fedmoo_app.server.budget import RoundLimits
from fedmoo_app.server.downloads import Download
from fedmoo_app.server.ledger import Outlay
from fedmoo_app.server.server import Server

# A baseline gets up to this many times the steps and the rounds, so as not to be under-trained.
_MOST_EXTRA = 4
_UNAFFORDABLE = f"{LACKS_START}, and what is left of budget-mb cannot pay for sending those"
_NO_ROOM = "what is left of the budget cannot pay for asking it"


@dataclass
class Alone:
    """Each client's scores of its own model, or why it has none."""

    replies: dict[int, Reply] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)


def ask_alone(server: Server, transport: Transport, plan: BaselinePlan) -> Alone:
    """It spends only what training has left of a budget, so the run is as without baselines."""
    alone, start = Alone(), server.model.initial_weights
    if server.overheads.is_on and _spare_bytes(server, list(plan.steps), start[:0]) < 0:
        return Alone(failures=dict.fromkeys(plan.steps, _NO_ROOM))
    _ask(server, transport, plan, start[:0], list(plan.steps), alone)
    if lacking := [client for client, why in alone.failures.items() if why == LACKS_START]:
        if _spare_bytes(server, lacking, start) >= 0:
            _ask(server, transport, plan, start, lacking, alone)
        else:
            alone.failures |= dict.fromkeys(lacking, _UNAFFORDABLE)
    return alone


def plan_alone(server: Server, aggregator: str, clients: list[int]) -> BaselinePlan:
    """A small client gets as many steps as the federated model took on average, within reason."""
    local, sizes = server.model.local, server.enrolment.roster.sizes
    pool = server.selector.pool
    usual = np.average(local.steps_taken(sizes[pool]), weights=sizes[pool])
    own = local.steps_taken(sizes[clients])
    steps = np.maximum(usual, local.batches(sizes[clients])).clip(own, _MOST_EXTRA * own)
    steps = np.ceil(steps - 1e-9).astype(int)
    # Simulated clients share their hosts, which had only a cohort to train in a round.
    crowding = len(pool) / server.enrolment.n_sc if server.model.has_data else 1
    stretch = float((steps / own).max(initial=1)) * crowding
    return _plan(server, aggregator, dict(zip(clients, steps.tolist(), strict=True)), stretch)


def plan_pooled(server: Server, aggregator: str, client: int) -> BaselinePlan:
    """A round passes over as many samples as the whole pool would, if all of it were selected."""
    local, sizes = server.model.local, server.enrolment.roster.sizes[server.selector.pool]
    passes = local.samples_trained(sizes).sum() / sizes.sum()
    passes = min(max(passes, 1), _MOST_EXTRA * passes)
    steps = math.ceil(passes * int(local.batches(sizes.sum())) - 1e-9)
    return _plan(server, aggregator, {client: steps}, 1)


def _plan(
    server: Server, aggregator: str, steps: Mapping[int, int], stretch: float
) -> BaselinePlan:
    rounds = min(server.schedule.num_server_rounds, _MOST_EXTRA * server.rounds)
    digest = digest_of(server.model.initial_weights)
    span, factor = math.ceil(rounds * stretch), server.model.local.factor
    return BaselinePlan(rounds, dict(steps), span, aggregator, digest, factor)


def _spare_bytes(server: Server, clients: list[int], start: Vector) -> float:
    """Once each of them has been sent it."""
    asked, overheads = np.array(clients, np.int64), server.overheads
    room = server.ledger.room(asked, Outlay(seconds=overheads.seconds))
    return room.beyond(np.full(len(clients), start.nbytes + overheads.baselines(asked)))


def _ask(
    server: Server,
    transport: Transport,
    plan: BaselinePlan,
    start: Vector,
    clients: list[int],
    alone: Alone,
) -> None:
    work = Work.VALIDATE | Work.TEST | server.overheads.ranking[1]
    spare = _spare_bytes(server, clients, start)
    traffic = server.traffic(transport, Download.exactly(start), RoundLimits(0, spare))
    request = traffic.request(dict.fromkeys(clients, work), plan)
    try:
        for each in traffic.checked(request, transport.exchange(request)):
            alone.replies[each.reply.client] = each.reply
            alone.failures.pop(each.reply.client, None)
    finally:
        server.settle(traffic)
    alone.failures |= traffic.failures
