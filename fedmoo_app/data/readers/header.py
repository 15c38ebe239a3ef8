"""Finds a table's header among its first rows, or takes its names from the `columns` key.

A header may have several rows: groups above the names, and questions, units or parts below them.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.text import finite_number, listed
from fedmoo_app.data.readers.cells import is_gap, is_numeral, normalise_name
from fedmoo_app.data.tables.identifiers import PERSONS_ID
from fedmoo_app.records.table_keys import USUAL_KEYS, TableKeys

PROBED_ROWS = 100
# A row, with the line on which it starts.
Row = tuple[int, list[str]]

_FEW_VALUES = 5
_TELLING_ROWS = 10
Cells = list[str]

_MOST_DETECTED = 3
_GAP_WORDS = ("unknown", "missing", "none", "refused")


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
    # Whether a label may be a list, such as a sentence's tags.
    takes_lists: bool = False
    # If set, a .txt file without a header is this one column, with a text on each line.
    line_column: str = ""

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
        header = _extended(header, path, self._rows, has_own, sought)
        if sought.is_private and has_own:
            self._refuse_second_header(header, path)
        return header

    def _refuse_second_header(self, header: Header, path: Path) -> None:
        """Otherwise label-column could choose between two rows, and so move every row's place."""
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
        rows = self._named or _rows_of_parts(self._rows, self._sought)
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
    """Whether the names are a sequence, such as pandas' 0, 1, 2, years or wavelengths."""
    numbers = [finite_number(cell) for cell in cells if cell]
    if None in numbers or len(numbers) < 2:
        return False
    steps = np.diff(np.array(numbers, float))
    return bool((steps == 1).all() or (len(steps) > _FEW_VALUES and (steps > 0).all()))


def _rows_of_parts(rows: list[Row], sought: Sought) -> list[Row]:
    """The row with part of an expected name, as "pulse" is of "Visit 2 pulse", or else all."""
    if sought.is_private or sought.plain_layout:
        return rows
    cuts = [(name, gap) for name in sought.names for gap in re.finditer("_", name)]
    worded = [row for row in rows[:5] if not any(map(is_numeral, row[1]))]
    for parts in ({n[gap.end() :] for n, gap in cuts}, {n[: gap.start()] for n, gap in cuts}):
        for row in worded:
            if sum(normalise_name(cell) in parts for cell in row[1]) > 1:
                return [row]
    return rows


def _extended(
    header: Header, path: Path, rows: Sequence[Row], in_file: bool, sought: Sought
) -> Header:
    """Extends a one-row header by the neighbouring `rows` that belong to it."""
    if sought.plain_layout and not sought.keys.header_rows:
        return header
    main = (header.first_line - 1, header.names)
    names, upper, lower = _StackedHeader(path, rows, main, in_file, sought).header()
    notes = [f"line {line} of {path} is taken for part of its header" for line, _ in lower]
    repeatable = [] if sought.is_private else [cells for _, cells in upper + lower]
    return replace(
        header,
        names=names,
        first_line=lower[-1][0] + 1 if lower else header.first_line,
        notes=(*header.notes, *notes),
        rows_above=header.rows_above + len(lower),
        rows=[*header.rows, *repeatable],
    )


