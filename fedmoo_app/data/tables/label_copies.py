"""Finds target leakage: columns with which any model would score perfectly.

A plain recoding of the label is a copy, and is left out. A column that only gives the label away
may be a legitimate feature, as a mushroom's odour is, so it stays and gets a warning.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.dataset import Column, Dataset, rows_by
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import MISSING, listed_names
from fedmoo_app.data.tables.features import column_of, feature_name
from fedmoo_app.data.tables.identifiers import TELLING_ROWS

Mask = NDArray[np.bool_]

# With fewer rows outside the largest class, a rare flag may match the label by chance.
_TELLING_MINORITY = 5
# A copy may differ from the label in this share of the rows outside the largest class.
_SLIPS = 0.02
_PERFECT_CORRELATION = 1 - 1e-6
# A good feature may separate fewer rows than this by chance, or fewer for each of its values.
_WARNING_ROWS, _ROWS_PER_VALUE = 100, 10
_MOST_GRADES, _PROBED_SITES = 10, 20


class CopyFinder:
    """Compares each column that it is given with the labels of the same rows.

    `labels` are classes numbered from 0, with the rows that have one. `targets` are numbers.
    """

    def __init__(
        self,
        labels: Sequence[tuple[np.ndarray, Mask]],
        targets: Sequence[np.ndarray],
        sites: np.ndarray,
    ) -> None:
        self._labels, self._targets = labels, targets
        by_site = sorted(rows_by(sites), key=len, reverse=True)
        self._sites = by_site[:_PROBED_SITES] if len(by_site) > 1 else []
        self._copies: set[str] = set()
        self._suspects: set[str] = set()
        # For each label, the columns that are the indicator of one class, with that class.
        self._indicators: list[dict[str, int]] = [{} for _ in labels]

    def add_numbers(self, name: str, numbers: np.ndarray) -> None:
        gaps, (values, codes) = np.isnan(numbers), np.unique(numbers, return_inverse=True)
        self.add_categories(name, codes, gaps)
        is_graded = 2 < len(values) <= _MOST_GRADES and np.isin(values, range(_MOST_GRADES)).all()
        for classes, rows in self._labels:
            # As a severity from 0 to 4 is, beside the label of whether it is above 0.
            if is_graded and values[0] == 0 and _pair_off(codes[rows].clip(max=1), classes[rows]):
                self._copies.add(name)
            elif _separates(codes[rows & ~gaps], classes[rows & ~gaps]):
                self._suspects.add(name)
        for targets in self._targets:
            # Pooled, since a time or an age may well follow the target within each site.
            at = [rows for rows in self._sites if _repeats_numbers(numbers[rows], targets[rows])]
            pooled = [np.concatenate(at)] if self._are_most(at, codes) else []
            parts = (np.arange(len(numbers)), *pooled)
            if any(_repeats_numbers(numbers[rows], targets[rows]) for rows in parts):
                self._copies.add(name)

    def add_categories(self, name: str, codes: np.ndarray, gaps: Mask) -> None:
        for (classes, rows), indicators in zip(self._labels, self._indicators, strict=True):
            # Within a site, all that is measured once a visit pairs off with a numeric target.
            are_amounts = bool(self._targets) and _count(classes) >= TELLING_ROWS
            parts = [] if are_amounts else [own[rows[own]] for own in self._sites]
            at = [own for own in parts if _repeats_classes(codes[own], gaps[own], classes[own])]
            values, known = codes[rows], classes[rows]
            if _repeats_classes(values, gaps[rows], known) or self._are_most(at, codes):
                self._copies.add(name)
            elif (
                any(len(own) >= _WARNING_ROWS for own in at)
                or _determines(values, known)
                or _determines(known, values)
                or _determines(gaps[rows].astype(np.int64), known)
            ):
                self._suspects.add(name)
            if (indicated := _indicated_class(values, known)) is not None:
                indicators[name] = indicated

    def applied(self, columns: Iterable[Column], kept: Collection[str]) -> tuple[Column, ...]:
        """The columns, with the copies left out unless they are to be `kept`."""
        copies = set(self._copies)
        for (classes, rows), indicators in zip(self._labels, self._indicators, strict=True):
            # A one-hot coding may omit one class. A lone indicator may be a trait, as feathers are.
            count = _count(classes[rows])
            if len(set(indicators.values())) >= max(2, count - 1):
                copies |= indicators.keys()
        marked = copies | self._suspects.difference(kept)
        return tuple(
            Column(each.name, "withheld", "it repeats the label", repeats_label=True)
            if each.name in copies and each.name not in kept
            else replace(each, repeats_label=each.repeats_label or each.name in marked)
            for each in columns
        )

    def _are_most(self, sites: Sequence[np.ndarray], codes: np.ndarray) -> bool:
        """Whether they have most rows of the sites at which the column varies."""
        return bool(sites) and 2 * sum(map(len, sites)) > sum(
            len(rows) for rows in self._sites if np.ptp(codes[rows])
        )


def columns_with_copies(
    dataset: Dataset, rows: np.ndarray, keep_columns: str
) -> tuple[Column, ...]:
    """Its columns, judged by their encoded features in some of the training rows."""
    x, rows = dataset.x_train, dataset.usable("train", rows)
    if not (dataset.columns and isinstance(x, np.ndarray) and len(rows)):
        return dataset.columns
    y = list(dataset.y_train[rows].reshape(len(rows), -1).T)
    finder = CopyFinder(
        [(np.unique(each, return_inverse=True)[1], each == each) for each in y],
        y if dataset.schema.target_kind in ("real", "whole") else [],
        dataset.site_train[rows] if dataset.site_names else np.zeros_like(rows),
    )
    places: dict[str, dict[str, int]] = {}
    for place, feature in enumerate(dataset.feature_names):
        places.setdefault(column_of(feature), {})[feature] = place
    for name, own in places.items():
        if name in own:
            finder.add_numbers(name, x[rows, own[name]].astype(float))
            continue
        filled = [place for feature, place in own.items() if feature != feature_name(name, MISSING)]
        codes = (x[:, filled][rows] > 0) @ np.arange(1, len(filled) + 1)
        finder.add_categories(name, codes, codes == 0)
    return finder.applied(dataset.columns, listed_names(keep_columns))


def refuse_needed_copies(columns: Iterable[Column], needed: Collection[str]) -> None:
    for name, is_used in sorted(copies_among(columns).items()):
        if name in needed and not is_used:
            raise FedmooError(
                f'column "{name}" repeats the label, but the model reads it. If its value is '
                "known before the label is, name it in keep-columns"
            )


def copies_among(columns: Iterable[Column]) -> dict[str, bool]:
    """The columns that repeat the label or give it away, and whether each is a feature."""
    return {column.name: bool(column.features) for column in columns if column.repeats_label}


def copy_warning(column: str, is_used: bool, where: str = "") -> str:
    if is_used:
        return (
            f'Column "{column}" gives the label away{where} and is used. The scores hold only if '
            "its value is known before the label is; otherwise list it in drop-columns."
        )
    return (
        f'Column "{column}" repeats the label{where}, so it is left out. If its value is known '
        "before the label is, name it in keep-columns."
    )


def private_copy_warnings(dataset: Dataset, options: ReadOptions) -> list[str]:
    """No row may decide a private run's features, so these columns stay."""
    if not options.is_private or dataset.cells is not None:
        return []
    columns = columns_with_copies(dataset, dataset.usable("train"), options.keep_columns)
    return [copy_warning(name, is_used=True) for name in copies_among(columns)]


