"""What the coordinator and the clients say to each other, whatever carries it."""

import enum
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.tasks.classification import Tally

Vector = NDArray[np.float32]
Payload = NDArray[np.uint8]
# What a checkpoint holds of one part: JSON values, arrays and further states. The arrays are
# shared, not copied, so a part replaces them and never writes into them.
State = dict[str, Any]


class Task(enum.IntFlag):
    """A client's work. Scores are of the model as received, so they can ride on training."""

    TRAIN = enum.auto()
    OBJECTIVE = enum.auto()
    VALIDATE = enum.auto()
    TEST = enum.auto()
    # Numbers that only some selectors ask for; both come back in `Reply.metrics`.
    RMS_LOSS = enum.auto()
    GRADIENT_NORM = enum.auto()


@dataclass(frozen=True)
class Request:
    """`weights` is float32, or uint8 where a downlink codec packed it; keep its dtype.

    `client_state` is what each client's last reply left in `Reply.client_state`. The coordinator
    keeps it for simulated clients; a real site keeps its own, and it never travels.
    """

    server_round: int
    weights: NDArray[Any]
    tasks: Mapping[int, Task]
    client_state: Mapping[int, Vector] = field(default_factory=dict)

    def only(self, clients: Iterable[int]) -> "Request":
        tasks = {client: self.tasks[client] for client in clients}
        held = self.client_state
        state = {client: held[client] for client in tasks if client in held}
        return replace(self, tasks=tasks, client_state=state)


@dataclass
class Reply:
    client: int
    update: Payload | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    tallies: dict[str, Tally] = field(default_factory=dict)
    failure: str = ""
    client_state: Vector | None = None


class Transport(Protocol):
    """Carries requests to clients. It holds no arithmetic."""

    message_bytes: int

    def exchange(self, request: Request) -> Iterator[Reply]:
        """Yield one reply a client, in client order, holding a bounded number at a time."""
