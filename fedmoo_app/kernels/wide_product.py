"""Many rows times one large matrix, for the frozen linear layers of a model under autograd."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedmoo_app.kernels.builder import LANES, Function, Module, aligned_zeros, whole_vectors
from fedmoo_app.kernels.jit import denormals_flushed
from fedmoo_app.kernels.library import machine_code
from fedmoo_app.kernels.product import WIDEST_PANEL, Product, panel_width
from fedmoo_app.protocol.arrays import Vector


class _Shape(NamedTuple):
    depth: int
    columns: int
    is_transposed: bool


def multiply(left: Vector, right: Vector, out: Vector) -> None:
    """out = left @ right, in float32. `right` may be the transpose of a contiguous matrix."""
    shape = _Shape(len(right), right.shape[1], not right.flags.c_contiguous)
    arrays = (out, left, right.T if shape.is_transposed else right)
    assert all(each.dtype == np.float32 and each.flags.c_contiguous for each in arrays)
    assert (left.shape, out.shape) == ((len(out), shape.depth), (len(left), shape.columns))
    panel = aligned_zeros(shape.depth * WIDEST_PANEL)
    _function(shape)(len(left), *(each.ctypes.data for each in (*arrays, panel)))


@functools.cache
def _function(shape: _Shape) -> Callable[..., float]:
    return machine_code(shape, functools.partial(_emit, shape)).function("multiply", 4)


def _emit(shape: _Shape, module: Module) -> None:
    """Each panel of the matrix is copied to where it stays in the cache."""
    f, (depth, columns, is_transposed) = Function(module, "multiply", pointers=4), shape
    out, left, right, panel = f.pointers
    with denormals_flushed(f):
        for start, size in f.tiles(columns, panel_width(module)):
            width = whole_vectors(size)
            if is_transposed:
                # Few rows at a time, as their distance may put them all in one set of the cache.
                for column, count in f.tiles(size, LANES // 2):
                    with f.loop(depth) as step:
                        source = right + (start + column) * depth + step
                        target = panel + step * width + column
                        for lane in range(count):
                            target[lane] = source[lane * depth]
            else:
                with f.loop(depth) as step:
                    f.copy(panel + step * width, right + step * columns + start, size)
            product = Product(None, depth, size, (columns, 1), (depth, 1), (width, 1), adds=False)
            product.call(f, f.count, out + start, left, panel)
    f.finish()