def _repeats_classes(values: np.ndarray, is_gap: Mask, classes: np.ndarray) -> bool:
    """A gap may stand for a class, or be a gap in the copy."""
    if _pair_off(values, classes):
        return True
    return 0 < 2 * int(is_gap.sum()) <= len(is_gap) and _pair_off(values[~is_gap], classes[~is_gap])


def _pair_off(values: np.ndarray, classes: np.ndarray) -> bool:
    minority, count = _minority(classes), _count(classes)
    if len(classes) < max(TELLING_ROWS, 3 * count) or minority < _TELLING_MINORITY:
        return False
    slips = _SLIPS * minority
    if _count(values) > count + slips:
        return False
    return _errors(values, classes) <= slips and _errors(classes, values) <= slips


def _determines(causes: np.ndarray, effects: np.ndarray) -> bool:
    if len(causes) < max(_WARNING_ROWS, _ROWS_PER_VALUE * _count(causes)):
        return False
    minority = _minority(effects)
    return minority >= 2 * _TELLING_MINORITY and _errors(causes, effects) <= _SLIPS * minority


def _separates(ranks: np.ndarray, classes: np.ndarray) -> bool:
    """Whether thresholds on the values give the classes, but for ties at the thresholds."""
    if len(ranks) < max(_WARNING_ROWS, _ROWS_PER_VALUE * _count(classes)):
        return False
    if (minority := _minority(classes)) < 2 * _TELLING_MINORITY:
        return False
    sizes = np.bincount(classes)
    means = np.bincount(classes, ranks) / sizes.clip(min=1)
    order = means.argsort()
    expected = np.repeat(order, sizes[order])
    found = classes[np.argsort(ranks, kind="stable")]
    return bool((found != expected).sum() <= 2 * _SLIPS * minority)


