"""The Layout seam: each tensor's role, which decides what travels and so every byte count."""

import enum
import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.protocol.arrays import Payload


class Role(enum.StrEnum):
    # Trained and averaged. Criteria, optimisers, codecs and aggregators see only these.
    SHARED = enum.auto()
    # Changed by training, but not by gradients. Travels in float32, and takes a plain mean.
    BUFFER = enum.auto()
    # Never changes, so it never goes up, and comes down only to a client that builds another.
    FROZEN = enum.auto()


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    role: Role
    item_bytes: int = 4
    # Such as a running variance.
    non_negative: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """A model's weights are one float32 vector: the shared entries, then the buffers.

    Its frozen entries are one payload, each in its own dtype.
    """

    entries: tuple[Entry, ...]

    def having(self, role: Role) -> list[Entry]:
        return [entry for entry in self.entries if entry.role is role]

    @cached_property
    def parameters(self) -> int:
        return sum(entry.size for entry in self.having(Role.SHARED))

    @cached_property
    def buffers(self) -> int:
        return sum(entry.size for entry in self.having(Role.BUFFER))

    @cached_property
    def frozen(self) -> int:
        return sum(entry.size for entry in self.having(Role.FROZEN))

    @cached_property
    def frozen_nbytes(self) -> int:
        return sum(entry.size * entry.item_bytes for entry in self.having(Role.FROZEN))

    @cached_property
    def non_negative(self) -> NDArray[np.bool_]:
        """A mask over the buffers."""
        buffers = self.having(Role.BUFFER)
        flags = np.array([entry.non_negative for entry in buffers], bool)
        return flags.repeat(np.array([entry.size for entry in buffers], np.int64))

    def frozen_digest(self, values: Payload) -> str:
        """Equal only for the same values in the same layout; empty where nothing is frozen."""
        if not self.frozen:
            return ""
        digest = hashlib.sha256(ascii(self.entries).encode())
        digest.update(values.data)
        return digest.hexdigest()
