"""The exact epsilon and noise of one Gaussian step without sampling (Balle and Wang, 2018).

`dp-accounting` has these only from 0.6, which pfl, in the `benchmark` extra, does not allow.
"""

import math
from collections.abc import Callable


def gaussian_epsilon(noise: float, delta: float) -> float:
    return _least(lambda epsilon: _holds(noise, epsilon, delta))


def gaussian_noise(epsilon: float, delta: float) -> float:
    """The least multiplier."""
    return _least(lambda noise: _holds(noise, epsilon, delta))


def _holds(noise: float, epsilon: float, delta: float) -> bool:
    """Their equation 6, in logarithms so that a large epsilon does not overflow."""
    from scipy.special import log_ndtr

    if noise <= 0 or delta <= 0:
        return False
    first = float(log_ndtr(0.5 / noise - epsilon * noise))
    second = float(log_ndtr(-0.5 / noise - epsilon * noise)) + epsilon
    return second >= first or first + math.log(-math.expm1(second - first)) <= math.log(delta)


def _least(suffices: Callable[[float], bool]) -> float:
    """By bisection, which errs only upwards."""
    if suffices(0.0):
        return 0.0
    low, high = 0.0, 1.0
    while high < math.inf and not suffices(high):
        low, high = high, 2 * high
    while low < (middle := (low + high) / 2) < high:
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
