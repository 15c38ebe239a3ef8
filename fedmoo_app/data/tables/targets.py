"""A table's targets, and the rows that have one."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.data.content import Table
from fedmoo_app.data.label_map import LabelMap
from fedmoo_app.data.labels import NO_CLASS
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import (
    MISSING,
    TEXT,
    category_of,
    is_gap,
    is_missing,
    normalise_name,
    one_spelling,
    respelt,
)
from fedmoo_app.data.readers.parquet import ArrowTable
from fedmoo_app.data.readers.tables import Columns, reject_cells, reject_gaps
from fedmoo_app.data.tables.gap_codes import PLAIN_CODES, codes_in
from fedmoo_app.data.tables.identifiers import TELLING_ROWS
from fedmoo_app.data.tables.spellings import spelling_key
from fedmoo_app.data.tables.typed_table import TypedTable, cells_where

_TRUTH_VALUES = {"true": 1, "yes": 1, "false": 0, "no": 0}
_LARGEST_TARGET = 2.0**53
_CODES = set(map(str, PLAIN_CODES))


class _LabelCells:
    """The cells of one label column. A label that `label-map` names is never a gap."""

    def __init__(self, table: Table, column: str, mapping: LabelMap, options: ReadOptions) -> None:
        self._plain, self._column, self._mapping, self._options = table, column, mapping, options
        self._kind, is_literal = options.target_kind, options.conventions.literal_values
        self._table = TypedTable(table, options.table.missing_values, is_literal)
        self._is_mapped = mapping.applied(table.column(column))[1]
        if self._kind == "real" and not (options.is_private or is_literal):
            values = self._table.written_numbers(column)
            codes = codes_in(values, values)
            self._table = replace(self._table, codes=lambda _: codes)

    def gaps(self) -> NDArray[np.bool_]:
        table, column = self._table, self._column
        gaps = is_missing(table.column(column))
        if not table.is_literal and self._kind == "class":
            gaps |= cells_where(table.column(column), self._is_code)
        elif not table.is_literal:
            gaps |= table.gaps_among_numbers(column)
        gaps &= ~self._is_mapped
        if isinstance(self._plain, ArrowTable):
            gaps |= self._plain.is_marked_unlabelled(column)
        if self._options.masks_labels and gaps.any():
            self._check_has_negatives(self._numbers()[~gaps])
        return gaps

    def checked_numbers(self) -> np.ndarray:
        numbers, table, column = self._numbers(), self._plain, self._column
        is_due = ~self.gaps() if self._options.masks_labels else True
        problem = "is no number, as the task needs; names are for task=classification"
        reject_cells(table, column, np.isnan(numbers) & is_due, problem)
        problem = "is not 0 or 1" if self._kind == "flag" else "is not a whole number"
        reject_cells(table, column, ~self._fit(numbers) & is_due, problem)
        return numbers

    def one_by_one(self) -> tuple[np.ndarray, NDArray[np.bool_]]:
        """Under privacy: the targets, and which are gaps. A bad cell is one."""
        if self._kind == "class":
            names = self._class_names()
            return names, names == MISSING
        numbers = self._numbers()
        gaps = ~(self._fit(numbers) & (abs(numbers) < _LARGEST_TARGET))
        return np.where(gaps, np.nan if self._options.masks_labels else 0, numbers), gaps

    def _class_names(self) -> np.ndarray:
        table, column = self._plain, self._column
        text = np.where(self._is_mapped, table.column(column), self._table.column(column))
        if isinstance(table, ArrowTable) and (declared := table.class_names(column)):
            by_number = {str(number): name for number, name in enumerate(declared)}
            text = respelt(text, lambda number: by_number.get(number, ""))
        text = self._mapping.applied(text)[0]
        return respelt(text, lambda n: MISSING if is_gap(n) or self._is_code(n) else category_of(n))

    def _is_code(self, label: str) -> bool:
        return not self._table.is_literal and category_of(label) in _CODES

    def _numbers(self) -> np.ndarray:
        column = self._column
        text, numbers = self._mapping.with_numbers(
            self._plain.column(column), self._table.numbers_or_nan(column)
        )
        is_word = np.isnan(numbers) & (self._is_mapped | (self._table.column(column) != ""))
        words = respelt(text[is_word], str.lower if self._table.is_literal else spelling_key)
        numbers[is_word] = [_TRUTH_VALUES.get(word, np.nan) for word in words.tolist()]
        return numbers

    def _fit(self, numbers: np.ndarray) -> np.ndarray:
        if self._kind == "flag":
            return np.asarray((numbers == 0) | (numbers == 1))
        return np.asarray(numbers == (np.floor(numbers) if self._kind == "whole" else numbers))

    def _check_has_negatives(self, known: np.ndarray) -> None:
        """Masking those blanks would teach the model to say 1 always, and score that perfect."""
        if len(known) >= TELLING_ROWS and (known == 1).all():
            raise FedmooError(
                f'column "{self._column}" of {self._plain.path} has only 1 and blanks, and a blank '
                f'means unknown. If it means no, set label-map="{MISSING}:0"'
            )


def labelled_rows(table: Table, columns: Columns, mapping: LabelMap, notes: list[str]) -> Table:
    """Under missing=drop, a row needs its site too."""
    gaps = [each.gaps() for each in _cells(table, columns, mapping)]
    lacking = _lacking(table, columns, np.column_stack(gaps))
    if lacking.all():
        raise NoSamplesError(f"no row of {table.path} has a label")
    table, site = _without(table, lacking, "a label", notes), normalise_name(columns.site)
    if columns.options.table.missing == "drop" and site in table.header:
        names = columns.typed(table).column(site)
        table = _without(table, is_missing(names, has_codes=True), "a site", notes)
    return table


def private_targets(
    table: Table, columns: Columns, mapping: LabelMap
) -> tuple[np.ndarray, NDArray[np.bool_]]:
    """The targets, and the rows that lack one. Each row's follow from its own cells alone."""
    values, gaps = zip(
        *(each.one_by_one() for each in _cells(table, columns, mapping)), strict=True
    )
    y = values[0] if len(values) == 1 else np.column_stack(values)
    return y, _lacking(table, columns, np.column_stack(gaps))


