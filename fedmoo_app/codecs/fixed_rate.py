"""Codecs whose length is known in advance: two unbiased quantisers, and top-k sparsification.

The quantisers give each bucket of values its own scale, so small layers keep their precision.
"""

import numpy as np

from fedmoo_app.codecs.base import Codec, Payload, Vector, pack_codes, packed_nbytes, unpack_codes

BUCKET = 128
_SEED_BYTES = 8


class FedPAQ(Codec):
    """Rounds magnitudes stochastically to s = 2^(bits - 1) - 1 levels (Reisizadeh et al., 2020).

    The norm is the bucket's largest magnitude m, and an entry's variance is at most (m / s)^2 / 4.
    """

    def __init__(self, bits: int) -> None:
        self._bits, self._levels = bits, 2 ** (bits - 1) - 1

    def nbytes(self, size: int) -> int:
        return 4 * _bucket_count(size) + packed_nbytes(size, self._bits)

    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload:
        buckets = _in_buckets(vector)
        norms = np.abs(buckets).max(axis=1)
        levels = (_ratio(buckets, norms) + 1) * self._levels
        noise = rng.random(buckets.shape, np.float32)
        codes = _rounded(levels, noise, 2 * self._levels, len(vector), self._bits)
        return np.concatenate([norms.view(np.uint8), codes])

    def decode(self, payload: Payload, size: int) -> Vector:
        boundary = 4 * _bucket_count(size)
        norms = payload[:boundary].view(np.float32)
        codes = unpack_codes(payload[boundary:], size, self._bits).astype(np.float32)
        vector: Vector = (codes - self._levels) * _spread(norms / self._levels, size)
        return vector


class Dither(Codec):
    """Subtractive dithering, with 2^bits levels between the bucket's extremes.

    The receiver draws the sender's noise from a seed and subtracts it. Every entry then has a
    variance of step^2 / 12, which is half of what stochastic rounding gives on average.
    """

    def __init__(self, bits: int) -> None:
        self._bits, self._top = bits, 2**bits - 1

    def nbytes(self, size: int) -> int:
        return _SEED_BYTES + 8 * _bucket_count(size) + packed_nbytes(size, self._bits)

    def encode(self, vector: Vector, rng: np.random.Generator) -> Payload:
        buckets = _in_buckets(vector)
        lows = buckets.min(axis=1)
        spans = buckets.max(axis=1) - lows
        seed = np.frombuffer(rng.bytes(_SEED_BYTES), np.uint8)
        levels = _ratio(buckets - lows[:, None], spans) * self._top
        noise = _noise(seed, buckets.size).reshape(buckets.shape)
        codes = _rounded(levels, noise, self._top, len(vector), self._bits)
        return np.concatenate([seed, lows.view(np.uint8), spans.view(np.uint8), codes])

    def decode(self, payload: Payload, size: int) -> Vector:
        boundary = _SEED_BYTES + 8 * _bucket_count(size)
        lows, spans = payload[_SEED_BYTES:boundary].view(np.float32).reshape(2, -1)
        codes = unpack_codes(payload[boundary:], size, self._bits).astype(np.float32)
        levels = codes + 0.5 - _noise(payload[:_SEED_BYTES], size)
        vector = _spread(lows, size) + levels * _spread(spans / self._top, size)
        return vector.astype(np.float32, copy=False)


class TopK(Codec):
    """Sends the largest entries in float32, and then their positions in as few bits as possible.

    It is biased, so it is used with error feedback (Stich et al., 2018).
    """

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


def _noise(seed: Payload, size: int) -> Vector:
    """Draw uniform noise from the raw stream, which NumPy keeps the same across releases."""
    raw = np.random.PCG64(int.from_bytes(seed.tobytes(), "little")).random_raw(-(-size // 4))
    return (raw.view(np.uint16)[:size].astype(np.float32) + 0.5) / 2**16


def _bucket_count(size: int) -> int:
    return -(-size // BUCKET)


def _in_buckets(vector: Vector) -> Vector:
    """Pad with the last entry, which leaves the last bucket's extremes as they are."""
    filling = np.full(-len(vector) % BUCKET, vector[-1])
    return np.concatenate([vector, filling]).reshape(-1, BUCKET)


def _spread(by_bucket: Vector, size: int) -> Vector:
    return np.repeat(by_bucket, BUCKET)[:size]


def _ratio(buckets: Vector, scales: Vector) -> Vector:
    """Give zeros where a scale is zero or not finite. The receiver sees that scale itself."""
    usable = (np.isfinite(scales) & (scales > 0))[:, None]
    return np.divide(buckets, scales[:, None], out=np.zeros_like(buckets), where=usable)


def _rounded(levels: Vector, noise: Vector, top: int, size: int, bits: int) -> Payload:
    """Pack floor(levels + noise), without the sum, which would lose the noise's last digits."""
    floors = np.floor(levels)
    codes = np.minimum(floors + (levels - floors >= 1 - noise), top)
    return pack_codes(codes.reshape(-1)[:size].astype(np.uint32), bits)
