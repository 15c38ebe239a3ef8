"""A vector's length, summed in float64 without a float64 copy of it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def squared_norm(vector: NDArray[Any]) -> float:
    return float(np.einsum("k,k->", vector, vector, dtype=np.float64))


def length_of(vector: NDArray[Any]) -> float:
    return math.sqrt(squared_norm(vector))
