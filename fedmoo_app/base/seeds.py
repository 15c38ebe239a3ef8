"""Every random draw derives from (seed, purpose, round, client), never from shared state."""

import zlib

import numpy as np


def generator(
    seed: int, purpose: str, server_round: int = 0, client: int = 0
) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), server_round, client])


def integer_seed(seed: int, purpose: str, server_round: int = 0, client: int = 0) -> int:
    """A seed for libraries that keep a generator of their own."""
    return int(generator(seed, purpose, server_round, client).integers(2**31))
