"""`dataset=module:function`: the user's own torch Datasets, read a batch at a time."""

import bisect
import contextlib
import inspect
import itertools
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from fedmoo_app.base.errors import FedmooError, is_out_of_memory
from fedmoo_app.base.files import replacing
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.base.seeds import global_generators
from fedmoo_app.base.text import listed
from fedmoo_app.data import pictures, text
from fedmoo_app.data.content import Content, Picture, Piece
from fedmoo_app.data.inputs import sample_array, untracked
from fedmoo_app.data.lazy import LazySamples, Rows, spaced
from fedmoo_app.data.readers import split_of
from fedmoo_app.data.readers.own_labels import listed_targets, named_alike
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.records.schema import InputKind

_EXAMPLE = "my_data:load"
_PROBED = 16
# Targets beyond this many values in all are not kept in memory.
_MOST_TARGET_VALUES = 2**24


@dataclass(frozen=True)
class Memo:
    """Where a site keeps what a pass over its data found, as each message starts a process."""

    path: Path
    is_current: bool


def takes_path(reference: str) -> bool:
    return "path" in inspect.signature(load_callable("dataset", reference, _EXAMPLE)).parameters


def read(
    reference: str, path: str, columns: Columns, by_site: bool, memo: Memo | None = None
) -> Content:
    function = load_callable("dataset", reference, _EXAMPLE)
    with _users_code(0, "the function"):
        parts = _parts(function(path=path) if path and takes_path(reference) else function())
    if by_site and not parts[0].site:
        raise FedmooError('partition="site" needs the function to return a dict by client')
    items = _Items(parts, columns)
    labels, highest_id = _remembered(items, memo)
    kind, first = items.kind, spaced(items.count, 4)
    vocabulary = highest_id + 1 if kind == "tokens" else 0
    if kind == "text":
        vocabulary = text.vocabulary(columns.options.pretrained)
    varies = not np.array_equal(items.read(first, 0)[0], items.read(first, 1)[0])
    every = LazySamples(items.read, np.arange(items.count), kind, vocabulary, varies)
    spans = list(itertools.pairwise(items.starts))
    by_part, names = [labels[start:end] for start, end in spans], None
    if columns.options.target_kind == "class":
        items.expected = labels
        by_part, names = named_alike([part.dataset for part in parts], by_part)
    pieces = []
    for part, (start, end), own in zip(parts, spans, by_part, strict=True):
        sites = np.full(end - start, part.site) if by_site else None
        pieces.append(Piece(replace(every, items=every.items[start:end]), own, part.is_test, sites))
    has_clients = parts[0].site and not by_site and not memo
    notes = ['it names clients, which only partition="site" keeps'] if has_clients else []
    return Content(pieces, names, notes, guess=items.guess)


@contextlib.contextmanager
def _users_code(seed: int, what: str) -> Iterator[None]:
    """A random split or transform comes out the same in every process."""
    try:
        with global_generators(seed, torch.default_generator):
            yield
    except Exception as error:
        if isinstance(error, FedmooError) or is_out_of_memory(error):
            raise
        raise FedmooError(f"{what} raised {error!r}") from error


@dataclass(frozen=True)
class _Part:
    dataset: Any
    is_test: bool
    site: str = ""


def _parts(returned: object) -> list[_Part]:
    if isinstance(returned, Mapping) and "train" not in map(split_of, map(str, returned)):
        by_site = ((str(name), _splits(each)) for name, each in returned.items())
        parts = [replace(part, site=name) for name, splits in by_site for part in splits]
    else:
        parts = _splits(returned)
    for part in parts:
        if not (part.is_test or len(part.dataset)):
            whose = f" of {part.site}" if part.site else ""
            raise FedmooError(f"the training Dataset{whose} is empty")
    if not parts:
        raise FedmooError("the function returned no Dataset")
    return [part for part in parts if len(part.dataset)]


def _splits(returned: object) -> list[_Part]:
    if isinstance(returned, Mapping):
        named = {split_of(str(name)): each for name, each in returned.items()}
        if "" in named:
            raise FedmooError(
                f"the function returned a dict of {listed(list(map(str, returned)))}; splits are "
                "named train, and test or val"
            )
        splits = [named.get("train"), named.get("test", named.get("val"))]
    elif isinstance(returned, tuple | list) and len(returned) == 2:
        splits = list(returned)
    else:
        splits = [returned, None]
    datasets = splits[:1] if splits[1] is None else splits
    for each in datasets:
        is_dataset = hasattr(each, "__len__") and hasattr(each, "__getitem__")
        first = each[0] if isinstance(each, tuple | list) and each else None
        is_many = isinstance(first, torch.utils.data.Dataset)
        if not is_dataset or is_many or isinstance(each, str | np.ndarray | torch.Tensor):
            raise FedmooError(
                f"the function returned a {type(each).__name__}. It must return a Dataset that has "
                "a length, a pair of them (train, test), or a dict of either by client"
            )
    return [_Part(each, number > 0) for number, each in enumerate(datasets)]


