"""Shared quantiles of a table's numbers, found by refining histograms on a public grid.

The edges of the cells are points of a fixed grid over the standardised values, never values of the
data. Clients count their rows in each cell, and the server merges the empty cells and divides the
full ones.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.tabular.features import Doubles, Features, Integers

# Bin 0 is for gaps.
MOST_BINS = 255
# The grid runs from -_REACH to _REACH, and point u stands for 2 u / (_REACH - |u|) deviations.
_REACH = 2**30
_MOST_PARTS = 32
# No cell is divided into parts that would hold fewer rows than this on average.
_LEAST_ROWS = 3
# With this share of a column's rows in one cell, outliers may have made its deviation huge.
_CROWDED = 0.98


@dataclass(frozen=True, eq=False)
class Bins:
    """`edges` has the inner edges of each of `features.numbers`, as points of the grid."""

    features: Features
    edges: tuple[Integers, ...]

    @classmethod
    def first(cls, features: Features, cells: int) -> Self:
        """Even steps of the grid, which are near the quantiles of a heavy-tailed distribution."""
        edges = np.arange(1, cells) * (2 * _REACH // cells) - _REACH
        return cls(features, (edges,) * len(features.numbers))

    @cached_property
    def cuts(self) -> list[NDArray[np.float32]]:
        """By feature, in standardised units. A value at a cut is in the bin below it."""
        cuts = list(self.features.halfway[:, None])
        for feature, edges in zip(self.features.numbers, self.edges, strict=True):
            cuts[feature] = (2 * edges / (_REACH - abs(edges))).astype(np.float32)
        return cuts

    @cached_property
    def cut_counts(self) -> Integers:
        return np.array([len(each) for each in self.cuts])

    @property
    def cells(self) -> int:
        return sum(len(each) + 1 for each in self.edges)

    def of(self, x: NDArray[np.float32]) -> NDArray[np.uint8]:
        """The bins of standardised rows."""
        features = self.features
        bins = (x > features.halfway).view(np.uint8) + np.uint8(1)
        for feature in features.numbers:
            bins[:, feature] = 1 + self.cuts[feature].searchsorted(x[:, feature])
            if (flag := features.gap_flags[feature]) >= 0:
                bins[x[:, flag] > features.halfway[flag], feature] = 0
        return bins

    def counts(self, x: NDArray[np.float32]) -> Integers:
        """Of standardised rows, in every cell."""
        features, counts = self.features, [np.zeros(0, np.int64)]
        for feature in features.numbers:
            values, cuts = x[:, feature], self.cuts[feature]
            if (flag := features.gap_flags[feature]) >= 0:
                values = values[x[:, flag] <= features.halfway[flag]]
            below = np.sort(values).searchsorted(cuts, side="right")
            counts.append(np.diff(below, prepend=0, append=len(values)))
        return np.concatenate(counts)

    def refinement(self, counts: Doubles, bins: int, is_last: bool) -> Integers:
        """For each cell, 0 to merge it with the next, or else the parts to divide it into."""
        choose = _merged if is_last else _divided
        return np.concatenate([choose(own, bins) for own in self._by_feature(counts)])

    def is_crowded(self, counts: Doubles) -> bool:
        """Whether one cell has nearly all values of a column that is not just 0 or 1."""
        mean, std = (
            each[self.features.numbers] for each in (self.features.mean, self.features.std)
        )
        # A constant column has the deviation 1.
        is_plain = (abs(std**2 - mean * (1 - mean)) < 0.01 * std**2) | (std == 1)
        is_crowded = [own.max() > _CROWDED * own.sum() for own in self._by_feature(counts)]
        return bool((is_crowded & ~is_plain).any())

    def refined(self, parts: Integers) -> Self:
        found = []
        for edges, own in zip(self.edges, self._by_feature(parts), strict=True):
            upper, counts = np.append(edges, _REACH)[own > 0], own[own > 0]
            lower = np.append(-_REACH, upper[:-1]).repeat(counts)
            steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
            points = lower + (upper.repeat(counts) - lower) * steps // counts.repeat(counts)
            found.append(np.unique(points[points > -_REACH]))
        return type(self)(self.features, tuple(found))

    def _by_feature(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum([len(each) + 1 for each in self.edges])[:-1])


def _share(counts: Doubles, bins: int, most: int) -> float:
    """The rows of a part, if there are `bins` parts and no cell has more than `most`."""
    heavy = np.sort(counts)[::-1][: (bins - 1) // most]
    # A value that many rows share takes one bin, and leaves the others to the rest.
    rest = counts.sum() - np.append(0, heavy.cumsum())
    return float((rest / (bins - most * np.arange(len(rest)))).min())


def _divided(counts: Doubles, bins: int) -> Integers:
    most = min(_MOST_PARTS, max(2, bins // 4))
    share = max(_LEAST_ROWS, _share(counts, bins, most))
    parts: Integers = np.rint(counts / share).clip(1, most).astype(np.int64)
    # A run of empty cells becomes one.
    parts[:-1][(counts[:-1] == 0) & (counts[1:] == 0)] = 0
    return parts


def _merged(counts: Doubles, bins: int) -> Integers:
    parts, full = np.zeros(len(counts), np.int64), np.flatnonzero(counts)
    if len(full) > bins:
        shares = (counts[full] / _share(counts, bins - 1, 1)).clip(max=1).cumsum()
        full = full[np.diff(np.floor(shares + 1e-9), prepend=0) > 0]
    parts[full[:-1]] = parts[-1] = 1
    return parts
