"""Whole numbers as bytes, near their entropy, through `constriction`'s range coder.

A number climbs a ladder: is it at least 1 in size, at least 2, 3, 4, 6, 8, 12? Each rung is a mask
over the numbers that passed the one before. The coder takes eight of a mask's bits as one symbol,
which makes it fast, and each block of 128 has its own density, which follows layers and rows.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from constriction import stream
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Payload

Integers = NDArray[np.int32]
Mask = NDArray[np.bool_]

# Numbers are coded this many at a time, so that every pass over them stays in the cache.
CHUNK = 1 << 17
# Every number is smaller in size.
LIMIT = 1 << 22

_RUNGS = (1, *(size << shift for shift in range(21) for size in (2, 3)), LIMIT)
_BLOCK_BYTES = 16
# In 256ths, spaced as sin^2 so that chance moves a block by as many classes anywhere.
_DENSITIES = (0, 4, 17, 37, 64, 95, 128, 161, 192, 219, 239, 252, 256)
_CLASSES = len(_DENSITIES)
_EMPTY, _FULL = 0, _CLASSES - 1
# By a block's number of ones.
_CLASS_OF = np.searchsorted(
    [1, 5, 13, 25, 40, 56, 73, 89, 104, 116, 124, 128], np.arange(129), side="right"
).astype(np.uint8)
# Fewer blocks than this do not repay a histogram of their classes.
_HISTOGRAM_FROM = 24


def encode_integers(chunks: Iterable[Integers]) -> Payload:
    """Each chunk but the last has `CHUNK` numbers."""
    coder = stream.queue.RangeEncoder()
    for chunk in chunks:
        _write_chunk(coder, chunk)
    words: NDArray[np.uint32] = coder.get_compressed()
    return words.astype("<u4", copy=False).view(np.uint8)


def decode_integers(payload: Payload, size: int) -> Iterator[tuple[slice, Integers]]:
    """Each chunk with its place. Time and memory depend on `size`, whatever the bytes are."""
    if len(payload) % 4:
        raise ValueError("its code is cut short")
    coder = stream.queue.RangeDecoder(np.frombuffer(payload.tobytes(), "<u4"))
    try:
        for place in places(size):
            yield place, _read_chunk(coder, place.stop - place.start)
    except AssertionError:
        raise ValueError("its code is invalid") from None
    if not coder.maybe_exhausted():
        raise ValueError("its code goes on past the last number")


def places(size: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


def _write_chunk(coder: Any, values: Integers) -> None:
    mask = values != 0
    _write_mask(coder, mask)
    values = values.compress(mask)
    coder.encode(np.packbits(values < 0).astype(np.int32), _uniform(256))
    sizes = np.abs(values)
    for low, high in pairwise(_RUNGS):
        if not len(sizes):
            break
        mask = sizes >= high
        _write_mask(coder, mask)
        if high - low > 1:
            coder.encode(sizes.compress(~mask) - low, _uniform(high - low))
        sizes = sizes.compress(mask)
    assert not len(sizes), "a number is past the limit"


def _read_chunk(coder: Any, size: int) -> Integers:
    nonzero = np.flatnonzero(_read_mask(coder, size))
    signs = coder.decode(_uniform(256), -(-len(nonzero) // 8)).astype(np.uint8)
    sizes, climbing = np.ones(len(nonzero), np.int32), np.arange(len(nonzero))
    for low, high in pairwise(_RUNGS):
        if not len(climbing):
            break
        mask = _read_mask(coder, len(climbing))
        if high - low > 1:
            stopped = climbing.compress(~mask)
            sizes[stopped] = low + coder.decode(_uniform(high - low), len(stopped))
        climbing = climbing.compress(mask)
        sizes[climbing] = high
    if len(climbing):
        raise ValueError("a number in it is too large")
    sizes *= 1 - 2 * np.unpackbits(signs, count=len(sizes)).view(np.int8)
    values = np.zeros(size, np.int32)
    values[nonzero] = sizes
    return values


def _write_mask(coder: Any, mask: Mask) -> None:
    """Its whole blocks, class by class, then the bytes of the rest under a class of their own."""
    packed, whole = np.packbits(mask), len(mask) // (8 * _BLOCK_BYTES)
    blocks, rest = packed[: whole * _BLOCK_BYTES], packed[whole * _BLOCK_BYTES :]
    if whole:
        ones = np.bitwise_count(blocks.view(np.uint64))
        classes = _CLASS_OF.take(ones[::2] + ones[1::2])
        counts = np.bincount(classes, minlength=_CLASSES)
        coder.encode(classes.astype(np.int32), _write_histogram(coder, counts, whole))
        order = np.argsort(classes, kind="stable")
        symbols = blocks.reshape(whole, _BLOCK_BYTES).take(order, axis=0).astype(np.int32).ravel()
        for number, place in _by_class(counts):
            if _EMPTY < number < _FULL:
                coder.encode(symbols[place], _byte_model(number))
    if len(rest):
        number = int(_CLASS_OF[int(np.bitwise_count(rest).sum()) * _BLOCK_BYTES // len(rest)])
        coder.encode(number, _uniform(_CLASSES))
        if _EMPTY < number < _FULL:
            coder.encode(rest.astype(np.int32), _byte_model(number))


def _read_mask(coder: Any, size: int) -> Mask:
    packed, whole = np.empty(-(-size // 8), np.uint8), size // (8 * _BLOCK_BYTES)
    blocks, rest = packed[: whole * _BLOCK_BYTES], packed[whole * _BLOCK_BYTES :]
    if whole:
        classes = coder.decode(_read_histogram(coder, whole), whole).astype(np.uint8)
        symbols = np.empty_like(blocks)
        for number, place in _by_class(np.bincount(classes)):
            symbols[place] = _read_bytes(coder, number, place.stop - place.start)
        order = np.argsort(classes, kind="stable")
        blocks.reshape(whole, _BLOCK_BYTES)[order] = symbols.reshape(whole, _BLOCK_BYTES)
    if len(rest):
        rest[:] = _read_bytes(coder, coder.decode(_uniform(_CLASSES)), len(rest))
    return np.unpackbits(packed, count=size).view(bool)


def _read_bytes(coder: Any, number: int, count: int) -> Any:
    if _EMPTY < number < _FULL:
        return coder.decode(_byte_model(number), count)
    return 255 * (number == _FULL)


def _by_class(counts: NDArray[np.intp]) -> Iterator[tuple[int, slice]]:
    """Where each class's bytes lie, once the blocks are sorted."""
    start = 0
    for number, count in enumerate(counts.tolist()):
        if count:
            yield number, slice(start, start := start + count * _BLOCK_BYTES)


