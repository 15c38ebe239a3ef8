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
from torch.utils import data as torch_data

from fedmoo_app.base.errors import FedmooError, is_out_of_memory
from fedmoo_app.base.files import replacing
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.base.seeds import global_generators
from fedmoo_app.base.text import listed
from fedmoo_app.data import pictures, text
from fedmoo_app.data.content import Content, Picture, Piece
from fedmoo_app.data.encoding import Encoder
from fedmoo_app.data.inputs import torch_shape
from fedmoo_app.data.lazy import LazySamples, NamedArrays, Raw, Rows, arrays_of, spaced
from fedmoo_app.data.readers import split_of
from fedmoo_app.data.readers.own_batches import (
    TO_COLLATE,
    Collate,
    Collated,
    Fields,
    describe,
    filled,
    plain,
    resized,
    stacked,
)
from fedmoo_app.data.readers.own_labels import listed_targets, named_alike, sources_of
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.records.schema import TRIAL_SAMPLES, Input, InputKind, Schema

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


def called(reference: str, path: str) -> object:
    """What the function returns."""
    function = load_callable("dataset", reference, _EXAMPLE)
    with _users_code(0, "the function"):
        return function(path=path) if path and takes_path(reference) else function()


def is_dataset(value: object) -> bool:
    return isinstance(value, torch_data.Dataset | torch_data.DataLoader)


def read(
    returned: object,
    columns: Columns,
    by_site: bool,
    memo: Memo | None = None,
    known: tuple[Input, ...] = (),
) -> Content:
    """`known` are the inputs of a saved model."""
    parts = _parts(returned)
    if by_site and not parts[0].site:
        raise FedmooError('partition="site" needs the function to return a dict by client')
    items = _Items(parts, Fields(columns, tuple(each.name for each in known)), known)
    labels, highest_id = _remembered(items, memo)
    kind, first = items.encoder.kind, spaced(items.count, 4)
    vocabulary = highest_id + 1 if kind == "tokens" else 0
    if kind == "text":
        vocabulary = text.vocabulary(columns.options.pretrained)
    spans = list(itertools.pairwise(items.starts))
    by_part, names = [labels[start:end] for start, end in spans], None
    if columns.options.target_kind == "class":
        items.expected = labels
        by_part, names = named_alike([part.dataset for part in parts], by_part)
    one, other = (arrays_of(items.read(first, seed)[0]) for seed in range(2))
    varies = not all(map(np.array_equal, one, other))
    layout = items.encoder.inputs, items.padded_target_shape
    every = LazySamples(items.read, np.arange(items.count), kind, vocabulary, varies, *layout)
    pieces = []
    for part, (start, end), own in zip(parts, spans, by_part, strict=True):
        sites = np.full(end - start, part.site) if by_site else None
        pieces.append(Piece(replace(every, items=every.items[start:end]), own, part.is_test, sites))
    has_clients = parts[0].site and not by_site and not memo
    notes = ['it names clients, which only partition="site" keeps'] if has_clients else []
    notes += dict.fromkeys(part.note for part in parts if part.note)
    return Content(pieces, names, notes, guess=items.guess, has_label_key=items.has_label_key)


def unlabelled(
    returned: object, columns: Columns, schema: Schema, size: int, notes: list[str]
) -> Iterator[Raw]:
    """The inputs alone, for a saved model: up to `size` at a time in their order, or else all."""
    parts = _parts(returned)
    if tested := [part for part in parts if part.is_test]:
        notes.append("of the function's samples, its test split is taken")
    names = tuple(each.name for each in schema.inputs) or ("0",)
    items = _Items(tested or parts, Fields(columns, names), schema.inputs, needs_targets=False)
    # A collate function may sort its items, and pads each to the length of the others.
    is_alone = items.collates or any(each.varying for each in schema.inputs)
    size = items.count if not size else 1 if is_alone else size
    for start in range(0, items.count, size):
        yield items.read(np.arange(start, min(start + size, items.count)), 0)[0]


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
    is_loader: bool = False
    collate: Collate | None = None
    note: str = ""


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
    # A bare test Dataset beside a DataLoader has items of the same kind.
    usual = next((part.collate for part in parts if part.collate), None)
    parts = [part if part.is_loader else replace(part, collate=usual) for part in parts]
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
    return [
        _part(each, number > 0)
        for number, each in enumerate(splits)
        if not number or each is not None
    ]


