"""Every random draw derives from (seed, purpose, round, client), never from shared state."""

import contextlib
import random
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

# Held by whoever uses the generators that all threads share.
ONE_AT_A_TIME = threading.RLock()


def generator(
    seed: int, purpose: str, server_round: int = 0, client: int = 0
) -> np.random.Generator:
    key = [seed, zlib.crc32(purpose.encode()), server_round, client]
    # NumPy would make this same array of the list, but slowly.
    is_small = min(key) >= 0 and max(key) < 2**32
    return np.random.Generator(np.random.PCG64(np.array(key, np.uint32) if is_small else key))


def integer_seed(seed: int, purpose: str, server_round: int = 0, client: int = 0) -> int:
    """A seed for libraries that keep a generator of their own."""
    return int(generator(seed, purpose, server_round, client).integers(2**31))


@contextlib.contextmanager
def global_generators(seed: int, of_torch: Any) -> Iterator[None]:
    """For users' code, which draws from Python's, NumPy's or torch's. It runs on one thread at a
    time, and leaves no trace in them.
    """
    with ONE_AT_A_TIME:
        before = random.getstate(), np.random.get_state(), of_torch.get_state()  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        of_torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])  # noqa: NPY002
            of_torch.set_state(before[2])
