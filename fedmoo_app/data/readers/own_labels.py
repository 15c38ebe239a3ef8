"""What a torch Dataset says of its labels, by torchvision's custom: `targets` and `classes`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.inputs import untracked


def listed_targets(dataset: Any) -> np.ndarray | None:
    with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError):
        if isinstance(dataset, Subset):
            whole: Any = listed_targets(dataset.dataset)
            targets = whole[np.asarray(dataset.indices)]
        elif isinstance(dataset, ConcatDataset):
            parts: list[Any] = list(map(listed_targets, dataset.datasets))
            targets = np.concatenate(parts)
        else:
            targets = np.array(untracked(dataset.targets))
        return np.asarray(targets) if len(targets) == len(dataset) else None
    return None


def named_alike(
    datasets: Sequence[Any], labels: list[np.ndarray]
) -> tuple[list[np.ndarray], list[str] | None]:
    """The labels under one list of names. Each Dataset numbers only the classes that it has."""
    own = [_names(dataset, y) for dataset, y in zip(datasets, labels, strict=True)]
    lists = [names for names in own if names]
    if _are_equal(lists):
        return labels, lists[0] if lists else None
    if len(lists) < len(own):
        return labels, None
    united, pairs = sorted(set().union(*lists)), zip(lists, labels, strict=True)
    return [np.searchsorted(united, names)[y] for names, y in pairs], united


def _are_equal(lists: list[list[str]]) -> bool:
    return all(names == lists[0] for names in lists)


def _names(dataset: Any, labels: np.ndarray) -> list[str]:
    """None that could be wrong: a transform or `__getitem__` may have renumbered the classes."""
    sources = sources_of(dataset)
    lists = [getattr(each, "classes", None) for each in sources]
    if labels.dtype.kind not in "iu" or not all(isinstance(e, list | tuple) for e in lists):
        return []
    named = [list(map(str, each or ())) for each in lists]
    if not _are_equal(named):
        raise FedmooError(
            f"a ConcatDataset joins Datasets of different classes, such as {listed(named[0], 4)}. "
            "Their numbers clash; return them in a dict by client, which matches them by name"
        )
    targets = listed_targets(dataset)
    if targets is None:
        is_changed = any(getattr(each, "target_transform", None) for each in sources)
    else:
        is_changed = not np.array_equal(targets, labels)
    return [] if is_changed or labels.min() < 0 or labels.max() >= len(named[0]) else named[0]


def sources_of(dataset: Any) -> list[Any]:
    if isinstance(dataset, ConcatDataset):
        return [source for each in dataset.datasets for source in sources_of(each)]
    return sources_of(dataset.dataset) if isinstance(dataset, Subset) else [dataset]
