"""A table's targets, and the rows that have one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import NoSamplesError
from fedmoo_app.data.content import Table
from fedmoo_app.data.label_map import LabelMap
from fedmoo_app.data.labels import NO_CLASS
from fedmoo_app.data.readers.cells import TEXT, is_missing, normalise_name, one_spelling, ranked
from fedmoo_app.data.readers.numerals import parse_numeral
from fedmoo_app.data.readers.parquet import ArrowTable
from fedmoo_app.data.readers.tables import Columns, reject_cells, reject_gaps
from fedmoo_app.records.schema import TargetKind

_TRUTH_VALUES = {"true": 1, "yes": 1, "false": 0, "no": 0}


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


def table_targets(
    table: Table, columns: Sequence[str], kind: TargetKind, mapping: LabelMap
) -> np.ndarray:
    """N numbers from one column, or N x K from several."""
    targets = []
    for column in columns:
        text, numbers = _mapped(table, column, mapping)
        lower = np.strings.lower(text)
        for word, value in _TRUTH_VALUES.items():
            numbers = np.where(lower == word, value, numbers)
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
