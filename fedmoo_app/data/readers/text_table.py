"""Gathers the rows below a header into tables of text cells, and reads the numbers in them."""

import datetime
import itertools
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.base.text import listed
from fedmoo_app.data.readers.cells import TEXT, is_missing, normalise_name, parse_numeral, ranked
from fedmoo_app.data.readers.header import Header, Row, Sought

_PROBED_ROWS = 1000
COMMA_REMEDY = "set decimal-mark=comma for decimals, or category-columns for lists"
_CELLS_PER_BLOCK = 1 << 16
_MARKS = {"auto": "", "point": ".", "comma": ","}


@dataclass(frozen=True, eq=False)
class TextTable:
    """Stripped text cells, rows x columns. A column without a name is called `unnamed_N`.

    `decimal_mark` is for columns that leave it open. `marks` has those that columns have shown so
    far, and is shared by the parts of one file. One that `is_private` reads each cell by itself.
    """

    path: Path
    separator: str
    spellings: Mapping[str, str]
    cells: np.ndarray
    lines: NDArray[np.int64]
    positions: NDArray[np.int64]
    decimal_mark: str = ""
    notes: tuple[str, ...] = ()
    marks: dict[str, str] = field(default_factory=dict)
    is_private: bool = False

    @cached_property
    def header(self) -> tuple[str, ...]:
        return tuple(self.spellings)

    def only(self, rows: NDArray[np.bool_]) -> "TextTable":
        return replace(
            self, cells=self.cells[rows], lines=self.lines[rows], positions=self.positions[rows]
        )

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int) -> str:
        return f"line {self.lines[row]} of {self.path}"

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row's line number, from 1, and its cells by column name."""
        for line, cells in zip(self.lines.tolist(), self.cells, strict=True):
            yield line, dict(zip(self.header, cells.tolist(), strict=True))

    def column(self, name: str) -> np.ndarray:
        if name not in self._positions:
            raise FedmooError(f'{self.path} has no column "{name}"; it has {listed(self.header)}')
        return self.cells[:, self._positions[name]]

    def numbers(self, name: str, *, blank: float | None = None) -> NDArray[np.float64]:
        """A column's finite values. An empty cell is an error, unless `blank` stands in for it."""
        values, empty = self.numbers_or_nan(name), self.column(name) == ""
        bad = np.isnan(values) if blank is None else np.isnan(values) & ~empty
        if bad.any():
            row = int(bad.argmax())
            problem = "is empty" if empty[row] else "is not a number"
            raise FedmooError(f"{self._cell(name, row)} {problem}")
        return values if blank is None else np.where(empty, blank, values)

    def numbers_or_nan(self, name: str) -> NDArray[np.float64]:
        return self.numbers_in(name, self.column(name), is_strict=False)

    def numbers_in(self, name: str, cells: np.ndarray, is_strict: bool) -> NDArray[np.float64]:
        """NaN marks a cell that is no number, as 2,4 beside decimal points is if `is_strict`."""
        if self.is_private:
            return self._numbers_one_by_one(name, cells, is_strict)
        mark, plain = self.marks.get(name, self.decimal_mark), _plain_numbers(cells)
        if plain is not None and self.separator == "," and mark != ",":
            return plain
        if plain is not None and not _may_group_thousands(cells):
            if (plain % 1 > 0).any():
                self.marks[name] = "."
            return plain
        point, comma, units = _readings(cells)
        is_number = ~(np.isnan(point) & np.isnan(comma))
        if 2 * is_number.sum() < (~is_missing(cells)).sum():
            return np.where(np.isnan(point), comma, point)  # text, with a few numerals in it
        self._check_one_unit(name, units, is_number & (point != 0))
        only_point, only_comma = is_number & np.isnan(comma), is_number & np.isnan(point)
        if only_point.any() and only_comma.any():
            raise FedmooError(
                f"{self._cell(name, int(only_comma.argmax()))} has a decimal comma, but "
                f"line {self.lines[only_point.argmax()]} has a decimal point; use one of them"
            )
        if is_strict and only_comma.any() and self._has_points(mark):
            return point
        differs = is_number & (point != comma)
        if only_point.any() or only_comma.any():
            mark = self.marks[name] = "," if only_comma.any() else "."
        elif differs.any() and not mark:
            mark = self.marks[name] = self._likely_mark(cells[is_number])
            if not mark:
                raise self._ambiguity(name, differs, point, comma)
        return comma if mark == "," else point

    def _has_points(self, mark: str) -> bool:
        """A workbook's own numbers have points in any language, and semicolons suggest commas."""
        if mark or not self.separator:
            return (mark if self.separator else self.decimal_mark) == "."
        marks = self._proven_marks
        return marks["."] > 0 and (self.separator != ";" or marks["."] >= marks[","])

    def _numbers_one_by_one(self, name: str, cells: np.ndarray, is_strict: bool) -> np.ndarray:
        """The key or the separator settles a cell like 1.234. Other cells can only raise doubt."""
        given = self.decimal_mark
        mark = given or ("," if self.separator == ";" else ".")
        plain = _plain_numbers(cells) if "".join(cells.tolist()).isascii() else None
        if plain is not None and mark == ".":
            return plain
        point, comma, _ = _readings(cells)
        own, other = (comma, point) if mark == "," else (point, comma)
        if not self.separator:
            # A workbook's own numbers are written out with a point.
            own = np.where(np.strings.find(cells, ".") >= 0, point, own)
        is_open = abs(own - other) > 0
        against = np.isnan(own).sum() - np.isnan(other).sum()
        is_in_doubt = against > 0 or (against == 0 and (abs(own) > abs(other)).any())
        if is_open.any() and is_in_doubt and not given:
            raise self._ambiguity(name, is_open, point, comma)
        if is_strict and not given and self.separator == "," and against > len(cells) / 2:
            raise FedmooError(f'column "{name}" of {self.path} has commas; {COMMA_REMEDY}')
        is_pointed = is_strict and mark == "." and (given or self.separator == ",")
        return own if is_pointed else np.where(np.isnan(own), other, own)

    def _ambiguity(
        self, name: str, is_open: NDArray[np.bool_], point: np.ndarray, comma: np.ndarray
    ) -> FedmooError:
        row = int(is_open.argmax())
        small, large = sorted((point[row], comma[row]), key=abs)
        return FedmooError(
            f"{self._cell(name, row)} may mean {small:g} or {large:g}; set "
            "decimal-mark=point or decimal-mark=comma"
        )

    def _likely_mark(self, numerals: np.ndarray) -> str:
        """The other columns'. Failing that, only semicolons suggest a decimal comma."""
        if len(self._proven_marks) == 1:
            return min(self._proven_marks)
        is_fixed_point = self.separator != ";" and (np.strings.find(numerals, ".") >= 0).all()
        return "." if is_fixed_point and not self._proven_marks else ""

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.header)}

    @cached_property
    def _proven_marks(self) -> Counter[str]:
        """How many numeric columns prove each mark in their first rows."""
        marks: Counter[str] = Counter()
        for cells in self.cells[:_PROBED_ROWS].T:
            point, comma, _ = _readings(cells[~is_missing(cells)])
            if np.isnan(point).any() != np.isnan(comma).any():
                marks["," if np.isnan(point).any() else "."] += 1
        return marks

    def _check_one_unit(self, name: str, units: np.ndarray, among: NDArray[np.bool_]) -> None:
        first = int(among.argmax())
        other = among & (units != units[first])
        # A bare number among prices is in their currency; among percentages it is unclear.
        if len(set(units[among]) - {""}) > 1 or (other.any() and "%" in units[among]):
            raise FedmooError(
                f"{self._cell(name, int(other.argmax()))} has another unit than "
                f'"{self.column(name)[first]}" in line {self.lines[first]}'
            )

    def _cell(self, name: str, row: int) -> str:
        text = self.column(name)[row]
        value = f'"{text[:40]}"' if text else "the cell"
        return f'{value} in line {self.lines[row]}, column "{name}" of {self.path}'


