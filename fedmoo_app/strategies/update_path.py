"""Models and updates as bytes: a codec's output for the parameters, then buffers in float32."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.backends.flat import FlatModel
from fedmoo_app.base.seeds import generator
from fedmoo_app.protocol.exchange import Payload, Vector
from fedmoo_app.records.settings import Settings
from fedmoo_app.strategies.codecs import Codec, Float32, build_codec, build_downlink_codec


class Update(NamedTuple):
    """The change in the parameters, and in the buffers."""

    parameters: Vector
    buffers: Vector


@dataclass(frozen=True)
class UpdateFormat:
    codec: Codec
    parameters: int
    buffers: int
    downlink_codec: Codec = field(default_factory=Float32)

    @classmethod
    def of(cls, settings: Settings, model: FlatModel) -> "UpdateFormat":
        parameters = len(model.parameters)
        return cls.of_size(settings, parameters, len(model.vector) - parameters)

    @classmethod
    def of_size(cls, settings: Settings, parameters: int, buffers: int = 0) -> "UpdateFormat":
        downlink_codec = build_downlink_codec(settings.downlink_codec)
        return cls(build_codec(settings.codec), parameters, buffers, downlink_codec)

    @property
    def nbytes(self) -> int:
        """One upload."""
        return self.codec.nbytes(self.parameters) + 4 * self.buffers

    @property
    def download_nbytes(self) -> int:
        """One download during training."""
        return self.downlink_codec.nbytes(self.parameters) + 4 * self.buffers

    @property
    def exact_nbytes(self) -> int:
        """One download for the final evaluation, which is always float32."""
        return 4 * (self.parameters + self.buffers)

    def pack(self, delta: Vector, rng: np.random.Generator) -> Payload:
        return self._pack(self.codec, delta, rng)

    def unpack(self, payload: Payload) -> Update:
        return self._unpack(self.codec, payload)

    def pack_with_feedback(
        self, delta: Vector, residual: Vector | None, rng: np.random.Generator
    ) -> tuple[Payload, Vector | None]:
        """Also send what earlier uploads left out, and return what this one leaves out."""
        if not self.codec.feeds_back:
            return self.pack(delta, rng), None
        owed = delta.copy()
        if residual is not None:
            owed[: self.parameters] += residual
        payload = self.pack(owed, rng)
        left_out = owed[: self.parameters] - self.unpack(payload).parameters
        # A site would otherwise carry one overflow into every later round.
        return payload, left_out if np.isfinite(left_out).all() else np.zeros_like(left_out)

    def download(self, weights: Vector, seed: int, server_round: int) -> NDArray[Any]:
        """The whole model, so that it is right for a client that has missed any rounds."""
        if isinstance(self.downlink_codec, Float32):
            return weights
        return self._pack(self.downlink_codec, weights, generator(seed, "downlink", server_round))

    def received(self, download: NDArray[Any]) -> Vector:
        if download.dtype != np.uint8:
            return download
        return np.concatenate(self._unpack(self.downlink_codec, download))

    def _pack(self, codec: Codec, vector: Vector, rng: np.random.Generator) -> Payload:
        if isinstance(codec, Float32):
            # Both parts are already in place; joining them would copy a large model once more.
            return vector.view(np.uint8)
        coded = codec.encode(vector[: self.parameters], rng)
        return np.concatenate([coded, vector[self.parameters :].view(np.uint8)])

    def _unpack(self, codec: Codec, payload: Payload) -> Update:
        boundary = codec.nbytes(self.parameters)
        parameters = codec.decode(payload[:boundary], self.parameters)
        return Update(parameters, payload[boundary:].view(np.float32))
