"""Top-k sparsification with error feedback (Stich et al., 2018)."""

import numpy as np

from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.strategies.codecs.base import Codec, pack_codes, packed_nbytes, unpack_codes


class TopK(Codec):
    """The largest entries in float32, then their positions in as few bits as the size allows."""

    feeds_back = True

    def __init__(self, share: float) -> None:
        self._share = share

    def nbytes(self, size: int) -> int:
        return 4 * self._count(size) + packed_nbytes(self._count(size), _position_bits(size))

    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload:
        count = self._count(len(vector))
        magnitudes = np.where(np.isnan(vector), np.inf, np.abs(vector))
        threshold = np.partition(magnitudes, -count)[-count]
        # Ties go to the first positions; argpartition breaks them differently on each processor.
        kept = magnitudes > threshold
        kept[np.flatnonzero(magnitudes == threshold)[: count - kept.sum()]] = True
        positions = pack_codes(np.flatnonzero(kept).astype(np.uint32), _position_bits(len(vector)))
        return np.concatenate([vector[kept].view(np.uint8), positions])

    def decode(self, payload: Payload, size: int) -> Vector:
        count = self._count(size)
        positions = unpack_codes(payload[4 * count :], count, _position_bits(size))
        if positions[-1] >= size or (positions[1:] <= positions[:-1]).any():
            raise ValueError("its positions are out of order or out of range")
        vector = np.zeros(size, np.float32)
        vector[positions] = payload[: 4 * count].view(np.float32)
        return vector

    def _count(self, size: int) -> int:
        return max(1, round(self._share * size))


def _position_bits(size: int) -> int:
    return max(1, (size - 1).bit_length())