def _plain_numbers(cells: np.ndarray) -> NDArray[np.float64] | None:
    try:
        with np.errstate(over="ignore"):
            values = np.where((cells == "") | (cells == "?"), "nan", cells).astype(np.float64)
    except ValueError:
        return None
    # Python reads the code 2024_01 as a number.
    if (np.strings.find(cells, "_") >= 0).any():
        return None
    return np.where(np.isfinite(values), values, np.nan)


def _may_group_thousands(cells: np.ndarray) -> bool:
    dotted = cells[np.strings.find(cells, ".") >= 0]
    return len(dotted) > 0 and not any(np.isnan(parse_numeral(text)[1]) for text in dotted)


def _readings(cells: np.ndarray) -> tuple[NDArray[np.float64], NDArray[np.float64], np.ndarray]:
    """Each cell's value with a decimal point, with a decimal comma, and its unit."""
    distinct, codes = ranked(cells)
    parsed = np.array(list(map(parse_numeral, distinct.tolist())), dtype="f8,f8,U1")[codes]
    return parsed["f0"], parsed["f1"], parsed["f2"]


def cell_text(value: object) -> str:
    """For formats whose cells have types."""
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, datetime.date):
        return value.isoformat()
    return "" if value is None else unicodedata.normalize("NFC", str(value))