def table_targets(table: Table, columns: Columns, mapping: LabelMap) -> np.ndarray:
    """N numbers from one column, or N x K from several. NaN is a masked label."""
    targets = [each.checked_numbers() for each in _cells(table, columns, mapping)]
    return targets[0] if len(targets) == 1 else np.column_stack(targets)


def table_labels(table: Table, column: str, mapping: LabelMap) -> np.ndarray:
    """Whole numbers if all labels are, so that 1 and 1.0 are one class; else text."""
    text, numbers = mapping.with_numbers(table.column(column), table.numbers_or_nan(column))
    if np.isnan(numbers).any() or np.abs(numbers).max() >= 2**53:
        return respelt(text.astype(TEXT), one_spelling)
    problem = f"is not a whole number or a name; {NO_CLASS}"
    reject_cells(table, column, numbers != np.floor(numbers), problem)
    is_padded = np.strings.isdigit(text) & np.strings.startswith(text, "0") & (text != "0")
    return text if is_padded.any() else numbers.astype(np.int64)


def _cells(table: Table, columns: Columns, mapping: LabelMap) -> list[_LabelCells]:
    if len(table) == 0:
        raise NoSamplesError(f"{table.path} has no rows")
    return [_LabelCells(table, n, mapping, columns.options) for n in columns.labels_in(table)]


def _lacking(table: Table, columns: Columns, gaps: NDArray[np.bool_]) -> NDArray[np.bool_]:
    options = columns.options
    for column, own in zip(columns.labels_in(table), gaps.T, strict=True):
        reject_gaps(table, column, own & (options.table.missing == "refuse"))
    is_masked = options.masks_labels and options.table.missing == "fill"
    return np.asarray(gaps.all(axis=1) if is_masked else gaps.any(axis=1))


def _without(table: Table, rows: NDArray[np.bool_], what: str, notes: list[str]) -> Table:
    if not rows.any():
        return table
    notes.append(
        f"dropped {rows.sum():,} of {len(rows):,} rows without {what}, the first in "
        f"{table.place(int(rows.argmax()))}"
    )
    return table.only(~rows)
