"""Compiled versions of the NumPy loops around training: standardising samples, and lattice coding.

They give the same bits. Each is one call that releases the interpreter lock, where NumPy and the
entropy coder need up to a hundred calls that hold it.
"""

import ctypes
import functools
import itertools
import math
import struct
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs import entropy
from fedmoo_app.codecs.base import Payload, Vector
from fedmoo_app.codecs.entropy import CHUNK, CLASSES
from fedmoo_app.codecs.lattice import Chunks, HostVector, Roundable, Routines, rounding_noise

# Where each part of a block of memory lies, in bytes.
Regions = dict[str, slice]
Functions = dict[str, Callable[..., float]]

# The range coder's probabilities are multiples of 2^-PRECISION.
PRECISION = 24
_POINTERS = {
    "standardise_uint8": 6,
    "standardise_float32": 6,
    "measure": 2,
    "write_chunk": 4,
    "round_chunk": 6,
}
_STATE, _WHOLE_RANGE = struct.Struct("4Qf"), 2**64 - 1


class Coder(IntEnum):
    """The fields of `_STATE`: the range coder's interval, the numbers of the words that it has
    written and of the symbols that await it, and the lattice's step.
    """

    LOWER, RANGE, WORDS, LISTED, STEP = range(5)


def _regions(**sizes: int) -> Regions:
    ends = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
    return {name: slice(*each) for name, each in zip(sizes, ends, strict=True)}


# A symbol is listed as its interval: the start in the low 32 bits, and the width in the high ones.
TABLES = _regions(byte_models=8 * 256 * CLASSES, class_of=8 * 129, thresholds=8 * 64)
WORKSPACE = _regions(
    coder=128,
    counts=128,
    places=128,
    class_model=128,
    classes=CHUNK // 128,
    mask=CHUNK // 8 + 64,
    values=4 * CHUNK,
    # At most three masks and one offset for each value are listed at a time.
    symbols=8 * 2 * CHUNK,
)


class CompiledRoutines(Routines):
    """Where no code can be compiled, they are NumPy's."""

    def roundable(self, vector: Vector) -> Roundable:
        is_plain = _is_plain(vector, np.float32) and len(vector)
        return _CompiledVector(vector) if is_plain and _compiled() else super().roundable(vector)

    def encode_integers(self, chunks: Chunks) -> Payload:
        if not _compiled():
            return super().encode_integers(chunks)
        encoder = _threads.encoder
        encoder.start(0)
        for chunk in chunks:
            numbers = np.ascontiguousarray(chunk, np.int32)
            encoder.write("write_chunk", numbers.size, numbers.ctypes.data)
        return encoder.sealed()


class Standardiser:
    """Gives (samples[rows] - mean) / std, with both repeated along a sample."""

    def __init__(self, samples: NDArray[Any], mean: Vector, std: Vector) -> None:
        self._shape, width = samples.shape[1:], math.prod(samples.shape[1:])
        tiled = (np.resize(each, width).astype(np.float32) for each in (mean, std))
        self._arrays = samples, np.array([width, len(samples)], np.int64), *tiled
        self._addresses = [each.ctypes.data for each in self._arrays]
        self._kernel = _compiled()[f"standardise_{samples.dtype.name}"]

    @staticmethod
    def takes(samples: NDArray[Any]) -> bool:
        is_plain = _is_plain(samples, np.uint8) or _is_plain(samples, np.float32)
        return is_plain and bool(_compiled())

    def __call__(self, rows: NDArray[np.int64]) -> Vector:
        out = np.empty((len(rows), *self._shape), np.float32)
        listed = rows.astype(np.int64, copy=False).tobytes()
        if self._kernel(len(rows), *self._addresses, listed, out.ctypes.data):
            raise IndexError(f"a row is not among the {len(self._arrays[0])} samples")
        return out


class _CompiledVector(HostVector):
    def __init__(self, vector: Vector) -> None:
        self._vector, self.size, self._address = vector, len(vector), vector.ctypes.data
        self._squares = ctypes.c_double()
        self.largest = _compiled()["measure"](self.size, self._address, ctypes.byref(self._squares))

    def root_mean_square(self) -> float:
        return math.sqrt(self._squares.value / self.size)

    def coded(self, step: float, rng: np.random.Generator, result: Vector | None) -> Payload:
        assert result is None or (_is_plain(result, np.float32) and len(result) == self.size)
        encoder, out = _threads.encoder, 0 if result is None else result.ctypes.data
        encoder.start(step)
        for first in range(0, self.size, CHUNK):
            noise = rounding_noise(min(CHUNK, self.size - first), rng)
            addresses = self._address + 4 * first, noise.ctypes.data, out and out + 4 * first
            encoder.write("round_chunk", len(noise), *addresses)
        return encoder.sealed()


