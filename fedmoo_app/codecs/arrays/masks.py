"""Recognises an app's own masks: each looks like white noise, and together they cancel.

A mask hides how small the update is, and its rounding error does not cancel. A client can tell
only that its change may be masked, since noise for privacy looks the same. The server can tell
whether the changes cancel, but only once they have been rounded.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from fedmoo_app.codecs.arrays.tensors import Floats, Tensor, rms, sampled, sum_of_squares

# Replies cancel if their average is shorter than this share of that of independent ones.
CANCELLED = 0.5

_LONGEST_SIDE, _SHORTEST_SIDE = 128, 32
# The mean magnitude is 0.80 of the root mean square for normal noise, and 0.71 for Laplace's.
_DENSE = 0.65
_UNRELATED = 0.5
_BEYOND_THE_EDGE = 1.3


class Cancelling(IntEnum):
    """What the server knows of the replies."""

    NO = 0
    MAYBE = 1
    YES = 2


class Noise(IntEnum):
    """What a client says of its change."""

    NONE = 0
    WHITE = 1
    # It is white, and the budget forced steps whose error would spoil the weights if it is a mask.
    WHITE_AND_COARSE = 2


def is_white(change: Callable[[slice], Floats], weights: Tensor) -> bool:
    """Return whether a change to `weights` is independent noise, or a constant, for the most part.

    What training does to a layer is sparse, follows the weights or has a low rank. The last shows
    as a singular value beyond those of a random matrix (Marchenko and Pastur, 1967).
    """
    values = change(sampled(weights.size)).astype(float)
    size, rows = rms(values), weights.form.shape[0]
    if np.abs(values).mean() <= _DENSE * size:
        return False
    if abs((values * weights.sample).mean()) > _UNRELATED * size * rms(weights.sample):
        return False
    if min(rows, columns := weights.size // rows) >= _SHORTEST_SIDE:
        starts = range(0, weights.size, columns * math.ceil(rows / _LONGEST_SIDE))
        stride = columns // _LONGEST_SIDE | 1
        block = np.array([change(slice(at, at + columns, stride)) for at in starts], float)
    else:
        side = math.isqrt(len(values))
        block = values[: side * side].reshape(side, side)
    edge = rms(block.ravel()) * sum(map(math.sqrt, block.shape))
    return bool(np.linalg.norm(block - block.mean(), 2) < _BEYOND_THE_EDGE * edge)


def remainder(shares: Floats, sketches: Sequence[Floats]) -> float:
    """Return the length of a weighted sum of changes, relative to that of independent ones."""
    terms = shares[:, None] * np.array(sketches)
    squares = np.square(terms).sum()
    return math.sqrt(sum_of_squares(terms.sum(axis=0)) / squares) if squares else 1.0


def can_cancel(samples: Floats, start: Floats, sketches: Sequence[Floats]) -> bool:
    """Return whether the changes cancel in some average, whose shares are unknown.

    The rows of `samples` are values of the replies to the model `start`. They are rounded, so they
    only give the shares, and the exact sketches decide.
    """
    changes = samples - np.outer(samples @ start, start) / (sum_of_squares(start) or 1)
    lengths = np.linalg.norm(changes, axis=1)
    scales = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
    changes *= scales[:, None]
    # These shares give the shortest average. Rounding can hide them, so equal ones are tried too.
    equal = np.ones(len(changes))
    best = scales * np.linalg.solve(changes @ changes.T + 1e-9 * np.diag(equal), equal).clip(0)
    return min(remainder(shares, sketches) for shares in (best, equal)) < CANCELLED
