"""Many rows times one frozen matrix in 16-bit integers, which AVX2 multiplies faster than floats.

Each row of the left and each column of the right is scaled to the same length. By the
Cauchy-Schwarz inequality no sum can then overflow 32 bits. The sums are exact, so their order
does not matter, and the only error is that of rounding to a 32,000th of those lengths.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from fedmoo_app.kernels.builder import (
    INT32,
    LANES,
    Float,
    Function,
    Index,
    Module,
    Pointer,
    Value,
    Variable,
    call_intrinsic,
    lane_sums,
    whole_vectors,
)
from fedmoo_app.kernels.library import machine_code
from fedmoo_app.protocol.arrays import Vector

_LENGTH = 32_000
# It is added to a squared length, so that a row of zeros has a scale.
_TINY = 1e-30
# A register holds this many sums, or pairs of factors.
_WIDTH = LANES // 2
# The rows whose sums fit the registers, and the integers of the rows that stay in the cache.
_TILE_ROWS, _CACHED = 6, 2**17
_SUMS, _PAIRS = ir.VectorType(INT32, _WIDTH), ir.VectorType(ir.IntType(16), LANES)


class _Shape(NamedTuple):
    integer_depth: int
    columns: int


def rounded_columns(right: Vector) -> tuple[NDArray[np.int16], Vector]:
    """The matrix in panels of `LANES` columns, with its rows paired, and each column's scale."""
    padded = np.pad(right, [(0, whole_vectors(size) - size) for size in right.shape])
    scales = np.sqrt(np.einsum("ij,ij->j", padded, padded) + np.float32(_TINY)) / _LENGTH
    padded /= scales
    # A column that is not finite has such a scale too.
    with np.errstate(invalid="ignore"):
        integers = np.rint(padded, out=padded).astype(np.int16)
    panels = integers.reshape(len(padded) // 2, 2, -1, LANES).transpose(2, 0, 3, 1)
    return np.ascontiguousarray(panels), scales


def multiply(left: Vector, panels: NDArray[np.int16], scales: Vector, out: Vector) -> None:
    """out = left @ right, given the `rounded_columns` of the right."""
    shape = _Shape(left.shape[1], out.shape[1])
    assert all(each.dtype == np.float32 and each.flags.c_contiguous for each in (left, out))
    depth, columns = map(whole_vectors, shape)
    assert len(left) == len(out) and panels.shape == (columns // LANES, depth // 2, LANES, 2)
    block = _TILE_ROWS * max(4, _CACHED // depth // _TILE_ROWS)
    rounded, row_scales = np.empty((block, depth), np.int16), np.empty(block, np.float32)
    for start in range(0, len(left), block):
        rows = left[start : start + block]
        arrays = (out[start:], rows, panels, scales, rounded, row_scales)
        _function(shape)(len(rows), *(each.ctypes.data for each in arrays))


@functools.cache
def _function(shape: _Shape) -> Callable[..., float]:
    return machine_code(shape, functools.partial(_emit, shape)).function("multiply", 6)


def _emit(shape: _Shape, module: Module) -> None:
    """A pointer moves by 32 bits, which is a pair of the integers."""
    f, (depth, columns) = Function(module, "multiply", pointers=6), shape
    out, left, panels, scales, rounded, row_scales = f.pointers
    pairs = whole_vectors(depth) // 2
    with f.loop(f.count) as row:
        row_scales[row] = _round(f, left + row * depth, rounded + row * pairs, depth)
    for column, width in f.tiles(columns, LANES):
        for row, count in f.tiles(f.count, _TILE_ROWS):
            tile = _tile(f, rounded + row * pairs, panels + column * pairs, count, pairs)
            for place, sums in enumerate(tile):
                scale = scales.load(column) * row_scales[row + place].broadcast()
                out.store((row + place) * columns + column, sums * scale, width)
    f.finish()


def _round(f: Function, row: Pointer, target: Pointer, depth: int) -> Float:
    """Return the row's scale."""
    squares = Variable(f.zeros())
    for start, width in f.tiles(depth, LANES):
        values = row.load(start, width)
        squares.add_product(values, values)
    scale = (lane_sums([squares.get()]).lane(0) + f.scalar(_TINY)).sqrt() / f.scalar(_LENGTH)
    factor = (f.scalar(1) / scale).broadcast()
    for start, width in f.tiles(depth, LANES):
        scaled = row.load(start, width) * factor
        halves = (scaled.shuffle(range(at, at + _WIDTH)).raw for at in (0, _WIDTH))
        whole = [call_intrinsic(f.builder, "x86.avx.cvt.ps2dq.256", _SUMS, [h]) for h in halves]
        integers = f.builder.trunc(_joined(f, *whole), _PAIRS)
        f.builder.store(integers, (target + start // 2).raw, align=2)
    return scale


def _tile(f: Function, rows: Pointer, panel: Pointer, count: int, pairs: int) -> list[Float]:
    """The sums of each of `count` rows with the panel's columns."""
    builder = f.builder

    def read(source: Pointer, offset: Index, kind: ir.Type) -> ir.Value:
        return builder.load((source + offset).raw, typ=kind, align=2)

    sums = [[Variable(Value(builder, _SUMS(None))) for _ in range(2)] for _ in range(count)]
    with f.loop(pairs) as step:
        halves = [read(panel + step * LANES, at, _PAIRS) for at in (0, _WIDTH)]
        for place, totals in enumerate(sums):
            pair = read(rows + step, place * pairs, INT32)
            first = builder.insert_element(_SUMS(None), pair, INT32(0))
            repeated = builder.bitcast(builder.shuffle_vector(first, first, _SUMS(None)), _PAIRS)
            for total, half in zip(totals, halves, strict=True):
                part = call_intrinsic(builder, "x86.avx2.pmadd.wd", _SUMS, [repeated, half])
                total.set(Value(builder, builder.add(total.get().raw, part)))
    joined = (_joined(f, low.get().raw, high.get().raw) for low, high in sums)
    return [Float(builder, builder.sitofp(each, f.zeros().raw.type)) for each in joined]


def _joined(f: Function, low: ir.Value, high: ir.Value) -> ir.Value:
    return f.builder.shuffle_vector(low, high, ir.VectorType(INT32, LANES)(list(range(LANES))))
