"""How models reach the clients: whole or as deltas, and their frozen tensors where needed."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs.downlink import DeltaEncoder, EncodedModel
from fedmoo_app.codecs.lattice import usual_nbytes
from fedmoo_app.codecs.step_size import StepSize
from fedmoo_app.kernels.routines import CompiledRoutines
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.ledger import Ledger, Room
from fedmoo_app.server.model import ServerModel
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment
from fedmoo_app.strategies.update_path import USUAL_FINAL_BITS, UpdatePath

# The final download may exceed its forecast by this factor, besides its growth with the rounds.
_MARGIN = 1.1
_FIRST_FORECAST_BITS = 1.0


class Download:
    """One model, with the same bytes for every client. It is encoded only when it is sent."""

    def __init__(self, pack: Callable[[], NDArray[Any]], most_nbytes: int) -> None:
        self._pack, self._most_nbytes = pack, most_nbytes

    @staticmethod
    def exactly(weights: Vector) -> "Download":
        return Download(lambda: weights, weights.nbytes)

    @cached_property
    def payload(self) -> NDArray[Any]:
        """The value of `Request.weights`."""
        return self._pack()

    @property
    def kept(self) -> NDArray[Any]:
        """The model as its clients received it, in a form that `UpdatePath.downloaded` reads."""
        return self.payload

    def nbytes(self, clients: Clients) -> NDArray[np.int64]:
        return np.full(len(clients), self.payload.nbytes)

    def estimated_nbytes(self, clients: Clients) -> NDArray[Any]:
        """Estimate `nbytes` quickly enough to ask about the whole pool."""
        return np.full(len(clients), self._most_nbytes)

    def most_bytes(self, clients: Clients, count: int, is_tight: bool) -> int:
        """Bound the bytes to any `count` of them. A tight bound may take longer to find."""
        return count * self._most_nbytes

    def own_payloads(self, clients: Sequence[int]) -> dict[int, Payload]:
        """Return the payloads of the clients that get other bytes than `payload`."""
        return {}

    def whole(self, with_start: bool) -> NDArray[Any]:
        """Return the payload for a client that lacks the reference model of its delta."""
        return self.payload

    def note_received(self, clients: Clients) -> None:
        pass


class Downlink:
    """Sends the whole model every time, and the final model in float32."""

    # True if a broadcast must really reach the clients that have no work in the round.
    needs_delivery = False

    def __init__(self, path: UpdatePath, seed: int) -> None:
        self._path, self._seed = path, seed

    def download(self, weights: Vector, server_round: int) -> Download:
        path = self._path
        return Download(
            lambda: path.download(weights, self._seed, server_round), path.download_nbytes
        )

    def final(self, weights: Vector, scorers: Clients, room: Room) -> Download:
        """Return the download of the model that is saved. Its `kept` is float32."""
        return Download.exactly(weights)

    def final_as_scored(self, scored: Download, scorers: Clients, room: Room) -> Download:
        return Download.exactly(self._path.downloaded(scored.kept))

    def final_reserve(self, weights: Vector, rounds: int, scorers: Clients, is_tight: bool) -> int:
        """Forecast the final evaluation's bytes after one more round than the `rounds` so far."""
        return len(scorers) * self._path.exact_nbytes

    def starts_owed(self, clients: Clients) -> int:
        """Return the bytes of the initial weights that these clients must still be sent."""
        return 0

    def steer(self, weights: Vector, pool: Clients, bits: float) -> None:
        """Aim the next download at about `bits` per weight."""

    def note_step(self, before: Vector, after: Vector) -> None:
        pass

    def restart(self, weights: Vector) -> None:
        """Forget how the model has moved so far. It goes on from these weights."""

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        pass


