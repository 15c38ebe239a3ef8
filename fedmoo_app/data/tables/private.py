"""Reads a table under differential privacy, where no row may decide how the others are read.

The first reading keeps every column's cells, for the noised statistics that choose the features.
Later readings are given those features.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.dataset import Column
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.tables import named_in, names_among
from fedmoo_app.data.tables import features, gaps
from fedmoo_app.data.tables.identifiers import are_serial_dates, is_personal_heading
from fedmoo_app.data.tables.typed_table import TypedTable

# A value this close to its row's number counts as that number.
_NEAR_ROW_NUMBER = 2


class PrivateTable(NamedTuple):
    """`cells` is the text behind `x` in a first reading, and is otherwise empty."""

    x: np.ndarray
    feature_names: tuple[str, ...]
    columns: tuple[Column, ...]
    cells: np.ndarray
    # The rows that cannot be used for their gaps.
    incomplete: NDArray[np.bool_]


def read_privately(
    tables: Sequence[TypedTable],
    non_features: Collection[str],
    options: ReadOptions,
    is_scaled: bool,
    notes: list[str],
) -> PrivateTable:
    first = tables[0]
    cleared = names_among(first, options.cleared_columns)
    columns = tuple(
        Column(name, "withheld", "named like an identifier or a person")
        if name not in cleared and is_personal_heading(name, first.spellings[name])
        else Column(name, "cleared" if name in cleared else "numbers", features=(name,))
        for name in first.header
        if name not in non_features
    )
    if withheld := [f'"{each.name}"' for each in columns if each.reason]:
        notes.append(
            f"columns left out, as they are named like identifiers or people: {', '.join(withheld)}"
        )
    if not options.features:
        return _cells(tables, columns, options)
    names = features.wanted_features(tables, options)
    encoder = features.Encoder(names, is_private=True)
    x = encoder.encode(tables)
    for table, block in zip(tables, np.split(x, np.cumsum(list(map(len, tables)))), strict=False):
        # By declaring other values gaps, a server could test sums of them against the last row.
        if not options.table.missing_values:
            features.refuse_totals(table, names, block)
        if options.table.missing == "refuse":
            gaps.refuse_gaps(table, names)
    notes += encoder.notes()
    incomplete = np.zeros(len(x), bool)
    if options.table.missing == "drop" or not is_scaled:
        incomplete = np.concatenate([_has_gaps(table, encoder) for table in tables])
    return PrivateTable(x if is_scaled else np.nan_to_num(x), names, columns, x[:0], incomplete)


def _cells(
    tables: Sequence[TypedTable], columns: tuple[Column, ...], options: ReadOptions
) -> PrivateTable:
    """Infinity stands for a row's number or a date, and NaN for a cell that is no number."""
    first, given = tables[0], options.category_columns
    names = tuple(each.name for each in columns if each.features)
    if not names:
        raise FedmooError(f"{first.path} has no column to learn from beside the label")
    listed = named_in(first, given, "category-columns to some of them") if given.strip() else ()
    cells = np.concatenate([np.column_stack(list(map(each.column, names))) for each in tables])
    x = np.full(cells.shape, np.nan, np.float32)
    positions = np.concatenate([table.positions for table in tables])
    kept = names_among(first, options.keep_columns)
    for place, name in enumerate(names):
        if name not in listed:
            numbers = np.concatenate([features.usable_numbers(table, name) for table in tables])
            is_counter = (abs(numbers - positions) <= _NEAR_ROW_NUMBER) & (numbers % 1 == 0)
            if name not in kept:
                is_counter |= are_serial_dates(name, first.spellings[name], numbers)
            # A code is a gap, and must not be counted as a category.
            cells[np.concatenate([table.has_code(name) for table in tables]), place] = ""
            x[:, place] = np.where(is_counter, np.inf, numbers)
    return PrivateTable(x, names, columns, cells, np.zeros(len(x), bool))


def _has_gaps(table: TypedTable, encoder: features.Encoder) -> NDArray[np.bool_]:
    return np.asarray(np.any([np.zeros(len(table), bool), *encoder.gaps(table).values()], axis=0))
