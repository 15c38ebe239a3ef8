"""A client's update as bytes, with error feedback where the codec is biased.

A vector holds the parameters and then the buffers, such as BatchNorm's statistics. Its payload is
the codec's bytes for the parameters, followed by the buffers in float32.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedmoo_app.codecs.base import Codec, Payload, Vector
from fedmoo_app.codecs.lattice import Lattice, Roundable

# What a sender keeps from one update to the next.
SenderState = dict[str, Vector]


class Update(NamedTuple):
    """The change in the parameters, and the change in the buffers."""

    parameters: Vector
    buffers: Vector


class DecodedPayload(np.ndarray):
    """Read-only bytes that carry what they decode to. A copy or a slice does not carry it."""

    update: Update | None = None


class UpdateStep:
    """Transforms the parameters' update before it is encoded. It never sees the buffers."""

    # The entries of the sender's state that the step writes.
    keeps: tuple[str, ...] = ()

    def prepare(self, update: Vector, state: SenderState) -> None:
        """Change `update` in place."""

    def sent(self, update: Vector, received: Callable[[], Vector], state: SenderState) -> None:
        """Called after `update` was encoded. `received()` is what the receiver will decode."""


class ErrorFeedback(UpdateStep):
    """Adds the compression error to the sender's next update (Stich et al., 2018)."""

    keeps = ("residual",)

    def prepare(self, update: Vector, state: SenderState) -> None:
        if "residual" in state:
            update += state["residual"]

    def sent(self, update: Vector, received: Callable[[], Vector], state: SenderState) -> None:
        error = update - received()
        # Otherwise one overflow would spoil every later update.
        state["residual"] = error if np.isfinite(error).all() else np.zeros_like(error)


def update_steps(codec: Codec) -> tuple[UpdateStep, ...]:
    """Return the steps that `codec` needs, in the order in which they act."""
    return (ErrorFeedback(),) if codec.feeds_back else ()


class UpdateCodec:
    """Encodes and decodes vectors of so many `parameters` and `buffers`.

    Each sender keeps its own state, so one instance serves any number of them. If the receiver is
    in the `same_process`, a payload carries its decoded form where the codec gets that for free.
    """

    def __init__(
        self,
        codec: Codec,
        parameters: int,
        buffers: int = 0,
        steps: tuple[UpdateStep, ...] | None = None,
        same_process: bool = False,
    ) -> None:
        self._codec, self._parameters, self._buffers = codec, parameters, buffers
        self.steps = update_steps(codec) if steps is None else steps
        self._same_process = same_process

    @property
    def nbytes(self) -> int:
        """The greatest length of a payload."""
        return self._codec.nbytes(self._parameters) + 4 * self._buffers

    def encode(
        self,
        vector: Vector,
        state: SenderState,
        rng: np.random.Generator,
        cap: int = 0,
        coarseness: float = 0.0,
    ) -> Payload:
        """The steps change `vector` and `state` in place.

        A codec that `coarsens` keeps to `cap` bytes. For `coarseness`, see `Codec.steered`.
        """
        update = vector[: self._parameters]
        for step in self.steps:
            step.prepare(update, state)
        payload = self._pack(self._codec.steered(coarseness), vector, rng, cap or self.nbytes)
        for step in self.steps:
            step.sent(update, lambda: self.decode(payload).parameters, state)
        return payload

    @property
    def takes_roundable(self) -> bool:
        return type(self._codec) is Lattice and not self.steps

    def encode_roundable(
        self,
        update: Roundable,
        buffers: Vector,
        rng: np.random.Generator,
        cap: int,
        coarseness: float,
    ) -> Payload:
        """Encode an update that is rounded where it lies, on a GPU. Requires `takes_roundable`."""
        assert isinstance(self._codec, Lattice)
        most = (cap or self.nbytes) - buffers.nbytes
        coded = self._codec.steered(coarseness).encode_roundable(update, rng, most)
        return np.concatenate([coded, buffers.view(np.uint8)])

    def decode(self, payload: Payload) -> Update:
        """Raises ValueError for bytes that `encode` cannot have written."""
        if isinstance(payload, DecodedPayload) and payload.update:
            return payload.update
        codec, payload = self._codec, np.ascontiguousarray(payload)
        least = self.nbytes if codec.fixed_length else 4 * self._buffers
        if not least <= len(payload) <= self.nbytes:
            expected = f"{'' if codec.fixed_length else 'up to '}{self.nbytes}"
            raise ValueError(f"it has {len(payload)} bytes, not {expected}")
        boundary = len(payload) - 4 * self._buffers
        parameters = codec.decode(payload[:boundary], self._parameters)
        return Update(
            parameters.astype(np.float32, copy=False), payload[boundary:].view(np.float32)
        )

    def _pack(self, codec: Codec, vector: Vector, rng: np.random.Generator, most: int) -> Payload:
        if codec.verbatim:
            # Both parts are already in place, and joining them would copy a large model again.
            return vector.view(np.uint8)
        parameters, buffers = vector[: self._parameters], vector[self._parameters :]
        most -= buffers.nbytes
        if self._same_process:
            coded, result = codec.encode_with_result(parameters, rng, most)
        else:
            coded, result = codec.encode_within(parameters, rng, most), None
        payload = np.concatenate([coded, buffers.view(np.uint8)])
        if result is None:
            return payload
        decoded = payload.view(DecodedPayload)
        decoded.update = Update(result, buffers.copy())
        decoded.flags.writeable = False
        return decoded
