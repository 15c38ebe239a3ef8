"""Shamir's secret sharing (1979) of 16-byte seeds, in a prime field.

pycryptodome's multiplies bit by bit in Python, and takes seconds for one large neighbourhood.
"""

import math
import secrets
from collections.abc import Mapping

SEED_BYTES = 16
# The largest prime of that many bytes.
PRIME = 2**128 - 159


def new_seed() -> bytes:
    return secrets.randbelow(PRIME).to_bytes(SEED_BYTES)


def shares_of(seed: bytes, count: int, threshold: int) -> list[bytes]:
    """A random polynomial's values at 1 to `count`. At 0 it is the seed, one of `new_seed`."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(seed)]
    shares = []
    for x in range(1, count + 1):
        y = 0
        for coefficient in coefficients:
            y = y * x + coefficient
        shares.append((y % PRIME).to_bytes(SEED_BYTES))
    return shares


def seed_of(shares: Mapping[int, bytes]) -> bytes:
    """Lagrange's interpolation at 0, from shares by their places."""
    product, total = math.prod(shares), 0
    for x, share in shares.items():
        divisor = x * math.prod(other - x for other in shares if other != x)
        total += int.from_bytes(share) * pow(divisor % PRIME, -1, PRIME)
    return (product * total % PRIME).to_bytes(SEED_BYTES)