class DeltaDownload(Download):
    """Each site gets its own delta.

    Simulated clients share hosts, which get the model once, as the delta from the initial weights.
    Each such client is still charged the bytes that it would get as a site.
    """

    def __init__(self, encoded: EncodedModel, model: ServerModel) -> None:
        self.encoded, self._model = encoded, model

    @cached_property
    def payload(self) -> NDArray[Any]:
        if not self._model.has_data:
            return self.encoded.whole(with_origin=False)
        return self.encoded.whole_with_point() if self._model.builds_start else self.kept

    @property
    def kept(self) -> Vector:
        return self.encoded.weights

    def nbytes(self, clients: Clients) -> NDArray[np.int64]:
        return self.encoded.nbytes(clients)

    def estimated_nbytes(self, clients: Clients) -> NDArray[Any]:
        return self.encoded.estimated_nbytes(clients)

    def most_bytes(self, clients: Clients, count: int, is_tight: bool) -> int:
        return self.encoded.most_bytes(clients, count, is_tight)

    def own_payloads(self, clients: Sequence[int]) -> dict[int, Payload]:
        return {} if self._model.has_data else self.encoded.payloads(clients)

    def whole(self, with_start: bool) -> Payload:
        return self.encoded.whole(with_start)

    def note_received(self, clients: Clients) -> None:
        self.encoded.acknowledge(clients)


class DeltaDownlink(Downlink):
    def __init__(self, model: ServerModel, enrolment: Enrolment, step: StepSize) -> None:
        super().__init__(enrolment.update_path, enrolment.seed)
        self._model, self._clients, self._step = model, len(enrolment.roster.addresses), step
        self._size, self._first_step = model.layout.parameters, step.state()
        self.encoder = self._new_encoder()
        self.needs_delivery = not model.has_data

    def download(self, weights: Vector, server_round: int) -> Download:
        return DeltaDownload(self.encoder.encode(weights), self._model)

    def final(self, weights: Vector, scorers: Clients, room: Room) -> Download:
        return self._within(self.encoder.encode(weights, self._step.final), weights, scorers, room)

    def final_as_scored(self, scored: Download, scorers: Clients, room: Room) -> Download:
        assert isinstance(scored, DeltaDownload)
        return self._within(scored.encoded, scored.kept, scorers, room)

    def final_reserve(self, weights: Vector, rounds: int, scorers: Clients, is_tight: bool) -> int:
        if not (count := len(scorers)):
            return 0
        if self._step.final_fits_budget:
            buffers = len(weights) - self._size
            each = usual_nbytes(self._size, USUAL_FINAL_BITS) + 4 * buffers
            return count * each + self.starts_owed(scorers)
        encoded = self.encoder.encode(weights, self._step.final)
        fixed = encoded.fixed_bytes(scorers, count)
        if not rounds:
            return fixed + count * usual_nbytes(self._size, _FIRST_FORECAST_BITS)
        growing = encoded.most_bytes(scorers, count, is_tight) - fixed
        return fixed + math.ceil(growing * (_MARGIN + 1 / rounds))

    def starts_owed(self, clients: Clients) -> int:
        return self.encoder.references.origin_nbytes(clients, len(clients))

    def steer(self, weights: Vector, pool: Clients, bits: float) -> None:
        self.encoder.target_rate(weights, pool, bits)

    def note_step(self, before: Vector, after: Vector) -> None:
        self.encoder.observe(before, after)

    def restart(self, weights: Vector) -> None:
        self._step.restore(self._first_step)
        self.note_step(self._model.initial_weights, weights)

    def state(self) -> State:
        return self.encoder.state()

    def restore(self, state: State) -> None:
        # By now the model has the checkpoint's initial weights, which may be other ones.
        self.encoder = self._new_encoder()
        self.encoder.restore(state)

    def _new_encoder(self) -> DeltaEncoder:
        initial = self._model.initial_weights[: self._size]
        have_initial = self._model.builds_start
        return DeltaEncoder(initial, self._clients, self._step, have_initial, CompiledRoutines())

    def _within(
        self, encoded: EncodedModel, weights: Vector, scorers: Clients, room: Room
    ) -> Download:
        fitting = self.encoder.coarsened(encoded, weights, scorers, room.total, room.each)
        return DeltaDownload(fitting, self._model)


class FrozenDownloads:
    """Who pays for the model's frozen tensors. A site does whenever they are sent to it.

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
