"""Finds the columns that repeat the label, with which any model would score perfectly."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.data.dataset import Column
from fedmoo_app.data.identifiers import TELLING_ROWS

# With fewer rows outside the largest class, a rare flag may match the label by chance.
_TELLING_MINORITY = 5
# A copy may differ from the label in this share of the rows outside the largest class.
_SLIPS = 0.02
_PERFECT_CORRELATION = 1 - 1e-6


def repeats_classes(values: np.ndarray, is_gap: NDArray[np.bool_], classes: np.ndarray) -> bool:
    """Both are numbered from 0. A gap may stand for a class, or be a gap in the copy."""
    if _pair_off(values, classes):
        return True
    return bool(0 < is_gap.mean() <= 0.5) and _pair_off(values[~is_gap], classes[~is_gap])


def repeats_numbers(values: np.ndarray, targets: np.ndarray) -> bool:
    """In another unit, rounded, or through any function that keeps their order."""
    is_known = ~(np.isnan(values) | np.isnan(targets))
    values, targets = values[is_known], targets[is_known]
    if 2 * len(values) < len(is_known) or len(values) < TELLING_ROWS:
        return False
    with np.errstate(all="ignore"):
        correlation = np.corrcoef(values, targets)[0, 1]
    if (
        not abs(correlation) > 0.5
        or min(map(len, map(np.unique, (values, targets)))) < TELLING_ROWS
    ):
        return False
    rising = np.sign(correlation) * values
    is_in_order = (np.diff(rising[np.lexsort((rising, targets))]) >= 0).all()
    return bool(is_in_order or abs(correlation) > _PERFECT_CORRELATION)


def copies_among(columns: Iterable[Column]) -> dict[str, bool]:
    """For each, whether it is a feature nevertheless."""
    return {column.name: bool(column.features) for column in columns if column.repeats_label}


def copy_warning(column: str, is_kept: bool, where: str = "") -> str:
    if is_kept:
        return (
            f'Column "{column}" repeats the label{where} and is used, since keep-columns names it. '
            "The scores hold only where its value is known before the label is."
        )
    return (
        f'Column "{column}" repeats the label{where}, so it is left out. If its value is known '
        "before the label is, name it in keep-columns."
    )


def _pair_off(values: np.ndarray, classes: np.ndarray) -> bool:
    sizes: NDArray[np.int64] = np.bincount(classes)
    minority, count = len(classes) - int(sizes.max()), int(np.count_nonzero(sizes))
    if len(classes) < max(TELLING_ROWS, 3 * count) or minority < _TELLING_MINORITY:
        return False
    slips = _SLIPS * minority
    if np.count_nonzero(np.bincount(values)) > count + slips:
        return False
    pairs, rows = np.unique(values * len(sizes) + classes, return_counts=True)
    agreeing: list[int] = []
    for side in np.divmod(pairs, len(sizes)):
        most = np.zeros(side.max() + 1, np.int64)
        np.maximum.at(most, side, rows)
        agreeing.append(int(most.sum()))
    return all(len(classes) - rows <= slips for rows in agreeing)
