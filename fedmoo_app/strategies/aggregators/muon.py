"""Muon (Jordan et al., 2024) as the server's optimiser."""

import math

import numpy as np
from threadpoolctl import threadpool_limits

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.strategies.aggregators.base import Shapes
from fedmoo_app.strategies.aggregators.optimizers import Nesterov

# Lower than its authors' 0.95, since a federated run has few steps.
_MOMENTUM = 0.8
# The authors' iteration. It takes every singular value but the smallest to between 0.7 and 1.2.
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.7750, 2.0315)
_VECTOR_LENGTH = 0.3


class Muon(Nesterov):
    """Each layer's step with momentum is made orthogonal, and then has the size rate * decay.

    Clients with different classes pull against each other along a few strong directions. What they
    agree on lies in the many weak ones, which now move as far.
    """

    def __init__(self, shapes: Shapes, rate: float) -> None:
        super().__init__(shapes, _MOMENTUM)
        self._rate = rate

    def step(self, update: Vector, decay: float) -> Vector:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        parts = zip(np.split(super().step(update, decay), ends[:-1]), self.shapes, strict=True)
        # One thread, so that the digits do not depend on the core count.
        with threadpool_limits(1, user_api="blas"):
            directions = [_direction(part, shape).ravel() for part, shape in parts]
        return np.concatenate(directions) * np.float32(self._rate * decay)


def _direction(values: Vector, shape: tuple[int, ...]) -> Vector:
    unit = values / np.float32(max(float(np.linalg.norm(values)), 1e-30))
    if len(shape) < 2 or not len(values):
        return _VECTOR_LENGTH * unit
    matrix = unit.reshape(shape[0], -1)
    return orthogonal(matrix.T).T if len(matrix) > matrix.shape[1] else orthogonal(matrix)


def orthogonal(matrix: Vector) -> Vector:
    """Nearly. It is no taller than wide, and its singular values are at most 1."""
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix
