"""Standardised batches of one split, on the device that trains."""

import math
import zlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.data.dataset import Dataset
from fedmoo_app.records.schema import ID_KINDS, Schema
from fedmoo_app.strategies.client_steps import Batch

Indices = NDArray[np.int64]

# Large enough to hide the cost of a call, small enough to stay in the processor's cache.
_VALUES_PER_FETCH = 2**18
_USUAL_CHUNK, _MOST_VALUES_PER_CHUNK = 64, 2**24


class Samples:
    """Reads the machine's one copy of the raw data; a GPU keeps a resident copy instead."""

    def __init__(self, dataset: Dataset, split: str, device: torch.device) -> None:
        self._dataset, self._split, self._device = dataset, split, device
        self._x, self._y = dataset.split(split)
        self._resident: list[Tensor] = []
        self._fetch_size = max(1, _VALUES_PER_FETCH // math.prod(dataset.input_shape))
        if device.type != "cpu" and not dataset.is_lazy:
            self.make_resident()

    def __len__(self) -> int:
        return len(self._y)

    def make_resident(self) -> None:
        arrays = (self._x, self._y, self._dataset.mean, self._dataset.std)
        self._resident = [torch.tensor(array, device=self._device) for array in arrays]
        self._fetch_size *= 16

    def fetch(self, indices: Indices, seed: int = 0) -> Batch:
        """`seed` is for a lazy dataset's random transforms."""
        if self._resident:
            x, y, mean, std = self._resident
            rows = torch.tensor(indices, device=self._device)
            if self._dataset.standardised.takes_ids:
                return x[rows].long(), y[rows]
            scaled = (x[rows].float() - mean) / std
            return scaled.nan_to_num() if self._dataset.standardised.fills_gaps else scaled, y[rows]
        raw, targets = self._dataset.raw(self._split, indices, seed)
        batch = torch.from_numpy(self._dataset.standardised(raw)), torch.from_numpy(targets)
        return batch[0].to(self._device), batch[1].to(self._device)

    def chunks(self, indices: Indices, seed: int = 0) -> Iterator[Batch]:
        """All of `indices`, in pieces sized for evaluation."""
        size = scored_at_once(self._dataset.schema, self._fetch_size)
        for start in range(0, len(indices), size):
            yield self.fetch(indices[start : start + size], seed)

    def groups(self, indices: Indices) -> dict[str, NDArray[np.int64]]:
        return self._dataset.groups(self._split, indices)

    def batches(self, order: Indices, sizes: list[int]) -> Iterator[Batch]:
        """Consecutive batches of `order`, several to a fetch."""
        # Lazy samples cost the same either way, and `local-steps` may not use them all.
        per_fetch = 1 if self._dataset.is_lazy else max(1, self._fetch_size // sizes[0])
        # Each epoch's order is drawn anew, so it can stand for the epoch.
        start, seed = 0, zlib.crc32(order.tobytes()) if self._dataset.is_lazy else 0
        for first in range(0, len(sizes), per_fetch):
            group = sizes[first : first + per_fetch]
            x, y = self.fetch(order[start : start + sum(group)], seed)
            yield from zip(x.split_with_sizes(group), y.split_with_sizes(group), strict=True)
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
