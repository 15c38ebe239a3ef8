"""Local training that a few numbers describe, so that the kernels can run it by themselves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Descent(NamedTuple):
    """Each step takes the loss's gradient, adds that of

        l2 |theta|^2 + l1 |theta|_1 + proximal |theta - anchor|^2,

    shortens the sum to `longest` unless that is 0, and hands it to the optimiser.
    """

    optimizer: str
    rate: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    longest: float = 0.0
    l2: float = 0.0
    l1: float = 0.0
    proximal: float = 0.0


class Stretch(NamedTuple):
    """Consecutive batches of these sizes, in one pair of arrays."""

    x: NDArray[Any]
    y: NDArray[Any]
    sizes: Sequence[int]
