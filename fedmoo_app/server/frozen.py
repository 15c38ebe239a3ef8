"""Who pays for downloading the model's frozen tensors, and when."""

from fedmoo_app.protocol.arrays import Payload
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.model import ServerModel
from fedmoo_app.strategies.selectors.enrolment import Clients


class FrozenDownloads:
    """A site pays whenever they are sent to it.

    Simulated clients share hosts, so which of them ask is an accident of the engine. Their whole
    pool pays once instead: when the first asks, or in advance where the server can foresee that.
    """

    def __init__(self, model: ServerModel, pool: Clients) -> None:
        self._model, self._pool = model, pool
        self._paid_digest = ""

    @property
    def values(self) -> Payload:
        return self._model.frozen

    def payers_for(self, client: int) -> list[int]:
        """Who pays if that client is sent them."""
        if not self._model.has_data:
            return [client]
        return [] if self._is_paid else self._pool.tolist()

    def note_paid(self) -> None:
        self._paid_digest = self._model.frozen_digest

    def bytes_in_advance(self) -> int:
        is_due = self._model.has_data and not self._is_paid
        return len(self._pool) * self._model.frozen_download_bytes if is_due else 0

    def pay_in_advance(self, ledger: Ledger) -> None:
        if self.bytes_in_advance():
            ledger.charge(self._pool, self.values.nbytes)
            self.note_paid()

    def state(self) -> State:
        return {"values": self.values, "paid": self._is_paid}

    def restore(self, state: State) -> None:
        self._model.take_frozen(state["values"])
        self._paid_digest = self._model.frozen_digest if state["paid"] else ""

    @property
    def _is_paid(self) -> bool:
        return self._paid_digest == self._model.frozen_digest
