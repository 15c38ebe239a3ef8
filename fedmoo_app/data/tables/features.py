"""Turns a table's columns into features: numbers as they are, categories one-hot.

A gap among numbers stays NaN, which scaling later replaces with the schema's mean.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Table
from fedmoo_app.data.inputs import UNIT_RATIO
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import (
    MISSING,
    category_of,
    is_gap,
    is_missing,
    normalise_name,
    ranked,
)
from fedmoo_app.data.readers.tables import names_among, reject_cells
from fedmoo_app.data.tables.identifiers import TELLING_ROWS
from fedmoo_app.data.tables.spellings import matched
from fedmoo_app.data.tables.typed_table import TypedTable
from fedmoo_app.records.schema import Schema

# A column's features by category. That of its number has the category None.
_Positions = dict[str | None, int]
NO_NUMBER = "is no number, in a column of numbers"


def feature_name(column: str, category: str) -> str:
    return f"{_prefix(column)}={category}"


def column_of(feature: str) -> str:
    return feature.partition("=")[0]


@dataclass
class TableColumn:
    """A column as the table had it, with the positions of the features that encode it."""

    name: str
    number: int | None = None
    categories: dict[str, int] = field(default_factory=dict)
    gap: int | None = None

    @property
    def positions(self) -> list[int]:
        every = (self.number, self.gap, *self.categories.values())
        return [each for each in every if each is not None]


def table_columns(schema: Schema) -> list[TableColumn]:
    """There are none unless the inputs are a table."""
    if schema.input_kind != "table" or len(schema.input_shape) > 1:
        return []
    unnamed = (TableColumn(f"feature-{n}", n) for n in range(schema.input_shape[0]))
    return named_columns(schema) or list(unnamed)


def named_columns(schema: Schema) -> list[TableColumn]:
    """Those that the schema's `feature_names` encode, in their order."""
    numbers = _numbers_in(schema)
    by_prefix = {_prefix(name): name for name in sorted(numbers)}
    columns: dict[str, TableColumn] = {}
    for position, feature in enumerate(schema.feature_names):
        prefix, _, category = feature.partition("=")
        name = feature if feature in numbers else by_prefix.get(prefix, prefix)
        column = columns.setdefault(name, TableColumn(name))
        if feature in numbers:
            column.number = position
        elif category == MISSING:
            column.gap = position
        else:
            column.categories[category] = position
    return list(columns.values())


def _numbers_in(schema: Schema) -> set[str]:
    """A schema does not say whether "age>=65" is a column, or the category 65 of a column."""
    names, numbers = set(schema.feature_names), set()
    sizes = Counter(map(column_of, names))
    for position, name in enumerate(schema.feature_names):
        prefix, equals, category = name.partition("=")
        if not equals:
            numbers.add(name)
        elif category != MISSING and normalise_name(name) == name:
            is_cut_short = prefix.endswith(("<", ">", "!", "_")) or any(
                prefix.count(left) > prefix.count(right) for left, right in ("()", "[]")
            )
            # A column "a_b" would have the same indicator of gaps as a column "a=b".
            has_gaps = feature_name(name, MISSING) in names and sizes[_prefix(name)] == 1
            mean, std = schema.mean[position], schema.std[position]
            # A constant has the deviation 1.
            is_flag = 0 <= mean <= 1 and (std <= 0.5001 or std == 1)
            if is_cut_short or has_gaps or not is_flag:
                numbers.add(name)
    return numbers


def wanted_features(tables: Sequence[Table], options: ReadOptions) -> tuple[str, ...]:
    """The fixed features, less those in drop-columns, which the caller then reports as absent."""
    dropped = {name for table in tables for name in names_among(table, options.drop_columns)}
    header, prefixes = set(tables[0].header), set(map(_prefix, dropped))
    return tuple(
        each
        for each in options.features
        if each not in dropped and (each in header or column_of(each) not in prefixes)
    )


