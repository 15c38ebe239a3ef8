"""A table's model is the history of the server's decisions, as bytes that only grow.

A client is sent the records that it lacks. Replaying them gives the model, and the sums that the
server asks for next. The records are also what a checkpoint holds, so their format is a stored one.
"""

import enum
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmoo_app.codecs.golomb import pack_integers, unpack_integers
from fedmoo_app.kernels.trees import Bins as BinnedRows
from fedmoo_app.kernels.trees import split_sums
from fedmoo_app.tabular.bins import MOST_BINS, Bins
from fedmoo_app.tabular.features import Doubles, Features, Integers
from fedmoo_app.tabular.forest import (
    MOST_ODDS,
    UNIT,
    Candidates,
    Forest,
    Scales,
    draw_candidates,
    expanded,
    left_shares,
)

# The kind, the count of float64 numbers, and the count and the bytes of the integers.
_HEADER = struct.Struct("<BIII")
# Of the codes of a root's value and Hessian, and of a leaf's value.
CODE_UNIT = 2.0**-12
MOST_LEVEL = 20
_MOST_TRIES = 256
# Before the records that a client lacks: where they start, and the checksum of those before them.
_SUFFIX = struct.Struct("<II")
SUFFIX_BYTES = _SUFFIX.size


class Kind(enum.IntEnum):
    # Numbers: the step of the counts that are asked for, or 0. Integers: the first cells' number.
    FIRST_BINS = 0
    # The same step. Integers: a refinement of the bins.
    BINS = 1
    # See `Growth`.
    GROWTH = 2
    # Integers: a value for each open leaf, which closes it.
    LEAVES = 3
    # Numbers: the coefficients. Integers: the `Derivatives` that are asked for.
    COEFFICIENTS = 4
    # Integers: 1 if the trees are the model, and 0 if the coefficients are.
    CHOICE = 5
    # Numbers: the nodes whose values are kept. Nothing more is asked for.
    END = 6


class Derivatives(enum.IntEnum):
    NONE = 0
    GRADIENT = 1
    HESSIAN = 2


class Growth(NamedTuple):
    """One level more. The open leaves that it does not split are closed."""

    # The numbers: a split's step in standard errors, and the dispersion for the next sums.
    step: float
    dispersion: float
    # The clients of a round, the splits that a leaf tries, and the parts of a client's rows.
    clients: int
    tries: int
    parts: int
    # By open leaf.
    is_split: Integers
    # By split: the feature, shift and cut; the odds of the left child; and the code of the gap.
    tests: Integers
    odds: Integers
    gaps: Integers
    # By new root: the output, and the codes of the value and the Hessian.
    roots: Integers
    # By new node, the children before the roots.
    is_open: Integers
    # By feature, or none: the change in the level of its weight.
    levels: Integers

    def record(self) -> bytes:
        head = [self.clients, self.tries, self.parts, len(self.roots), len(self.levels) > 0]
        by_size = self.is_split, self.is_open, self.odds, self.gaps, *self.tests.T[[1, 0, 2]]
        integers = np.concatenate([head, *self.roots.T, *by_size, self.levels])
        return record(Kind.GROWTH, [self.step, self.dispersion], integers)

    @classmethod
    def read(cls, numbers: Doubles, integers: Integers, leaves: int) -> "Growth":
        (step, dispersion), (clients, tries, parts, count, _) = numbers, integers[:5].tolist()
        roots, is_split, rest = np.split(integers[5:], [3 * count, 3 * count + leaves])
        splits = np.count_nonzero(is_split)
        ends = 2 * splits + count + splits * np.arange(6)
        is_open, odds, gaps, shifts, features, cuts, levels = np.split(rest, ends)
        tests, roots = np.column_stack([features, shifts, cuts]), roots.reshape(3, count).T
        scales = step, dispersion, clients, tries, parts
        return cls(*scales, is_split, tests, odds, gaps, roots, is_open, levels)


