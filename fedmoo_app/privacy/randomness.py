"""Draws that protect privacy. They never derive from `seed`, which every site knows."""

import hashlib
import secrets
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import DTypeLike, NDArray


class Stream:
    """ChaCha20's keystream. A key must serve one stream only."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()

    def integers(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        kind = np.dtype(dtype).newbyteorder("<")
        return np.frombuffer(self._cipher.update(bytes(size * kind.itemsize)), kind)

    def uniform(self, size: int) -> NDArray[np.float64]:
        """Strictly between 0 and 1."""
        return np.asarray(((self.integers(size, np.uint64) >> 12) + 0.5) / 2.0**52)

    def normal(self, size: int) -> NDArray[np.float64]:
        # Imported only here, since a site starts a process for each message.
        from scipy.special import ndtri

        return np.asarray(ndtri(self.uniform(size)))

    def seed(self) -> int:
        """For a generator of another library."""
        return int(self.integers(1, np.uint64)[0] >> 1)


def secret_stream(privacy_seed: str, purpose: str, server_round: int, client: int = 0) -> Stream:
    """From the operating system, unless a test has fixed `privacy-seed`."""
    if not privacy_seed:
        return Stream(secrets.token_bytes(32))
    return Stream(
        hashlib.sha256(ascii((privacy_seed, purpose, server_round, client)).encode()).digest()
    )