def _indicated_class(values: np.ndarray, classes: np.ndarray) -> int | None:
    """The class whose rows, and no others, have one of a column's two values."""
    if _count(values) != 2 or len(classes) < max(TELLING_ROWS, 3 * _count(classes)):
        return None
    for is_set in (values == values.max(), values == values.min()):
        usual = int(np.bincount(classes[is_set]).argmax())
        if (is_set != (classes == usual)).sum() <= _SLIPS * is_set.sum():
            return usual
    return None


def _repeats_numbers(values: np.ndarray, targets: np.ndarray) -> bool:
    """In another unit, rounded, or through any function that keeps their order; but for slips."""
    is_known = ~(np.isnan(values) | np.isnan(targets))
    values, targets = values[is_known], targets[is_known]
    if 2 * len(values) < len(is_known):
        return False
    counts = [np.unique(each, return_counts=True)[1] for each in (values, targets)]
    if min(map(len, counts)) < TELLING_ROWS:
        return False
    with np.errstate(all="ignore"):
        if abs(np.corrcoef(values, targets)[0, 1]) > _PERFECT_CORRELATION:
            return True
    slips = _SLIPS * (len(values) - max(each.max() for each in counts))
    return any(_rises(own[np.lexsort((own, targets))], slips) for own in (values, -values))


def _rises(values: np.ndarray, slips: float) -> bool:
    """Whether its longest non-decreasing subsequence lacks no more than `slips` values."""
    if (np.diff(values) < 0).sum() > slips:
        return False
    ends: list[float] = []
    for seen, value in enumerate(values.tolist(), 1):
        place = bisect_right(ends, value)
        ends[place : place + 1] = [value]
        if seen - len(ends) > slips:
            return False
    return True


def _errors(causes: np.ndarray, effects: np.ndarray) -> int:
    """The rows whose effect is not the most frequent one of their cause."""
    width = int(effects.max()) + 1
    pairs, rows = np.unique(causes * width + effects, return_counts=True)
    most = np.zeros(causes.max() + 1, np.int64)
    np.maximum.at(most, pairs // width, rows)
    return len(causes) - int(most.sum())


def _count(codes: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(codes)))


def _minority(codes: np.ndarray) -> int:
    return len(codes) - int(np.bincount(codes).max(initial=0))
