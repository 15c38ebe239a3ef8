"""The clients' half of a stage: the points at which a feature can act on a client's work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.protocol.message import Message
from fedmoo_app.protocol.settings import HostSettings

if TYPE_CHECKING:  # Light sites import the stages, and have no torch.
    from fedmoo_app.backends.base import Assignment, Backend, Start
    from fedmoo_app.client.trainer import Trainer


class Visit(NamedTuple):
    """One request, as one of a host's threads works on it."""

    trainer: Trainer
    backend: Backend
    request: Request
    start: Start


@dataclass(frozen=True)
class ClientStage:
    """Every hook does nothing by default. They are in the order in which a client calls them.

    Stages act in the order of `STAGES`. One instance serves all clients of a host, on several
    threads, so it holds no state: a client's state is in its reply. A light site calls only
    `answer`, `on_update` and `encode`.
    """

    settings: HostSettings
    # What the server's half sends.
    message: ClassVar[type[Message] | None] = None

    def is_active(self, request: Request) -> bool:
        """If not, no hook is called. A stage that a site must enforce goes by the settings."""
        return self.message is not None and request.get(self.message) is not None

    def answer(self, request: Request, client: int) -> Reply | None:
        """The reply to an exchange of the stage's own, which has no model."""
        return None

    def start(self, visit: Visit) -> Start:
        """What the request's clients train from. Raise ValueError if a message cannot be read."""
        return visit.start

    def score(self, visit: Visit, reply: Reply) -> None:
        """For each client, with the model as it was received."""

    def assign(self, visit: Visit, assignment: Assignment) -> Assignment:
        """How one client trains."""
        return assignment

    @property
    def reads_updates(self) -> bool:
        """If no active stage does, an update may be encoded on the GPU instead."""
        own = type(self)
        return (own.on_update, own.encode) != (ClientStage.on_update, ClientStage.encode)

    def on_update(self, request: Request, reply: Reply, parameters: Vector) -> None:
        """It may change the update's parameters in place, and the reply's metrics and state."""

    def encode(
        self, request: Request, reply: Reply, update: Vector, size: int, rng: np.random.Generator
    ) -> Payload | None:
        """The bytes to send in place of the codec's. `size` parameters come before the buffers."""
        return None

    def after_upload(self, visit: Visit, assignment: Assignment, upload: Payload) -> None:
        pass

    def finish(self, visit: Visit, reply: Reply) -> None:
        """For a client that is not asked to train."""


def active(stages: Sequence[ClientStage], request: Request) -> list[ClientStage]:
    return [stage for stage in stages if stage.is_active(request)]


def own_answer(stages: Sequence[ClientStage], request: Request, client: int) -> Reply:
    replies = filter(None, (stage.answer(request, client) for stage in active(stages, request)))
    return next(replies, Reply(client, failure="no stage answers this request"))
