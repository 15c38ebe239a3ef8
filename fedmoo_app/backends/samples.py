"""Standardised batches of one split, on the device that trains."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.data.dataset import Dataset
from fedmoo_app.strategies.client_steps import Batch

Indices = NDArray[np.int64]

# Large enough to hide the cost of a call, small enough to stay in the processor's cache.
_VALUES_PER_FETCH = 2**18


def channels_first(x: Tensor) -> Tensor:
    """Samples are stored channels last; torch models take them channels first."""
    if x.ndim != 4:
        return x
    permuted = x.permute(0, 3, 1, 2)
    # With one channel, `contiguous` keeps strides that make convolutions answer channels last,
    # on which a model's `view` fails.
    return permuted.reshape(-1).view(permuted.shape)


class Samples:
    """Reads the machine's one copy of the raw data; a GPU keeps a resident copy instead."""

    def __init__(self, dataset: Dataset, split: str, device: torch.device) -> None:
        self._dataset = dataset
        self._x, self._y = (
            (dataset.x_test, dataset.y_test)
            if split == "test"
            else (dataset.x_train, dataset.y_train)
        )
        self._device = device
        self._resident: list[Tensor] = []
        self._fetch_size = max(1, _VALUES_PER_FETCH // math.prod(dataset.input_shape))
        if device.type != "cpu":
            self.make_resident()

    def __len__(self) -> int:
        return len(self._y)

    def make_resident(self) -> None:
        arrays = (self._x, self._y, self._dataset.mean, self._dataset.std)
        self._resident = [torch.tensor(array, device=self._device) for array in arrays]
        self._fetch_size *= 16

    def fetch(self, indices: Indices) -> Batch:
        if self._resident:
            x, y, mean, std = self._resident
            rows = torch.tensor(indices, device=self._device)
            return (x[rows].float() - mean) / std, y[rows]
        standardised = self._dataset.standardised(self._x[indices])
        return torch.from_numpy(standardised), torch.from_numpy(self._y[indices])

    def chunks(self, indices: Indices) -> Iterator[Batch]:
        """All of `indices`, in pieces sized for evaluation."""
        size = max(self._fetch_size, 64)
        for start in range(0, len(indices), size):
            yield self.fetch(indices[start : start + size])

    def batches(self, order: Indices, sizes: list[int]) -> Iterator[Batch]:
        """Consecutive batches of `order`, several to a fetch."""
        per_fetch = max(1, self._fetch_size // sizes[0])
        start = 0
        for first in range(0, len(sizes), per_fetch):
            group = sizes[first : first + per_fetch]
            x, y = self.fetch(order[start : start + sum(group)])
            yield from zip(x.split_with_sizes(group), y.split_with_sizes(group), strict=True)
            start += sum(group)


def batch_sizes(samples: int, batch_size: int) -> list[int]:
    """The fewest batches of at most `batch_size`, as equal as possible.

    A short last batch would end every epoch on its noisiest step, and one of a single sample
    breaks BatchNorm.
    """
    count = -(-samples // batch_size)
    size, larger = divmod(samples, count)
    return [size + 1] * larger + [size] * (count - larger)
