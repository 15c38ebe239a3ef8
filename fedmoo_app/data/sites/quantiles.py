"""Quantiles of values that several sites hold, from sketches that disclose no single value.

    sketches = [sketch(values, least_rows=5) for values in by_site]
    quartiles = quantiles(sketches, (0.25, 0.5, 0.75))

A sketch has a site's own quantiles at evenly spaced levels. Each is the mean of a window of sorted
values, as in microaggregation. No two windows overlap, and none holds the minimum or the maximum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# No window has fewer values, whatever a site's min-category-rows says.
LEAST_WINDOW = 5
USUAL_PARTS = 20
# A window has at least this share of the values.
_WINDOW_SHARE = 0.01
_DIGITS = 4
# The sites' distributions are mixed at this many levels each, or fewer if the sites are many.
_LEVELS, _FEWEST_LEVELS, _LEVELS_IN_ALL = 1000, 40, 100_000


@dataclass(frozen=True)
class Sketch:
    """`knots` cut `count` values into equal parts. Too few values have none."""

    count: int
    knots: list[float]
    is_whole: bool = False

    @property
    def is_sound(self) -> bool:
        knots = self.knots
        is_bounded = len(knots) <= self.count and all(abs(each) < 1e39 for each in knots)
        return is_bounded and knots == sorted(knots) and len(knots) != 1

    def at(self, levels: NDArray[np.float64]) -> NDArray[np.float64]:
        """The quantile function, which continues its outermost slopes into the tails."""
        knots = self.knots
        ends = [2 * knots[0] - knots[1], *knots, 2 * knots[-1] - knots[-2]]
        return np.interp(levels, np.arange(len(ends)) / (len(ends) - 1), ends)


def sketch(values: NDArray[np.floating], least_rows: int, parts: int = USUAL_PARTS) -> Sketch:
    """NaN is left out. The number of parts is a multiple of four, so the quartiles are knots."""
    values, least = np.sort(values[values == values]), max(least_rows, LEAST_WINDOW)
    count = len(values)
    if not (parts := min(parts, count // least) // 4 * 4):
        return Sketch(count, [])
    width = min(max(least, int(_WINDOW_SHARE * count)), count // parts)
    starts = np.arange(1, parts) * count // parts - width // 2
    windows = values[starts[:, None] + np.arange(width)]
    means = windows.mean(axis=1, dtype=np.float64)
    # A mean of zeros and one other value would give that value away. So a window that has a
    # value which enough rows share stands for that value, which also suits discrete columns.
    shared = values.searchsorted(windows, "right") - values.searchsorted(windows) >= least
    distances = np.where(shared, abs(np.arange(width) - width // 2), width)
    nearest = windows[np.arange(len(windows)), distances.argmin(axis=1)]
    knots = np.where(shared.any(axis=1), nearest, means).tolist()
    rounded = sorted(_rounded(each, knots[-1] - knots[0]) for each in knots)
    return Sketch(count, rounded, bool((values == values.round()).all()))


def quantiles(sketches: Sequence[Sketch], levels: Sequence[float]) -> list[float]:
    """Of the values of those sketches that have knots. It is empty if none has."""
    if not (known := [each for each in sketches if each.knots]):
        return []
    if len(known) == 1:
        found = known[0].at(np.array(levels))
    else:
        size = min(_LEVELS, max(_FEWEST_LEVELS, _LEVELS_IN_ALL // len(known)))
        grid = (np.arange(size) + 0.5) / size
        values = np.concatenate([each.at(grid) for each in known])
        weights = np.repeat([float(each.count) for each in known], size)
        found = np.quantile(values, levels, weights=weights, method="inverted_cdf")
    if all(each.is_whole for each in known):
        found = found.round()
    return [_rounded(each, float(np.ptp(found))) for each in found.tolist()]


def _rounded(value: float, spread: float) -> float:
    """A year or a time stamp keeps the digits in which the values differ."""
    if not (value and spread):
        return float(f"{value + 0:.7g}")
    return round(value, _DIGITS - 1 - math.floor(math.log10(min(abs(value), spread))))
