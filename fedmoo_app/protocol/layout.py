"""The Layout seam: each tensor's role, which decides what travels and so every byte count."""

import enum
import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Payload

# A parameter that moves this far in one round is on its way to overflow.
LARGEST_STEP = 1e6


class Role(enum.StrEnum):
    # Trained and averaged. Criteria, optimisers, codecs and aggregators see only these.
    SHARED = enum.auto()
    # Changed by training, but not by gradients. Travels in float32, and takes a plain mean.
    BUFFER = enum.auto()
    # Never changes, so it never goes up, and comes down only to a client that builds another.
    FROZEN = enum.auto()
    # Each client trains its own, which never travels. Its first values come down as if frozen.
    LOCAL = enum.auto()


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    role: Role
    item_bytes: int = 4
    # For a buffer. One whose meaning is unknown may be a large count or sum.
    largest_change: float = 1e15
    # Such as a running variance.
    non_negative: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """A model's weights are one float32 vector: the shared entries, then the buffers.

    Its frozen entries are one payload, each in its own dtype, and the local ones' first values
    follow them in float32.
    """

    entries: tuple[Entry, ...]

    def having(self, role: Role) -> list[Entry]:
        return [entry for entry in self.entries if entry.role is role]

    @cached_property
    def parameters(self) -> int:
        return sum(entry.size for entry in self.having(Role.SHARED))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [entry.shape for entry in self.having(Role.SHARED)]

    @cached_property
    def buffers(self) -> int:
        return sum(entry.size for entry in self.having(Role.BUFFER))

    @cached_property
    def frozen(self) -> int:
        return sum(entry.size for entry in self.having(Role.FROZEN))

    @cached_property
    def local(self) -> int:
        return sum(entry.size for entry in self.having(Role.LOCAL))

    @cached_property
    def frozen_nbytes(self) -> int:
        frozen = sum(entry.size * entry.item_bytes for entry in self.having(Role.FROZEN))
        return frozen + 4 * self.local

    @cached_property
    def largest_change(self) -> NDArray[np.float64]:
        """For each value of the buffers."""
        return self._by_buffer_value([e.largest_change for e in self.having(Role.BUFFER)], float)

    @cached_property
    def non_negative(self) -> NDArray[np.bool_]:
        """A mask over the buffers."""
        return self._by_buffer_value([e.non_negative for e in self.having(Role.BUFFER)], bool)

    def frozen_digest(self, values: Payload) -> str:
        """Equal only for the same values in the same layout; empty where nothing is frozen."""
        if not self.frozen_nbytes:
            return ""
        digest = hashlib.sha256(ascii(self.entries).encode())
        digest.update(values.data)
        return digest.hexdigest()

    def _by_buffer_value(self, by_entry: list[Any], dtype: type) -> NDArray[Any]:
        sizes = np.array([entry.size for entry in self.having(Role.BUFFER)], np.int64)
        return np.array(by_entry, dtype).repeat(sizes)