def filled(rows: Iterator[Row], kept_width: int = 0) -> Iterator[Row]:
    """Empty rows of `kept_width` cells stay, but for those that spreadsheets leave at the end."""
    empty: list[int] = []
    for line, cells in rows:
        if any(map(str.strip, cells)):
            yield from ((each, [""] * kept_width) for each in empty)
            empty = []
            yield line, cells
        elif len(cells) == kept_width > 0:
            empty.append(line)


@dataclass(frozen=True)
class Body:
    """`rows` can be read once. The columns at `pointed` are known to have decimal points."""

    path: Path
    separator: str
    header: Header
    rows: Iterator[Row]
    sought: Sought
    pointed: Collection[int] = ()
    has_only_samples: bool = False

    def whole(self) -> TextTable:
        blocks, count = [], 0
        for block in self._blocks():
            blocks.append(block)
            count += len(block[1])
            limits.check_table_size(self.path, count, len(self.header.names))
        cells, lines, positions = map(np.concatenate, zip(*blocks, strict=True))
        return self._table(cells, lines, positions, {})

    def parts(self) -> Iterator[TextTable]:
        marks: dict[str, str] = {}
        return (self._table(*block, marks) for block in self._blocks())

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        header, is_empty = self.header.names, True
        width = len(header)
        limits.check_table_size(self.path, 1, width)
        named = max(i for i, name in enumerate(header) if name.strip()) + 1
        kept_width = width if self.sought.keeps_empty_rows else 0
        below = (row for row in self.rows if row[0] >= self.header.first_line)
        every = below if self.has_only_samples else filled(below, kept_width)
        numbered = enumerate(every, self.header.rows_above)
        rows = ((*row, n) for n, row in numbered if row[1] not in self.header.rows)
        while block := list(itertools.islice(rows, max(1, _CELLS_PER_BLOCK // width))):
            for line, cells, _ in block:
                if len(cells) != width:
                    if len(cells) < named or any(map(str.strip, cells[width:])):
                        raise FedmooError(
                            f"line {line} of {self.path} has {len(cells)} cells, but the header "
                            f"has {named}"
                        )
                    cells[:] = (cells + [""] * width)[:width]
            lines, texts, positions = zip(*block, strict=True)
            stripped = np.strings.strip(np.array(texts, dtype=TEXT))
            yield stripped, np.array(lines, np.int64), np.array(positions, np.int64)
            is_empty = False
        if is_empty:
            raise NoSamplesError(f"{self.path} has no rows below its header")

    def _table(
        self, cells: np.ndarray, lines: np.ndarray, positions: np.ndarray, marks: dict[str, str]
    ) -> TextTable:
        header = self.header.names
        names = [normalise_name(name) or f"unnamed_{i + 1}" for i, name in enumerate(header)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise FedmooError(
                f'the header in line {self.header.first_line - 1} of {self.path} has "{name}" '
                f"{count} times; rename them, or set header-rows if another row tells them apart"
            )
        is_private = self.sought.is_private
        kept = [
            i
            for i, name in enumerate(header)
            if name.strip()
            or names[i] in self.sought.names
            or (not is_private and (cells[:, i] != "").any())
        ]
        spellings = {names[i]: header[i].strip() for i in kept}
        marks.update((name, ".") for i, name in enumerate(names) if i in self.pointed)
        cells = cells[:, kept] if len(kept) < len(header) else cells
        mark, notes = _MARKS[self.sought.keys.decimal_mark], self.header.notes
        layout = (self.path, self.separator, spellings, cells, lines, positions)
        return TextTable(*layout, mark, notes, marks, is_private)