class _Items:
    """All parts' items, numbered in a row."""

    def __init__(self, parts: list[_Part], columns: Columns) -> None:
        self.parts, self.columns = parts, columns
        self.starts = [0, *itertools.accumulate(len(part.dataset) for part in parts)]
        self.count = self.starts[-1]
        inputs = self.pairs(spaced(self.count, _PROBED), 0)[0]
        self.kind, self.guess = _kind(inputs[0], columns.options.input_kind)
        self._shape: tuple[int, ...] = ()
        # The classes that the run goes by, once they are known.
        self.expected: np.ndarray | None = None
        if isinstance(inputs[0], Image.Image):
            is_large = bool(columns.options.pretrained)
            some = [Picture("the Dataset", each) for each in inputs]
            x = pictures.stack_for_training(some, np.ones(len(some), bool), [], is_large)
            self._shape = (x.shape[-1], *x.shape[1:-1])

    def pairs(self, items: Rows, seed: int) -> tuple[list[Any], list[Any]]:
        inputs, targets = [], []
        with _users_code(zlib.crc32(items.tobytes(), seed), "reading an item"):
            for item in items.tolist():
                part = bisect.bisect_right(self.starts, item) - 1
                x, y = self._pair(self.parts[part].dataset[item - self.starts[part]])
                inputs.append(_plain(x))
                targets.append(_plain(y))
        return inputs, targets

    def read(self, items: Rows, seed: int) -> tuple[np.ndarray, np.ndarray]:
        inputs, targets = self.pairs(items, seed)
        if self.kind == "text":
            x = text.token_ids(inputs, self.columns.options.pretrained, [])
        elif self._shape:
            x = pictures.stack_as([Picture("the Dataset", each) for each in inputs], self._shape)
        else:
            role = f"the Dataset's items {listed(list(map(str, items)), 4)}"
            x = sample_array(role, _stacked(inputs, "inputs"), self.kind)
        y = _stacked(targets, "targets")
        if self.expected is not None and not np.array_equal(y, self.expected[items]):
            raise FedmooError(
                "an item's class differs from the one found at the start; it may not change, nor "
                "differ from the Dataset's list `targets`"
            )
        return x, y

    def _pair(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            label = self.columns.label
            found = [[name] for name in (label, "labels") if name in item]
            labels = found[0] if found else [name.strip() for name in label.split(",")]
            others = [name for name in item if name not in labels]
            key = self.columns.options.text_column or (others[0] if len(others) == 1 else None)
            if all(name in item for name in (key, *labels)):
                targets = [_plain(item[name]) for name in labels]
                return item[key], targets if targets[1:] else targets[0]
        elif isinstance(item, tuple | list) and len(item) == 2:
            return item[0], item[1]
        raise FedmooError(
            "an item must be a pair (input, target), or a dict of one input and the label-column"
        )


def _plain(value: Any) -> Any:
    """A copy, since a Dataset may hand out one buffer again and again."""
    return value if isinstance(value, str | Image.Image) else np.array(untracked(value))


def _stacked(values: list[Any], what: str) -> np.ndarray:
    if len(shapes := set(map(np.shape, values))) > 1:
        raise FedmooError(
            f"the Dataset's {what} differ in shape, {min(shapes)} and {max(shapes)}; pad or "
            "resize them to one"
        )
    return np.array(values)


def _kind(first: Any, setting: Any) -> tuple[InputKind, str]:
    if isinstance(first, str | Image.Image):
        kind: InputKind = "text" if isinstance(first, str) else "image"
        if setting not in ("auto", kind):
            raise FedmooError(f"its items are {kind}, which input-kind={setting} does not take")
        return kind, ""
    if setting != "auto":
        return setting, ""
    if first.dtype == np.uint8 and first.ndim in (2, 3):
        return "image", ""
    if first.dtype.kind in "iu":
        return "tokens", "guessed to be token ids; input-kind=table or signal would scale them"
    return "raw", "guessed to be ready for the model; input-kind=image, signal or table scales them"


def _remembered(items: _Items, memo: Memo | None) -> tuple[np.ndarray, int]:
    if memo and memo.is_current:
        with contextlib.suppress(OSError, ValueError, KeyError, zipfile.BadZipFile):
            with np.load(memo.path) as stored:
                labels, highest_id = stored["labels"], int(stored["highest_id"])
            if len(labels) == items.count:
                return labels, highest_id
    labels, highest_id = _scanned(items)
    if memo:
        with contextlib.suppress(FedmooError), replacing(memo.path) as file:
            np.savez(file, labels=labels, highest_id=highest_id)
    return labels, highest_id


def _scanned(items: _Items) -> tuple[np.ndarray, int]:
    """Every target and the highest token id, by one pass unless that can be spared."""
    probed = spaced(items.count, _PROBED)
    some = items.read(probed, 0)[1]
    has_classes = items.columns.options.target_kind == "class"
    size = some[0].size
    is_large = not has_classes and size > 1 and size * items.count > _MOST_TARGET_VALUES
    if items.kind != "tokens":
        if is_large:
            return np.empty((items.count, 0)), 0
        lists = [listed_targets(part.dataset) for part in items.parts]
        if has_classes and all(each is not None and each.ndim == 1 for each in lists):
            claimed = np.concatenate(cast(list[np.ndarray], lists))
            # One of each class as well, since `__getitem__` may merge or rename a rare one.
            firsts = np.unique(claimed, return_index=True)[1]
            checked = [probed, *np.array_split(firsts, len(firsts) // _PROBED + 1)]
            if all(np.array_equal(claimed[rows], items.read(rows, 0)[1]) for rows in checked):
                return claimed, 0
    labels, highest_id, shape = [], 0, None
    for start in range(0, items.count, _PROBED):
        x, y = items.read(np.arange(start, min(start + _PROBED, items.count)), 0)
        if (shape := shape or (x.shape[1:], y.shape[1:])) != (x.shape[1:], y.shape[1:]):
            raise FedmooError(f"item {start} has another shape than the first; pad or resize them")
        labels.append(np.empty((len(y), 0)) if is_large else y)
        highest_id = max(highest_id, int(x.max())) if items.kind == "tokens" else 0
    return np.concatenate(labels), highest_id
