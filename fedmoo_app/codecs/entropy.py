"""Codes integers close to their entropy, with `constriction`'s range coder.

Magnitudes are binarised against the thresholds 1, 2, 3, 4, 6, 8, 12 and so on. Each threshold gives
a bit mask over the values that reached the previous one. For speed, the coder takes eight bits of a
mask as one symbol. Each block of 128 bits has its own density, which adapts to layers and rows.

`kernels/routines_program.py` writes the same format in compiled code.
"""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from constriction import stream
from numpy.typing import NDArray

from fedmoo_app.codecs.base import Payload

Integers = NDArray[np.int32]
Mask = NDArray[np.bool_]

# Numbers are coded this many at a time, so that every pass over them stays in the cache.
CHUNK = 1 << 17
# Every magnitude must be below this.
LIMIT = 1 << 22

THRESHOLDS = (1, *(size << shift for shift in range(21) for size in (2, 3)), LIMIT)
BLOCK_BYTES = 16
# NumPy moves single items of this type much faster than rows of bytes.
_BLOCK = np.dtype((np.void, BLOCK_BYTES))
# The density classes in 256ths. They are spaced as sin^2, which equalises the sampling noise.
_DENSITIES = (0, 4, 17, 37, 64, 95, 128, 161, 192, 219, 239, 252, 256)
CLASSES = len(_DENSITIES)
EMPTY, FULL = 0, CLASSES - 1
# A block's density class, indexed by its number of ones.
CLASS_OF = np.searchsorted(
    [1, 5, 13, 25, 40, 56, 73, 89, 104, 116, 124, 128], np.arange(129), side="right"
).astype(np.uint8)
# With fewer blocks than this, a histogram of their classes costs more than it saves.
HISTOGRAM_FROM = 24


def encode_integers(chunks: Iterable[Integers]) -> Payload:
    """Every chunk except the last must have `CHUNK` values."""
    coder = stream.queue.RangeEncoder()
    for chunk in chunks:
        _write_chunk(coder, chunk)
    words: NDArray[np.uint32] = coder.get_compressed()
    return words.astype("<u4", copy=False).view(np.uint8)


def decode_integers(payload: Payload, size: int) -> Iterator[tuple[slice, Integers]]:
    """Yield each chunk with its slice. Time and memory are bounded by `size`, for any bytes."""
    if len(payload) % 4:
        raise ValueError("its code is cut short")
    coder = stream.queue.RangeDecoder(np.frombuffer(payload.tobytes(), "<u4"))
    try:
        for place in chunk_slices(size):
            yield place, _read_chunk(coder, place.stop - place.start)
    except AssertionError:
        raise ValueError("its code is invalid") from None
    if not coder.maybe_exhausted():
        raise ValueError("its code continues after the last value")


