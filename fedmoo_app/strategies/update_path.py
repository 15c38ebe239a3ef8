"""A run's two codecs, built from its settings and bound to its model's layout."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.registry import names_user_code
from fedmoo_app.base.seeds import generator
from fedmoo_app.codecs import CODECS, Codec, build_codec, build_downlink_codec
from fedmoo_app.codecs.lattice import Lattice, Roundable, least_cap, usual_nbytes
from fedmoo_app.codecs.uplink import SenderState, Update, UpdateCodec
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.layout import Layout
from fedmoo_app.protocol.settings import CodecSettings
from fedmoo_app.strategies.vectors import as_vector

# The usual bits per weight of a delta with an automatic step, in a round and for the final model.
_USUAL_BITS, USUAL_FINAL_BITS = 2.5, 4.0


class Sums(NamedTuple):
    """What clients upload in place of the change in the model. Exact ones travel in float64."""

    size: int
    is_exact: bool


class UpdatePath:
    """A client that runs `beside_server`, in the same process, spares it the decoding."""

    def __init__(
        self,
        settings: CodecSettings,
        layout: Layout,
        beside_server: bool = False,
        sums: Sums | None = None,
    ) -> None:
        self.sums, self.is_exact = sums, bool(sums and sums.is_exact)
        self.codec = build_codec("float32" if self.is_exact else settings.codec)
        _try_user_codec("codec", settings.codec, self.codec)
        self.downlink_codec = build_downlink_codec(settings.downlink_codec)
        _try_user_codec("downlink-codec", settings.downlink_codec, self.downlink_codec)
        sizes = self.parameters, self.buffers = layout.parameters, layout.buffers
        self.upload_size, self.upload_buffers = (sums.size, 0) if sums else sizes
        self.upload_dtype = np.float64 if self.is_exact else np.float32
        # The verbatim codec carries each float64 as the bytes of two values.
        self._coded = self.upload_size * (2 if self.is_exact else 1)
        self._up = UpdateCodec(self.codec, self._coded, self.upload_buffers, None, beside_server)
        self._down = UpdateCodec(self.downlink_codec, *sizes, steps=())
        self.keeps = tuple(name for step in self._up.steps for name in step.keeps)

    @property
    def nbytes(self) -> int:
        """The greatest length of an upload."""
        return self._up.nbytes

    @property
    def download_nbytes(self) -> int:
        """The greatest length of a download during training."""
        return self._down.nbytes

    @property
    def exact_nbytes(self) -> int:
        """The length of the model in float32."""
        return 4 * (self.parameters + self.buffers)

    @property
    def sends_differences(self) -> bool:
        return self.downlink_codec.sends_differences

    @property
    def steers_uploads(self) -> bool:
        """Whether the uploads' step is automatic, so that rate control may set it."""
        return self.codec.coarsens and not self.codec.step

    @property
    def steers_downloads(self) -> bool:
        return self.sends_differences and not self.downlink_codec.step

    @property
    def usual_nbytes(self) -> int:
        """The length that a plan expects of an upload."""
        return self.codec.usual_nbytes(self._coded) + 4 * self.upload_buffers

    @property
    def usual_download_nbytes(self) -> int:
        return self._difference(_USUAL_BITS) if self.sends_differences else self.download_nbytes

    @property
    def usual_final_nbytes(self) -> int:
        """The length that a plan expects of a download for the final evaluation."""
        return self._difference(USUAL_FINAL_BITS) if self.sends_differences else self.exact_nbytes

    @property
    def least_cap(self) -> int:
        """The smallest cap on an upload that a codec which `coarsens` can always keep to."""
        return least_cap(self._coded) + 4 * self.upload_buffers

    @property
    def is_verbatim(self) -> bool:
        """Whether an upload is the update's own bytes."""
        return self.codec.verbatim and not self._up.steps

    @property
    def takes_roundable(self) -> bool:
        return self._up.takes_roundable

    def upload(
        self,
        delta: Vector,
        state: SenderState,
        rng: np.random.Generator,
        cap: int = 0,
        coarseness: float = 0.0,
    ) -> Payload:
        """Encode an update on a client. This changes `delta` and `state`."""
        return self._up.encode(delta.view(np.float32), state, rng, cap, coarseness)

    def upload_roundable(
        self,
        update: Roundable,
        buffers: Vector,
        rng: np.random.Generator,
        cap: int,
        coarseness: float,
    ) -> Payload:
        return self._up.encode_roundable(update, buffers, rng, cap, coarseness)

    def uploaded(self, payload: Payload) -> Update:
        """Decode an update on the server. Raises ValueError for bytes that are not an update."""
        update = self._up.decode(payload)
        if self.is_exact:
            return Update(update.parameters.view(self.upload_dtype), update.buffers)
        return update

    def download(self, weights: Vector, seed: int, server_round: int) -> NDArray[Any]:
        """Encode the whole model, which is right for a client however many rounds it has missed."""
        if self.downlink_codec.verbatim:
            return weights
        return self._down.encode(weights, {}, generator(seed, "downlink", server_round))

    def downloaded(self, download: NDArray[Any]) -> Vector:
        if download.dtype != np.uint8:
            return download
        return np.concatenate(self._down.decode(download))

    def pack_mean(self, mean: Vector, seed: int, server_round: int) -> Payload:
        """Encode a drift correction's mean, which is sent along with the model."""
        return self._mean_codec.encode(mean, generator(seed, "mean", server_round))

    def unpack_mean(self, payload: Payload) -> Vector:
        return self._mean_codec.decode(payload, self.parameters)

    @property
    def usual_mean_nbytes(self) -> int:
        return self._mean_codec.usual_nbytes(self.parameters)

    @property
    def _mean_codec(self) -> Codec:
        # A step that suits the weights says nothing about the mean's scale.
        return Lattice() if self.sends_differences else self.downlink_codec

    def _difference(self, bits: float) -> int:
        return usual_nbytes(self.parameters, bits) + 4 * self.buffers


def _try_user_codec(key: str, spec: str, codec: Codec) -> None:
    """Run a user's codec on a random vector, so that its faults are named before training."""
    if not names_user_code(spec, CODECS):
        return
    # This import needs torch, which a light site lacks.
    from fedmoo_app.tasks.trial import blaming

    with blaming(key, spec, "dither:4"):
        rng, size = np.random.default_rng(0), 1000
        payload = codec.encode(rng.normal(0, 0.01, size).astype(np.float32), rng)
        is_bytes = isinstance(payload, np.ndarray) and payload.dtype == np.uint8
        if not (is_bytes and payload.ndim == 1):
            raise FedmooError("encode must return a flat array of uint8")
        most = codec.nbytes(size)
        if not (most if codec.fixed_length else 0) <= len(payload) <= most:
            raise FedmooError(
                f"encode made {len(payload)} bytes of {size} values, and nbytes says {most}. If "
                "that is an upper bound, set fixed_length = False"
            )
        as_vector(codec.decode(payload, size), size, "decode")
        with np.errstate(all="ignore"), contextlib.suppress(ValueError):
            broken = codec.encode(np.full(size, np.nan, np.float32), rng)
            if np.isfinite(codec.decode(broken, size)).all():
                raise FedmooError(
                    "NaN decodes to finite values, which would hide a client's divergence"
                )
