"""Stochastic rounding with one step for all layers, then entropy coding (Mitchell et al., 2022)."""

import math
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs.base import Codec, Payload, Vector
from fedmoo_app.codecs.entropy import (
    LIMIT,
    Integers,
    chunk_slices,
    decode_integers,
    encode_integers,
)

Chunks = Iterable[Integers]

# The most steps from zero. The difference of two such coordinates can still be coded.
MAX_COORDINATE = LIMIT // 4

# The header holds a checksum of all that follows it, and the step.
_HEADER = struct.Struct("<If")
_SMALLEST_STEP = 1e-30
_STEP_PER_RMS = 2.0
_USUAL_BITS = 1.5
# Below this size the headers outweigh the code, so a finer step costs little.
_SMALL_MODEL = 4096
_TABLE_BYTES = 64


class Roundable(ABC):
    """A vector on any device. `largest` is the greatest magnitude of its values, or NaN."""

    size: int
    largest: float

    @abstractmethod
    def root_mean_square(self) -> float: ...

    @abstractmethod
    def rounded(self, step: float, rng: np.random.Generator) -> Iterator[Integers]:
        """Yield the vector in units of `step`, with unbiased stochastic rounding, in chunks."""

    def coded(self, step: float, rng: np.random.Generator, result: Vector | None) -> Payload:
        """The code of the rounded vector. `result` gets what that decodes to."""

        def chunks() -> Iterator[Integers]:
            for place, numbers in zip(
                chunk_slices(self.size), self.rounded(step, rng), strict=True
            ):
                if result is not None:
                    _scale(numbers, step, result[place])
                yield numbers

        return encode_integers(chunks())


class HostVector(Roundable):
    def __init__(self, vector: Vector) -> None:
        self._vector, self.size, self.largest = vector, len(vector), max_magnitude(vector)

    def root_mean_square(self) -> float:
        return root_mean_square(self._vector)

    def rounded(self, step: float, rng: np.random.Generator) -> Iterator[Integers]:
        return round_stochastically(self._vector, step, rng)


class Routines:
    """The passes over a whole model, in NumPy. A faster subclass must give the same bits."""

    def roundable(self, vector: Vector) -> Roundable:
        return HostVector(vector)

    def encode_integers(self, chunks: Chunks) -> Payload:
        return encode_integers(chunks)


IN_NUMPY = Routines()


class Lattice(Codec):
    """The error is unbiased, with a variance of at most step^2 / 4.

    With a step of 0, each vector gets a step in proportion to its root mean square.
    """

    fixed_length = False
    coarsens = True
    sends_differences = True

    def __init__(
        self, step: float = 0.0, coarseness: float = 0.0, routines: Routines = IN_NUMPY
    ) -> None:
        self.step, self._coarseness, self._routines = step, coarseness, routines

    def using(self, routines: Routines) -> "Lattice":
        return Lattice(self.step, self._coarseness, routines)

    def steered(self, coarseness: float) -> "Lattice":
        return Lattice(self.step, coarseness, self._routines)

    def nbytes(self, size: int) -> int:
        return 4 * size + _TABLE_BYTES

    def usual_nbytes(self, size: int) -> int:
        return usual_nbytes(size, _USUAL_BITS)

    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload:
        return self.encode_within(vector, rng, self.nbytes(len(vector)))

    def encode_within(self, vector: Vector, rng: np.random.Generator, most: int) -> Payload:
        return self.encode_roundable(self._routines.roundable(vector), rng, most)

    def encode_roundable(self, vector: Roundable, rng: np.random.Generator, most: int) -> Payload:
        return self._fitted(vector, rng, most, None)

    def encode_with_result(
        self, vector: Vector, rng: np.random.Generator, most: int
    ) -> tuple[Payload, Vector]:
        result = np.empty(len(vector), np.float32)
        return self._fitted(self._routines.roundable(vector), rng, most, result), result

    def decode(self, payload: Payload, size: int) -> Vector:
        if len(payload) < _HEADER.size:
            raise ValueError("it is cut short")
        checksum, step = _HEADER.unpack_from(payload.data)
        if checksum != zlib.crc32(payload[4:].data):
            raise ValueError("its checksum is wrong")
        if not math.isfinite(step):
            return np.full(size, np.nan, np.float32)
        vector = np.empty(size, np.float32)
        for place, numbers in decode_integers(payload[_HEADER.size :], size):
            _scale(numbers, step, vector[place])
        return vector

    def _fitted(
        self, vector: Roundable, rng: np.random.Generator, most: int, result: Vector | None
    ) -> Payload:
        """Return a payload of at most `most` bytes. `result` gets what it decodes to."""
        if not math.isfinite(largest := vector.largest):
            if result is not None:
                result.fill(np.nan)
            return _packed(math.nan, np.empty(0, np.uint8))
        coarseness = self._coarseness or _STEP_PER_RMS * fineness(vector.size)
        wanted = self.step or coarseness * vector.root_mean_square()
        step = usable_step(wanted, largest)
        # With a step beyond this, almost every value is rounded to zero.
        coarsest = min(largest * vector.size, 1e30)
        while len(payload := _packed(step, vector.coded(step, rng, result))) > most:
            if step > coarsest:
                zeros = HostVector(np.zeros(vector.size, np.float32))
                return _packed(step, zeros.coded(step, rng, result))
            step = usable_step(step * coarsening(len(payload), most, vector.size), largest)
        return payload