def _part(given: Any, is_test: bool) -> _Part:
    is_loader = isinstance(given, torch_data.DataLoader)
    dataset = given.dataset if is_loader else given
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    is_many = isinstance(dataset, tuple | list) and any(map(is_dataset, dataset[:1]))
    is_other = isinstance(dataset, str | np.ndarray | torch.Tensor | torch_data.IterableDataset)
    if not is_indexed or is_many or is_other:
        raise FedmooError(
            f"the function returned a {type(dataset).__name__}. It must return a Dataset that has "
            "a length and is indexed, or its DataLoader, a pair of them (train, test), or a dict "
            "of either by client"
        )
    if not is_loader:
        return _Part(dataset, is_test)
    if given.batch_sampler is None:
        raise FedmooError("its DataLoader has batch_size=None, but each item must be one sample")
    collate, note = given.collate_fn, ""
    sampler = getattr(given.batch_sampler, "sampler", given.batch_sampler)
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        note = "the weights of its DataLoader's sampler are not used"
    elif not isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler):
        dataset = torch_data.Subset(dataset, _sampled(sampler, given.batch_sampler))
    collate = None if collate is torch_data.default_collate else collate
    return _Part(dataset, is_test, is_loader=True, collate=collate, note=note)


def _sampled(sampler: Any, batches: Any) -> list[int]:
    """Samplers often split one Dataset, whose test items must not train."""
    with _users_code(0, "its DataLoader's sampler"):
        drawn: Any
        if type(batches) is not torch_data.BatchSampler:
            drawn = itertools.chain.from_iterable(itertools.islice(batches, len(batches)))
        else:
            drawn = getattr(sampler, "indices", None)
            drawn = itertools.islice(sampler, len(sampler)) if drawn is None else drawn
        return list(dict.fromkeys(map(int, drawn)))


class _Items:
    """All parts' items, numbered in a row."""

    def __init__(
        self,
        parts: list[_Part],
        fields: Fields,
        known: tuple[Input, ...] = (),
        needs_targets: bool = True,
    ) -> None:
        self.parts, self.fields, self._needs_targets = parts, fields, needs_targets
        self.starts = [0, *itertools.accumulate(len(part.dataset) for part in parts)]
        self.count, self.collates = self.starts[-1], any(part.collate for part in parts)
        self.options, self.guess = fields.columns.options, ""
        self.padded_target_shape: tuple[int, ...] = ()
        # The classes that the run goes by, once they are known.
        self.expected: np.ndarray | None = None
        probed = spaced(self.count, _PROBED)
        with self._reading(probed, 0):
            first = self._item(0)
            self.has_label_key = self.collates or fields.chooses_label(first)
            is_named = known or self.collates or fields.has_several(first)
            if known and not self.collates and any(each.batch_axis != 0 for each in known):
                raise FedmooError("the model needs its collate function; give a DataLoader")
        self.encoder = self._named_encoder(probed, known) if is_named else self._encoder(probed)

    def read(self, items: Rows, seed: int) -> tuple[Raw, np.ndarray]:
        role = f"the Dataset's items {listed(list(map(str, items)), 4)}"
        if self.encoder.inputs:
            with self._reading(items, seed):
                arrays, y = self._collated(items.tolist())
            x = self.encoder.transform(NamedArrays(arrays, len(items)), [], role)
        else:
            inputs, targets = self._pairs(items, seed)
            x = self.encoder.transform(_joined(inputs), [], role)
            y = stacked(targets, "targets") if self._needs_targets else None
        if y is None or self.expected is None:
            return x, np.empty((len(items), 0)) if y is None else y
        expected = self.expected[items]
        if isinstance(x, NamedArrays) and y.shape == expected.shape:
            x = replace(x, order=_order_of(y, expected))
            expected = expected[x.order]
        if not np.array_equal(y, expected):
            raise FedmooError(
                "an item's class differs from the one found at the start; it may not change, nor "
                "differ from the Dataset's list `targets`"
            )
        return x, y

    def targets(self, items: Rows) -> np.ndarray:
        """In the items' order, which collating need not keep. Of padded ones, the highest."""
        if not self.collates:
            return self.read(items, 0)[1]
        rows = [self.read(item, 0)[1][0] for item in items[:, None]]
        if self.padded_target_shape:
            return np.array([[row.max(initial=0)] for row in rows])
        return stacked(rows, "targets")

    def _encoder(self, probed: Rows) -> Encoder:
        inputs, pretrained = self._pairs(probed, 0)[0], self.options.pretrained
        kind, self.guess = _kind(inputs[0], self.options.input_kind)
        if not isinstance(some := _joined(inputs[: None if kind == "image" else 1]), list):
            return Encoder(kind, pretrained=pretrained)
        x = pictures.stack_for_training(some, np.ones(len(some), bool), [], bool(pretrained))
        return Encoder(kind, torch_shape(x))

    def _named_encoder(self, probed: Rows, known: tuple[Input, ...]) -> Encoder:
        options = self.options
        if options.input_kind not in ("auto", "raw", "tokens", "tensors"):
            raise FedmooError(
                "it has several inputs or a collate function, whose tensors reach the model as "
                f"they are; input-kind={options.input_kind} is for one input of a fixed shape"
            )
        inputs = known
        if self._needs_targets or not known:
            pads = self.collates and options.target_kind == "whole"
            with self._reading(probed, 0):
                others = self._of_other_lengths(int(probed[0])) if options.is_private else []
                inputs, shape = describe(
                    self._collated, probed.tolist(), others, pads, options.is_private
                )
                inputs = self._with_example(inputs)
            if shape and options.target_kind == "class":
                raise FedmooError(
                    "its targets vary in length, which needs a task of your own: task=module:Name. "
                    "A tuple's targets are its last part, unless label-column gives their position"
                )
            self.padded_target_shape = shape
        return Encoder("tensors", inputs=known or inputs)

    def _of_other_lengths(self, item: int) -> list[Collated]:
        """Batches of an item at each other length that its collate function pads.

        They show which sizes vary even if all items have one length, which must not be disclosed.
        """
        collate, batches = self.parts[self._part_of(item)].collate, []
        own = self.fields.kept(self._item(item))
        for other in resized(own) if collate else ():
            # The user's function may refuse unequal sizes with any exception.
            with contextlib.suppress(Exception):
                self.fields.collated([other, own], collate)
                batches.append(self.fields.collated([other] * TRIAL_SAMPLES, collate))
        return batches

    def _with_example(self, inputs: tuple[Input, ...]) -> tuple[Input, ...]:
        """A Dataset's `trial_item` is made up by its owner, so its values may be disclosed."""
        part = self.parts[0]
        example = getattr(sources_of(part.dataset)[0], "trial_item", None)
        if not isinstance(example, Mapping | tuple | list):
            return inputs
        return filled(inputs, self.fields.collated([example] * TRIAL_SAMPLES, part.collate)[0])

    def _reading(self, items: Rows, seed: int) -> contextlib.AbstractContextManager[None]:
        what = "reading or collating an item" if self.collates else "reading an item"
        return _users_code(zlib.crc32(items.tobytes(), seed), what)

    def _part_of(self, item: int) -> int:
        return bisect.bisect_right(self.starts, item) - 1

    def _item(self, item: int) -> Any:
        part = self._part_of(item)
        return self.parts[part].dataset[item - self.starts[part]]

    def _collated(self, items: list[int]) -> Collated:
        collate = self.parts[self._part_of(items[0])].collate
        arrays, y = self.fields.collated(map(self._item, items), collate)
        self._check_has(y)
        return arrays, y

    def _pairs(self, items: Rows, seed: int) -> tuple[list[Any], list[Any]]:
        inputs, targets = [], []
        with self._reading(items, seed):
            for item in items.tolist():
                x, y = self.fields.split(self._item(item))
                self._check_has(y)
                inputs.append(plain(x))
                targets.append(plain(y))
        return inputs, targets

    def _check_has(self, targets: object) -> None:
        if targets is None and self._needs_targets:
            raise FedmooError(
                "an item or a collated batch must be a pair (input, target), a tuple that ends "
                "with the target, or a dict with the label-column"
            )


