"""Which of a split's samples are read together, and in what order. It needs no torch."""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.seeds import generator
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.protocol.descent import Stretch
from fedmoo_app.protocol.settings import LocalSettings
from fedmoo_app.records.schema import ID_KINDS, Schema

Indices = NDArray[np.int64]

# Large enough to hide the cost of a call, small enough to stay in the processor's cache.
_VALUES_PER_FETCH = 2**18
_USUAL_CHUNK, _MOST_VALUES_PER_CHUNK = 64, 2**24
_FEW_SAMPLES = 2**12


class Epochs:
    """One client's passes over its `rows` in one round. `steps` stands in for `local-steps`."""

    def __init__(
        self, rows: Indices, settings: LocalSettings, key: tuple[int, int, int], steps: int = 0
    ) -> None:
        """`key` is the run's seed, the round and the client."""
        self._rows, self._key, self.sizes = rows, key, batch_sizes(len(rows), settings.batch_size)
        self.steps = steps or settings.local_steps or settings.local_epochs * len(self.sizes)
        self._drawn: list[Indices] = []

    def draw_if_few(self) -> None:
        """Clients that draw their orders one after another find the code in the cache."""
        if self.steps * self.sizes[0] <= _FEW_SAMPLES:
            self._drawn = list(self.orders())

    def orders(self) -> Iterator[Indices]:
        if self._drawn:
            return iter(self._drawn)
        shuffler = generator(self._key[0], "batches", *self._key[1:])
        return (shuffler.permutation(self._rows) for _ in range(0, self.steps, len(self.sizes)))


class Rows:
    """Standardised samples on the host, from the machine's one copy of the raw data."""

    def __init__(self, dataset: Dataset, split: str) -> None:
        self._dataset, self._split = dataset, split
        self._fetch_size = max(1, _VALUES_PER_FETCH // dataset.schema.input_size)

    def __len__(self) -> int:
        return len(self._dataset.split(self._split)[1])

    def arrays(self, indices: Indices, seed: int = 0) -> tuple[NDArray[Any], NDArray[Any]]:
        """`seed` is for a lazy dataset's random transforms."""
        raw, targets = self._dataset.raw(self._split, indices, seed)
        return self._dataset.standardised(raw), targets

    def pieces(self, indices: Indices) -> Iterator[Indices]:
        """Sized for evaluation."""
        size = scored_at_once(self._dataset.schema, self._fetch_size)
        return (indices[start : start + size] for start in range(0, len(indices), size))

    def stretches(self, epochs: Epochs) -> Iterator[Stretch]:
        for order, left in zip(epochs.orders(), itertools.count(epochs.steps, -len(epochs.sizes))):
            for rows, sizes, seed in self._fetches(order, epochs.sizes[:left]):
                yield Stretch(*self.arrays(rows, seed), sizes)

    def _fetches(
        self, order: Indices, sizes: list[int]
    ) -> Iterator[tuple[Indices, list[int], int]]:
        # Lazy samples cost the same either way, and `local-steps` may not use them all.
        per_fetch = 1 if self._dataset.is_lazy else max(1, self._fetch_size // sizes[0])
        # Each epoch's order is drawn anew, so it can stand for the epoch.
        start, seed = 0, zlib.crc32(order.tobytes()) if self._dataset.is_lazy else 0
        for first in range(0, len(sizes), per_fetch):
            group = sizes[first : first + per_fetch]
            yield order[start : start + sum(group)], group, seed
            start += sum(group)


def scored_at_once(schema: Schema, wanted: int = 0) -> int:
    """Token ids say little of the memory that their model needs, so they go in small chunks."""
    values = schema.input_size
    if schema.input_kind in ID_KINDS:
        return _USUAL_CHUNK
    least = max(1, min(_USUAL_CHUNK, _MOST_VALUES_PER_CHUNK // values))
    if schema.inputs:
        return least
    return max(wanted or _VALUES_PER_FETCH // values, least)


def batch_sizes(samples: int, batch_size: int) -> list[int]:
    """The fewest batches of at most `batch_size`, as equal as possible.

    A short last batch would end every epoch on its noisiest step, and one of a single sample
    breaks BatchNorm.
    """
    count = max(1, -(-samples // batch_size))
    size, larger = divmod(samples, count)
    return [size + 1] * larger + [size] * (count - larger)
