"""Vectors of a model's size. The system clears fresh memory, which for a large one takes long."""

import functools
import weakref
from collections import deque

import numpy as np

from fedmoo_app.protocol.arrays import Vector

_FEWEST_VALUES, _MOST_VALUES_KEPT = 2**20, 2**26


def empty_vector(size: int) -> Vector:
    """The memory of a large one is used again, once it and all its views are gone."""
    if size < _FEWEST_VALUES:
        return np.empty(size, np.float32)
    free = _free_of(size)
    try:
        memory = free.pop()
    except IndexError:
        memory = np.empty(size, np.float32)
    # Views of a plain view would refer to `memory` itself.
    vector = np.frombuffer(memory.data, np.float32)
    weakref.finalize(vector, free.append, memory)
    return vector


# A run has two sizes: with the buffers, and without.
@functools.lru_cache(maxsize=2)
def _free_of(size: int) -> deque[Vector]:
    return deque(maxlen=_MOST_VALUES_KEPT // size)
