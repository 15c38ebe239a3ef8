"""Finds a table's header among its first rows, or gives it the names of `columns`."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.text import finite_number, listed
from fedmoo_app.data.readers import stacked_header
from fedmoo_app.data.readers.cells import is_gap, normalise_name
from fedmoo_app.data.readers.numerals import is_numeral
from fedmoo_app.data.tables.identifiers import PERSONS_ID
from fedmoo_app.records.table_keys import USUAL_KEYS, TableKeys

PROBED_ROWS = 100
# A row, with the line on which it starts.
Row = tuple[int, list[str]]

_FEW_VALUES = 5
_TELLING_ROWS = 10


@dataclass(frozen=True)
class Sought:
    """Any `expected` column name helps to tell the header from titles above it.

    A file without a header may lack the `optional` ones of `columns`. Among many texts of prose,
    one of any length may look like rows by chance. Where each row gets an answer, one whose
    cells are all empty counts too: `keeps_empty_rows`. If it `is_private`, no cell decides how
    another is read, and no row of data can become the header, whose cells would leave the site.
    """

    expected: Collection[str] = ()
    keys: TableKeys = USUAL_KEYS
    optional: Collection[str] = ()
    has_prose: bool = False
    keeps_empty_rows: bool = False
    is_private: bool = False
    plain_layout: bool = False
    has_classes: bool = True
    # Columns that had gaps in training. JSON records may omit these keys, even all records.
    sparse: Collection[str] = ()

    @cached_property
    def names(self) -> set[str]:
        return set(map(normalise_name, self.expected))

    @cached_property
    def columns(self) -> list[str]:
        text = self.keys.columns.strip()
        columns = [name.strip() for name in text.split(",")] if text else []
        if len(set(map(normalise_name, columns)) - {""}) < len(columns):
            problem = "needs a name of its own for each column, between commas"
            raise SettingError("columns", self.keys.columns, problem, "age,sex,label")
        return columns


@dataclass(frozen=True)
class Header:
    """Rows from `first_line` on are data. Titles aside, `rows_above` come before them."""

    names: list[str]
    first_line: int
    notes: tuple[str, ...] = ()
    rows_above: int = 0
    # As the file has them. Files that were joined end to end repeat these.
    rows: Collection[list[str]] = ()


class Probe:
    """A table's first rows, under one separator or in one sheet."""

    def __init__(self, rows: list[Row], sought: Sought) -> None:
        self._rows, self._sought = rows, sought
        self.width, self._even = Counter(len(cells) for _, cells in rows[::-1]).most_common(1)[0]
        self.is_even = self._even == len(rows)
        self._filled = {line: sum(bool(cell.strip()) for cell in cells) for line, cells in rows}
        self._full = max(self._filled[line] for line, cells in rows if len(cells) == self.width)
        self._named = [row for row in rows if sought.names & set(map(normalise_name, row[1]))]

    @property
    def fits(self) -> bool:
        return bool(self._named or self._given_names)

    @property
    def names_found(self) -> int:
        """How many of the expected names its header has, if that is among its first rows."""
        found = self._sought.names & set(map(normalise_name, self._own_header[1]))
        return 0 if self._is_below_data else len(found)

    @property
    def merit(self) -> tuple[int, ...]:
        """Highest for the reading that shows the expected names and even rows."""
        names = self._filled[self._own_header[0]]
        return self.fits, names > 1, self.width > 1, self._even, self.width

    def header(self, path: Path, notes: tuple[str, ...] = ()) -> Header:
        (line, names), sought = self._own_header, self._sought
        columns, below = sought.columns, self._below(line, names)
        if sought.is_private and self._is_below_data:
            raise FedmooError(
                f"line {line} of {path} names the label-column, but full rows stand above it; "
                "under privacy, the header must be the first"
            )
        if not columns and self._is_data(names, below):
            raise FedmooError(
                f"the header of {path} is missing: line {line} holds data "
                f"({listed(list(map(str.strip, names)), 4)}). Name its {len(names)} columns, "
                'as in columns="age,sex,label"'
            )
        titles = list(itertools.takewhile(self._is_title, self._rows))
        shared = set(map(normalise_name, names)) & set(map(normalise_name, columns))
        has_own = True
        if columns and 2 * len(shared) <= min(len(names), len(columns)):
            if _names_over_numbers(names, below) > (not shared):
                notes += (f"{path} has a header, so columns is not used",)
            elif names := self._given_names:
                line, has_own = self._rows[len(titles)][0] - 1, False
                notes += tuple(f"line {n} of {path} is taken for a title" for n, _ in titles[-1:])
            else:
                problem = f"has {self.width} columns, but columns names {len(columns)}"
                raise FedmooError(f"{path} {problem}")
        above = sum(n <= line for n, _ in self._rows[len(titles) :])
        header = Header(names, line + 1, notes, above, [names])
        header = stacked_header.extended(header, path, self._rows, has_own, sought)
        if sought.is_private and has_own:
            self._refuse_second_header(header, path)
        return header

    def _refuse_second_header(self, header: Header, path: Path) -> None:
        """Else label-column could choose between two rows, and so move every row's place."""
        for line, cells in [row for row in self._rows if row[0] >= header.first_line][:1]:
            below = self._below(line, cells)
            lone = [c for c, values in zip(cells, below, strict=True) if c.strip() not in values]
            names_subjects = any(PERSONS_ID.fullmatch(normalise_name(cell)) for cell in lone)
            if names_subjects or _names_over_numbers(cells, below) > 1:
                raise FedmooError(
                    f"line {line} of {path} looks like a further row of its header. Under "
                    "privacy, set header-rows, and name the label-column by its lowest heading"
                )

    @cached_property
    def _own_header(self) -> Row:
        """Titles fill fewer cells than data do. Above an index, a header's first cell is empty."""
        rows = self._named or stacked_header.rows_of_parts(self._rows, self._sought)
        full = self._full
        least = (full - (full > 2 and not cells[0].strip()) for _, cells in rows)
        wide = (row for row, due in zip(rows, least, strict=True) if self._filled[row[0]] >= due)
        return next(wide, rows[0])

    @property
    def _is_below_data(self) -> bool:
        line = self._own_header[0]
        return any(self._filled[n] >= self._full for n, _ in self._rows if n < line)

    @cached_property
    def _given_names(self) -> list[str]:
        """`columns`, with or without the optional ones, if the rows are that wide."""
        columns = self._sought.columns
        fewer = [name for name in columns if normalise_name(name) not in self._sought.optional]
        fitting = (names for names in (columns, fewer) if self._full <= len(names) <= self.width)
        return next(fitting, [])

    def _is_title(self, row: Row) -> bool:
        line, cells = row
        is_bare = self._filled[line] <= 2 and self._filled[line] < self._full
        is_text = bool(cells[0].strip()) and not any(map(is_numeral, cells))
        return is_bare and (len(cells) != self.width or is_text)

    def _below(self, line: int, names: list[str]) -> list[list[str]]:
        """Each column's values."""
        rows = [r for n, r in self._rows if n > line and len(r) == len(names) and r != names]
        cells = ([row[number].strip() for row in rows] for number in range(len(names)))
        return [[cell for cell in column if not is_gap(cell)] for column in cells]

    def _is_data(self, cells: list[str], below: list[list[str]]) -> bool:
        cells = [cell.strip() for cell in cells]
        if _names_over_numbers(cells, below) or _numbers_its_columns(cells):
            return False
        alike = []
        for cell, values in zip(cells, below, strict=True):
            is_alike = cell in values or (is_numeral(cell) and _are_numbers(values))
            has_few = len(values) >= _TELLING_ROWS and len(set(values)) <= _FEW_VALUES
            is_name = has_few or normalise_name(cell) in self._sought.names
            # Below other data, one odd cell does not make a header of a row.
            if is_name and not (is_alike or is_gap(cell) or self._is_below_data):
                return False
            alike.append(is_alike)
        return 2 * sum(alike) > len(alike)


def _are_numbers(values: Sequence[str]) -> bool:
    return 2 * sum(map(is_numeral, values)) > len(values)


def _names_over_numbers(cells: list[str], below: list[list[str]]) -> int:
    return sum(
        cell.strip()[:1].isalpha() and not is_gap(cell.strip()) and _are_numbers(values)
        for cell, values in zip(cells, below, strict=True)
        if cell.strip() not in values
    )


def _numbers_its_columns(cells: list[str]) -> bool:
    """As pandas does; or with years, or a spectrum's wavelengths."""
    numbers = [finite_number(cell) for cell in cells if cell]
    if None in numbers or len(numbers) < 2:
        return False
    steps = np.diff(np.array(numbers, float))
    return bool((steps == 1).all() or (len(steps) > _FEW_VALUES and (steps > 0).all()))
