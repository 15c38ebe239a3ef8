"""How models reach the clients. Here they travel whole; `differences.py` has the other way."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.ledger import Room
from fedmoo_app.strategies.selectors.enrolment import Clients
from fedmoo_app.strategies.update_path import UpdatePath


class Download:
    """One model on its way, the same bytes for every client. It is packed only when it is sent."""

    def __init__(self, pack: Callable[[], NDArray[Any]], most_nbytes: int) -> None:
        self._pack, self._most_nbytes = pack, most_nbytes

    @staticmethod
    def exactly(weights: Vector) -> "Download":
        return Download(lambda: weights, weights.nbytes)

    @cached_property
    def payload(self) -> NDArray[Any]:
        """For `Request.weights`."""
        return self._pack()

    @property
    def kept(self) -> NDArray[Any]:
        """The model as its clients got it, in a form that `UpdatePath.downloaded` reads."""
        return self.payload

    def nbytes(self, clients: Clients) -> NDArray[np.int64]:
        return np.full(len(clients), self.payload.nbytes)

    def estimated_nbytes(self, clients: Clients) -> NDArray[Any]:
        """Quick enough to ask about the whole pool."""
        return np.full(len(clients), self._most_nbytes)

    def most_bytes(self, clients: Clients, count: int, is_tight: bool) -> int:
        """For any `count` of them. A bound that `is_tight` may take longer to find."""
        return count * self._most_nbytes

    def own_payloads(self, clients: Sequence[int]) -> dict[int, Payload]:
        """For those that get other bytes than `payload`."""
        return {}

    def whole(self, with_start: bool) -> NDArray[Any]:
        """For a client that answers that it lacks what its payload builds on."""
        return self.payload

    def note_received(self, clients: Clients) -> None:
        pass


class Downlink:
    """Every download is the whole model, and the last one is exact."""

    # Whether a broadcast must really reach the clients that have nothing to do.
    needs_delivery = False

    def __init__(self, path: UpdatePath, seed: int) -> None:
        self._path, self._seed = path, seed

    def download(self, weights: Vector, server_round: int) -> Download:
        path = self._path
        return Download(
            lambda: path.download(weights, self._seed, server_round), path.download_nbytes
        )

    def final(self, weights: Vector, scorers: Clients, room: Room) -> Download:
        """Of the model to save. Its `kept` is float32."""
        return Download.exactly(weights)

    def final_as_scored(self, scored: Download, scorers: Clients, room: Room) -> Download:
        return Download.exactly(self._path.downloaded(scored.kept))

    def final_reserve(self, weights: Vector, rounds: int, scorers: Clients, is_tight: bool) -> int:
        """For the final evaluation after one more round, given the model of `rounds` so far."""
        return len(scorers) * self._path.exact_nbytes

    def starts_owed(self, clients: Clients) -> int:
        """The bytes that they must be sent once, beside any download."""
        return 0

    def steer(self, weights: Vector, pool: Clients, bits: float) -> None:
        """Aim the next download at about `bits` a weight."""

    def note_step(self, before: Vector, after: Vector) -> None:
        pass

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        pass
