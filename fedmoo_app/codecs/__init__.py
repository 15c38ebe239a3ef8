"""Compression in both directions, with NumPy and an entropy coder alone.

`uplink.UpdateCodec` codes a client's updates with any `Codec`. `downlink.DeltaEncoder` and
`downlink.DeltaDecoder` send a sequence of models as deltas. All of them work on flat float32
vectors, and know nothing of runs, messages or transports.
"""

from collections.abc import Callable

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.registry import Method, Number, build_method
from fedmoo_app.codecs.base import Codec, Float32
from fedmoo_app.codecs.fixed_rate import Dither, FedPAQ, TopK
from fedmoo_app.codecs.lattice import Lattice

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
    """Build a codec from `name`, `name:number` or `module:Class`. Errors name `key`."""
    return build_method(key, spec, CODECS, Codec)  # type: ignore[type-abstract]


def build_downlink_codec(spec: str) -> Codec:
    codec = build_codec(spec, "downlink-codec")
    if codec.feeds_back:
        problem = "leaves out most weights, but a client that missed rounds needs the whole model"
        raise SettingError("downlink-codec", spec, problem, "dither:6")
    return codec
