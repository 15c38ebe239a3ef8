"""The standard normal's quantile function, for DP-SGD's noise. It is as exact as SciPy's.

The probabilities below a half are cut into 16 intervals for each power of two, and each interval
has a polynomial. A double's leading bits then name its interval, so no tail needs a branch.
"""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numpy.polynomial import chebyshev
from numpy.typing import NDArray

from fedmoo_app.kernels.builder import INT64, Function, Module, call_intrinsic
from fedmoo_app.kernels.library import machine_code

# The bits of a probability, and those that choose among a power of two's intervals.
_BITS, _INTERVAL_BITS, _TERMS = 52, 4, 8
_INTERVALS = 2**_INTERVAL_BITS
_DOUBLE = ir.DoubleType()
# The bits of the double 1.0.
_ONE = 1023 << 52


def normal_quantiles(words: NDArray[np.uint64]) -> NDArray[np.float64]:
    """At (k + 1/2) / 2^52, where k is a word's leading 52 bits."""
    words, out = np.ascontiguousarray(words, np.uint64), np.empty(len(words))
    # Held for the call, as another thread's first call may replace it in the cache.
    table = _coefficients()
    _function()(len(words), out.ctypes.data, words.ctypes.data, table.ctypes.data)
    return out


@functools.cache
def _coefficients() -> NDArray[np.float64]:
    """For each interval, from the highest power of the distance to its middle."""
    from scipy.special import ndtri

    nodes = chebyshev.chebpts1(_TERMS) / (2 * _INTERVALS)
    middles = 1 + (np.arange(_INTERVALS) + 0.5) / _INTERVALS
    powers = 2.0 ** np.arange(-_BITS - 1, -1)
    values = ndtri(powers[:, None, None] * (middles[:, None] + nodes)).reshape(-1, _TERMS)
    return np.ascontiguousarray(np.linalg.solve(np.vander(nodes), values.T).T)


@functools.cache
def _function() -> Callable[..., float]:
    return machine_code(__name__, _emit).function("quantiles", 3)


def _emit(module: Module) -> None:
    f = Function(module, "quantiles", pointers=3)
    b, (out, words, table) = f.builder, (each.raw for each in f.pointers)

    def at(pointer: ir.Value, index: ir.Value) -> ir.Value:
        return b.gep(pointer, [index], source_etype=INT64)

    with f.loop(f.count) as place:
        word = b.load(at(words, place.raw), typ=INT64, align=1)
        # All ones in the upper half, which mirrors the lower one.
        is_upper = b.ashr(word, INT64(63))
        odd = b.or_(b.lshr(b.xor(word, is_upper), INT64(63 - _BITS)), INT64(1))
        bits = b.bitcast(b.sitofp(odd, _DOUBLE), INT64)
        interval = b.lshr(b.sub(bits, INT64(_ONE)), INT64(52 - _INTERVAL_BITS))
        within = b.or_(b.and_(bits, INT64(2 ** (52 - _INTERVAL_BITS) - 1)), INT64(_ONE))
        distance = b.fsub(b.bitcast(within, _DOUBLE), _DOUBLE(1 + 0.5 / _INTERVALS))
        own = at(table, b.mul(interval, INT64(_TERMS)))
        value, *terms = (b.load(at(own, INT64(n)), typ=_DOUBLE) for n in range(_TERMS))
        for term in terms:
            value = call_intrinsic(b, "fmuladd.f64", _DOUBLE, [value, distance, term])
        sign = b.shl(is_upper, INT64(63))
        b.store(b.xor(b.bitcast(value, INT64), sign), at(out, place.raw))
    f.finish()
