"""Trees that grow by one level in every round, and the splits that their open leaves try.

Every node has a value, and a row's margin is the sum of the values on its paths. A split thus
changes the model at once, and an earlier model is the same forest without its later nodes' values.
Clients and server derive the same candidate splits from the seed, so those never travel.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.tabular.bins import Bins
from fedmoo_app.tabular.features import Doubles, Integers

# Values, gradients and Hessians are integers in this unit, so their sums are exact.
UNIT = 2.0**-24
# The cut that sends every row left.
NO_CUT = 255
MOST_ODDS = 14
# Of a rounded sum: the gradients' step in standard errors, and the Hessians' steps to the whole.
_GRADIENT_STEP, _HESSIAN_STEPS = 0.3, 14
# A root tries this many times as many splits as another leaf.
ROOT_FACTOR = 2

_NONE = np.zeros(0, np.int64)


def expanded(codes: Integers) -> Integers:
    """Small codes as numbers with three significant bits: 0, 1, 2, ... 8, 10, 12, 14, 16, 20."""
    sizes = abs(codes)
    return np.sign(codes) * np.where(sizes < 4, sizes, (4 + sizes % 4) << (sizes // 4 - 1).clip(0))


_LADDER = expanded(np.arange(200))


def nearest_codes(numbers: Doubles) -> Integers:
    sizes = np.searchsorted((_LADDER[1:] + _LADDER[:-1]) / 2, abs(numbers))
    return np.asarray(np.sign(numbers) * sizes, np.int64)


def left_shares(odds: Integers) -> Doubles:
    """The left child's share of the Hessian, from the log-odds of that in steps of 1.6."""
    ratios = _RATIOS[abs(odds)]
    return np.asarray(np.where(odds < 0, 1, ratios) / (1 + ratios))


_RATIOS = np.cumprod([1.0, *[1.6] * MOST_ODDS])


def nearest_odds(left: Doubles, right: Doubles) -> Integers:
    odds = np.rint(np.log(left / right) / np.log(1.6))
    return np.asarray(odds.clip(-MOST_ODDS, MOST_ODDS), np.int64)


@dataclass(frozen=True, eq=False)
class Forest:
    """Arrays by node. `tests` are as `kernels/trees.py` takes them. A root is its own parent."""

    parents: Integers = field(default_factory=lambda: _NONE)
    roots: Integers = field(default_factory=lambda: _NONE)
    depths: Integers = field(default_factory=lambda: _NONE)
    outputs: Integers = field(default_factory=lambda: _NONE)
    values: Integers = field(default_factory=lambda: _NONE)
    # About the sum over the node's rows, when it was made.
    hessians: Doubles = field(default_factory=lambda: np.zeros(0))
    tests: Integers = field(default_factory=lambda: _NONE.reshape(0, 4))

    def __len__(self) -> int:
        return len(self.parents)

    def with_roots(self, outputs: Integers, values: Integers, hessians: Doubles) -> Self:
        nodes = len(self) + np.arange(len(outputs))
        return self._with_leaves(nodes, nodes, 0 * nodes, outputs, values, hessians)

    def with_splits(self, nodes: Integers, tests: Integers, shares: Doubles, gaps: Doubles) -> Self:
        """`tests` has the feature, the shift and the cut, and `shares` the left child's part of the
        Hessian. The left child's value exceeds the right's by `gaps`, and their mean is 0.
        """
        both, sides = nodes.repeat(2), np.column_stack([shares, 1 - shares])
        values = np.rint(gaps[:, None] * sides[:, ::-1] * [1, -1] / UNIT).astype(np.int64)
        grown = self._with_leaves(
            both,
            self.roots[both],
            self.depths[both] + 1,
            self.outputs[both],
            values.ravel(),
            self.hessians[both] * sides.ravel(),
        )
        grown.tests[nodes] = np.column_stack([tests, len(self) + 2 * np.arange(len(nodes))])
        return grown

    def until(self, count: int) -> Self:
        """The model as it was when it had so many nodes."""
        return replace(self, values=self.values * (np.arange(len(self)) < count))

    def trees_of(self, nodes: Integers) -> Integers:
        """The root, depth and output of their trees, each as deep as its deepest of them."""
        roots, places = np.unique(self.roots[nodes], return_inverse=True)
        depths = np.zeros(len(roots), np.int64)
        np.maximum.at(depths, places, self.depths[nodes])
        return np.column_stack([roots, depths, self.outputs[roots]])

    def along_paths(self, values: Integers, nodes: Integers) -> Integers:
        """By node, the sum of `values` from its root down. `nodes` are whole trees."""
        sums, depths = values.copy(), self.depths[nodes]
        for depth in range(1, depths.max(initial=0) + 1):
            own = nodes[depths == depth]
            sums[own] += sums[self.parents[own]]
        return sums

    def grew_from(self, earlier: "Forest") -> bool:
        count, was_split = len(earlier), earlier.tests[:, 2] != NO_CUT
        return (
            np.array_equal(self.parents[:count], earlier.parents)
            and np.array_equal(self.outputs[:count], earlier.outputs)
            and not ((self.tests[:count] != earlier.tests).view(np.uint32)[:, 0] * was_split).any()
        )

    def _with_leaves(self, *columns: np.ndarray) -> Self:
        tests = np.zeros((len(columns[0]), 4), np.int64)
        tests[:, 2], tests[:, 3] = NO_CUT, len(self) + np.arange(len(tests))
        own = self.parents, self.roots, self.depths, self.outputs, self.values, self.hessians
        pairs = zip((*own, self.tests), (*columns, tests), strict=True)
        joined: list[np.ndarray] = [np.concatenate(pair) for pair in pairs]
        return type(self)(*joined)


