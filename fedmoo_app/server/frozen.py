"""Who pays for downloading the model's frozen tensors, and when."""

from collections.abc import Iterable

import numpy as np

from fedmoo_app.protocol.arrays import Payload
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.model import ServerModel
from fedmoo_app.strategies.selectors.enrolment import Clients


class FrozenDownloads:
    """A site pays whenever they are sent to it.

    Simulated clients share hosts, so which of them ask is an accident of the engine. Each pays
    once instead, and the whole pool in advance where the server knows that all will need them.
    """

    def __init__(self, model: ServerModel, pool: Clients) -> None:
        self._model, self._pool = model, pool
        self._digest = model.frozen_digest
        self._paid: frozenset[int] = frozenset()

    @property
    def values(self) -> Payload:
        return self._model.frozen

    def owing(self, clients: Iterable[int]) -> list[int]:
        """Those of them who would pay for a download."""
        if self._digest != self._model.frozen_digest:
            self._digest, self._paid = self._model.frozen_digest, frozenset()
        return [client for client in clients if client not in self._paid]

    def bytes_in_advance(self) -> int:
        return len(self._owing_in_advance()) * self.values.nbytes

    def pay_in_advance(self, ledger: Ledger) -> None:
        if owing := self._owing_in_advance():
            ledger.charge(np.array(owing), self.values.nbytes)
            self.note_paid(owing)

    def note_paid(self, clients: Iterable[int]) -> None:
        if self._model.has_data:
            self._paid = self._paid.union(clients)

    def state(self) -> State:
        return {"values": self.values, "paid": sorted(self._paid)}

    def restore(self, state: State) -> None:
        self._model.take_frozen(state["values"])
        self._digest, self._paid = self._model.frozen_digest, frozenset(state["paid"])

    def _owing_in_advance(self) -> list[int]:
        is_known = self._model.has_data and self._model.frozen_download_bytes
        return self.owing(self._pool.tolist()) if is_known else []