def record(kind: Kind, numbers: ArrayLike = (), integers: ArrayLike = ()) -> bytes:
    raw, packed = np.asarray(numbers, "<f8").ravel(), pack_integers(integers)
    header = _HEADER.pack(kind, len(raw), np.size(integers), len(packed))
    return header + raw.tobytes() + packed.tobytes()


@dataclass(frozen=True, eq=False)
class Model:
    """What a history amounts to. The same history may hold both trees and coefficients."""

    features: Features
    seed: int
    history: bytes = b""
    kind: Literal["trees", "linear"] = "linear"
    bins: Bins | None = None
    # Counts of rows are asked for in this step, unless it is 0.
    count_step: float = 0.0
    forest: Forest = field(default_factory=Forest)
    # The forest before its latest growth.
    earlier: Forest = field(default_factory=Forest)
    leaves: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    scales: Scales = field(default_factory=Scales)
    tries: int = 0
    parts: int = 1
    levels: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    growths: int = 0
    # Outputs x terms, as `linear.Design` has them.
    coefficients: Doubles = field(default_factory=lambda: np.zeros(0))
    derivatives: Derivatives = Derivatives.NONE

    def extended(self, records: bytes) -> "Model":
        """Raises ValueError for bytes that the server cannot have written."""
        model, start = self, 0
        try:
            while start < len(records):
                kind, count, size, nbytes = _HEADER.unpack_from(records, start)
                numbers = np.frombuffer(records, "<f8", count, start := start + _HEADER.size)
                packed = np.frombuffer(records, np.uint8, nbytes, start := start + 8 * count)
                start += nbytes
                _require(np.isfinite(numbers).all())
                model = _APPLY[Kind(kind)](model, numbers, unpack_integers(packed, size))
        except (struct.error, IndexError, AssertionError) as error:
            raise ValueError(f"a record is malformed ({error})") from None
        return replace(model, history=self.history + records)

    @cached_property
    def candidates(self) -> Candidates:
        assert self.bins is not None
        weights = (
            self.features.draw_weights * expanded(self.levels + 1) * (self.bins.cut_counts > 0)
        )
        seed = self.seed + (self.growths << 32)
        return draw_candidates(self.forest, self.leaves, self.bins, weights, self.tries, seed)

    @cached_property
    def steps(self) -> Doubles:
        """Of the integers that clients send."""
        if self.bins and self.count_step:
            return np.full(self.bins.cells, self.count_step)
        if not len(self.leaves):
            return np.zeros(0)
        return self.scales.steps(self.forest.hessians[self.leaves][self.candidates.leaves])

    def split_sums(self, binned: BinnedRows, terms: Doubles, other: ArrayLike = 0) -> Integers:
        """On the left of each candidate: the gradients and Hessians of `terms` in `UNIT`, the rows,
        and the whole numbers `other`. Each of them is by output and row.
        """
        whole, own = np.ones((*terms.shape[1:], 4), np.int64), self.candidates
        # Truncation keeps a clipped row within its norm.
        whole[..., 0], whole[..., 1], whole[..., 3] = *(terms / UNIT), other
        return split_sums(binned, own.trees, self.forest.tests, own.spans, own.tests, whole)


def _first_bins(model: Model, numbers: Doubles, integers: Integers) -> Model:
    _require(not len(model.forest) and 2 <= integers[0] <= MOST_BINS)
    bins, levels = Bins.first(model.features, integers[0]), np.zeros(model.features.count, np.int64)
    return replace(model, bins=bins, count_step=float(numbers[0]), levels=levels)


def _bins(model: Model, numbers: Doubles, integers: Integers) -> Model:
    assert model.bins is not None
    _require(not len(model.forest) and len(integers) == model.bins.cells)
    _require(((integers >= 0) & (integers <= MOST_BINS)).all())
    bins = model.bins.refined(integers)
    _require(numbers[0] or (bins.cut_counts < MOST_BINS).all())
    return replace(model, bins=bins, count_step=float(numbers[0]))


