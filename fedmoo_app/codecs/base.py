"""What a codec is, and how whole numbers are packed."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Payload, Vector


class Codec(ABC):
    # True for a biased codec, whose sender adds what it left out to its next vector.
    feeds_back = False
    # False if a payload may be shorter than `nbytes`. The ledger counts what was sent.
    fixed_length = True
    # True if the payload is the vector's own bytes, so that packing need copy nothing.
    verbatim = False
    # True if it can keep to a cap below `nbytes`, so that a budget need not allow for the worst.
    coarsens = False
    # True if, as a downlink codec, it sends each client the way from the model that it holds.
    sends_differences = False
    # Of the lattice that those ways lie on; 0 is automatic.
    step = 0.0

    @abstractmethod
    def nbytes(self, size: int) -> int:
        """The most that an encoded vector takes, so that a budget can be kept in advance."""

    def usual_nbytes(self, size: int) -> int:
        """What a plan reckons with."""
        return self.nbytes(size)

    def steered(self, coarseness: float) -> "Codec":
        """With an automatic step of so many root mean squares; 0 leaves it to the codec."""
        return self

    def encode_within(self, vector: Vector, rng: np.random.Generator, most: int) -> Payload:
        """`most` is below `nbytes` only for a codec that `coarsens`."""
        return self.encode(vector, rng)

    def encode_with_result(
        self, vector: Vector, rng: np.random.Generator, most: int
    ) -> tuple[Payload, Vector | None]:
        """Also what the payload decodes to, if the sender knows that without decoding."""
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
    """Every code's lowest bit, then every code's next, and so on: one pass a bit."""
    return np.concatenate([np.packbits(codes & (1 << bit) != 0) for bit in range(bits)])


def unpack_codes(payload: Payload, count: int, bits: int) -> NDArray[np.uint32]:
    codes = np.zeros(count, np.uint32)
    for plane in payload.reshape(bits, -1)[::-1]:
        codes <<= 1
        codes |= np.unpackbits(plane, count=count)
    return codes
