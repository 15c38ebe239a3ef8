"""Samples that stay where they are until a batch needs them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.records.schema import InputKind

Rows = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class LazySamples:
    """`reader(items, seed)` gives stored samples and their raw targets, the same for one seed."""

    reader: Callable[[Rows, int], tuple[np.ndarray, np.ndarray]]
    items: Rows
    kind: InputKind
    # Of tokens and text.
    vocabulary: int = 0
    # Whether another seed gives other samples, as under a random transform.
    varies: bool = False

    def __len__(self) -> int:
        return len(self.items)

    def only(self, mask: NDArray[np.bool_]) -> "LazySamples":
        return replace(self, items=self.items[mask])

    def read(self, rows: Rows, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        return self.reader(self.items[rows], seed)


def spaced(count: int, most: int) -> Rows:
    """Up to `most` rows, evenly spread."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).astype(np.int64))
