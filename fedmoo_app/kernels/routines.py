"""Compiled versions of the NumPy loops around training: standardising samples, and lattice coding.

They give the same bits. Each is one call that releases the interpreter lock, where NumPy and the
entropy coder need up to a hundred calls that hold it.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs import entropy
from fedmoo_app.codecs.base import Payload, Vector
from fedmoo_app.codecs.entropy import CHUNK, CLASSES, Integers, chunk_slices
from fedmoo_app.codecs.lattice import Chunks, Roundable, Routines, rounding_noise

# Where each part of a block of memory lies, in bytes.
Regions = dict[str, slice]
Functions = dict[str, Callable[..., float]]

# The range coder's probabilities are multiples of 2^-PRECISION.
PRECISION = 24
_POINTERS = {
    "standardise_uint8": 5,
    "standardise_float32": 5,
    "measure": 2,
    "round": 4,
    "scale": 3,
    "write_chunk": 4,
}


class Coder(IntEnum):
    """The range coder's interval, the words that it has written, and the symbols that await it."""

    LOWER, RANGE, WORDS, LISTED = range(4)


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
        if (code := _compiled()) and _is_plain(vector, np.float32) and len(vector):
            return _Measured(vector, code)
        return super().roundable(vector)

    def encode_integers(self, chunks: Chunks) -> Payload:
        if not (code := _compiled()):
            return super().encode_integers(chunks)
        own = _encoder
        own.start()
        for chunk in chunks:
            own.write(code["write_chunk"], np.ascontiguousarray(chunk, np.int32))
        return own.sealed()

    def scale(self, numbers: Integers, step: float, out: Vector) -> None:
        is_plain = _is_plain(numbers, np.int32) and _is_plain(out, np.float32)
        if (code := _compiled()) and is_plain and numbers.shape == out.shape:
            _call(code["scale"], len(out), numbers, np.array([step], np.float32), out)
        else:
            super().scale(numbers, step, out)


def standardiser(
    samples: NDArray[Any], mean: Vector, std: Vector
) -> Callable[[NDArray[np.int64]], Vector] | None:
    """A function that gives (samples[rows] - mean) / std, with both repeated along a sample."""
    width = math.prod(samples.shape[1:])
    is_plain = _is_plain(samples, np.uint8) or _is_plain(samples, np.float32)
    if not (is_plain and width % len(mean) == 0 and (code := _compiled())):
        return None
    kernel = code[f"standardise_{samples.dtype.name}"]
    tiled = [np.tile(each.astype(np.float32), width // len(mean)) for each in (mean, std)]

    def standardised(rows: NDArray[np.int64]) -> Vector:
        out = np.empty((len(rows), *samples.shape[1:]), np.float32)
        shape = np.array([width, len(samples)])
        if _call(kernel, len(rows), samples, np.concatenate([shape, rows]), *tiled, out):
            raise IndexError(f"a row is not among the {len(samples)} samples")
        return out

    return standardised


class _Measured(Roundable):
    def __init__(self, vector: Vector, code: Functions) -> None:
        self._vector, self._code, self.size = vector, code, len(vector)
        self._squares = np.empty(-(-self.size // CHUNK))
        self.largest = _call(code["measure"], self.size, vector, self._squares)

    def root_mean_square(self) -> float:
        # As NumPy's floats, which Python adds plainly.
        return math.sqrt(sum(self._squares) / self.size)

    def rounded(self, step: float, rng: np.random.Generator) -> Iterator[Integers]:
        divisor = np.array([step], np.float32)
        for place in chunk_slices(self.size):
            values = self._vector[place]
            noise, out = rounding_noise(len(values), rng), np.empty(len(values), np.int32)
            _call(self._code["round"], len(values), values, divisor, noise, out)
            yield out


class _Encoder(threading.local):
    """Each thread's range coder. It keeps its memory, since fresh pages are slow."""

    def __init__(self) -> None:
        self._memory, self._words = np.empty(0, np.uint8), np.empty(0, np.uint32)

    def start(self) -> None:
        if not len(self._memory):
            self._memory = np.empty(WORKSPACE["symbols"].stop, np.uint8)
            self._coder = self._memory[WORKSPACE["coder"]].view(np.uint64)[: len(Coder)]
        self._coder[:] = 0
        self._coder[Coder.RANGE] = 2**64 - 1

    def write(self, kernel: Callable[..., float], chunk: Integers) -> None:
        assert chunk.ndim == 1 and len(chunk) <= CHUNK
        # A symbol makes at most one word, and a value makes a bit in each mask and one offset.
        most = (len(entropy.THRESHOLDS) + 1) * (len(chunk) // 7 + 32) + len(chunk)
        if (written := int(self._coder[Coder.WORDS])) + most > len(self._words):
            earlier, self._words = self._words, np.empty(2 * written + most, np.uint32)
            self._words[:written] = earlier[:written]
        is_past = _call(kernel, len(chunk), self._memory, _tables(), self._words, chunk)
        assert not is_past, "a number is past the limit"

    def sealed(self) -> Payload:
        """End with the one or two words that keep any continuation within the interval."""
        lower, extent, count, _ = self._coder.tolist()
        if extent == 2**64 - 1:
            return np.empty(0, np.uint8)
        words, last = self._words, (lower + 2**32 - 1) >> 32
        for place in reversed(range(count)) if last >> 32 else ():
            words[place : place + 1] += 1
            if words[place]:
                break
        words[count], words[count + 1] = last % 2**32, 0
        return words[: count + 1 + ((lower + extent) >> 32 == last)].astype("<u4").view(np.uint8)


_encoder = _Encoder()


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


def _call(kernel: Callable[..., float], count: int, *arrays: NDArray[Any]) -> float:
    return kernel(count, *[each.ctypes.data for each in arrays])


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
