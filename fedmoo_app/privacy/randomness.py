"""Draws that protect privacy. They never derive from `seed`, which every site knows."""

import contextlib
import hashlib
import math
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import DTypeLike, NDArray

# The standard normal's, at the uniform draws that random words stand for.
Quantiles = Callable[[NDArray[np.uint64]], NDArray[np.float64]]
_ZEROS = memoryview(bytes(2**18))


def _uniform(words: NDArray[np.uint64]) -> NDArray[np.float64]:
    return np.asarray(((words >> 12) + 0.5) / 2.0**52)


def _scipy_quantiles(words: NDArray[np.uint64]) -> NDArray[np.float64]:
    # Imported only here, since a site starts a process for each message.
    from scipy.special import ndtri

    return np.asarray(ndtri(_uniform(words)))


class Stream:
    """ChaCha20's keystream. A key must serve one stream only."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
        # A caller may put a faster form of the same function here.
        self.quantiles: Quantiles = _scipy_quantiles

    def integers(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        values = np.empty(size, np.dtype(dtype).newbyteorder("<"))
        raw = values.view(np.uint8).data
        for start in range(0, len(raw), len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: len(raw) - start], raw[start:])
        return values

    def uniform(self, size: int) -> NDArray[np.float64]:
        """Strictly between 0 and 1."""
        return _uniform(self.integers(size, np.uint64))

    def coins(self, size: int, chance: float) -> NDArray[np.bool_]:
        """The same as `uniform(size) < chance`."""
        return np.asarray(self.integers(size, np.uint64) < math.ceil(chance * 2**52 - 0.5) << 12)

    def normal(self, size: int) -> NDArray[np.float64]:
        return self.quantiles(self.integers(size, np.uint64))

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


def lasting_secret(path: Path) -> bytes:
    """It is drawn at its first use. Where it cannot be kept, each call draws another."""
    drawn = secrets.token_bytes(32)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(drawn)
    with contextlib.suppress(OSError):
        if len(kept := path.read_bytes()) == len(drawn):
            return kept
    return drawn
