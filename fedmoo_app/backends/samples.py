"""Standardised batches of one split, on the device that trains."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.backends.devices import sent_to
from fedmoo_app.backends.rows import Indices, Rows
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.strategies.client_steps import Batch


class Samples(Rows):
    """A GPU gets only those that it is about to use, as stored, and standardises them itself."""

    def __init__(self, dataset: Dataset, split: str, device: torch.device) -> None:
        super().__init__(dataset, split)
        self._device = device
        self._scaling: list[Tensor] = []
        if device.type != "cpu":
            self.standardise_on_device()

    def standardise_on_device(self) -> None:
        self._scaling = [sent_to(self._device, a) for a in (self._dataset.mean, self._dataset.std)]
        self._fetch_size *= 1 if self._dataset.is_lazy else 8

    def fetch(self, indices: Indices, seed: int = 0) -> Batch:
        if not self._scaling:
            inputs, targets = self.arrays(indices, seed)
            return torch.from_numpy(inputs), torch.from_numpy(targets)
        raw, targets = self._dataset.raw(self._split, indices, seed)
        scaling = self._dataset.standardised
        x, y = sent_to(self._device, raw), sent_to(self._device, targets)
        if scaling.takes_ids:
            return x.long(), y
        scaled = (x.float() - self._scaling[0]) / self._scaling[1]
        return scaled.nan_to_num() if scaling.fills_gaps else scaled, y

    def chunks(self, indices: Indices, seed: int = 0) -> Iterator[Batch]:
        """All of `indices`, in pieces sized for evaluation."""
        return (self.fetch(piece, seed) for piece in self.pieces(indices))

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
            x, y = self.fetch(rows, seed)
            yield from zip(x.split_with_sizes(group), y.split_with_sizes(group), strict=True)