class _Encoder:
    """A range coder for one thread. It keeps its memory, since fresh pages are slow."""

    def __init__(self) -> None:
        self._memory = np.empty(WORKSPACE["symbols"].stop, np.uint8)
        self._words, self._state = np.empty(0, "<u4"), self._memory.data
        # Threads that start together each make tables, and the cache keeps only one of them.
        self._tables = _tables()
        self._addresses = [self._memory.ctypes.data, self._tables.ctypes.data, 0]

    def start(self, step: float) -> None:
        _STATE.pack_into(self._state, 0, 0, _WHOLE_RANGE, 0, 0, step)

    def write(self, kernel: str, count: int, *addresses: int) -> None:
        assert count <= CHUNK
        # A symbol makes at most one word. A value makes a bit in each mask, and one offset.
        most = (len(entropy.THRESHOLDS) + 1) * (count // 7 + 32) + count
        if (written := _STATE.unpack_from(self._state)[Coder.WORDS]) + most > len(self._words):
            earlier, self._words = self._words, np.empty(2 * written + most, "<u4")
            self._words[:written], self._addresses[2] = earlier[:written], self._words.ctypes.data
        is_past = _compiled()[kernel](count, *self._addresses, *addresses)
        assert not is_past, "a number is past the limit"

    def sealed(self) -> Payload:
        """End with the one or two words that keep any continuation within the interval."""
        lower, extent, count, _, _ = _STATE.unpack_from(self._state)
        if extent == _WHOLE_RANGE:
            return np.empty(0, np.uint8)
        words, last = self._words, (lower + 2**32 - 1) >> 32
        # A carry runs through the words that it overflows.
        for place in reversed(range(count)) if last >> 32 else ():
            words[place : place + 1] += 1
            if words[place]:
                break
        words[count], words[count + 1] = last % 2**32, 0
        return words[: count + 1 + ((lower + extent) >> 32 == last)].copy().view(np.uint8)


class _Threads(threading.local):
    @property
    def encoder(self) -> _Encoder:
        if "own" not in vars(self):
            self.own = _Encoder()
        return self.own


_threads = _Threads()


@functools.cache
def _tables() -> Payload:
    """The kernel's bytes have their first bit lowest, and the format's have it highest."""
    tables = np.zeros(TABLES["thresholds"].stop, np.uint8)
    models, class_of, thresholds = (tables[each].view(np.int64) for each in TABLES.values())
    mirrored = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")
    for number, model in enumerate(models.reshape(CLASSES, 256)[: entropy.FULL]):
        starts = np.arange(256) << (PRECISION - 8)
        if number != entropy.EMPTY:
            # Every symbol gets one unit, and `constriction` shares out the rest like this.
            sums = np.cumsum([0, *entropy.byte_chances(number)])
            starts = (sums[:-1] * ((2**PRECISION - 256) / sums[-1])).astype(int) + np.arange(256)
        model[:] = (starts + (np.diff(starts, append=2**PRECISION) << 32))[mirrored]
    class_of[:], thresholds[: len(entropy.THRESHOLDS)] = entropy.CLASS_OF, entropy.THRESHOLDS
    return tables


def _is_plain(array: NDArray[Any], dtype: type[np.generic]) -> bool:
    return array.dtype == dtype and array.flags.c_contiguous


@functools.cache
def _compiled() -> Functions:
    def emit(module: Any) -> None:
        from fedmoo_app.kernels import routines_program

        routines_program.emit(module)

    try:
        from fedmoo_app.kernels.library import machine_code

        format_ = CHUNK, CLASSES, entropy.BLOCK_BYTES, entropy.HISTOGRAM_FROM, entropy.THRESHOLDS
        code = machine_code(("routines", format_), emit)
    except Exception:
        return {}
    return {name: code.function(name, pointers) for name, pointers in _POINTERS.items()}
