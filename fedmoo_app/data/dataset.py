"""A dataset as it trains: samples, targets, and the schema that describes them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.lazy import LazySamples, NamedArrays, Raw, Rows, in_order_of
from fedmoo_app.data.targets import target_array
from fedmoo_app.records.schema import ID_KINDS, Schema

Stored = np.ndarray | LazySamples


@dataclass(frozen=True)
class Column:
    """How a table's column is read. One that is left out has a `reason`, and no features.

    Values that are "withheld" may identify; "cleared" categories were listed by their owner.
    """

    name: str
    role: Literal["numbers", "categories", "cleared", "withheld", "unused", "empty"]
    reason: str = ""
    features: tuple[str, ...] = ()
    # In the training rows.
    gaps: int = 0
    is_text: bool = False
    repeats_label: bool = False


def features_of(columns: Iterable[Column]) -> tuple[str, ...]:
    return tuple(feature for column in columns for feature in column.features)


class Scaling:
    def __init__(self, schema: Schema) -> None:
        self.takes_ids = schema.input_kind in ID_KINDS
        self.fills_gaps = bool(schema.feature_names)
        # NumPy is slow to broadcast over a last axis of 1 or 3, and fast over a whole sample.
        pixels = math.prod(schema.input_shape[1:])
        self._mean = np.tile(np.array(schema.mean, np.float32), pixels)
        self._std = np.tile(np.array(schema.std, np.float32), pixels)

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        """A new contiguous array in the layout of `raw`: (raw - mean) / std, or int64 ids."""
        if self.takes_ids:
            return raw.astype(np.int64, order="C")
        values = raw.astype(np.float32, order="C")
        rows = values.reshape(-1, len(self._mean))
        rows -= self._mean
        rows /= self._std
        if self.fills_gaps:
            rows[np.isnan(rows)] = 0
        return values


@dataclass(frozen=True, eq=False)
class Dataset:
    """Raw, read-only samples, channels last. Classes are int64 in 0..K-1. NaN is a table's gap.

    Where lazy samples have targets too large to hold, `y_train` and `y_test` are N x 0. Where
    a collate function pads the targets, they are N x 1, with each sample's highest.
    """

    name: str
    schema: Schema
    x_train: Stored
    y_train: np.ndarray
    x_test: Stored
    y_test: np.ndarray
    fingerprint: str
    # The sites that the data came from, and each sample's; all empty unless they were asked for.
    site_names: tuple[str, ...] = ()
    site_train: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    site_test: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    # What was left out or changed in reading.
    notes: tuple[str, ...] = ()
    # How the inputs are taken, where that is in doubt.
    guess: str = ""
    # Of a table, but for those that the user named as labels, sites or dropped.
    columns: tuple[Column, ...] = ()
    has_label_column: bool = False
    # Samples x `group_columns`, as `data.groups` keys them.
    group_columns: tuple[str, ...] = ()
    group_train: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    group_test: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    # A hash of each row's subject. They are empty beside a column if each site is one subject.
    subject_column: str = ""
    subject_train: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    subject_test: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    # Rows that keep their place and are counted, but neither train nor score: those of a class
    # that the run lacks, and under privacy those without a label.
    unused_train: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    unused_test: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    # The text behind `x_train`, of a private table whose features are yet to be chosen.
    cells: np.ndarray | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.schema.input_shape

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.schema.class_names

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.schema.feature_names

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def mean(self) -> NDArray[np.float32]:
        return read_only(np.array(self.schema.mean, np.float32))

    @property
    def std(self) -> NDArray[np.float32]:
        return read_only(np.array(self.schema.std, np.float32))

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.x_train, LazySamples)

    @property
    def clients_are_subjects(self) -> bool:
        return bool(self.subject_column) and not len(self.subject_train)

    def by_subject(self, split: str, rows: Rows) -> list[Rows]:
        """`rows` in groups. Without subjects, each stands alone."""
        keys = self.subject_test if split == "test" else self.subject_train
        if not (len(keys) and len(rows)):
            return list(rows[:, None])
        return [rows[own] for own in rows_by(keys[rows])]

    def independent_rows(self) -> Rows:
        """One training row of each subject, for whatever is scored by leaving rows out."""
        if not len(self.subject_train):
            return np.arange(len(self.y_train))
        return np.sort(np.unique(self.subject_train, return_index=True)[1])

    def subject_count(self, rows: Rows) -> int:
        """Among these training rows."""
        return len(np.unique(self.subject_train[rows])) if len(self.subject_train) else len(rows)

    @cached_property
    def standardised(self) -> Scaling:
        return Scaling(self.schema)

    def split(self, name: str) -> tuple[Stored, np.ndarray]:
        return (self.x_test, self.y_test) if name == "test" else (self.x_train, self.y_train)

    def usable(self, split: str, rows: Rows | None = None) -> Rows:
        """Those of `rows`, or of all, that may train or score."""
        rows = np.arange(len(self.split(split)[1])) if rows is None else rows
        unused = self.unused_test if split == "test" else self.unused_train
        return rows[~np.isin(rows, unused)] if len(unused) else rows

    def read(self, split: str, rows: Rows, seed: int = 0) -> tuple[Raw, np.ndarray]:
        """`seed` is for a lazy dataset's random transforms, which may move its targets too."""
        x, y = self.split(split)
        if isinstance(x, np.ndarray):
            return x[rows], y[rows]
        samples, targets = x.read(rows, seed)
        kind = self.schema.target_kind
        if kind == "class":
            return samples, in_order_of(samples, y[rows])
        return samples, target_array("the targets", targets, kind)

    def raw(self, split: str, rows: Rows, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Likewise, for whatever needs the samples as one array."""
        x, y = self.read(split, rows, seed)
        if isinstance(x, NamedArrays):
            raise FedmooError(f"{self.name} has several inputs or a collate function")
        return x, y

    def groups(self, split: str, rows: Rows) -> dict[str, NDArray[np.int64]]:
        """Each sample's key, by column."""
        keys = self.group_test if split == "test" else self.group_train
        return {name: keys[rows, place] for place, name in enumerate(self.group_columns)}

    def label_counts(self, rows: Rows) -> NDArray[np.int64]:
        """Of training samples, by class; without classes, just their number."""
        if not self.class_names:
            return np.array([len(rows)])
        return np.bincount(self.y_train[rows], minlength=self.num_classes)


def rows_by(keys: np.ndarray) -> list[np.ndarray]:
    """The rows of each key that occurs, by rising key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
