"""Codecs by name. They turn a vector into the bytes that really travel."""

import contextlib
from collections.abc import Callable

import numpy as np

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.registry import Method, Number, build_method, names_user_code
from fedmoo_app.strategies.codecs.base import Codec, Float32
from fedmoo_app.strategies.codecs.lattice import Lattice
from fedmoo_app.strategies.codecs.quantisers import Dither, FedPAQ
from fedmoo_app.strategies.codecs.top_k import TopK
from fedmoo_app.strategies.vectors import as_vector

__all__ = ["CODECS", "Codec", "build_codec", "build_downlink_codec"]

_BITS = Number("a whole number of bits from 2 to 16", 4, lambda bits: bits in range(2, 17))
_STEP = Number("a step from 1e-12 to 1e6", 0.01, lambda step: 1e-12 <= step <= 1e6, True)

CODECS: dict[str, Method[Callable[..., Codec]]] = {
    "float32": Method(Float32),
    "fedpaq": Method(lambda bits: FedPAQ(int(bits)), _BITS),
    "dither": Method(lambda bits: Dither(int(bits)), _BITS),
    "topk": Method(TopK, Number("a share above 0 and up to 1", 0.05, lambda share: 0 < share <= 1)),
    "lattice": Method(Lattice, _STEP),
}


def build_codec(spec: str, key: str = "codec") -> Codec:
    codec = build_method(key, spec, CODECS, Codec)  # type: ignore[type-abstract]
    if names_user_code(spec, CODECS):
        # Late, as a light site has no torch.
        from fedmoo_app.tasks.trial import blaming

        with blaming(key, spec, "dither:4"):
            _try_out(codec)
    return codec


def build_downlink_codec(spec: str) -> Codec:
    codec = build_codec(spec, "downlink-codec")
    if codec.feeds_back:
        problem = "leaves out most weights, but a client that missed rounds needs the whole model"
        raise SettingError("downlink-codec", spec, problem, "dither:6")
    return codec


def _try_out(codec: Codec) -> None:
    rng, size = np.random.default_rng(0), 1000
    payload = codec.encode(rng.normal(0, 0.01, size).astype(np.float32), rng)
    if not (isinstance(payload, np.ndarray) and payload.dtype == np.uint8 and payload.ndim == 1):
        raise FedmooError("encode must return a flat array of uint8")
    most = codec.nbytes(size)
    if not (most if codec.fixed_length else 0) <= len(payload) <= most:
        raise FedmooError(
            f"encode made {len(payload)} bytes of {size} values, and nbytes says {most}. If that "
            "is an upper bound, set fixed_length = False"
        )
    as_vector(codec.decode(payload, size), size, "decode")
    with np.errstate(all="ignore"), contextlib.suppress(ValueError):
        broken = codec.encode(np.full(size, np.nan, np.float32), rng)
        if np.isfinite(codec.decode(broken, size)).all():
            raise FedmooError(
                "NaN decodes to finite values, which would hide a client's divergence"
            )
