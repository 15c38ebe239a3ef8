"""Asks again those who answer that they lack something, this time with it. The run pays."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedmoo_app.protocol.exchange import Lack, Reply, Request, Transport, Work
from fedmoo_app.server.downloads import Download, FrozenDownloads
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.meter import Meter, Part

_OTHER_LAYOUT = "its model has other tensors than the server's"
_NO_ROOM_FOR_FROZEN = (
    "it builds other frozen tensors, and budget-mb cannot pay for sending the server's"
)
_NO_ROOM_FOR_WHOLE = "it lacks the model that it held, and budget-mb cannot pay for a whole one"
_STILL_LACKING = "it cannot rebuild the model even from a whole one"


@dataclass
class Retransmission:
    """For one round. It spends the meter's spare bytes, which the run does not otherwise need."""

    transport: Transport
    download: Download
    frozen: FrozenDownloads
    meter: Meter
    # The bytes of an exchange beside its model, where the ledger counts them.
    exchange_bytes: int
    _frozen_payers: list[int] = field(default_factory=list)
    _repeats: list[tuple[int, int]] = field(default_factory=list)

    def completed(self, request: Request, replies: Iterable[Reply]) -> Iterator[Reply]:
        lacking: dict[Lack, list[int]] = {"base": [], "start": []}
        for reply in self._with_frozen(request, replies):
            if reply.lacks and reply.client in request.work:
                lacking[reply.lacks].append(reply.client)
            else:
                yield reply
        for what, clients in lacking.items():
            if clients:
                yield from self._with_whole(request.only(sorted(set(clients))), what)

    def settle(self, ledger: Ledger, payer: int | None = None) -> None:
        """A `payer` stands in for clients whose part in the round is secret."""
        frozen = [(client, self.frozen.values.nbytes) for client in self._frozen_payers]
        repeats: Part = "repeats" if self.exchange_bytes else "models"
        parts: list[Part] = ["models", repeats]
        for part, charges in zip(parts, (frozen, self._repeats), strict=True):
            if charges:
                clients, nbytes = np.array(charges).T
                payers = clients if payer is None else np.full_like(clients, payer)
                ledger.charge(payers, nbytes, part=part)

    def _with_whole(self, request: Request, lack: Lack) -> Iterator[Reply]:
        whole, paid = self.download.whole(with_start=lack == "start"), []
        for client in request.work:
            nbytes = whole.nbytes + self._beside_the_model(request, client)
            if self.meter.set_aside(nbytes):
                self._repeats.append((client, nbytes))
                paid.append(client)
            else:
                yield Reply(client, failure=_NO_ROOM_FOR_WHOLE)
        if paid:
            again = replace(request.only(paid), weights=whole, own_weights={})
            for reply in self._with_frozen(again, self.transport.exchange(again)):
                yield Reply(reply.client, failure=_STILL_LACKING) if reply.lacks else reply

    def _with_frozen(self, request: Request, replies: Iterable[Reply]) -> Iterator[Reply]:
        lacking = set()
        for reply in replies:
            if reply.lacks_frozen and reply.client in request.work:
                lacking.add(reply.client)
            else:
                yield reply
        for client in sorted(lacking):
            payers = self.frozen.payers_for(client)
            model = request.own_weights.get(client, request.weights)
            again = bool(self.exchange_bytes) * (
                model.nbytes + self._beside_the_model(request, client)
            )
            if self.meter.set_aside(len(payers) * self.frozen.values.nbytes + again):
                self._repeats += [(client, again)] * bool(again)
                self._frozen_payers += payers
                self.frozen.note_paid()
            else:
                lacking.remove(client)
                yield Reply(client, failure=_NO_ROOM_FOR_FROZEN)
        if lacking:
            completed = replace(request.only(sorted(lacking)), frozen=self.frozen.values)
            for reply in self.transport.exchange(completed):
                yield Reply(reply.client, failure=_OTHER_LAYOUT) if reply.lacks_frozen else reply

    def _beside_the_model(self, request: Request, client: int) -> int:
        return self.exchange_bytes + request.message_bytes * (Work.TRAIN in request.work[client])
