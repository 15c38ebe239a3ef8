"""Arithmetic on updates, and on the weights that combine them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.arrays import Vector

Floats = NDArray[np.float64]

_BLOCK = 2**16
_VALUES_AT_ONCE = 2**22


def add_scaled(total: Vector, scale: float, vector: Vector) -> None:
    """total += scale * vector, in blocks that stay in cache, rounded alike on every machine."""
    factor = np.float32(scale)
    for start in range(0, len(total), _BLOCK):
        total[start : start + _BLOCK] += factor * vector[start : start + _BLOCK]


def inner_products(rows: Sequence[Vector], columns: Sequence[Vector]) -> Floats:
    """Rows x columns. On one thread, so that the digits do not depend on the core count."""
    products = np.zeros((len(rows), len(columns)))
    width = max(256, _VALUES_AT_ONCE // len(columns))
    with threadpool_limits(1, user_api="blas"):
        for start in range(0, len(rows[0]), width):
            left = np.array([each[start : start + width] for each in rows], float)
            right = left
            if columns is not rows:
                right = np.array([each[start : start + width] for each in columns], float)
            products += left @ right.T
    return products


def nearest_with_sum(point: Floats, total: float, lowest: Floats, highest: Floats) -> Floats:
    """The nearest point within the bounds whose entries add up to `total`.

    It is clip(point + shift), and that sum is linear in the shift between the bounds' corners.
    """
    corners = np.concatenate([lowest - point, highest - point])
    order = np.argsort(corners, kind="stable")
    slopes = np.cumsum(np.repeat([1, -1], len(point))[order])
    rises = np.concatenate([[0], np.cumsum(slopes[:-1] * np.diff(corners[order]))])
    shift = np.interp(total, lowest.sum() + rises, corners[order])
    return np.asarray((point + shift).clip(lowest, highest))


def as_vector(returned: object, size: int, source: str) -> Vector:
    """What a method that a user may have written has returned."""
    if not (isinstance(returned, np.ndarray) and returned.shape == (size,)):
        found = getattr(returned, "shape", "")
        raise FedmooError(
            f"{source} must give a NumPy vector of {size} values, not "
            f"{type(returned).__name__} {found}".rstrip()
        )
    return returned.astype(np.float32, copy=False)
