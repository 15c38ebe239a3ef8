"""Whether sites measure a column in different units, judged by their counts, means and deviations.

Another unit opens a gap among the sites and stretches the spread with the values. Other people
shift the values, and usually in several columns.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedmoo_app.data.inputs import UNIT_RATIO
from fedmoo_app.data.tables.identifiers import TELLING_ROWS

# Populations often differ by less than this factor, so below it a known conversion must fit.
_SELDOM_PEOPLE = 8
_POUNDS = 2.2046
# The factor, the offset, and the range of means that are usual in the first unit.
_CONVERSIONS = (
    (_POUNDS, 0, 1, math.inf),  # kilograms to pounds
    (2.54, 0, 10, 90),  # inches to centimetres
    (3.2808, 0, 1, 2.2),  # metres to feet
    (4.184, 0, 100, math.inf),  # kilocalories to kilojoules
    (7, 0, 10, 60),  # weeks to days
    (7.5, 0, 3, 30),  # kilopascals to millimetres of mercury
    (1.8, 32, -10, math.inf),  # Celsius to Fahrenheit
    (1, 273.15, -50, math.inf),  # Celsius to Kelvin
)
_AGE = re.compile(r"(?<![a-z])age(?![a-z])")
_WEIGHT = re.compile(r"weight|gewicht|(?<![a-z])(wt|wgt|bw|mass|poids|peso)(?![a-z])")
_MONTHS, _ADULT, _OLDEST = 12, 18, 120
_LIGHTEST_ADULTS_KG = 45
# Sites whose sizes are closer than this factor count as one group.
_LEAST_STEP, _SUSPICIOUS_STEP = 1.5, 1.7
# That chance alone opens such a gap somewhere among all sites and columns.
_CHANCE = 0.002
# The share of a column's values that may lie far below the rest, as placeholders do.
_STRAYS = 0.1


@dataclass(frozen=True)
class Measures:
    """Sites x features, or sites x targets: how many values there are, and their moments."""

    count: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    def __getitem__(self, index: tuple[np.ndarray | slice, ...] | np.ndarray) -> "Measures":
        return Measures(self.count[index], self.mean[index], self.std[index])

    def pooled(self, axis: int = 0) -> "Measures":
        """Over the sites, or over the columns. The axis stays, with length 1."""
        count = self.count.sum(axis, keepdims=True)
        shares = self.count / np.where(count > 0, count, 1)
        mean = (shares * self.mean).sum(axis, keepdims=True)
        variance = (shares * (self.std**2 + (self.mean - mean) ** 2)).sum(axis, keepdims=True)
        return Measures(count, mean, np.sqrt(variance))


class Gap(NamedTuple):
    """The sites with the smaller values, and those with the larger ones."""

    low: np.ndarray
    high: np.ndarray
    is_plain: bool


class _Values(NamedTuple):
    """One column at a group of sites."""

    number: float
    mean: float
    std: float

    @property
    def size(self) -> float:
        return math.hypot(self.mean, self.std)

    @property
    def variation(self) -> float:
        return self.std / abs(self.mean) if self.mean else math.inf


class UnitCheck:
    """`names` are the columns to compare, by position. `label_counts` is sites x classes."""

    def __init__(self, measures: Measures, names: dict[int, str], label_counts: np.ndarray) -> None:
        self._measures, self._names, self._label_counts = measures, names, label_counts
        self._chance = _CHANCE / max(1, len(names) * len(label_counts))

    def gap(self, position: int) -> Gap | None:
        count, mean, std = (each[:, position] for each in vars(self._measures).values())
        size = np.hypot(mean, std)
        # A value that all of a site's rows share describes the site, as one subject's age does.
        sites = np.flatnonzero((count > 0.5) & (size > 0) & ((std > 0) | (count < 2.5)))
        sites = sites[np.argsort(size[sites], kind="stable")]
        cuts = 1 + np.flatnonzero(size[sites[1:]] > _LEAST_STEP * size[sites[:-1]])
        for cut in cuts:
            step = size[sites[cut]] / size[sites[cut - 1]]
            if self._is_plain(position, sites[:cut], sites[cut:], step):
                return Gap(sites[:cut], sites[cut:], True)
        return _suspicious(sites[(count[sites] >= TELLING_ROWS) & (std[sites] > 0)], mean, std)

    def _is_plain(self, position: int, lower: np.ndarray, higher: np.ndarray, step: float) -> bool:
        """`step` is the factor between the two sides' nearest sites."""
        low, high = (self._values(sites, position) for sites in (lower, higher))
        factor = high.size / low.size
        if step**2 < factor:
            return False
        if factor > UNIT_RATIO:
            is_explained = self._classes_explain(lower, higher, low, high)
            return self._is_no_chance(low, high) and (
                not is_explained or _spreads_fit(low, high, factor, 1.4)
            )
        return (
            self._is_converted(self._names[position], low, high)
            and not self._classes_explain(lower, higher, low, high)
            and not any(self._signs_of_other_people(position, lower, higher))
        )

    def _values(self, sites: np.ndarray, position: int) -> _Values:
        pooled = self._measures[sites, np.array(position)].pooled()
        return _Values(*(float(each[0]) for each in vars(pooled).values()))

    def _is_converted(self, name: str, low: _Values, high: _Values) -> bool:
        factor = high.size / low.size
        if _AGE.search(name):
            # Children against adults look like any small factor.
            return _are_years_and_months(low, high) and self._is_no_chance(low, high)
        if factor > _SELDOM_PEOPLE:
            slack = 1.4 * math.sqrt(factor / _SELDOM_PEOPLE)
            is_alike = _spreads_fit(low, high, factor, slack) and _variation(low, high) < 1.1
            if is_alike and self._is_no_chance(low, high):
                return True
        if _means_show_a_unit(low, high) and self._is_no_chance(low, high):
            return True
        if min(low.number, high.number) < 2.5:
            return False
        return any(self._is_apart(low, high, scale) for scale in _fitting_factors(low, high))

    def _is_apart(self, low: _Values, high: _Values, scale: float) -> bool:
        """The two sides hardly overlap, and a t-test rules out chance."""
        is_wide = high.mean - low.mean > 1.1 * (1 + scale) * _common_std(low, high, scale)
        return is_wide and self._means_differ(low, high)

    def _means_differ(self, low: _Values, high: _Values) -> bool:
        error = _common_std(low, high, 1) * math.sqrt(1 / low.number + 1 / high.number)
        return abs(high.mean - low.mean) > self._quantile(low, high) * error

    def _is_no_chance(self, low: _Values, high: _Values) -> bool:
        """A t-test of the factor's logarithm, with the error that log-normal values would give.

        In a sparse or heavy-tailed column a few values decide the size, and only they count.
        """
        strays = min(1, max(_STRAYS, 2 * low.size / high.size))
        if strays**low.number > self._chance and not self._means_differ(low, high):
            return False
        squared = max(low.variation, high.variation) ** 2
        variance = math.log1p(squared) * (1 + squared)
        # Values of one sign cannot vary this much, so these lie around 0.
        if low.mean * high.mean <= 0 or any(v.variation**2 > v.number for v in (low, high)):
            variance = min(variance, 2)
        error = math.sqrt(variance * (1 / low.number + 1 / high.number))
        return math.log(high.size / low.size) > self._quantile(low, high) * error

    def _quantile(self, low: _Values, high: _Values) -> float:
        # Imported only here, as it is slow to import and seldom needed.
        from scipy.special import stdtrit

        freedom = low.number + high.number - 2
        return -float(stdtrit(freedom, self._chance)) if freedom >= 1 else math.inf

    def _classes_explain(
        self, lower: np.ndarray, higher: np.ndarray, low: _Values, high: _Values
    ) -> bool:
        """Two mixes of the same classes that overlap by a share w have means no further apart
        than sqrt((1 - w) / w) times the sum of their deviations.
        """
        first, second = (self._label_counts[sites].sum(axis=0) for sites in (lower, higher))
        if not (first.any() and second.any()):
            return False
        shared = float(np.minimum(first / first.sum(), second / second.sum()).sum())
        return shared * (high.mean - low.mean) ** 2 < (1 - shared) * (low.std + high.std) ** 2

    def _signs_of_other_people(
        self, position: int, lower: np.ndarray, higher: np.ndarray
    ) -> Iterator[bool]:
        """Another column that parts the same sites, though no conversion does that."""
        light, heavy = (self._values(sites, position) for sites in (lower, higher))
        is_weight = _WEIGHT.search(self._names[position]) and _fits(light, heavy, _POUNDS)
        for other in self._names.keys() - {position}:
            pair = (self._values(sites, other) for sites in (lower, higher))
            low, high = sorted(pair, key=lambda values: values.size)
            is_age = _AGE.search(self._names[other])
            # However else they differ, one group of adults does not weigh twice as much as another.
            if is_weight and (low.mean >= _ADULT if is_age else light.mean >= _LIGHTEST_ADULTS_KG):
                continue
            if low.std and high.std and high.size < UNIT_RATIO * low.size:
                yield (
                    abs(high.mean - low.mean) > 1.2 * (low.std + high.std)
                    and self._means_differ(low, high)
                    and not _could_be_converted(self._names[other], low, high)
                )


