"""The two loops over rows that boosted trees need: add up leaves, and sum gradients by split.

A test is a row of four int64: feature, shift, cut and left child. A row of the table goes right if
(its bin - shift) mod 256 is above the cut, and the right child follows the left. A leaf has the cut
255 and is its own left child. All sums are of integers, so they are the same in any order, and the
NumPy versions give the same on a machine where no code can be compiled.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from fedmoo_app.kernels.builder import Function, Int, Module, Pointer

Integers = NDArray[np.int64]
Bins = NDArray[np.uint8]

# So many rows descend a tree level by level, which lets the processor overlap their loads.
_BLOCK = 128


def add_leaves(
    bins: Bins, trees: Integers, tests: Integers, values: Integers, out: Integers
) -> None:
    """Add to `out`, which is outputs x rows, each tree's value at the leaf that a row reaches.

    A row of `trees` has the root, the depth and the output.
    """
    if kernels := _compiled():
        _call(kernels[0], bins, trees, tests, values, out)
        return
    for root, depth, output in trees:
        out[output] += values[_leaves(bins, root, depth, tests)]


def split_sums(
    bins: Bins, trees: Integers, tests: Integers, spans: Integers, splits: Integers, terms: Integers
) -> Integers:
    """For each test in `splits`, the sum of `terms` over the rows of its leaf that go left.

    `spans` has each node's first split and their number. `terms` is outputs x rows x 4.
    """
    sums = np.zeros((len(splits), 4), np.int64)
    if kernels := _compiled():
        _call(kernels[1], bins, trees, tests, spans, splits, terms, sums)
        return sums
    for root, depth, output in trees:
        first, count = spans[_leaves(bins, root, depth, tests)].T
        for place in range(count.max(initial=0)):
            rows = np.flatnonzero(place < count)
            own = first[rows] + place
            is_left = ~_goes_right(bins, rows, splits[own])
            np.add.at(sums, own[is_left], terms[output, rows[is_left]])
    return sums


def _leaves(bins: Bins, root: int, depth: int, tests: Integers) -> Integers:
    rows, nodes = np.arange(len(bins)), np.full(len(bins), root)
    for _ in range(depth):
        nodes = tests[nodes, 3] + _goes_right(bins, rows, tests[nodes])
    return nodes


def _goes_right(bins: Bins, rows: Integers, tests: Integers) -> NDArray[np.bool_]:
    return np.asarray((bins[rows, tests[:, 0]] - tests[:, 1]) & 255 > tests[:, 2])


def _call(kernel: Callable[..., float], bins: Bins, trees: Integers, *others: Integers) -> None:
    arrays: list[NDArray[Any]] = [np.empty(2 + _BLOCK, np.int64), bins, trees, *others]
    assert all(each.flags.c_contiguous for each in arrays)
    assert bins.dtype == np.uint8 and all(each.dtype == np.int64 for each in (trees, *others))
    # The rest of the first array is scratch space.
    arrays[0][:2] = bins.shape[1], len(trees)
    kernel(len(bins), *(each.ctypes.data for each in arrays))


@functools.cache
def _compiled() -> tuple[Callable[..., float], ...]:
    try:
        from fedmoo_app.kernels.library import machine_code

        code = machine_code("trees", _emit)
    except Exception:
        return ()
    return code.function("add_leaves", 6), code.function("split_sums", 8)


def _emit(module: "Module") -> None:
    from llvmlite import ir

    from fedmoo_app.kernels.builder import INT64, Function

    f = Function(module, "add_leaves", 6)
    values, out = f.pointers[4:]
    for _, place, leaf in _each_leaf(f):
        out.store_int(place, out.load_int(place) + values.load_int(leaf))
    f.finish()

    f = Function(module, "split_sums", 8)
    (spans, splits, terms, sums), emit, four = f.pointers[4:], f.builder, ir.VectorType(INT64, 4)
    for start, place, leaf in _each_leaf(f):
        first, own = spans.load_int(leaf * 2), emit.load((terms + place * 8).raw, typ=four, align=8)
        with f.loop(spans.load_int(leaf * 2 + 1)) as number:
            split = first + number
            # A mask, since a branch here would be mispredicted half of the time.
            mask: Any = emit.insert_element(
                four(None), (_emit_test(f, start, splits, split) - 1).raw, INT64(0)
            )
            mask = emit.shuffle_vector(mask, mask, ir.VectorType(ir.IntType(32), 4)(None))
            address = (sums + split * 8).raw
            total = emit.add(emit.load(address, typ=four, align=8), emit.and_(own, mask))
            emit.store(total, address, align=8)
    f.finish()


def _each_leaf(f: "Function") -> Iterator[tuple["Int", "Int", "Int"]]:
    """Yields once, within the loops over trees and rows: where the row's bins start, its place
    among outputs x rows, and its leaf.
    """
    scratch, _, trees, tests = f.pointers[:4]
    width, count, nodes = scratch.load_int(0), scratch.load_int(1), scratch + 4
    with f.loop(f.count, _BLOCK) as first:
        rows = (f.count - first).at_most(_BLOCK)
        with f.loop(count) as tree:
            root, depth, output = (trees.load_int(tree * 3 + field) for field in range(3))
            with f.loop(rows) as row:
                nodes.store_int(row, root)
            with f.loop(depth), f.loop(rows) as row:
                node = nodes.load_int(row)
                right = _emit_test(f, (first + row) * width, tests, node)
                nodes.store_int(row, tests.load_int(node * 4 + 3) + right)
            with f.loop(rows) as row:
                yield (first + row) * width, output * f.count + first + row, nodes.load_int(row)


def _emit_test(f: "Function", start: "Int", tests: "Pointer", number: "Int") -> "Int":
    """1 if the row goes right, and 0 otherwise."""
    from llvmlite import ir

    from fedmoo_app.kernels.builder import INT64, Int

    emit, byte = f.builder, ir.IntType(8)
    feature, shift, cut = (tests.load_int(number * 4 + field) for field in range(3))
    value = emit.load(
        emit.gep(f.pointers[1].raw, [(start + feature).raw], source_etype=byte), typ=byte
    )
    shifted = Int(emit, emit.zext(emit.sub(value, emit.trunc(shift.raw, byte)), INT64))
    return (cut < shifted).as_int()