class Encoder:
    """Counts what it filled or did not know, over all the tables that it is given.

    One that `is_private` judges each cell by itself, and takes a bad number for a gap.
    """

    def __init__(self, features: Sequence[str], is_private: bool = False) -> None:
        self._features, self._is_private, self._rows = features, is_private, 0
        self._unseen: Counter[str] = Counter()
        self._filled: Counter[str] = Counter()
        self._recognised: set[str] = set()

    def encode(self, tables: Sequence[TypedTable]) -> np.ndarray:
        """N x F float32. A category that is not among the features sets none of its column's."""
        ends = list(itertools.accumulate(map(len, tables)))
        limits.check_decoded_size(tables[0].path, 4 * ends[-1] * len(self._features))
        x = np.zeros((ends[-1], len(self._features)), np.float32)
        for table, block in zip(tables, np.split(x, ends[:-1]), strict=True):
            for column, positions in self._positions(table).items():
                write = self._write_numbers if None in positions else self._write_categories
                self._filled[column] += int(write(table, column, positions, block).sum())
        self._rows += len(x)
        return x

    def gaps(self, table: TypedTable) -> dict[str, NDArray[np.bool_]]:
        """A mask of the missing values, for each column that has any."""
        found = {
            column: self._gaps_among_numbers(table, column)
            if None in positions
            else _hot(table, column, positions, self._is_private)[1]
            for column, positions in self._positions(table).items()
        }
        return {column: gaps for column, gaps in found.items() if gaps.any()}

    def unknown_columns(self) -> list[str]:
        """Those with many values, none of which was a known category."""
        unseen = (column for column, count in self._unseen.items() if count >= TELLING_ROWS)
        return [column for column in unseen if column not in self._recognised]

    def notes(self) -> list[str]:
        notes = [
            f'in {count:,} of {self._rows:,} rows, column "{column}" has a category that training '
            "never saw; it counts as none of the known ones"
            for column, count in (+self._unseen).items()
        ]
        if filled := [f"{count:,} in {column}" for column, count in (+self._filled).items()]:
            notes.append(f"gaps were filled: {listed(filled)}")
        return notes

    def _gaps_among_numbers(self, table: TypedTable, column: str) -> NDArray[np.bool_]:
        if self._is_private:
            return np.isnan(usable_numbers(table, column))
        return table.gaps_among_numbers(column)

    def _write_numbers(
        self, table: TypedTable, column: str, positions: _Positions, x: np.ndarray
    ) -> NDArray[np.bool_]:
        is_private = self._is_private
        numbers = usable_numbers(table, column) if is_private else table.numbers_or_nan(column)
        gaps = np.isnan(numbers)
        if gaps.any() and not is_private:
            remedy = "name a word for a gap in missing-values, or a column of codes in "
            is_text = gaps & ~table.gaps_among_numbers(column)
            reject_cells(table, column, is_text, NO_NUMBER, remedy + "category-columns")
        too_large = np.abs(numbers) > np.finfo(np.float32).max
        reject_cells(table, column, too_large, "is too large for float32")
        x[:, positions[None]] = numbers
        if MISSING in positions:
            x[:, positions[MISSING]] = gaps
        return gaps

    def _write_categories(
        self, table: TypedTable, column: str, positions: _Positions, x: np.ndarray
    ) -> NDArray[np.bool_]:
        hot, gaps = _hot(table, column, positions, self._is_private)
        x[np.flatnonzero(hot >= 0), hot[hot >= 0]] = 1
        self._unseen[column] += int(((hot < 0) & ~gaps).sum())
        if ((hot >= 0) & ~gaps).any():
            self._recognised.add(column)
        return gaps

    def _positions(self, table: Table) -> dict[str, _Positions]:
        header, by_prefix = set(table.header), {_prefix(name): name for name in table.header}
        positions: dict[str, _Positions] = {}
        absent = {}
        for position, feature in enumerate(self._features):
            prefix, equals, category = feature.partition("=")
            if feature in header:
                positions.setdefault(feature, {})[None] = position
            elif equals and prefix in by_prefix:
                positions.setdefault(by_prefix[prefix], {})[category] = position
            else:
                absent[prefix] = True
        if absent:
            raise FedmooError(
                f"{table.path} lacks columns that the model needs: {listed(absent)}; "
                f"it has {listed(table.header)}"
            )
        return positions


def usable_numbers(table: Table, column: str) -> NDArray[np.float64]:
    """NaN also stands for one that is too large for float32."""
    numbers = table.numbers_or_nan(column)
    return np.where(np.abs(numbers) > np.finfo(np.float32).max, np.nan, numbers)


def _hot(
    table: TypedTable, column: str, positions: _Positions, is_private: bool
) -> tuple[np.ndarray, NDArray[np.bool_]]:
    """Each cell's feature or -1, and whether it is a gap. A known category is never one."""
    distinct, codes = ranked(table.column(column))
    values = names = distinct.tolist()
    if not table.is_literal:
        # The gap "na" is not a spelling of the category "NA".
        spelt = matched(values, [each for each in positions if each])
        names = [value if is_gap(value) else own for value, own in zip(values, spelt, strict=True)]
    known = np.array([positions.get(v, positions.get(category_of(v), -1)) for v in names], np.intp)
    are_codes = all(each.isdecimal() for each in positions if each and each != MISSING)
    if is_private:
        gaps = (known < 0) & np.array(list(map(is_gap, values)), bool)
    else:
        gaps = (known < 0) & is_missing(distinct, has_codes=True, among_numbers=are_codes)
    return np.where(gaps, positions.get(MISSING, -1), known)[codes], gaps[codes]


def _prefix(column: str) -> str:
    """Keeps "=" out of a column's part of a feature name."""
    return column.replace("=", "_")


def refuse_totals(table: Table, features: Sequence[str], x: np.ndarray) -> None:
    """Refuses a totals row. It must dwarf the other rows, since small counts add up by chance."""
    above, last = x[:-1], x[-1]
    if not len(above):
        return
    largest = np.fmax(np.fmax.reduce(above), -np.fmin.reduce(above))
    for position in np.flatnonzero(np.abs(last) > 5 * largest).tolist():
        total = np.nansum(above[:, position], dtype=np.float64)
        if features[position] in table.header and np.isclose(last[position], total, 1e-3, 0):
            is_last = np.arange(len(x)) == len(x) - 1
            problem = "is the sum of the cells above; remove the totals row"
            reject_cells(table, features[position], is_last, problem)


def unit_clashes(
    tables: Sequence[Table], features: Sequence[str], blocks: Sequence[np.ndarray]
) -> dict[str, str]:
    """By column, a message if the files of one site seem to use different units."""
    clashes = {}
    for position, column in enumerate(features if len(tables) > 1 else ()):
        columns = (block[:, position] for block in blocks if column in tables[0].spellings)
        sizes = [
            (size, str(table.path))
            for table, values in zip(tables, (each[each == each] for each in columns), strict=False)
            if len(values) >= TELLING_ROWS and (size := float(np.median(np.abs(values))))
        ]
        if sizes and max(sizes)[0] > UNIT_RATIO * min(sizes)[0]:
            places = " but ".join(
                f"{size:.3g} in {path}" for size, path in (min(sizes), max(sizes))
            )
            clashes[column] = f'column "{column}" is around {places}; check that both use one unit'
    return clashes
