"""A dataset's learnability, from a sample of its training set."""

import contextlib
import hashlib

import numpy as np
import torch

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.records.traits import Learnability
from fedmoo_app.surrogate.probe.learnability import (
    measure_learnability,
    sampled_rows,
    shrunk,
    word_counts,
)

_CACHE_FORMAT = 1
# The limit for samples that are slow to get: a backbone's features, or a lazily read dataset.
MOST_SLOW_SAMPLES = 1000
_VALUES_AT_ONCE = 2**22


def dataset_learnability(dataset: Dataset, metric: str, hidden: str) -> Learnability | None:
    """The result is cached on disk."""
    if dataset.schema.input_kind in ("tokens", "tensors") or not dataset.y_train.size:
        return None
    schema = dataset.schema.model_dump_json()
    named = f"{dataset.fingerprint}{dataset.subject_column}/{metric}/{hidden}/{schema}"
    key = hashlib.sha256(named.encode()).hexdigest()[:32]
    path = locations.cache() / f"learnability-v{_CACHE_FORMAT}" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        return Learnability.model_validate_json(path.read_bytes())
    try:
        found = measure_learnability(*probed_samples(dataset), metric, hidden)
    except FedmooError:
        # A sample that cannot be read fails its client's round, and need not fail the plan.
        return None
    # If the cache cannot be written, the next plan only takes longer.
    with contextlib.suppress(FedmooError):
        if found:
            write_atomically(path, found.model_dump_json().encode())
    return found


def probed_samples(dataset: Dataset) -> tuple[torch.Tensor, np.ndarray]:
    rows = sampled_rows(dataset.independent_rows())
    rows = rows[:MOST_SLOW_SAMPLES] if dataset.is_lazy else rows
    if dataset.schema.input_kind == "text":
        return word_counts(dataset.raw("train", rows)[0]), dataset.y_train[rows]
    count = 1 + len(rows) * int(np.prod(dataset.input_shape)) // _VALUES_AT_ONCE
    parts = np.array_split(rows, min(count, len(rows)))
    x = [shrunk(dataset.standardised(dataset.raw("train", part)[0])) for part in parts]
    return torch.cat(x), dataset.y_train[rows]