def _joined(inputs: list[Any]) -> np.ndarray | list[Picture]:
    if isinstance(inputs[0], Image.Image):
        return [Picture("the Dataset", each) for each in inputs]
    return np.array(inputs, object) if isinstance(inputs[0], str) else stacked(inputs, "inputs")


def _order_of(found: np.ndarray, expected: np.ndarray) -> Rows:
    """Positions that bring `expected` into the order of `found`, if they hold the same rows."""
    mine, theirs = (np.lexsort(y.reshape(len(y), -1).T) for y in (found, expected))
    return theirs[np.argsort(mine)]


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
    probed, has_ids = spaced(items.count, _PROBED), items.encoder.kind == "tokens"
    has_classes, size = items.options.target_kind == "class", items.targets(probed)[0].size
    is_large = not has_classes and size > 1 and size * items.count > _MOST_TARGET_VALUES
    if not has_ids:
        if is_large:
            return np.empty((items.count, 0)), 0
        lists = [listed_targets(part.dataset) for part in items.parts]
        if has_classes and all(each is not None and each.ndim == 1 for each in lists):
            claimed = np.concatenate(cast(list[np.ndarray], lists))
            # One of each class as well, since `__getitem__` may merge or rename a rare one.
            firsts = np.unique(claimed, return_index=True)[1]
            checked = [probed, *np.array_split(firsts, len(firsts) // _PROBED + 1)]
            if all(np.array_equal(claimed[rows], items.targets(rows)) for rows in checked):
                return claimed, 0
    labels, highest_id, first = [], 0, None
    for start in range(0, items.count, _PROBED):
        rows = np.arange(start, min(start + _PROBED, items.count))
        x, y = (None, items.targets(rows)) if items.collates else items.read(rows, 0)
        arrays = [] if x is None else arrays_of(x)
        shapes = [each.shape[1:] for each in (*arrays, y)]
        if (first := first or shapes) != shapes:
            raise FedmooError(
                f"item {start} has another shape than the first; resize them, or {TO_COLLATE}"
            )
        labels.append(np.empty((len(y), 0)) if is_large else y)
        highest_id = max(highest_id, int(arrays[0].max())) if has_ids else 0
    return np.concatenate(labels), highest_id
