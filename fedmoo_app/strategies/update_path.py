"""The Update path seam, as far as bytes go.

Up: update steps, encode | decode; an aggregator then reduces and steps. Down: encode | decode.
A payload is the codec's bytes for the parameters, then the buffers in float32. Where a downlink
`sends_differences`, `server/differences.py` packs them and `client/held_models.py` adds them up.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.seeds import generator
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import ClientState
from fedmoo_app.protocol.layout import Layout
from fedmoo_app.protocol.settings import CodecSettings
from fedmoo_app.strategies.codecs import Codec, build_codec, build_downlink_codec
from fedmoo_app.strategies.codecs.lattice import Lattice, Roundable, least_cap, usual_nbytes
from fedmoo_app.strategies.update_steps import update_steps

# Of a difference under automatic steps, for each weight: in a round, and of the saved model.
_USUAL_BITS, USUAL_FINAL_BITS = 2.5, 4.0


class Update(NamedTuple):
    """The change in the parameters, and in the buffers."""

    parameters: Vector
    buffers: Vector


class KnownUpload(np.ndarray):
    """Read-only bytes with what they decode to. A copy or a part of them does not have that."""

    update: Update | None = None


class UpdatePath:
    """A sender `beside_server`, in its process, spares it the decoding where the codec allows."""

    def __init__(
        self, settings: CodecSettings, layout: Layout, beside_server: bool = False
    ) -> None:
        self._beside_server = beside_server
        self.codec = build_codec(settings.codec)
        self.downlink_codec = build_downlink_codec(settings.downlink_codec)
        self.parameters, self.buffers = layout.parameters, layout.buffers
        self._steps = update_steps(self.codec)
        self.keeps = tuple(name for step in self._steps for name in step.keeps)

    @property
    def nbytes(self) -> int:
        """One upload, at most."""
        return self.codec.nbytes(self.parameters) + 4 * self.buffers

    @property
    def download_nbytes(self) -> int:
        """One download during training, at most."""
        return self.downlink_codec.nbytes(self.parameters) + 4 * self.buffers

    @property
    def exact_nbytes(self) -> int:
        """The model in float32."""
        return 4 * (self.parameters + self.buffers)

    @property
    def sends_differences(self) -> bool:
        return self.downlink_codec.sends_differences

    @property
    def steers_uploads(self) -> bool:
        """Whether their step is automatic, so that a pace may set it."""
        return self.codec.coarsens and not self.codec.step

    @property
    def steers_downloads(self) -> bool:
        return self.sends_differences and not self.downlink_codec.step

    @property
    def usual_nbytes(self) -> int:
        """One upload as a plan reckons it: the most, unless the codec can keep to a cap."""
        return self.codec.usual_nbytes(self.parameters) + 4 * self.buffers

    @property
    def usual_download_nbytes(self) -> int:
        return self._difference(_USUAL_BITS) if self.sends_differences else self.download_nbytes

    @property
    def usual_final_nbytes(self) -> int:
        """One download for the final evaluation."""
        return self._difference(USUAL_FINAL_BITS) if self.sends_differences else self.exact_nbytes

    @property
    def least_cap(self) -> int:
        """A codec that coarsens can keep to this."""
        return least_cap(self.parameters) + 4 * self.buffers

    def upload(
        self,
        delta: Vector,
        state: ClientState,
        rng: np.random.Generator,
        cap: int = 0,
        coarseness: float = 0.0,
    ) -> Payload:
        """A client's side. It changes `delta` and `state`."""
        update = delta[: self.parameters]
        for step in self._steps:
            step.prepare(update, state)
        payload = self._pack(self.codec.steered(coarseness), delta, rng, cap or self.nbytes)
        for step in self._steps:
            step.sent(update, lambda: self.uploaded(payload).parameters, state)
        return payload

    @property
    def is_verbatim(self) -> bool:
        """Whether an upload is the update's own bytes."""
        return self.codec.verbatim and not self._steps

    @property
    def takes_roundable(self) -> bool:
        return type(self.codec) is Lattice and not self._steps

    def upload_roundable(
        self,
        update: Roundable,
        buffers: Vector,
        rng: np.random.Generator,
        cap: int,
        coarseness: float,
    ) -> Payload:
        """As `upload`, where `takes_roundable`."""
        assert isinstance(self.codec, Lattice)
        most = (cap or self.nbytes) - buffers.nbytes
        coded = self.codec.steered(coarseness).encode_roundable(update, rng, most)
        return np.concatenate([coded, buffers.view(np.uint8)])

    def uploaded(self, payload: Payload) -> Update:
        """The server's side. Raises ValueError for bytes that `upload` cannot have written."""
        if isinstance(payload, KnownUpload) and payload.update:
            return payload.update
        return self._unpack(self.codec, np.ascontiguousarray(payload))

    def download(self, weights: Vector, seed: int, server_round: int) -> NDArray[Any]:
        """The whole model, so that it is right for a client that has missed any rounds."""
        if self.downlink_codec.verbatim:
            return weights
        rng = generator(seed, "downlink", server_round)
        return self._pack(self.downlink_codec, weights, rng, self.download_nbytes)

    def downloaded(self, download: NDArray[Any]) -> Vector:
        if download.dtype != np.uint8:
            return download
        return np.concatenate(self._unpack(self.downlink_codec, download))

    def pack_mean(self, mean: Vector, seed: int, server_round: int) -> Payload:
        """A correction's, which goes down beside the model."""
        return self._mean_codec.encode(mean, generator(seed, "mean", server_round))

    def unpack_mean(self, payload: Payload) -> Vector:
        return self._mean_codec.decode(payload, self.parameters)

    @property
    def usual_mean_nbytes(self) -> int:
        return self._mean_codec.usual_nbytes(self.parameters)

    @property
    def _mean_codec(self) -> Codec:
        # A step that suits the weights says nothing of the mean's scale.
        return Lattice() if self.sends_differences else self.downlink_codec

    def _difference(self, bits: float) -> int:
        return usual_nbytes(self.parameters, bits) + 4 * self.buffers

    def _pack(self, codec: Codec, vector: Vector, rng: np.random.Generator, most: int) -> Payload:
        if codec.verbatim:
            # Both parts are already in place; joining them would copy a large model once more.
            return vector.view(np.uint8)
        parameters, buffers = np.split(vector, [self.parameters])
        most -= buffers.nbytes
        if self._beside_server:
            coded, result = codec.encode_with_result(parameters, rng, most)
        else:
            coded, result = codec.encode_within(parameters, rng, most), None
        payload = np.concatenate([coded, buffers.view(np.uint8)])
        if result is None:
            return payload
        known = payload.view(KnownUpload)
        known.update = Update(result, buffers.copy())
        known.flags.writeable = False
        return known

    def _unpack(self, codec: Codec, payload: Payload) -> Update:
        boundary, most = len(payload) - 4 * self.buffers, codec.nbytes(self.parameters)
        if not (most if codec.fixed_length else 0) <= boundary <= most:
            due = f"{'' if codec.fixed_length else 'up to '}{most + 4 * self.buffers}"
            raise ValueError(f"it has {len(payload)} bytes, not {due}")
        parameters = codec.decode(payload[:boundary], self.parameters).astype(
            np.float32, copy=False
        )
        return Update(parameters, payload[boundary:].view(np.float32))
