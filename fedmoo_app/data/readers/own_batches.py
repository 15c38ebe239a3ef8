"""The items of a user's Dataset, and the batches of a collate function, as named arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.inputs import untracked
from fedmoo_app.data.lazy import NamedArrays, are_positions
from fedmoo_app.data.readers.cells import listed_names, normalise_name
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.records.schema import TRIAL_SAMPLES, Input

Collate = Callable[[list[Any]], Any]
# Inputs by name, and the targets if there are any.
Collated = tuple[dict[str, np.ndarray], np.ndarray | None]

TO_COLLATE = "return DataLoader(dataset, collate_fn=...), with a function that pads them"
_USUAL_LABELS = ("label", "labels")
_IDS = (2, 3, 3)
# Under privacy, each varying size of a trial batch, as no sample may decide it.
_PRIVATE_SIZE = 16
# An id that ends fewer items than this may be a sample's own.
_LEAST_ENDINGS = 8
# The schema has the trial's values of an input only up to this many, and up to this magnitude.
_MOST_FILLED, _LARGEST_FILL = 4096, 2**30
# A mean of fewer items than this says too much of each.
_LEAST_AVERAGED = 16


@dataclass(frozen=True)
class Fields:
    """Tells the inputs of an item or a batch from its targets.

    `known` names a saved model's inputs, where the items may lack their targets.
    """

    columns: Columns
    known: tuple[str, ...] = ()

    def split(self, item: Any, is_batch: bool = False) -> tuple[Any, Any]:
        """Several inputs come as a tuple or a dict. The targets are None if there are none."""
        if isinstance(item, Mapping):
            return self._of_dict(item, is_batch)
        is_sequence = self.known and isinstance(item, list) and all(map(np.isscalar, item))
        if is_sequence or not isinstance(item, tuple | list):
            return item, None
        parts, target = list(item), None
        is_nested = any(_is_several(part, is_batch) for part in parts[: 1 + self._is_placed])
        if len(parts) > 1 and (len(parts) != len(self.known) or is_nested):
            target = parts.pop(self._place_of_target(len(parts)))
        return self.kept(parts[0]) if len(parts) == 1 else tuple(parts), target

    def has_several(self, item: Any) -> bool:
        inputs = self.split(item)[0]
        return _is_several(inputs, False) and not self.columns.options.conventions.plain_pairs

    def chooses_label(self, item: Any) -> bool:
        return isinstance(item, Mapping) or self._is_placed

    def kept(self, item: Any) -> Any:
        """Without the keys in `drop-columns`, so that not even a collate function sees them."""
        options = self.columns.options
        if not (isinstance(item, Mapping) and options.drop_columns):
            return item
        needed = {*self.columns.label_names, normalise_name(options.text_column)}
        dropped = {*listed_names(options.drop_columns)} - needed
        return {key: item[key] for key in item if normalise_name(str(key)) not in dropped}

    def collated(self, items: Iterable[Any], collate: Collate | None) -> Collated:
        if collate:
            given = list(map(self.kept, items))
            x, y = self.split(collate(given), is_batch=True)
            return self.arrays(x), None if y is None else _target_rows(y, len(given))
        named, targets = [], []
        for x, y in map(self.split, items):
            named.append({name: _numbers(name, v) for name, v in self._named(x, False).items()})
            targets += [] if y is None else [plain(y)]
        if any(each.keys() != named[0].keys() for each in named):
            raise FedmooError("the Dataset's items do not all have the same inputs")
        arrays = {
            name: _typed(stacked([own[name] for own in named], f'inputs "{name}"'))
            for name in named[0]
        }
        return arrays, stacked(targets, "targets") if len(targets) == len(named) else None

    def arrays(self, inputs: Any) -> dict[str, np.ndarray]:
        """Of a batch that has been collated."""
        return {name: _typed(_numbers(name, x)) for name, x in self._named(inputs, True).items()}

    @property
    def _is_placed(self) -> bool:
        return self.columns.label.isdecimal() and not self.columns.options.conventions.plain_pairs

    def _place_of_target(self, parts: int) -> int:
        position = int(self.columns.label) if self._is_placed else parts
        if not 1 <= position <= parts:
            raise FedmooError(
                f"label-column={position} is no position in a tuple of {parts} parts, which are "
                "counted from 1"
            )
        return position - 1

    def _named(self, inputs: Any, is_batch: bool) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            values = list(inputs) if _is_several(inputs, is_batch) else [inputs]
            is_known = len(values) == len(self.known)
            names = self.known if is_known else map(str, range(len(values)))
            return dict(zip(names, values, strict=True))
        named = {str(key): each for key, each in inputs.items() if each is not None}
        if not named:
            raise FedmooError("the Dataset's items have no input")
        # New data may have keys that the model never took, such as an identifier.
        is_complete = self.known and named.keys() >= set(self.known)
        return {name: named[name] for name in self.known} if is_complete else named

    def _of_dict(self, item: Mapping[Any, Any], is_batch: bool) -> tuple[Any, Any]:
        label, text = self.columns.label, self.columns.options.text_column
        found = [[name] for name in (label, "labels") if name in item]
        labels = found[0] if found else [name.strip() for name in label.split(",")]
        # A second name for the label must not become an input.
        others = {k: v for k, v in self.kept(item).items() if k not in (*labels, *_USUAL_LABELS)}
        target = None
        if all(name in item for name in labels):
            targets = [item[name] for name in labels]
            target = (
                np.stack(list(map(plain, targets)), int(is_batch)) if labels[1:] else targets[0]
            )
        if text and (is_batch or text not in item):
            problem = "does not go with a collate function" if is_batch else "is no key of an item"
            raise FedmooError(f'text-column="{text}" {problem}')
        if text:
            return item[text], target
        is_lone = len(others) == 1 and not is_batch and len(self.known) < 2
        return next(iter(others.values())) if is_lone else others, target


def _is_several(inputs: Any, is_batch: bool) -> bool:
    """In an item, a list is one sequence. Torch's own collate function makes lists of tuples."""
    if is_batch and isinstance(inputs, list):
        return all(hasattr(each, "shape") for each in inputs)
    return isinstance(inputs, Mapping | tuple)