def _growth(model: Model, numbers: Doubles, integers: Integers) -> Model:
    assert model.bins is not None
    own, forest = Growth.read(numbers, integers, len(model.leaves)), model.forest
    (feature, shift, cut), (outputs, values, hessians) = own.tests.T, own.roots.T
    levels = model.levels + own.levels if len(own.levels) else model.levels
    # The kernels trust these.
    _require(((feature >= 0) & (shift >> 1 == 0) & (cut + shift > 0)).all())
    _require((cut + shift <= model.bins.cut_counts[feature]).all() and not model.count_step)
    _require(((outputs >= 0) & (outputs < model.features.outputs) & (hessians > 0)).all())
    _require(0 <= own.tries <= _MOST_TRIES and min(own.clients, own.parts, own.dispersion) > 0)
    _require((abs(own.odds) <= MOST_ODDS).all() and ((levels >= 0) & (levels <= MOST_LEVEL)).all())
    nodes = model.leaves[own.is_split != 0]
    gaps = expanded(own.gaps) * own.step / np.sqrt(forest.hessians[nodes])
    grown = forest.with_splits(nodes, own.tests, left_shares(own.odds), gaps).with_roots(
        outputs, expanded(values) * round(CODE_UNIT / UNIT), expanded(hessians) * CODE_UNIT
    )
    return replace(
        model,
        forest=grown,
        earlier=forest,
        leaves=len(forest) + np.flatnonzero(own.is_open),
        scales=Scales(own.dispersion, own.clients),
        tries=own.tries,
        parts=own.parts,
        levels=levels,
        growths=model.growths + 1,
    )


def _leaves(model: Model, numbers: Doubles, integers: Integers) -> Model:
    values = model.forest.values.copy()
    values[model.leaves] += expanded(integers) * round(CODE_UNIT / UNIT)
    return replace(model, forest=replace(model.forest, values=values), leaves=model.leaves[:0])


def _coefficients(model: Model, numbers: Doubles, integers: Integers) -> Model:
    return replace(model, coefficients=numbers.copy(), derivatives=Derivatives(integers[0]))


def _choice(model: Model, numbers: Doubles, integers: Integers) -> Model:
    return replace(model, kind="trees" if integers[0] else "linear")


def _end(model: Model, numbers: Doubles, integers: Integers) -> Model:
    forest, leaves = model.forest.until(int(numbers[0])), model.leaves[:0]
    return replace(model, forest=forest, leaves=leaves, count_step=0, derivatives=Derivatives.NONE)


_APPLY: dict[Kind, Callable[[Model, Doubles, Integers], Model]] = dict(
    zip(Kind, (_first_bins, _bins, _growth, _leaves, _coefficients, _choice, _end), strict=True)
)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("a record has a value out of range")


def suffix(history: bytes, start: int) -> NDArray[np.uint8]:
    """The download of a client that has the first `start` bytes."""
    header = _SUFFIX.pack(start, zlib.crc32(history[:start]))
    return np.frombuffer(header + history[start:], np.uint8)


def joined(held: bytes, download: NDArray[Any]) -> bytes | None:
    """The history, or None if the download builds on another than the client holds."""
    if download.dtype != np.uint8 or len(download) < SUFFIX_BYTES:
        raise ValueError("it is no history of a table's model")
    start, checksum = _SUFFIX.unpack_from(content := download.tobytes())
    fits = len(held) >= start and zlib.crc32(held[:start]) == checksum
    return held[:start] + content[SUFFIX_BYTES:] if fits else None


class Replay:
    """Turns histories into models, and goes on from the longest of the last few that fits."""

    def __init__(self, features: Features, seed: int) -> None:
        self._empty, self._recent = Model(features, seed), list[Model]()

    def __call__(self, history: bytes) -> Model:
        earlier = (each for each in self._recent if history.startswith(each.history))
        model = max(earlier, key=lambda each: len(each.history), default=self._empty)
        if len(model.history) < len(history):
            self.remember(model := model.extended(history[len(model.history) :]))
        return model

    def remember(self, model: Model) -> None:
        self._recent = [*self._recent[-3:], model]
