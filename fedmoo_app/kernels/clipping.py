"""Clipping each sample's gradient, for DP-SGD.

`Control.NORMS` points to float64 values: the clip, a zero that is NaN if a weight is not finite,
and room for each sample's norm. A linear layer's gradient is an outer product, so its norm is the
product of two norms and the gradient itself is never formed (Goodfellow, 2015).
"""

from collections.abc import Sequence

import numpy as np

from fedmoo_app.kernels.builder import LANES, Float, Int, Pointer, Variable, vector_spans
from fedmoo_app.kernels.layer import Control, Layer, Pass, Span

CLIP, WEIGHTS_FLAG, FIRST_NORM = range(3)
# Rounding the factor and its products to float32 then leaves a gradient within the clip.
_JUST_UNDER = 1 - 1e-6
_LARGEST = float(np.finfo(np.float32).max)


def clip_in_place(p: Pass, layers: Sequence[Layer]) -> None:
    """Scale each sample's part of what the layers are about to sum."""
    with p.when(p.has(Control.NORMS)), p.items() as sample:
        parts = [part for layer in layers if (part := layer.sample_gradient(p, sample))]
        total = p.scalar(0).widened()
        for values, inputs, has_bias in parts:
            other = total.filled(has_bias)
            total += _squared_norm(p, values) * (
                other + _squared_norm(p, inputs) if inputs else other
            )
        factor = _factor(p, sample, total)
        is_dropped = factor.equals(p.scalar(0))
        for values, inputs, _ in parts:
            with p.when(is_dropped):
                # Multiplying by zero would leave NaN in the sum.
                for span in filter(None, (values, inputs)):
                    p.clear(*span)
            with p.when(p.scalar(1) > factor):
                for start, width in p.tiles(values.size, LANES):
                    scaled = values.start.load(start, width) * factor.broadcast()
                    values.start.store(start, scaled, width)


def add_clipped(p: Pass, gradient: Span, sums: Pointer) -> None:
    """For a pass over one sample, whose gradient is `gradient`."""
    factor = _factor(p, p.integer(0), _squared_norm(p, gradient))
    with p.when(factor > p.scalar(0)):
        for start, width in p.tiles(gradient.size, LANES):
            given, total = gradient.start.load(start, width), sums.load(start, width)
            sums.store(start, total.plus_product(given, factor.broadcast()), width)


def _factor(p: Pass, sample: Int, squared_norm: Float) -> Float:
    """Record the norm. The factor is zero if the norm is not finite in float32."""
    norms = p.scratch.load_pointer(Control.NORMS)
    norm = squared_norm.sqrt() + norms.load_double(WEIGHTS_FLAG)
    norms[(p.earlier + sample + FIRST_NORM) * 2] = norm
    bound = norms.load_double(CLIP) * norm.filled(_JUST_UNDER)
    factor = (norm > bound).choose(bound / norm, norm.filled(1))
    return (norm <= norm.filled(_LARGEST)).choose(factor, norm.filled(0)).rounded()


def _squared_norm(p: Pass, span: Span) -> Float:
    """In float64, where no square of a float32 overflows or vanishes."""
    sums = [Variable(p.zeros().widened()) for _ in range(2)]
    for start, size in p.tiles(span.size, len(sums) * LANES):
        for part, (lane, width) in zip(sums, vector_spans(size), strict=False):
            values = (span.start + start).load(lane, width).widened()
            part.add_product(values, values)
    total, width = sums[0].get() + sums[1].get(), LANES
    while width := width // 2:
        total = total.shuffle(range(width)) + total.shuffle(range(width, 2 * width))
    return total.lane(0)
