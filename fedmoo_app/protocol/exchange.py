"""What the server and the clients say to each other, whatever carries it."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from fedmoo_app.protocol.arrays import SentEither, SentPayload, SentVector
from fedmoo_app.protocol.baseline import BaselinePlan
from fedmoo_app.tasks.tally import Tally

# What a client's steps keep from one of its rounds to the next: a value for each parameter, by
# name. Checkpoints share the arrays, so a step replaces them and never writes into them.
ClientState = dict[str, SentVector]


class Work(enum.IntFlag):
    """What a client is asked to do. Scores are of the model as received, so they ride along."""

    TRAIN = enum.auto()
    OBJECTIVE = enum.auto()
    VALIDATE = enum.auto()
    TEST = enum.auto()
    # Numbers that only some selectors ask for; both come back in `Reply.metrics`.
    RMS_LOSS = enum.auto()
    GRADIENT_NORM = enum.auto()
    # The tallies' ranks are not thinned, so that the server can count them at any threshold.
    EXACT_RANKS = enum.auto()


@dataclass(frozen=True)
class Request:
    """`weights` is float32, or uint8 where a downlink codec packed it.

    `client_state` is what each client's last reply left. The server keeps it for simulated
    clients; a site keeps its own, which never travels. `frozen` comes only to clients that
    answered that they lack the tensors of `frozen_digest`.

    With `baseline`, each client trains a model of its own from `weights`, which may be empty, and
    scores that one.
    """

    server_round: int
    weights: SentEither
    work: dict[int, Work]
    client_state: dict[int, ClientState] = field(default_factory=dict)
    frozen_digest: str = ""
    frozen: SentPayload | None = None
    baseline: BaselinePlan | None = None

    @property
    def span(self) -> int:
        """How many times `round-timeout` it may take."""
        return self.baseline.span if self.baseline else 1

    def only(self, clients: Iterable[int]) -> "Request":
        work = {client: self.work[client] for client in clients}
        held = self.client_state
        state = {client: held[client] for client in work if client in held}
        plan = self.baseline
        plan = plan and replace(plan, steps={client: plan.steps[client] for client in work})
        return replace(self, work=work, client_state=state, baseline=plan)


@dataclass
class Reply:
    client: int
    update: SentPayload | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    tallies: dict[str, Tally] = field(default_factory=dict)
    failure: str = ""
    client_state: ClientState = field(default_factory=dict)
    lacks_frozen: bool = False


class Transport(Protocol):
    """Carries requests to clients. It holds no arithmetic."""

    message_bytes: int

    def exchange(self, request: Request) -> Iterator[Reply]:
        """Yield one reply a client, in client order, holding a bounded number at a time."""
