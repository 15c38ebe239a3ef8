"""The interface of a codec, and the packing of integers into a fixed number of bits."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
Payload = NDArray[np.uint8]


class Codec(ABC):
    """Turns a float32 vector into the bytes that are sent, and back."""

    # True for a biased codec, which needs error feedback.
    feeds_back = False
    # False if a payload may be shorter than `nbytes`. Only the bytes that are sent are counted.
    fixed_length = True
    # True if the payload is the vector's own bytes, so that encoding copies nothing.
    verbatim = False
    # True if it can keep to a cap below `nbytes`, so that a budget need not allow for the worst.
    coarsens = False
    # True if, as a downlink codec, it sends each client the delta from the model that it has.
    sends_differences = False
    # The quantisation step of such a codec, or 0 if the step is automatic.
    step = 0.0

    @abstractmethod
    def nbytes(self, size: int) -> int:
        """Return the greatest length of a payload, so that a budget can be kept in advance."""

    def usual_nbytes(self, size: int) -> int:
        """Return the length that a plan should expect."""
        return self.nbytes(size)

    def steered(self, coarseness: float) -> "Codec":
        """Return a codec whose automatic step is `coarseness` times a vector's root mean square.

        With 0, the codec chooses that factor itself.
        """
        return self

    def encode_within(self, vector: Vector, rng: np.random.Generator, most: int) -> Payload:
        """Encode in `most` bytes, which is below `nbytes` only for a codec that `coarsens`."""
        return self.encode(vector, rng)

    def encode_with_result(
        self, vector: Vector, rng: np.random.Generator, most: int
    ) -> tuple[Payload, Vector | None]:
        """Also return what the payload decodes to, if that is known without decoding it."""
        return self.encode_within(vector, rng, most), None

    @abstractmethod
    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload:
        """A vector that is not finite must decode to one that is not finite."""

    @abstractmethod
    def decode(self, payload: Payload, size: int) -> Vector:
        """Raises ValueError for bytes that `encode` cannot have written."""


class Float32(Codec):
    verbatim = True

    def nbytes(self, size: int) -> int:
        return 4 * size

    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload:
        return vector.view(np.uint8)

    def decode(self, payload: Payload, size: int) -> Vector:
        return payload.view(np.float32)


def packed_nbytes(count: int, bits: int) -> int:
    return bits * -(-count // 8)


def pack_codes(codes: NDArray[np.uint32], bits: int) -> Payload:
    """Pack the codes as bit planes, the lowest first, so that each bit takes one pass."""
    return np.concatenate([np.packbits(codes & (1 << bit) != 0) for bit in range(bits)])


def unpack_codes(payload: Payload, count: int, bits: int) -> NDArray[np.uint32]:
    codes = np.zeros(count, np.uint32)
    for plane in payload.reshape(bits, -1)[::-1]:
        codes <<= 1
        codes |= np.unpackbits(plane, count=count)
    return codes