def _could_be_converted(name: str, low: _Values, high: _Values) -> bool:
    if _AGE.search(name):
        return _are_years_and_months(low, high)
    is_far = high.size > _SELDOM_PEOPLE * low.size or _means_show_a_unit(low, high)
    return is_far or bool(_fitting_factors(low, high))


def _means_show_a_unit(low: _Values, high: _Values) -> bool:
    """In a skewed column the means give the factor more exactly than the sizes do.

    A unit keeps the coefficient of variation, which a mere change in the share of zeros does not.
    """
    is_far = high.mean > _SELDOM_PEOPLE * low.mean > 0
    is_skewed = is_far and min(low.variation, high.variation) > 0.7
    return is_skewed and 1 / 2 < high.variation / low.variation < 2


def _are_years_and_months(low: _Values, high: _Values) -> bool:
    is_too_old = high.mean > _OLDEST > low.mean and high.mean > _SELDOM_PEOPLE * low.mean
    return is_too_old or _fits(low, high, _MONTHS)


def _fitting_factors(low: _Values, high: _Values) -> list[float]:
    return [
        scale
        for scale, offset, least, most in _CONVERSIONS
        if least <= low.mean <= most and _fits(low, high, scale, offset)
    ]


def _fits(low: _Values, high: _Values, scale: float, offset: float = 0) -> bool:
    """Converted back, the larger values would pass for the smaller ones."""
    spread, back = _common_std(low, high, scale), (high.mean - offset) / scale
    error = 2 * spread * math.sqrt(1 / low.number + 1 / high.number)
    # In a widely spread column, a few large values pass for any conversion.
    if (scale - 1) * low.mean + offset < 0.9 * (1 + scale) * spread:
        return False
    allowed = max(0.75 * spread, 0.08 * abs(low.mean))
    if not offset:
        allowed = min(allowed, 0.2 * abs(low.mean))
    # Fevers spread far more than normal temperatures, whose mean alone gives the unit away.
    slack = 3 if offset and spread < 0.05 * low.mean else 1.4
    return abs(back - low.mean) <= allowed + error and _spreads_fit(low, high, scale, slack)


