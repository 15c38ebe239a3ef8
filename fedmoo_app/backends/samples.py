"""Standardised batches of one split, on the device that trains."""

import math
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.backends.devices import sent_to
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.protocol.descent import Stretch
from fedmoo_app.records.schema import ID_KINDS, Schema
from fedmoo_app.strategies.client_steps import Batch

Indices = NDArray[np.int64]

# Large enough to hide the cost of a call, small enough to stay in the processor's cache.
_VALUES_PER_FETCH = 2**18
_USUAL_CHUNK, _MOST_VALUES_PER_CHUNK = 64, 2**24


class Samples:
    """Reads the machine's one copy of the raw data. A GPU gets only the samples that it is about
    to use, as they are stored, and standardises them itself.
    """

    def __init__(self, dataset: Dataset, split: str, device: torch.device) -> None:
        self._dataset, self._split, self._device = dataset, split, device
        self._length = len(dataset.split(split)[1])
        self._fetch_size = max(1, _VALUES_PER_FETCH // math.prod(dataset.input_shape))
        self._scaling: list[Tensor] = []
        if device.type != "cpu":
            self.standardise_on_device()

    def __len__(self) -> int:
        return self._length

    def standardise_on_device(self) -> None:
        self._scaling = [sent_to(self._device, a) for a in (self._dataset.mean, self._dataset.std)]
        self._fetch_size *= 1 if self._dataset.is_lazy else 8

    def fetch(self, indices: Indices, seed: int = 0) -> Batch:
        """`seed` is for a lazy dataset's random transforms."""
        raw, targets = self._dataset.raw(self._split, indices, seed)
        scaling = self._dataset.standardised
        if not self._scaling:
            return torch.from_numpy(scaling(raw)), torch.from_numpy(targets)
        x, y = sent_to(self._device, raw), sent_to(self._device, targets)
        if scaling.takes_ids:
            return x.long(), y
        scaled = (x.float() - self._scaling[0]) / self._scaling[1]
        return scaled.nan_to_num() if scaling.fills_gaps else scaled, y

    def chunks(self, indices: Indices, seed: int = 0) -> Iterator[Batch]:
        """All of `indices`, in pieces sized for evaluation."""
        size = scored_at_once(self._dataset.schema, self._fetch_size)
        for start in range(0, len(indices), size):
            yield self.fetch(indices[start : start + size], seed)

    def groups(self, indices: Indices) -> dict[str, NDArray[np.int64]]:
        return self._dataset.groups(self._split, indices)

    def batches(self, order: Indices, sizes: list[int]) -> Iterator[Batch]:
        """Consecutive batches of `order`, several to a fetch."""
        for rows, group, seed in self._fetches(order, sizes):
            x, y = self.fetch(rows, seed)
            yield from zip(x.split_with_sizes(group), y.split_with_sizes(group), strict=True)

    def stretches(self, order: Indices, sizes: list[int]) -> Iterator[Stretch]:
        """The same on the host, a fetch at a time."""
        for rows, group, seed in self._fetches(order, sizes):
            raw, targets = self._dataset.raw(self._split, rows, seed)
            yield Stretch(self._dataset.standardised(raw), targets, group)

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
    values = math.prod(schema.input_shape)
    if schema.input_kind in ID_KINDS:
        return _USUAL_CHUNK
    least = max(1, min(_USUAL_CHUNK, _MOST_VALUES_PER_CHUNK // values))
    return max(wanted or _VALUES_PER_FETCH // values, least)


def batch_sizes(samples: int, batch_size: int) -> list[int]:
    """The fewest batches of at most `batch_size`, as equal as possible.

    A short last batch would end every epoch on its noisiest step, and one of a single sample
    breaks BatchNorm.
    """
    count = -(-samples // batch_size)
    size, larger = divmod(samples, count)
    return [size + 1] * larger + [size] * (count - larger)
