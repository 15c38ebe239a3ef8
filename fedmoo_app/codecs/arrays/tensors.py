"""An array as the codec sees it, and the statistics from which its quantisation step follows."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs.base import Payload
from fedmoo_app.codecs.entropy import chunk_slices
from fedmoo_app.codecs.lattice import fineness

Floats = NDArray[Any]

# How each floating-point format is stored. NumPy has no bfloat16, so that one is held as its bits.
STORAGE = {"float16": "<f2", "bfloat16": "<u2", "float32": "<f4", "float64": "<f8"}
# A record with fewer floating-point values than this gains too little to be rounded.
SMALLEST_MODEL = 4096

_SMALLEST_TENSOR = 16
_SAMPLE = 4096
_WIDEST_SPREAD = 16
# The arithmetic is in float32, so the squares of the values must be within its range.
_RANGE = (1e-15, 1e15)
# No tensor's step follows a change that is more than this many times its own.
_MOST_BORROWED = 3.0


class Form(NamedTuple):
    """Everything about an array but its values.

    `kind` is a key of `STORAGE`, or empty for bytes that the codec does not interpret. `label` is
    what the caller needs to rebuild its own kind of array.
    """

    kind: str
    shape: tuple[int, ...]
    label: str


@dataclass(frozen=True, eq=False)
class Tensor:
    """`data` holds the values in C order, and must not change."""

    form: Form
    data: Payload

    @classmethod
    def of(cls, form: Form, chunks: Iterable[tuple[slice, Floats]]) -> "Tensor":
        stored = np.empty(math.prod(form.shape), STORAGE[form.kind])
        for part, values in chunks:
            stored[part] = _stored(values, form.kind)
        return cls(form, stored.view(np.uint8))

    @cached_property
    def size(self) -> int:
        """The number of floating-point values."""
        return math.prod(self.form.shape) if self.form.kind else 0

    def values(self, part: slice) -> Floats:
        """Return float32 or float64 values, which may be a view of the data."""
        stored = self.data.view(STORAGE[self.form.kind])[part]
        if self.form.kind == "bfloat16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32) if self.form.kind == "float16" else stored

    def converted(self, form: Form) -> "Tensor":
        if form.kind == self.form.kind:
            return Tensor(form, self.data)
        return Tensor.of(form, ((part, self.values(part)) for part in chunk_slices(self.size)))

    @cached_property
    def sample(self) -> Floats:
        return self.values(sampled(self.size)).astype(np.float64)

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest value. Both are NaN if any value is."""
        each = [(v.min(), v.max()) for v in map(self.values, chunk_slices(self.size))] or [(0, 0)]
        return float(np.min(each)), float(np.max(each))

    @property
    def largest(self) -> float:
        return max(-self.extremes[0], self.extremes[1])

    @property
    def is_in_range(self) -> bool:
        return self.largest < _RANGE[1]

    @cached_property
    def is_weights(self) -> bool:
        """Whether the values can bear an absolute error.

        A tensor without negative values may hold variances, counts or probabilities, whose small
        entries matter as much as the large ones. Whole numbers are labels, signs or masks. A small
        tensor whose values differ by orders of magnitude may be in mixed units.
        """
        return (
            self.size >= _SMALLEST_TENSOR
            and self.extremes[0] < 0
            and _RANGE[0] < self.largest < _RANGE[1]
            and (self.size >= SMALLEST_MODEL or self._sizes[0] < _WIDEST_SPREAD * self._sizes[1])
            and not all(
                np.array_equal(values, np.rint(values))
                for values in map(self.values, chunk_slices(self.size))
            )
        )

    @cached_property
    def scale(self) -> float:
        """The size of a typical value, against which a rounding error is judged.

        This is the root mean square, or less if a tenth of the values are far smaller than that.
        """
        overall, small = self._sizes
        return min(overall, max(small, overall / _WIDEST_SPREAD))

    @cached_property
    def _sizes(self) -> tuple[float, float]:
        """The root mean square of the nonzero values, and a multiple of their first decile."""
        sizes = np.abs(self.sample[self.sample != 0])
        if not len(sizes):
            return self.largest, self.largest
        return rms(sizes), 32 * float(np.partition(sizes, len(sizes) // 10)[len(sizes) // 10])


Record = Mapping[str, Tensor]


def sampled(size: int) -> slice:
    # An odd stride does not stay in one column of a layer.
    return slice(0, size, size // _SAMPLE | 1)


def rms(values: Floats) -> float:
    return math.sqrt(sum_of_squares(values) / len(values))


def sum_of_squares(values: Floats) -> float:
    # A dot product would wake the threads of BLAS.
    return float(np.einsum("i,i", values, values))


def matching(patterns: Collection[str], record: str, names: Iterable[str]) -> set[str]:
    """Return the arrays that a pattern names, by their own name or by their record's."""
    return {
        name
        for name in names
        if any(fnmatchcase(text, each) for each in patterns for text in (name, record))
    }


def unit_steps(changes: Sequence[float], sizes: Sequence[int]) -> list[float]:
    """Return each tensor's step at a coarseness of 1, given the root mean square of its change.

    One step for all layers gives the least error for the bytes. A tensor that changes far less
    than the others may be in other units, and small tensors such as biases are sensitive and cost
    little, so both get finer steps.
    """
    moved = [(change, size) for change, size in zip(changes, sizes, strict=True) if change]
    large = [each for each in moved if each[1] >= SMALLEST_MODEL] or moved or [(0.0, 1)]
    overall = math.sqrt(sum(c * c * size for c, size in large) / sum(size for _, size in large))
    return [
        min(overall, _MOST_BORROWED * change) * fineness(size)
        for change, size in zip(changes, sizes, strict=True)
    ]


def _stored(values: Floats, kind: str) -> Floats:
    if kind == "float16":
        return np.asarray(values.clip(-65504, 65504))
    if kind == "bfloat16":
        # This rounds to the nearest, and ties to even.
        bits = values.astype(np.float32).view(np.uint32)
        return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return values
