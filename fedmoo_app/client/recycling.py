"""Large vectors whose memory is used again, since fresh pages cost more than filling them."""

import weakref
from collections import deque

import numpy as np

from fedmoo_app.protocol.exchange import Vector

# The C allocator reuses smaller blocks by itself.
_FEWEST_BYTES = 4 * 2**20
_MOST_SPARES = 6


class Recycler:
    """Safe to share among threads."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._spares: deque[Vector] = deque(maxlen=_MOST_SPARES)

    def empty(self) -> Vector:
        """An unfilled vector. Its memory comes back once it and all its views are gone."""
        if 4 * self._size < _FEWEST_BYTES:
            return np.empty(self._size, np.float32)
        try:
            memory = self._spares.pop()
        except IndexError:
            memory = np.empty(self._size, np.float32)
        # Behind a memoryview, so that NumPy ties views to `vector` and not to `memory`.
        vector = np.frombuffer(memory.data, np.float32)
        weakref.finalize(vector, self._spares.append, memory)
        return vector
