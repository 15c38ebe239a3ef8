"""A run's two codecs, built from its settings and bound to its model's layout."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.registry import names_user_code
from fedmoo_app.base.seeds import generator
from fedmoo_app.codecs import CODECS, Codec, build_codec, build_downlink_codec
from fedmoo_app.codecs.golomb import pack_integers, unpack_integers
from fedmoo_app.codecs.lattice import (
    IN_NUMPY,
    Lattice,
    Roundable,
    Routines,
    least_cap,
    usual_nbytes,
)
from fedmoo_app.codecs.uplink import SenderState, Update, UpdateCodec
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import NOT_FINITE
from fedmoo_app.protocol.layout import Layout
from fedmoo_app.protocol.settings import CodecSettings
from fedmoo_app.strategies.vectors import as_vector

# The usual bits per weight of a delta with an automatic step, in a round and for the final model.
_USUAL_BITS, USUAL_FINAL_BITS = 2.5, 4.0


class UpdatePath:
    """A client that runs `beside_server`, in the same process, spares it the decoding."""

    upload_dtype: type[np.floating[Any]] = np.float32

    def __init__(
        self,
        settings: CodecSettings,
        layout: Layout,
        beside_server: bool = False,
        routines: Routines = IN_NUMPY,
    ) -> None:
        self.codec = build_codec(settings.codec)
        if type(self.codec) is Lattice:
            self.codec = self.codec.using(routines)
        _try_user_codec("codec", settings.codec, self.codec)
        self.downlink_codec = build_downlink_codec(settings.downlink_codec)
        _try_user_codec("downlink-codec", settings.downlink_codec, self.downlink_codec)
        sizes = self.parameters, self.buffers = layout.parameters, layout.buffers
        self.upload_size, self.upload_buffers = sizes
        self._up = UpdateCodec(self.codec, *sizes, None, beside_server)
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
        return self.codec.usual_nbytes(self.parameters) + 4 * self.upload_buffers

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
        return least_cap(self.parameters) + 4 * self.upload_buffers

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
        return self._up.encode(delta, state, rng, cap, coarseness)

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
        return self._up.decode(payload)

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


class SumsPath(UpdatePath):
    """The uploads of an algorithm whose clients send sums: small integers, and then real numbers in
    float64. Their numbers may change with every round. The model travels by a downlink of its own.
    """

    upload_dtype = np.float64
    # Integers are clipped to this, so that the masks of their total need few bits.
    reach = 2**12 - 1

    def __init__(self, integers: int = 0, reals: int = 0, is_masked: bool = False) -> None:
        super().__init__(CodecSettings(), Layout(()))
        self._is_masked = is_masked
        self.resize(integers, reals, 0)

    def resize(self, integers: int, reals: int, most_growth: int) -> None:
        """`most_growth` bounds the bytes by which the round can lengthen the final download."""
        self.upload_size, self.upload_buffers, self.most_growth = integers, reals, most_growth

    @classmethod
    def masked_bits(cls, clients: int) -> int:
        return (cls.reach * clients).bit_length() + 1

    @property
    def nbytes(self) -> int:
        each = 4 if self._is_masked else 1.5
        return 32 + int(each * self.upload_size) + 8 * self.upload_buffers

    @property
    def is_verbatim(self) -> bool:
        return False

    def upload(
        self,
        delta: NDArray[Any],
        state: SenderState,
        rng: np.random.Generator,
        cap: int = 0,
        coarseness: float = 0.0,
    ) -> Payload:
        """Integers that would be too long lose their lowest bits, and one byte says how many."""
        reals = delta[self.upload_size :].astype("<f8").view(np.uint8)
        if not np.isfinite(delta).all():
            raise FedmooError(NOT_FINITE)
        if not self.upload_size:
            return reals
        integers, shift = delta[: self.upload_size].clip(-self.reach, self.reach), 0
        while len(code := pack_integers(np.rint(integers / 2**shift))) >= self.nbytes - len(reals):
            shift += 1
        return np.concatenate([reals, np.array([shift], np.uint8), code])

    def uploaded(self, payload: Payload) -> Update:
        """All the sums are its `parameters`."""
        reals, code = np.split(payload, [8 * self.upload_buffers])
        if len(reals) < 8 * self.upload_buffers or bool(len(code)) != bool(self.upload_size):
            raise ValueError("it has the wrong length")
        integers = unpack_integers(code[1:], self.upload_size) * 2.0 ** code[:1]
        if (abs(integers) > 2 * self.reach + 2).any():
            raise ValueError("a sum in it is too large")
        sums: NDArray[Any] = np.append(integers, reals.copy().view("<f8"))
        return Update(sums, np.zeros(0, np.float32))

    def downloaded(self, download: NDArray[Any]) -> Vector:
        return download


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
