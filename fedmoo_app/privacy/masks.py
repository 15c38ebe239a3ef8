"""An update as whole numbers that add up under masks (Bonawitz et al., 2017)."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.privacy.keys import KeyPair, derived
from fedmoo_app.privacy.randomness import Stream

# Figures are fixed-point numbers with 32 bits on each side, which leaves room for their sum.
FIGURE_STEP, LARGEST_FIGURE = 2.0**-32, 2.0**29


class Figures(NamedTuple):
    """What a client adds beside its parameters and buffers. Each is times its weight."""

    loss: float = 0.0
    within: float = 0.0
    root_mean_square: float = 0.0
    largest: float = 0.0


@dataclass
class Words:
    """The parameters' `codes`, and in `wide` their checksum, the figures and the buffers.

    Both wrap around, and only the lowest bits of the codes travel.
    """

    codes: NDArray[np.uint32]
    wide: NDArray[np.uint64]

    @classmethod
    def zeros(cls, parameters: int, buffers: int) -> Self:
        return cls(np.zeros(parameters, np.uint32), np.zeros(wide_size(buffers), np.uint64))

    @classmethod
    def of(cls, codes: NDArray[np.int64], figures: NDArray[np.float64]) -> Self:
        wide = np.append(_checksum(codes), np.rint(figures / FIGURE_STEP).astype(np.int64))
        return cls(codes.astype(np.uint32), wide.astype(np.uint64))

    def add_own_mask(self, seed: bytes, is_added: bool) -> None:
        self._add(derived(seed, b"own mask"), is_added)

    def add_pair_mask(self, own: KeyPair, other: bytes, is_added: bool) -> None:
        self._add(own.agreed(other, b"pair mask"), is_added)

    def read(self, bits: int) -> tuple[NDArray[np.int64], NDArray[np.float64]] | None:
        """Of an unmasked sum. None if it overflowed, or a mask or an update was wrong."""
        half = 1 << bits - 1
        codes = (self.codes.astype(np.int64) + half) % (2 * half) - half
        wide = self.wide.astype(np.int64)
        figures = wide[1:].astype(np.float64) * FIGURE_STEP
        return (codes, figures) if wide[0] == _checksum(codes) else None

    def _add(self, key: bytes, is_added: bool) -> None:
        stream, operation = Stream(key), np.add if is_added else np.subtract
        for part in (self.codes, self.wide):
            operation(part, stream.integers(len(part), part.dtype), out=part)


def wide_size(buffers: int) -> int:
    return 1 + len(Figures._fields) + buffers


def _checksum(codes: NDArray[np.int64]) -> np.int64:
    """Linear, so that the sum of the clients' is that of the sum. It wraps around."""
    factors = Stream(bytes(32)).integers(len(codes), np.int64)
    return np.int64((codes * factors).sum())