def _spreads_fit(low: _Values, high: _Values, scale: float, slack: float) -> bool:
    if not (low.std and high.std):
        return min(low.number, high.number) < 2.5
    error = math.sqrt(sum(0.5 / max(1, each.number - 1) for each in (low, high)))
    return abs(math.log(high.std / low.std / scale)) < math.log(slack) + 2 * error


def _common_std(low: _Values, high: _Values, scale: float) -> float:
    squares = low.number * low.std**2 + high.number * (high.std / scale) ** 2
    return math.sqrt(squares / max(1, low.number + high.number - 2))


def _variation(low: _Values, high: _Values) -> float:
    return max(low, high, key=lambda values: values.number).variation


def _suspicious(sites: np.ndarray, mean: np.ndarray, std: np.ndarray) -> Gap | None:
    """The widest gap among sites in rising order, if either a unit or the people may open it."""
    if len(sites) < 2:
        return None
    size = np.hypot(mean, std)[sites]
    cut = 1 + int(np.argmax(size[1:] / size[:-1]))
    low, high, factor = sites[cut - 1], sites[cut], size[cut] / size[cut - 1]
    is_apart = abs(mean[high] - mean[low]) > 1.5 * (std[low] + std[high])
    is_alike = 1 / 2.5 < std[high] / std[low] / factor < 2.5
    sides = (_Values(TELLING_ROWS, mean[site], std[site]) for site in (low, high))
    is_far = factor > _SELDOM_PEOPLE or _means_show_a_unit(*sides)
    if is_far or (factor > _SUSPICIOUS_STEP and is_apart and is_alike):
        return Gap(sites[:cut], sites[cut:], False)
    return None