def plain(value: Any) -> Any:
    """A copy, since a Dataset may hand out one buffer again and again."""
    return value if isinstance(value, str | Image.Image) else np.array(untracked(value))


def stacked(values: list[Any], what: str) -> np.ndarray:
    if len(shapes := set(map(np.shape, values))) > 1:
        raise FedmooError(
            f"the Dataset's {what} differ in shape, {min(shapes)} and {max(shapes)}; resize them "
            f"to one, or {TO_COLLATE}"
        )
    return np.array(values)


def _numbers(name: str, value: Any) -> np.ndarray:
    is_nested = isinstance(value, Mapping | Image.Image) or hasattr(value, "_fields")
    try:
        x = np.array(None if is_nested else untracked(value))
    except (ValueError, TypeError):
        x = np.array(None)
    if x.dtype.kind in "buif":
        return x
    remedy = "make a tensor of it in the Dataset or in a collate function"
    if not name.isdecimal():
        remedy += ", or name it in drop-columns"
        remedy += ". For a lone text, set text-column" * isinstance(value, str)
    raise FedmooError(f'the input "{name}" is a {type(value).__name__}, not numbers; {remedy}')


def _typed(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return x.astype(np.float32, order="C")
    is_unusual = x.dtype.kind == "u" and x.itemsize > 1
    return np.asarray(x, np.int64 if is_unusual else None, order="C")


def _target_rows(targets: Any, samples: int) -> np.ndarray:
    y = np.atleast_1d(plain(targets))
    if len(y) != samples:
        raise FedmooError(
            f"the collate function gave targets of shape {y.shape} for {samples} items, but they "
            "need a row for each. Put them last in its tuple, and pad them with batch_first=True"
        )
    return y


def as_batch(arrays: dict[str, np.ndarray], inputs: Sequence[Input]) -> NamedArrays:
    """A batch that a caller made, or else one sample without its batch axis."""
    given = [(each, arrays[each.name]) for each in inputs if each.name in arrays]
    rows = [(each, x) for each, x in given if each.batch_axis not in (None, *each.varying)]
    if rows and all(x.ndim == len(each.shape) - 1 for each, x in rows):
        one = {each.name: np.expand_dims(x, each.batch_axis or 0) for each, x in rows}
        return NamedArrays(arrays | one, 1)
    sizes = {x.shape[each.batch_axis or 0] for each, x in rows if x.ndim == len(each.shape)}
    if len(sizes) > 1:
        raise FedmooError(f"the inputs differ in their number of samples: {sorted(sizes)}")
    return NamedArrays(arrays, max(sizes, default=0))


def describe(
    collated: Callable[[list[int]], Collated],
    items: Sequence[int],
    others: list[Collated],
    pads: bool,
    is_private: bool,
) -> tuple[tuple[Input, ...], tuple[int, ...]]:
    """The inputs, and the shape of padded targets, from some `items`.

    Each is collated with copies of itself, so that no padding hides its own sizes. With `pads`, a
    collate function may pad whole-number targets. `others` only show which sizes vary.
    """
    probes = [collated([item] * TRIAL_SAMPLES) for item in items]
    number = sorted(range(len(items)), key=lambda n: _size(probes[n][0]))[len(items) // 2]
    (typical, targets), larger = probes[number], collated([items[number]] * (TRIAL_SAMPLES + 1))[0]
    batches = [x for x, _ in probes]
    ranks = [{name: x.ndim for name, x in each.items()} for each in (*batches, larger)]
    if any(each != ranks[0] for each in ranks):
        raise FedmooError("the Dataset's batches do not all have the same inputs and axes")
    others = [(x, y) for x, y in others if {n: v.ndim for n, v in x.items()} == ranks[0]]
    varying = {name: _varying_axes([x[name] for x, _ in probes + others]) for name in typical}
    axes = {name: _batch_axis(x, larger[name]) for name, x in typical.items()}
    # Where samples are concatenated, one sample's size is a part of the axis.
    parts = {
        (name, axis): TRIAL_SAMPLES if axis == axes[name] else 1
        for name in typical
        for axis in varying[name]
    }

    def sizes(batch: dict[str, np.ndarray]) -> dict[int, int]:
        """From those that a length or an offset may name, to theirs in the trial batch."""
        found = {0: 0}
        for (name, axis), count in parts.items():
            for part in range(1, count + 1):
                size = batch[name].shape[axis] * part // count
                found[size] = _PRIVATE_SIZE * part if is_private else size
        return found

    inputs = []
    for name, x in typical.items():
        values, shape = [each[name] for each in batches], list(x.shape)
        for axis in varying[name]:
            shape[axis] = max(1, _PRIVATE_SIZE * parts[name, axis] if is_private else shape[axis])
        fill: tuple[int, ...] = ()
        if _counts_positions(values, list(map(sizes, batches))):
            fill = tuple(sizes(typical)[each] for each in x.ravel().tolist())
        elif varying[name] and not is_private:
            fill = _fill(values)
        dtype: Any = "float32" if any(each.dtype.kind == "f" for each in values) else x.dtype.name
        layout: dict[str, Any] = {"batch_axis": axes[name], "varying": varying[name]}
        if not is_private and fill in ((), _IDS) and (end := _end_id(values, axes[name])):
            layout["end_id"] = end
        elif not (is_private or fill or varying[name]) and axes[name] == 0:
            fill = _usual_numbers(values)
        inputs.append(Input(name=name, dtype=dtype, shape=shape, fill=fill, **layout))
    if targets is None:
        return tuple(inputs), ()
    every = [y for _, y in probes if y is not None]
    _check_targets_are_no_lengths(every, list(map(sizes, batches)), typical)
    padded = _varying_axes(every + [y for _, y in others if y is not None])
    # Per-token targets may well have the greatest length in all of these few items.
    if pads and targets.ndim > 1 and targets.dtype.kind in "iu" and not padded:
        return tuple(inputs), targets.shape[1:]
    own = [_PRIVATE_SIZE if is_private and n in padded else s for n, s in enumerate(targets.shape)]
    return tuple(inputs), tuple(own[1:]) if padded else ()


def filled(inputs: Sequence[Input], example: dict[str, np.ndarray]) -> tuple[Input, ...]:
    """Return the inputs with the sizes and the values of an example's batch."""
    found = []
    for each in inputs:
        x = example.get(each.name)
        own = None if x is None else each.model_copy(update={"shape": x.shape})
        if x is None or own is None or x.ndim != len(each.shape) or not own.fits(each):
            raise FedmooError(f"the Dataset's `trial_item` must have the input {each}")
        is_small = x.size <= _MOST_FILLED and np.abs(x.astype(float)).max() <= _LARGEST_FILL
        fill = {"fill": (x + 0).ravel().tolist(), "end_id": 0} if is_small else {}
        found.append(Input(**own.model_dump() | fill))
    return tuple(found)


def resized(item: Any) -> Iterator[Any]:
    """Yield the item with its sequences longer or shorter: all of one length, and each alone."""
    lengths = {path: len(each) for path, each in _sequences(item, ()) if len(each) > 1}
    groups = [[path for path in lengths if lengths[path] == n] for n in {*lengths.values()}]
    for paths in groups + [[path] for group in groups if group[1:] for path in group]:
        yield from (_resized(item, (), paths, is_longer) for is_longer in (False, True))


def _parts_of(value: Any, path: tuple[Any, ...]) -> dict[Any, Any]:
    """An item may be a list of its parts, but a list within it is one sequence."""
    if isinstance(value, Mapping):
        return dict(value)
    is_several = isinstance(value, tuple) or (isinstance(value, list) and not path)
    return dict(enumerate(value)) if is_several else {}


def _sequences(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, each in (parts := _parts_of(value, path)).items():
        yield from _sequences(each, (*path, key))
    if not parts and (isinstance(value, str | list) or getattr(value, "shape", None)):
        yield path, value


def _resized(value: Any, path: tuple[Any, ...], paths: list[Any], is_longer: bool) -> Any:
    if path in paths:
        if isinstance(value, str):
            return f"{value} {value}" if is_longer else value[0]
        places = [*range(len(value)), 0] if is_longer else [0]
        return [value[n] for n in places] if isinstance(value, list) else value[places]
    parts = _parts_of(value, path)
    parts = {key: _resized(each, (*path, key), paths, is_longer) for key, each in parts.items()}
    if not parts or isinstance(value, Mapping):
        return parts or value
    return getattr(value, "_make", type(value))(parts.values())


def _size(batch: dict[str, np.ndarray]) -> int:
    return sum(x.size for x in batch.values())


def _varying_axes(values: list[np.ndarray]) -> tuple[int, ...]:
    by_axis = zip(*(x.shape for x in values), strict=False)
    return tuple(axis for axis, sizes in enumerate(by_axis) if len(set(sizes)) > 1)


def _batch_axis(x: np.ndarray, larger: np.ndarray) -> int | None:
    pairs = enumerate(zip(x.shape, larger.shape, strict=True))
    growing = (n for n, (a, b) in pairs if a and a * (TRIAL_SAMPLES + 1) == b * TRIAL_SAMPLES)
    return next(growing, None)


def _counts_positions(values: list[np.ndarray], sizes: list[dict[int, int]]) -> bool:
    """Whether they are lengths or offsets, which must agree with another input's shape."""
    if any(x.dtype.kind not in "iu" or not 0 < x.size <= TRIAL_SAMPLES + 1 for x in values):
        return False
    pairs = zip(values, sizes, strict=True)
    return all(x.any() and own.keys() >= set(x.ravel().tolist()) for x, own in pairs)


def _fill(values: list[np.ndarray]) -> tuple[int, ...]:
    """A mask is constant without padding. Ids avoid 0 and 1, either of which may pad."""
    flat = np.concatenate([x.ravel() for x in values])
    if flat.size and flat.min() == flat.max() and flat[0] in (0, 1):
        return (int(flat[0]),)
    return _IDS if flat.dtype.kind in "iu" and flat.max(initial=0) >= 3 else ()


def _usual_numbers(values: list[np.ndarray]) -> tuple[int, ...]:
    """A model may not take 0 or 1 for an input that never has them, such as a year or an age."""
    rows = np.stack([x[0].ravel() for x in values])
    is_whole = rows.dtype.kind in "iu" and rows.size > 0 and rows.max() <= _LARGEST_FILL
    if not is_whole or len(rows) < _LEAST_AVERAGED or rows.shape[1] > _MOST_FILLED:
        return ()
    if rows.min() < 0 or rows.min(axis=0).max() < 2:
        return ()
    # Lengths must often be in descending order.
    mean = rows.mean(axis=0)
    return tuple(int(each) for each in (*np.ceil(mean), *np.floor(mean)))


def _end_id(values: list[np.ndarray], batch_axis: int | None) -> int:
    """An id that every item has once, at an end that varies and before any padding; or else 0."""
    are_ids = all(x.ndim == 2 and x.size and x.dtype.kind in "iu" for x in values)
    if not are_ids or batch_axis is None or len(values) < _LEAST_ENDINGS:
        return 0
    rows = [x.take(0, batch_axis) for x in values]
    # The longest item may have no padding, so each item's last id is tried as the padding.
    for padding in (-1, *{int(row[-1]) for row in rows}):
        texts = [row[: np.flatnonzero(row != padding).max(initial=0) + 1] for row in rows]
        end = int(texts[0][-1])
        is_marker = all(text[-1] == end and (text == end).sum() == 1 for text in texts)
        if is_marker and end > 0 and len(set(map(len, texts))) > 1:
            return end
    return 0


def _check_targets_are_no_lengths(
    targets: list[np.ndarray], sizes: list[dict[int, int]], inputs: Mapping[str, np.ndarray]
) -> None:
    if len(inputs) > 1 and are_positions(inputs) and _counts_positions(targets, sizes):
        raise FedmooError(
            "the last part of a batch is taken for its targets, but holds the samples' lengths or "
            "offsets. Put the targets last, or set label-column to their position, counted from 1"
        )