def usual_nbytes(size: int, bits: float) -> int:
    """Return the expected length under automatic steps that give a large model `bits` a weight."""
    return math.ceil(size * (bits - math.log2(fineness(size))) / 8) + _TABLE_BYTES


def coarseness_for(bits: float) -> float:
    """Return the step, in root mean squares, at which an update takes about `bits` per weight."""
    return float(_STEP_PER_RMS * (2**_USUAL_BITS - 1) / (2**bits - 1))


def likely_bits(magnitudes: NDArray[Any]) -> float:
    """Return the bits per integer, with its sign, if the magnitudes are geometric."""
    if not (mean := float(magnitudes.mean(dtype=float))):
        return 0.0
    signs = np.count_nonzero(magnitudes) / len(magnitudes)
    return float((1 + mean) * math.log2(1 + mean) - mean * math.log2(mean) + signs)


def least_cap(size: int) -> int:
    """Return a length that a vector of zeros always fits."""
    return _TABLE_BYTES + size // 8192


def fineness(size: int) -> float:
    """Return the factor by which a small model's automatic step is made finer."""
    return min(1.0, math.sqrt(size / _SMALL_MODEL))


def usable_step(step: float, largest: float) -> float:
    """Round a step to float32, and make it coarse enough to code a magnitude of `largest`."""
    return float(np.float32(max(step, largest / MAX_COORDINATE, _SMALLEST_STEP)))


def coarsening(nbytes: int, most: int, size: int) -> float:
    """Return the factor on the step that should bring `nbytes` down to `most`.

    Doubling the step saves up to one bit per weight, and up to half of a sparse code.
    """
    return max(1.1, min(nbytes / max(most, 1), 16), 2 ** min(8 * (nbytes - most) / size, 16))


def max_magnitude(vector: Vector) -> float:
    # A NaN propagates to both extremes.
    return max(float(vector.max()), -float(vector.min()))


def root_mean_square(vector: Vector) -> float:
    """Avoids a dot product, whose last digits depend on the processor and its threads."""
    parts = (np.square(vector[place], dtype=float).sum() for place in chunk_slices(len(vector)))
    return math.sqrt(sum(parts) / len(vector))


def round_stochastically(
    vector: Vector, step: float, rng: np.random.Generator
) -> Iterator[Integers]:
    for place in chunk_slices(len(vector)):
        levels = vector[place] / np.float32(step)
        floors = np.floor(levels)
        levels -= floors
        levels *= 2**16
        levels -= 0.5
        floors += levels > rounding_noise(len(levels), rng)
        yield floors.astype(np.int32)


def rounding_noise(count: int, rng: np.random.Generator) -> NDArray[np.uint16]:
    noise: NDArray[np.uint16] = rng.bit_generator.random_raw(-(-count // 4)).view(np.uint16)
    return noise[:count]


def _scale(numbers: Integers, step: float, out: Vector) -> None:
    np.multiply(numbers, step, out=out, dtype=np.float32, casting="unsafe")


def _packed(step: float, code: Payload) -> Payload:
    checksum = zlib.crc32(code.data, zlib.crc32(struct.pack("<f", step)))
    return np.concatenate([np.frombuffer(_HEADER.pack(checksum, step), np.uint8), code])
