"""A table's targets, and the rows that have one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import NoSamplesError
from fedmoo_app.data.content import Table
from fedmoo_app.data.label_map import LabelMap
from fedmoo_app.data.labels import NO_CLASS
from fedmoo_app.data.readers.cells import (
    MISSING,
    TEXT,
    category_of,
    is_gap,
    is_missing,
    normalise_name,
    one_spelling,
    ranked,
)
from fedmoo_app.data.readers.numerals import parse_numeral
from fedmoo_app.data.readers.parquet import ArrowTable
from fedmoo_app.data.readers.tables import Columns, reject_cells, reject_gaps
from fedmoo_app.records.schema import TargetKind

_TRUTH_VALUES = {"true": 1, "yes": 1, "false": 0, "no": 0}
_LARGEST_TARGET = 2.0**53


def labelled_rows(table: Table, columns: Columns, mapping: LabelMap, notes: list[str]) -> Table:
    """Under missing=drop, a row needs its site too."""
    if len(table) == 0:
        raise NoSamplesError(f"{table.path} has no rows")
    missing, site = columns.options.table.missing, normalise_name(columns.site)
    lacking = np.zeros(len(table), bool)
    for column in columns.labels_in(table):
        gaps = is_missing(table.column(column)) & ~mapping.applied(table.column(column))[1]
        if isinstance(table, ArrowTable):
            gaps |= table.is_marked_unlabelled(column)
        if missing == "refuse":
            reject_gaps(table, column, gaps)
        lacking |= gaps
    if lacking.all():
        raise NoSamplesError(f"no row of {table.path} has a label")
    table = _without(table, lacking, "a label", notes)
    if missing == "drop" and site in table.header:
        table = _without(table, is_missing(table.column(site), has_codes=True), "a site", notes)
    return table


def _without(table: Table, rows: NDArray[np.bool_], what: str, notes: list[str]) -> Table:
    if not rows.any():
        return table
    notes.append(
        f"dropped {rows.sum():,} of {len(rows):,} rows without {what}, the first in "
        f"{table.place(int(rows.argmax()))}"
    )
    return table.only(~rows)


def private_targets(
    table: Table, columns: Columns, mapping: LabelMap
) -> tuple[np.ndarray, NDArray[np.bool_]]:
    """The targets, and the rows that lack one. Each row's follow from its own cells alone."""
    if len(table) == 0:
        raise NoSamplesError(f"{table.path} has no rows")
    names, kind = columns.labels_in(table), columns.options.target_kind
    if kind == "class":
        y = _class_names(table, names[0], mapping)
        lacking = y == MISSING
    else:
        y = np.column_stack([_numbers(table, column, mapping) for column in names])
        fits = {"flag": (y == 0) | (y == 1), "whole": y == np.floor(y)}.get(kind, True)
        lacking = ~(fits & (abs(y) < _LARGEST_TARGET)).all(axis=1)
        y = np.where(lacking[:, None], 0, y)[:, 0 if len(names) == 1 else slice(None)]
    if columns.options.table.missing == "refuse":
        reject_gaps(table, names[0], lacking)
    return y, lacking


def _class_names(table: Table, column: str, mapping: LabelMap) -> np.ndarray:
    text = table.column(column)
    if isinstance(table, ArrowTable) and (declared := table.class_names(column)):
        numbers, by_number = text.tolist(), {str(n): name for n, name in enumerate(declared)}
        text = np.array([by_number.get(each, "") for each in numbers], dtype=TEXT)
    distinct, codes = ranked(mapping.applied(text)[0])
    names = [MISSING if is_gap(each) else category_of(each) for each in distinct.tolist()]
    return np.array(names, dtype=TEXT)[codes]


def _numbers(table: Table, column: str, mapping: LabelMap) -> np.ndarray:
    text, numbers = _mapped(table, column, mapping)
    lower = np.strings.lower(text)
    for word, value in _TRUTH_VALUES.items():
        numbers = np.where(lower == word, value, numbers)
    return numbers


def table_targets(
    table: Table, columns: Sequence[str], kind: TargetKind, mapping: LabelMap
) -> np.ndarray:
    """N numbers from one column, or N x K from several."""
    targets = []
    for column in columns:
        numbers = _numbers(table, column, mapping)
        problem = "is no number, as the task needs; names are for task=classification"
        reject_cells(table, column, np.isnan(numbers), problem)
        if kind == "flag":
            reject_cells(table, column, (numbers != 0) & (numbers != 1), "is not 0 or 1")
        if kind == "whole":
            reject_cells(table, column, numbers != np.floor(numbers), "is not a whole number")
        targets.append(numbers)
    return targets[0] if len(targets) == 1 else np.column_stack(targets)


def table_labels(table: Table, column: str, mapping: LabelMap) -> np.ndarray:
    """Whole numbers if all labels are, so that 1 and 1.0 are one class; else text."""
    text, numbers = _mapped(table, column, mapping)
    if np.isnan(numbers).any() or np.abs(numbers).max() >= 2**53:
        distinct, codes = ranked(text)
        return np.array(list(map(one_spelling, distinct.tolist())), dtype=TEXT)[codes]
    problem = f"is not a whole number or a name; {NO_CLASS}"
    reject_cells(table, column, numbers != np.floor(numbers), problem)
    is_padded = np.strings.isdigit(text) & np.strings.startswith(text, "0") & (text != "0")
    return text if is_padded.any() else numbers.astype(np.int64)


def _mapped(table: Table, column: str, mapping: LabelMap) -> tuple[np.ndarray, np.ndarray]:
    """The labels as text, and as numbers where they are any."""
    text, is_mapped = mapping.applied(table.column(column))
    numbers = table.numbers_or_nan(column)
    if is_mapped.any():
        names, codes = ranked(text[is_mapped])
        numbers = numbers.copy()
        numbers[is_mapped] = np.array([parse_numeral(name)[0] for name in names.tolist()])[codes]
    return text, numbers
