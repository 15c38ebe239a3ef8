"""A classification dataset, and the one place that normalises and validates one."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.labels import encode_labels, label_vector

# Typical values further apart than this are in different units, such as 0..1 and 0..255.
UNIT_RATIO = 50
_TEST_FRACTION = 0.2
_VALUES_PER_BLOCK = 1 << 18


@dataclass(frozen=True, eq=False)
class Dataset:
    """Raw, read-only samples (N x H x W x C or N x F) with int64 labels in 0..K-1."""

    name: str
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    class_names: tuple[str, ...]
    mean: np.ndarray
    std: np.ndarray
    fingerprint: str
    # A table's features, one-hot ones as "column=value"; empty for images and bare arrays.
    feature_names: tuple[str, ...] = ()
    # The sites that the data came from, and each sample's; all empty unless they were asked for.
    site_names: tuple[str, ...] = ()
    site_train: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    site_test: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    # What was left out or changed in reading.
    notes: tuple[str, ...] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """One sample's shape in torch's order: (C, H, W) or (F,)."""
        return (self.x_train.shape[-1], *self.x_train.shape[1:-1])

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def standardised(self, raw: np.ndarray) -> np.ndarray:
        """A new contiguous float32 array of (raw - mean) / std, in the layout of `raw`."""
        mean, std = self._tiled_moments
        values = raw.astype(np.float32, order="C")
        rows = values.reshape(-1, len(mean))
        rows -= mean
        rows /= std
        return values

    @cached_property
    def _tiled_moments(self) -> tuple[np.ndarray, np.ndarray]:
        # NumPy is slow to broadcast over a last axis of 1 or 3, and fast over a whole sample.
        pixels = math.prod(self.x_train.shape[1:-1])
        return np.tile(self.mean, pixels), np.tile(self.std, pixels)


def make_dataset(
    name: str,
    x_train: ArrayLike,
    y_train: ArrayLike,
    x_test: ArrayLike | None = None,
    y_test: ArrayLike | None = None,
    class_names: Sequence[str] | np.ndarray | None = None,
    *,
    allow_one_class: bool = False,
) -> Dataset:
    """Bring arrays into the standard form; without a test split, hold out a fixed fifth."""
    train, train_labels = labelled_samples("train", x_train, y_train)
    if x_test is None and y_test is None:
        labels, _, names = encode_labels(
            train_labels, train_labels[:0], class_names, allow_one_class
        )
        is_test = held_out(labels)
        if not is_test.any():
            raise FedmooError("every class has a single sample, which leaves none to test on")
        test, test_labels = train[is_test], labels[is_test]
        train, train_labels = train[~is_test], labels[~is_test]
    elif x_test is None or y_test is None:
        raise FedmooError("x_test and y_test must be given together, or both left out")
    else:
        test, test_labels = labelled_samples("test", x_test, y_test)
        if test.shape[1:] != train.shape[1:]:
            raise FedmooError(
                f"training samples have shape {train.shape[1:]}, "
                f"but test samples have shape {test.shape[1:]}"
            )
        check_images_share_a_unit({"x_train": train, "x_test": test})
        train_labels, test_labels, names = encode_labels(
            train_labels, test_labels, class_names, allow_one_class
        )
    arrays = (train, train_labels, test, test_labels)
    mean, std = _moments(train)
    return Dataset(
        name=name,
        x_train=_read_only(train),
        y_train=_read_only(train_labels),
        x_test=_read_only(test),
        y_test=_read_only(test_labels),
        class_names=names,
        mean=_read_only(mean),
        std=_read_only(std),
        fingerprint=_fingerprint(arrays, names),
    )


def labelled_samples(split: str, x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    samples, labels = sample_array(f"x_{split}", x), label_vector(f"y_{split}", y)
    if len(samples) != len(labels):
        raise FedmooError(
            f"x_{split} has {len(samples)} samples, but y_{split} has {len(labels)} labels"
        )
    return samples, labels


def sample_array(role: str, values: ArrayLike) -> np.ndarray:
    """Finite uint8 or float32 samples, N x F or N x H x W x C."""
    try:
        x = np.asarray(values)
    except ValueError as error:
        raise FedmooError(f"the samples of {role} differ in shape") from error
    if x.size == 0:
        raise FedmooError(f"{role} is empty: its shape is {x.shape}")
    if x.dtype.kind not in "buif":
        raise FedmooError(f"{role} must hold real numbers, not {x.dtype}")
    if not 1 <= x.ndim <= 4:
        raise FedmooError(f"{role} has shape {x.shape}, not N x F, N x H x W or N x H x W x C")
    if x.ndim in (1, 3):
        x = x[..., np.newaxis]
    elif x.ndim == 4 and _channels_come_first(*x.shape[1:]):
        x = x.transpose(0, 2, 3, 1)
    if x.dtype == np.uint8:
        return np.ascontiguousarray(x)
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, dtype=np.float32)
    for start, rows in _blocks(x):
        bad_rows = np.flatnonzero(~np.isfinite(rows).all(axis=1))
        if len(bad_rows):
            raise FedmooError(
                f"row {start + bad_rows[0]} of {role} holds NaN, infinity "
                "or a number too large for float32"
            )
    return x


def _channels_come_first(first: int, middle: int, last: int) -> bool:
    """Channels are the end axis of length 1 or 3, or else the one beside a square."""
    return last not in (1, 3) and (first in (1, 3) or first != middle == last)


def _blocks(x: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Flattened samples, a few at a time, so that temporaries stay small."""
    rows = x.reshape(len(x), -1)
    step = max(1, _VALUES_PER_BLOCK // rows.shape[1])
    for start in range(0, len(rows), step):
        yield start, rows[start : start + step]


def pixel_level(mean: ArrayLike, std: ArrayLike) -> float:
    """How large the pixels typically get, in the brightest channel."""
    return float((np.abs(mean) + np.asarray(std)).max())


def check_pixel_levels(levels: Mapping[str, float]) -> None:
    """`levels` are by whose pixels they are."""
    low, high = (pick(levels, key=levels.__getitem__) for pick in (min, max))
    if levels[high] > UNIT_RATIO * levels[low]:
        raise FedmooError(
            f"The pixels of {low} are around {levels[low]:.3g}, but those of {high} "
            f"around {levels[high]:.3g}. All need the same unit, such as 0 to 255."
        )


def check_images_share_a_unit(arrays: Mapping[str, np.ndarray]) -> None:
    """Whole bytes that are merely dark are in the right unit, and black is in any."""
    if all(x.ndim != 4 or x.dtype == np.uint8 for x in arrays.values()):
        return
    probes = {name: x[:: len(x) // 256 + 1].astype(np.float64) for name, x in arrays.items()}
    axes = (0, 1, 2)
    levels = {name: pixel_level(x.mean(axes), x.std(axes)) for name, x in probes.items() if x.any()}
    if levels:
        check_pixel_levels(levels)


def rows_by(keys: np.ndarray) -> list[np.ndarray]:
    """The rows of each key that occurs, by rising key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def held_out(labels: np.ndarray) -> np.ndarray:
    """A stratified mask with a seed of its own, so that all runs share one test set."""
    rng = generator(0, "test-split")
    mask = np.zeros(len(labels), dtype=bool)
    for members in rows_by(labels):
        if len(members) > 1:
            mask[rng.permutation(members)[: max(1, round(_TEST_FRACTION * len(members)))]] = True
    return mask


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    channels, width = x.shape[-1], x[0].size
    # Sums taken about a value of the data do not cancel, and are exactly 0 for a constant.
    origin = x.reshape(-1, channels)[0].astype(np.float64)
    tiled_origin = np.tile(origin, width // channels)
    sums = np.zeros((2, width))
    for _, rows in _blocks(x):
        shifted = rows - tiled_origin
        sums[0] += shifted.sum(axis=0)
        sums[1] += np.square(shifted, out=shifted).sum(axis=0)
    first, second = sums.reshape(2, -1, channels).sum(axis=1) / (x.size // channels)
    std = np.sqrt(np.maximum(second - first**2, 0)).astype(np.float32)
    std[std == 0] = 1
    return (origin + first).astype(np.float32), std


def _fingerprint(arrays: Sequence[np.ndarray], class_names: tuple[str, ...]) -> str:
    digest = hashlib.sha256(ascii(class_names).encode())
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