class Change(NamedTuple):
    """What to add to margins: each of these trees' `values` at a row's leaf."""

    is_from_zero: bool
    trees: Integers
    values: Integers


@functools.lru_cache(maxsize=4)
def change_between(earlier: Forest, later: Forest) -> Change:
    """All clients of a host ask for the same one."""
    values, is_from_zero = later.values.copy(), not later.grew_from(earlier)
    if not is_from_zero:
        values[: len(earlier)] -= earlier.values
    is_changed = np.zeros(len(later), bool)
    is_changed[later.roots[values != 0]] = True
    nodes = np.flatnonzero(is_changed[later.roots])
    trees = later.trees_of(np.flatnonzero(values))
    return Change(is_from_zero, trees, later.along_paths(values, nodes))


class Candidates(NamedTuple):
    """The tests whose left side the clients sum over. Each leaf's first has all of its rows."""

    trees: Integers
    # By node: its first test and their number.
    spans: Integers
    tests: Integers
    # By test: its leaf's place in the frontier, and that leaf's first test.
    leaves: Integers
    totals: Integers


def draw_candidates(
    forest: Forest, leaves: Integers, bins: Bins, weights: Integers, count: int, seed: int
) -> Candidates:
    """`count` for a leaf, and more for a root. Features are drawn in proportion to `weights`, and
    cuts evenly from those that the path to the leaf leaves open.
    """
    wanted = np.where(forest.depths[leaves] == 0, ROOT_FACTOR * count, count)
    # Twice as many are drawn, since some are empty or equal.
    owners = np.arange(len(leaves)).repeat(2 * wanted * weights.any())
    for_feature, for_cut, for_gaps = _random(seed, 3 * len(owners)).reshape(3, -1)
    features = weights.cumsum().searchsorted(for_feature % max(1, weights.sum()), side="right")
    # The leaf has the bins from `low` to `high`.
    low, high = np.ones_like(owners), bins.cut_counts[features] + 1
    nodes = leaves[owners]
    for _ in range(forest.depths[leaves].max(initial=0) if count else 0):
        feature, shift, cut, left = forest.tests[forest.parents[nodes]].T
        is_same = (feature == features) & (forest.depths[nodes] > 0)
        high = np.where(is_same & (nodes == left), np.minimum(high, cut + shift), high)
        low = np.where(is_same & (nodes != left), np.maximum(low, cut + shift + 1), low)
        nodes = forest.parents[nodes]
    shifts = for_gaps % 2 * (bins.features.gap_flags[features] >= 0)
    cuts = low + for_cut % np.maximum(1, high - low) - shifts
    keys = ((owners * len(weights) + features) * 256 + cuts) * 2 + shifts
    kept = np.sort(np.unique(keys, return_index=True)[1])
    kept = kept[high[kept] > low[kept]]
    ranks = np.arange(len(kept)) - owners[kept].searchsorted(owners[kept])
    kept, ranks = (each[ranks < wanted[owners[kept]]] for each in (kept, ranks))
    sizes = 1 + np.bincount(owners[kept], minlength=len(leaves))
    firsts, tests = sizes.cumsum() - sizes, np.tile([0, 0, NO_CUT, 0], (sizes.sum(), 1))
    tests[firsts[owners[kept]] + 1 + ranks, :3] = np.column_stack([features, shifts, cuts])[kept]
    spans = np.zeros((len(forest), 2), np.int64)
    spans[leaves] = np.column_stack([firsts, sizes])
    places = np.arange(len(leaves)).repeat(sizes)
    return Candidates(forest.trees_of(leaves), spans, tests, places, firsts[places])


def _random(seed: int, count: int) -> Integers:
    """By SplitMix64. NumPy's generators may change between its releases, and sites must agree."""
    state: NDArray[np.uint64] = np.full(count, seed % 2**64, np.uint64)
    for step in (0, np.arange(count, dtype=np.uint64)):
        state = state + (step + np.ones_like(state)) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(1)).astype(np.int64)


class Scales(NamedTuple):
    """What decides the steps to which clients round their sums."""

    # The sum of the squared gradients over that of the Hessians.
    dispersion: float = 1.0
    clients: int = 1

    def steps(self, hessians: Doubles) -> Doubles:
        """Of the gradients, then of the Hessians. The rounding errors of all clients together are
        a fixed share of the sum's sampling error, so a sum takes a few bits whatever its size.
        """
        for_gradients = _GRADIENT_STEP * np.sqrt(self.dispersion * hessians / self.clients)
        return np.append(for_gradients, hessians / (_HESSIAN_STEPS * np.sqrt(self.clients)))
