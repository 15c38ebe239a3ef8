"""The clients' half of a stage or an algorithm: the points at which it acts on their work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.client.uploads import Uploader
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.protocol.message import Message
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.strategies.update_path import UpdatePath

if TYPE_CHECKING:  # Light sites import the stages, and have no torch.
    from fedmoo_app.backends.base import Assignment, Backend, Start
    from fedmoo_app.client.model import ClientModel


class Visit(NamedTuple):
    """One request, as one of a host's threads works on it."""

    model: ClientModel
    backend: Backend
    request: Request
    start: Start
    # Those that are active in the request.
    stages: Sequence[ClientStage]
    uploader: Uploader


@dataclass(frozen=True)
class ClientStage:
    """Every hook does nothing by default. They are in the order in which a client calls them.

    Stages act in the order of `STAGES`. One instance serves all clients of a host, on several
    threads, so it holds no state: a client's state is in its reply. A light site calls only
    `admit`, `answer`, `on_update` and `encode`.
    """

    settings: HostSettings
    # What the server's half sends.
    message: ClassVar[type[Message] | None] = None
    # The entries of `Reply.metrics` that a site may send although the run is private.
    private_metrics: ClassVar[tuple[str, ...]] = ()

    def admit(self, request: Request, run: str) -> Request:
        """A site asks every stage, active or not, for the part of a request that it may serve.

        Raise FedmooError if the request breaks what the settings promise. `run` is the name under
        which the site accounts for a private run.
        """
        return request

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
        """How one client trains. Only gradient training calls this and `after_upload`."""
        return assignment

    @property
    def reads_updates(self) -> bool:
        """If no active stage does, an update may be encoded on the GPU instead."""
        own = type(self)
        return (own.on_update, own.encode) != (ClientStage.on_update, ClientStage.encode)

    def on_update(self, request: Request, reply: Reply, parameters: Vector) -> None:
        """It may change the update's parameters in place, and the reply's metrics and state."""

    def encode(
        self,
        request: Request,
        reply: Reply,
        update: Vector,
        path: UpdatePath,
        rng: np.random.Generator,
    ) -> Payload | None:
        """The bytes to send in place of the codec's."""
        return None

    def after_upload(self, visit: Visit, assignment: Assignment, upload: Payload) -> None:
        pass

    def finish(self, visit: Visit, reply: Reply) -> None:
        """For a client that is not asked to train."""


class ClientAlgorithm(ClientStage):
    """The first of a host's stages. It trains a network, and the others act on the update."""

    @staticmethod
    def among(stages: Sequence[ClientStage]) -> ClientAlgorithm:
        return next(each for each in stages if isinstance(each, ClientAlgorithm))

    def on_client(self, visit: Visit, reply: Reply) -> NDArray[Any]:
        """Return the change in a client's weights, and put its `train_loss` into the reply."""
        raise NotImplementedError

    def on_clients(self, visit: Visit, replies: Sequence[Reply]) -> Iterator[tuple[int, Exception]]:
        """Give each reply its update, and yield the clients that fail."""
        for reply in replies:
            try:
                if visit.model.has_rows(reply.client):
                    reply.update = visit.uploader.upload(reply, self.on_client(visit, reply))
                else:
                    reply.update = visit.uploader.upload_zeros(reply)
            except Exception as error:
                yield reply.client, error


def active(stages: Sequence[ClientStage], request: Request) -> list[ClientStage]:
    return [stage for stage in stages if stage.is_active(request)]


def own_answer(stages: Sequence[ClientStage], request: Request, client: int) -> Reply:
    replies = filter(None, (stage.answer(request, client) for stage in active(stages, request)))
    return next(replies, Reply(client, failure="no stage answers this request"))
