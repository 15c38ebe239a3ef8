"""Standardised batches of one split, on the device that trains."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.backends.devices import sent_to
from fedmoo_app.backends.rows import Indices, Rows
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.kernels.routines import Standardiser
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.tasks.networks.calling import NamedTensors


class Samples(Rows):
    """A GPU gets only those that it is about to use, as stored, and standardises them itself.

    For a model that `is_compiled`, compiled code gathers and standardises them in one pass.
    """

    def __init__(
        self, dataset: Dataset, split: str, device: torch.device, is_compiled: bool = False
    ) -> None:
        super().__init__(dataset, split)
        self._device = device
        self._scaling: list[Tensor] = []
        if device.type != "cpu":
            self.standardise_on_device()
        (x, self._targets), scaling = dataset.split(split), dataset.standardised
        is_plain = is_compiled and not (scaling.takes_ids or scaling.fills_gaps)
        self._standardised: Standardiser | None = None
        if is_plain and isinstance(x, np.ndarray) and Standardiser.takes(x):
            self._standardised = Standardiser(x, dataset.mean, dataset.std)

    def standardise_on_device(self) -> None:
        self._scaling = [sent_to(self._device, a) for a in (self._dataset.mean, self._dataset.std)]
        self._fetch_size *= 1 if self._dataset.is_lazy else 8

    def arrays(self, indices: Indices, seed: int = 0) -> tuple[NDArray[Any], NDArray[Any]]:
        if self._standardised:
            return self._standardised(indices), self._targets[indices]
        return super().arrays(indices, seed)

    def fetch(self, indices: Indices, seed: int = 0) -> Batch:
        if self._standardised:
            x, y = map(torch.from_numpy, self.arrays(indices))
            return NamedTensors.of_dense(x), y
        if not self._scaling or self._dataset.schema.inputs:
            read, targets = self._dataset.read(self._split, indices, seed)
            inputs, y = NamedTensors.of(read, self._dataset.standardised), torch.from_numpy(targets)
            return (inputs.to(self._device), y.to(self._device)) if self._scaling else (inputs, y)
        raw, targets = self._dataset.raw(self._split, indices, seed)
        scaling = self._dataset.standardised
        x, y = sent_to(self._device, raw), sent_to(self._device, targets)
        if scaling.takes_ids:
            return NamedTensors.of_dense(x.long()), y
        scaled = (x.float() - self._scaling[0]) / self._scaling[1]
        return NamedTensors.of_dense(scaled.nan_to_num() if scaling.fills_gaps else scaled), y

    def chunks(self, indices: Indices, seed: int = 0) -> Iterator[Batch]:
        """All of `indices`, in pieces sized for evaluation."""
        return (self.fetch(piece, seed) for piece in self.pieces(indices))

    def singly(self, indices: Indices, seed: int = 0) -> Iterator[Batch]:
        """Each as a batch of its own. It is also collated alone, so that no other pads it."""
        if self._dataset.schema.inputs:
            return (self.fetch(row, seed) for row in indices[:, None])
        chunks = self.chunks(indices, seed)
        return (each for x, y in chunks for each in _split(x, y, [1] * len(y)))

    @property
    def has_subjects(self) -> bool:
        return len(self._dataset.subject_train) > 0

    def by_subject(self, indices: Indices) -> list[Indices]:
        return self._dataset.by_subject(self._split, indices)

    def groups(self, indices: Indices) -> dict[str, NDArray[np.int64]]:
        return self._dataset.groups(self._split, indices)

    def batches(self, order: Indices, sizes: list[int]) -> Iterator[Batch]:
        """Consecutive batches of `order`, several to a fetch."""
        for rows, group, seed in self._fetches(order, sizes):
            yield from _split(*self.fetch(rows, seed), group)


def _split(x: NamedTensors, y: Tensor, sizes: list[int]) -> Iterable[Batch]:
    if len(sizes) == 1:
        return [(x, y)]
    parts = map(NamedTensors.of_dense, x.dense.split_with_sizes(sizes))
    return zip(parts, y.split_with_sizes(sizes), strict=True)
