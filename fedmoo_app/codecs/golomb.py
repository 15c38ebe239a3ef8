"""Golomb-Rice codes for short vectors of integers, where the range coder's passes cost too much.

Each block of 32 values has a header of five bits, which gives its Rice parameter and says whether
it has negative values. A block of zeros takes only its header.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmoo_app.codecs.base import Payload

Integers = NDArray[np.int64]

_BLOCK, _HEADER_BITS, _MOST_LOW_BITS = 32, 5, 14
_HEADER_PLACES = np.arange(_HEADER_BITS)


def pack_integers(values: ArrayLike) -> Payload:
    """It suits magnitudes of up to about 2^17."""
    size = np.size(values)
    blocks = np.zeros((-(-size // _BLOCK), _BLOCK), np.int64)
    blocks.ravel()[:size] = values
    is_signed = blocks.min(axis=1, initial=0) < 0
    blocks = np.where(is_signed[:, None], (blocks << 1) ^ (blocks >> 63), blocks)
    sums, counts = blocks.sum(axis=1), _counts(size)
    low_bits = np.frexp(sums * 3 // (4 * counts) >> 1)[1].clip(max=_MOST_LOW_BITS).astype(np.int64)
    headers = (2 * low_bits + is_signed + 1) * (sums > 0)
    is_used, widths = _layout(headers, counts)
    used = blocks.ravel()[:size][is_used]
    places = np.arange(widths.max(initial=0))
    remainders = (used[:, None] >> places & 1)[places < widths[:, None]]
    ends = np.cumsum((used >> widths) + 1)
    quotients = np.zeros(ends[-1] if len(ends) else 0, np.uint8)
    quotients[ends - 1] = 1
    bits = (headers[:, None] >> _HEADER_PLACES & 1).ravel(), remainders, quotients
    return np.packbits(np.concatenate(bits, dtype=np.uint8, casting="unsafe"))


def unpack_integers(payload: Payload, size: int) -> Integers:
    """Raises ValueError for bytes that are not the code of `size` values."""
    blocks = -(-size // _BLOCK)
    if blocks * _HEADER_BITS > 8 * len(payload):
        raise ValueError("its code is cut short")
    bits, start, counts = np.unpackbits(payload), blocks * _HEADER_BITS, _counts(size)
    headers = bits[:start].reshape(blocks, _HEADER_BITS) @ (1 << _HEADER_PLACES)
    is_used, widths = _layout(headers, counts)
    end, places = start + int(widths.sum()), np.arange(widths.max(initial=0))
    ends = np.flatnonzero(bits[end:])
    if len(ends) != len(widths) or len(bits) - end - (ends[-1] + 1 if len(ends) else 0) > 7:
        raise ValueError("its code has the wrong length")
    remainders = np.zeros((len(widths), len(places)), np.int64)
    remainders[places < widths[:, None]] = bits[start:end]
    values = np.zeros(size, np.int64)
    values[is_used] = (np.diff(ends, prepend=-1) - 1) << widths | remainders @ (1 << places)
    return np.where((headers % 2 == 0).repeat(counts), (values >> 1) ^ -(values & 1), values)


def _counts(size: int) -> Integers:
    return np.minimum(np.arange(size, 0, -_BLOCK), _BLOCK)


def _layout(headers: Integers, counts: Integers) -> tuple[NDArray[np.bool_], Integers]:
    """Which values are coded, and the low bits of each of those."""
    by_value = headers.repeat(counts)
    return by_value > 0, (by_value[by_value > 0] - 1) >> 1