class _StackedHeader:
    """The rows around a header's `main` row. If that is not `in_file`, `columns` supplied it."""

    def __init__(
        self, path: Path, rows: Sequence[Row], main: Row, in_file: bool, sought: Sought
    ) -> None:
        self.path, self.keys, self.sought, self.in_file = path, sought.keys, sought, in_file
        line, self.names = main
        self.main = self._padded(self.names)
        self.lower = [row for row in rows if row[0] > line]
        # Where files were joined end to end, the header comes again.
        self.lower = (
            list(itertools.takewhile(lambda row: row[1] != self.names, self.lower)) or self.lower
        )
        self.below = [self._padded(cells) for _, cells in self.lower]
        # Nearest first. A blank line or a title, which fills only the first cell, ends them.
        earlier = [row for row in reversed(rows) if row[0] < line and in_file]
        self.upper: list[Row] = []
        for row in earlier:
            if not any(self._padded(row[1])[1:]) or line - row[0] > 1 + "".join(row[1]).count("\n"):
                break
            self.upper.append(row)
            line = row[0]

    def header(self) -> tuple[Cells, list[Row], list[Row]]:
        """The columns' names, and the header's rows above and below the main one."""
        count, is_private = (
            self.keys.header_rows or self.keys.usual_header_rows,
            self.sought.is_private,
        )
        # Under privacy, no row's cells may decide whether another row is a sample.
        found = 0 if is_private else self._detected()
        upper = self.upper[: max(0, count - 1 - found) if count else _MOST_DETECTED]
        lower = self.lower[: count - self.in_file - len(upper) if count else found]
        if not self.keys.header_rows:
            lower = lower[: found + self._still_due(found, len(lower))]
        if is_private and self.below and self._completes(self.below[0], must_be_words=True):
            raise FedmooError(
                f"the header of {self.path} seems to go on in the row below its names; under "
                "privacy, the row that names the label-column must name every column"
            )
        has_parts = bool(lower) and not is_private and self._completes(self.below[0])
        rows = [
            *(self._padded(cells) for _, cells in upper[::-1]),
            self.main,
            *self.below[:has_parts],
        ]
        known = {*self.sought.names, *self.sought.optional}
        return _names(rows, len(upper), known), upper, lower

    def _padded(self, cells: Cells) -> Cells:
        return [cell.strip() for cell in (cells + [""] * len(self.names))[: len(self.names)]]

    def _detected(self) -> int:
        count = 0
        while count < min(_MOST_DETECTED, len(self.below) - 1):
            alike, odd = self._evidence(count)
            is_part = count == 0 and self._completes(self.below[0], must_be_words=True)
            is_numbered = is_part and _number_parts(self.below[0])
            if (alike and not is_numbered) or (odd < 2 and not is_part):
                break
            count += 1
        return count

    def _still_due(self, first: int, end: int) -> int:
        """A new file may have the header of the model's own files, or a plain one."""
        for row in range(first, end):
            if row == 0 and self._completes(self.below[0]) and self._is_hollow(self.below[0]):
                continue
            alike, odd = self._evidence(row)
            if alike and not odd:
                return row - first
            if alike >= odd:
                raise FedmooError(
                    f"the model's tables had {self.keys.usual_header_rows} rows of header, but "
                    f"it is unclear how many {self.path} has; set header-rows, as in header-rows=1"
                )
        return max(0, end - first)

    def _completes(self, row: Cells, must_be_words: bool = False) -> bool:
        """Whether it names the parts of headings that span several columns."""
        main = list(map(normalise_name, self.main))
        repeats = Counter(main)
        is_open = [
            repeats[name] > 1 if name else any(main[:column]) and bool(row[column])
            for column, name in enumerate(main)
        ]
        if must_be_words:
            parts = [cell for cell, each in zip(row, is_open, strict=True) if each]
            return (
                bool(parts)
                and all(parts)
                and (_number_parts(row) or not any(map(is_numeral, row)))
                and self._is_hollow(row)
            )
        return any(is_open) and (self._is_hollow(row) or not self._evidence(0)[0])

    def _is_hollow(self, row: Cells) -> bool:
        """Empty under the headings that stand for one column, as merged cells leave it."""
        repeats = Counter(self.main)
        single = [
            row[column]
            for column, name in enumerate(self.main)
            if name and repeats[name] == 1 and not _spans(self.main, row, column)
        ]
        return bool(single) and not any(single)

    def _evidence(self, row: int) -> tuple[int, int]:
        """How many of its cells are like the values below them, and how strongly others are not."""
        words = {*_GAP_WORDS, *map(str.strip, self.keys.missing_values.casefold().split(","))}
        alike = odd = 0
        for cell, *values in zip(*self.below[row:], strict=True):
            cell, values = cell.casefold(), [v.casefold() for v in values if not is_gap(v)]
            if is_gap(cell) or cell in words:
                continue
            if is_numeral(cell) or cell in values:
                alike += 1
                continue
            # Further rows of the header may be among the first values.
            later = values[_MOST_DETECTED - 1 :] or values[-1:]
            singles = sum(count == 1 for count in Counter(later).values())
            has_few = len(values) >= _TELLING_ROWS and 30 * singles <= len(later)
            has_numbers = 2 * sum(map(is_numeral, later)) > len(later)
            is_word = not re.match(r"[<>≤≥~=\s.-]*[0-9]", cell)
            is_question = cell.endswith("?") and not any("?" in value for value in later)
            is_telling = has_few or has_numbers
            odd += is_word and is_telling
            # A row of units may have only one.
            odd += is_word and has_numbers and sum(map(bool, self.below[row])) == 1 < len(self.main)
            has_prose = self.sought.has_prose or any(len(value.split()) > 4 for value in later)
            odd += is_question and (is_telling or not has_prose)
        return alike, odd


def _number_parts(row: Cells) -> bool:
    """Whether its numerals are different years, or count visits as in 1, 2, 3, 1, 2, 3."""
    numerals = list(filter(is_numeral, row))
    if len(set(numerals)) < 2 or not all(map(str.isdecimal, numerals)):
        return False
    numbers = list(map(int, numerals))
    counts = numbers[0] <= 1 and all(
        b in (a + 1, numbers[0]) for a, b in itertools.pairwise(numbers)
    )
    return counts or all(1900 <= number <= 2100 for number in numbers)


def _spans(upper: Cells, lower: Cells, column: int) -> bool:
    return column + 1 < len(upper) and not upper[column + 1] and bool(lower[column + 1])


def _names(rows: list[Cells], main: int, known: Collection[str]) -> Cells:
    """Each column gets the shortest name that no other has: "pulse", or else "Visit 2 pulse"."""
    own = list(map(normalise_name, rows[main]))
    if len(rows) == 1 or (all(own) and len(set(own)) == len(own)):
        return rows[main]
    groups = [""] * len(rows)
    choices = []
    for column, cells in enumerate(zip(*rows, strict=True)):
        for level, cell in enumerate(cells):
            # A merged cell has its text in its first column only.
            goes_on = any(cells[level + 1 :]) and not any(cells[:level])
            groups[level] = cell or (groups[level] if goes_on else "")
        words = list(dict.fromkeys(filter(None, groups)))
        joined = [" ".join(words[start:]) for start in reversed(range(len(words)))]
        # A year alone would not say what was measured.
        joined = joined[len(joined) > 1 and is_numeral(joined[0]) :]
        is_group = main + 1 < len(rows) and _spans(rows[main], rows[main + 1], column)
        choices.append([*filter(None, ["" if is_group else cells[main]]), *joined])
    counts = Counter(name for each in choices for name in set(map(normalise_name, each)))
    names = []
    for each in choices:
        unique = [name for name in each if counts[normalise_name(name)] == 1]
        wanted = [name for name in each if normalise_name(name) in known and name in unique]
        names.append((wanted or unique or each[::-1] or [""])[0])
    return names