def _write_histogram(coder: Any, counts: NDArray[np.intp], blocks: int) -> Any:
    """Only each count's number of binary digits travels. Returns the model of the classes."""
    if blocks < _HISTOGRAM_FROM:
        return _uniform(_CLASSES)
    digits = np.frexp(counts)[1]
    coder.encode(digits, _uniform(blocks.bit_length() + 1))
    return _class_model(digits)


def _read_histogram(coder: Any, blocks: int) -> Any:
    if blocks < _HISTOGRAM_FROM:
        return _uniform(_CLASSES)
    return _class_model(coder.decode(_uniform(blocks.bit_length() + 1), _CLASSES))


def _class_model(digits: Integers) -> Any:
    if not digits.any():
        raise ValueError("its table is empty")
    return stream.model.Categorical(((1 << digits) >> 1).astype(float), perfect=False)


@cache
def _byte_model(number: int) -> Any:
    """From whole numbers, so that every machine builds the same table."""
    one, zero = _DENSITIES[number], 256 - _DENSITIES[number]
    chances = [one ** byte.bit_count() * zero ** (8 - byte.bit_count()) for byte in range(256)]
    return stream.model.Categorical(np.array(chances, float), perfect=False)


@cache
def _uniform(size: int) -> Any:
    return stream.model.Uniform(size)
