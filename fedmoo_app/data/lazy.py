"""Samples that stay where they are until a batch needs them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.records.schema import Input, InputKind

Rows = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class NamedArrays:
    """A batch as its owner collated it. Its arrays need not have a row for each sample."""

    arrays: dict[str, np.ndarray]
    samples: int
    # Where a collate function may have sorted the samples: the positions of their classes.
    order: Rows | None = None

    def __len__(self) -> int:
        return self.samples

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.arrays.values())


# Unscaled samples: one array with channels last, or a batch of the kind "tensors".
Raw = np.ndarray | NamedArrays


def arrays_of(x: Raw) -> list[np.ndarray]:
    return list(x.arrays.values()) if isinstance(x, NamedArrays) else [x]


def in_order_of(x: Raw, classes: np.ndarray) -> np.ndarray:
    """The classes of the rows that were asked for, in the order that the batch has them."""
    return classes[x.order] if isinstance(x, NamedArrays) and x.order is not None else classes


def are_positions(names: Iterable[str]) -> bool:
    return all(name == str(position) for position, name in enumerate(names))


@dataclass(frozen=True, eq=False)
class LazySamples:
    """`reader(items, seed)` gives stored samples and their raw targets, the same for one seed."""

    reader: Callable[[Rows, int], tuple[Raw, np.ndarray]]
    items: Rows
    kind: InputKind
    # Of tokens and text.
    vocabulary: int = 0
    # Whether another seed gives other samples, as under a random transform.
    varies: bool = False
    # As in a `Schema`.
    inputs: tuple[Input, ...] = ()
    padded_target_shape: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.items)

    def only(self, mask: NDArray[np.bool_]) -> "LazySamples":
        return replace(self, items=self.items[mask])

    def read(self, rows: Rows, seed: int = 0) -> tuple[Raw, np.ndarray]:
        return self.reader(self.items[rows], seed)


def spaced(count: int, most: int) -> Rows:
    """Up to `most` rows, evenly spread."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).astype(np.int64))