def chunk_slices(size: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


def _write_chunk(coder: Any, values: Integers) -> None:
    mask = values != 0
    _write_mask(coder, mask)
    values = values.compress(mask)
    coder.encode(np.packbits(values < 0).astype(np.int32), _uniform(256))
    sizes = np.abs(values)
    for low, high in pairwise(THRESHOLDS):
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
    sizes, remaining = np.ones(len(nonzero), np.int32), np.arange(len(nonzero))
    for low, high in pairwise(THRESHOLDS):
        if not len(remaining):
            break
        mask = _read_mask(coder, len(remaining))
        if high - low > 1:
            stopped = remaining.compress(~mask)
            sizes[stopped] = low + coder.decode(_uniform(high - low), len(stopped))
        remaining = remaining.compress(mask)
        sizes[remaining] = high
    if len(remaining):
        raise ValueError("a number in it is too large")
    sizes *= 1 - 2 * np.unpackbits(signs, count=len(sizes)).view(np.int8)
    values = np.zeros(size, np.int32)
    values[nonzero] = sizes
    return values


def _write_mask(coder: Any, mask: Mask) -> None:
    """Write the whole blocks class by class, and then the remainder with a class of its own."""
    packed, whole = np.packbits(mask), len(mask) // (8 * BLOCK_BYTES)
    blocks, rest = packed[: whole * BLOCK_BYTES], packed[whole * BLOCK_BYTES :]
    if whole:
        ones = np.bitwise_count(blocks.view(np.uint64))
        classes = CLASS_OF.take(ones[::2] + ones[1::2])
        counts = np.bincount(classes, minlength=CLASSES)
        coder.encode(classes.astype(np.int32), _write_histogram(coder, counts, whole))
        order = np.argsort(classes, kind="stable")
        symbols = blocks.view(_BLOCK).take(order).view(np.uint8).astype(np.int32)
        for number, place in _by_class(counts):
            if EMPTY < number < FULL:
                coder.encode(symbols[place], _byte_model(number))
    if len(rest):
        number = int(CLASS_OF[int(np.bitwise_count(rest).sum()) * BLOCK_BYTES // len(rest)])
        coder.encode(number, _uniform(CLASSES))
        if EMPTY < number < FULL:
            coder.encode(rest.astype(np.int32), _byte_model(number))


def _read_mask(coder: Any, size: int) -> Mask:
    packed, whole = np.empty(-(-size // 8), np.uint8), size // (8 * BLOCK_BYTES)
    blocks, rest = packed[: whole * BLOCK_BYTES], packed[whole * BLOCK_BYTES :]
    if whole:
        classes = coder.decode(_read_histogram(coder, whole), whole).astype(np.uint8)
        symbols = np.empty_like(blocks)
        for number, place in _by_class(np.bincount(classes)):
            symbols[place] = _read_bytes(coder, number, place.stop - place.start)
        order = np.argsort(classes, kind="stable")
        blocks.view(_BLOCK).put(order, symbols.view(_BLOCK))
    if len(rest):
        rest[:] = _read_bytes(coder, coder.decode(_uniform(CLASSES)), len(rest))
    return np.unpackbits(packed, count=size).view(bool)


def _read_bytes(coder: Any, number: int, count: int) -> Any:
    if EMPTY < number < FULL:
        return coder.decode(_byte_model(number), count)
    return 255 * (number == FULL)


def _by_class(counts: NDArray[np.intp]) -> Iterator[tuple[int, slice]]:
    """Yield the slice of each class's bytes, once the blocks are sorted by class."""
    start = 0
    for number, count in enumerate(counts.tolist()):
        if count:
            yield number, slice(start, start := start + count * BLOCK_BYTES)


def _write_histogram(coder: Any, counts: NDArray[np.intp], blocks: int) -> Any:
    """Write only the bit length of each count, and return the entropy model of the classes."""
    if blocks < HISTOGRAM_FROM:
        return _uniform(CLASSES)
    digits = np.frexp(counts)[1]
    coder.encode(digits, _uniform(blocks.bit_length() + 1))
    return _class_model(tuple(digits.tolist()))


def _read_histogram(coder: Any, blocks: int) -> Any:
    if blocks < HISTOGRAM_FROM:
        return _uniform(CLASSES)
    return _class_model(tuple(coder.decode(_uniform(blocks.bit_length() + 1), CLASSES).tolist()))


@lru_cache(1024)
def _class_model(digits: tuple[int, ...]) -> Any:
    if not any(digits):
        raise ValueError("its histogram is empty")
    return stream.model.Categorical(np.array([1 << n >> 1 for n in digits], float), perfect=False)


def byte_chances(number: int) -> NDArray[np.float64]:
    """Of a density class. They come from integers, so that every machine builds the same table."""
    one, zero = _DENSITIES[number], 256 - _DENSITIES[number]
    chances = [one ** byte.bit_count() * zero ** (8 - byte.bit_count()) for byte in range(256)]
    return np.array(chances, float)


@cache
def _byte_model(number: int) -> Any:
    return stream.model.Categorical(byte_chances(number), perfect=False)


@cache
def _uniform(size: int) -> Any:
    return stream.model.Uniform(size)
