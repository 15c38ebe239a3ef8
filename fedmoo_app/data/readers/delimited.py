"""The one reader of CSV-like text, as people and spreadsheets save it."""

import codecs
import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.readers.cells import TEXT, normalise_name
from fedmoo_app.data.readers.numerals import parse_numeral

_SEPARATORS = ",;\t|"
_PROBED_ROWS = 100
_CELLS_PER_BLOCK = 1 << 16
# Up to this many lines of a quoted text can each look like a row by chance.
_CHANCE_LINES = 3
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

_Record = tuple[int, list[str]]


@dataclass(frozen=True, eq=False)
class DelimitedTable:
    """Stripped text cells, rows x columns. A column without a name is called `unnamed_N`."""

    path: Path
    separator: str
    header: tuple[str, ...]
    cells: np.ndarray
    lines: NDArray[np.int64]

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
        """NaN marks a cell that is no number. A column has one decimal mark and one unit."""
        cells = self.column(name)
        plain = _plain_numbers(cells)
        if plain is not None and (self.separator == "," or not _may_group_thousands(cells)):
            return plain
        point, comma, units = _readings(cells)
        is_number = ~(np.isnan(point) & np.isnan(comma))
        if is_number.mean() < 0.5 and is_number.sum() < (cells != "").sum() / 2:
            return np.where(np.isnan(point), comma, point)  # text, with a few numerals in it
        self._check_one_unit(name, units, is_number & (point != 0))
        only_point, only_comma = is_number & np.isnan(comma), is_number & np.isnan(point)
        if only_point.any() and only_comma.any():
            raise FedmooError(
                f"{self._cell(name, int(only_comma.argmax()))} has a decimal comma, but "
                f"line {self.lines[only_point.argmax()]} has a decimal point; use one of them"
            )
        differs = is_number & (point != comma)
        if only_point.any() or only_comma.any() or not differs.any():
            return comma if only_comma.any() else point
        if len(self._decimal_marks) != 1:
            row = int(differs.argmax())
            small, large = sorted((point[row], comma[row]), key=abs)
            raise FedmooError(
                f"{self._cell(name, row)} may mean {small:g} or {large:g}; save the column "
                "without thousands marks, or with another number of decimals than three"
            )
        return comma if "," in self._decimal_marks else point

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.header)}

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks that the first rows of the numeric columns prove."""
        marks = set()
        for cells in self.cells[: 10 * _PROBED_ROWS].T:
            point, comma, _ = _readings(cells[cells != ""])
            if np.isnan(point).any() != np.isnan(comma).any():
                marks.add("," if np.isnan(point).any() else ".")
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


def read_delimited(
    path: Path, expected: Collection[str] = (), has_prose: bool = False
) -> DelimitedTable:
    """Read a table. Any `expected` column name helps to tell the header from titles above it.

    Among many texts of prose, one of any length may look like rows by chance.
    """
    try:
        limits.check_file_size(path, limits.TEXT_FILE_BYTES)
        content = _as_utf8(path, path.read_bytes())
    except OSError as error:
        raise FedmooError(f"{path} cannot be read ({error.strerror})") from error
    separator, header_line = _layout(path, content, set(map(normalise_name, expected)))
    records = _records(path, content, separator, header_line, has_prose)
    header = next(records)[1]
    cells, lines = _body(path, header, records)
    kept = [i for i, name in enumerate(header) if name.strip() or (cells[:, i] != "").any()]
    names = tuple(normalise_name(header[i]) or f"unnamed_{i + 1}" for i in kept)
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise FedmooError(f'the header in line {header_line} of {path} has "{name}" {count} times')
    if len(kept) < len(header):
        cells = cells[:, kept]
    return DelimitedTable(path, separator, names, cells, lines)


def _as_utf8(path: Path, raw: bytes) -> bytes:
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise FedmooError(f"{path} is a workbook or an archive, not text; save it as CSV")
    encodings = [name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)][:1]
    if not encodings and raw[:200].count(0) > len(raw[:200]) / 4:
        encodings = ["utf-16-le" if raw[1:200:2].count(0) > raw[:200:2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        with suppress(UnicodeDecodeError):
            text = raw.decode(encoding)
            if "\0" not in text:
                text = text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a")
                return unicodedata.normalize("NFC", text).encode()
    raise FedmooError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline=None)


def _records(
    path: Path, content: bytes, separator: str, first_line: int = 1, has_prose: bool = False
) -> Iterator[_Record]:
    """The rows that are not blank, each with the line on which it starts."""
    lines = itertools.islice(_lines(content), first_line - 1, None)
    # A quote that is never closed would swallow the rest unnoticed, but for this last line.
    reader = csv.reader(itertools.chain(lines, ["\0"]), delimiter=separator, skipinitialspace=True)
    line, doubt, has_long_texts = first_line, None, False
    try:
        for cells in reader:
            next_line = first_line + reader.line_num
            if cells and cells[-1].endswith("\0"):
                if cells != ["\0"]:
                    raise csv.Error("a quotation mark is never closed")
            elif any(map(str.strip, cells)):
                if next_line - line > 1 and not _looks_like_rows(cells, separator):
                    has_long_texts = True
                elif next_line - line > _CHANCE_LINES and not has_prose:
                    raise _stray_quotes(path, line, next_line - 1)
                elif next_line - line > 1:
                    doubt = doubt or _stray_quotes(path, line, next_line - 1)
                yield line, cells
            line = next_line
    except csv.Error as error:
        raise FedmooError(f"line {line} of {path} cannot be read: {error}") from error
    if doubt and not has_long_texts:
        raise doubt


def _looks_like_rows(cells: list[str], separator: str) -> bool:
    """Whether each line of a record would be a whole row without its quotation marks."""
    first, *between, last = separator.join(cells).split("\n")
    lines = [first, *filter(str.strip, between), last]
    return len(cells) > 1 and all(line.count(separator) == len(cells) - 1 for line in lines)


def _stray_quotes(path: Path, first: int, last: int) -> FedmooError:
    return FedmooError(
        f"quotation marks in lines {first} and {last} of {path} turn the rows between them into "
        "one cell; remove the marks, or the line breaks if it is one text"
    )


def _layout(path: Path, content: bytes, expected: set[str]) -> tuple[str, int]:
    """The separator and the header's line: those that show the expected names and even rows."""
    declared = re.match(rb'\s*"?sep=([ -~\t])"?[,;\t]*[\r\n]', content, re.IGNORECASE)
    first_line = len(declared[0].splitlines()) + 1 if declared else 1
    layouts, failure = [], FedmooError(f"{path} is empty")
    for separator in declared[1].decode() if declared else _SEPARATORS:
        probe: list[_Record] = []
        try:
            probe += itertools.islice(_records(path, content, separator, first_line), _PROBED_ROWS)
        except FedmooError as error:
            failure = error
        if probe:
            width, even = Counter(len(cells) for _, cells in probe[::-1]).most_common(1)[0]
            is_expected, line, names = _header(probe, width, expected)
            layouts.append(((is_expected, names > 1, width > 1, even, width), separator, line))
    if not layouts:
        raise failure
    return max(layouts, key=lambda layout: layout[0])[1:]


def _header(probe: list[_Record], width: int, expected: set[str]) -> tuple[bool, int, int]:
    """Titles fill fewer cells than the data do. Above an index, a header's first cell is empty."""
    filled = {line: sum(bool(cell.strip()) for cell in cells) for line, cells in probe}
    full = max(filled[line] for line, cells in probe if len(cells) == width)
    named = [r for r in probe if expected and not expected.isdisjoint(map(normalise_name, r[1]))]
    rows = named or probe
    wide = (n for n, cells in rows if filled[n] >= full - (full > 2 and not cells[0].strip()))
    line = next(wide, rows[0][0])
    return bool(named), line, filled[line]


def _body(
    path: Path, header: list[str], records: Iterator[_Record]
) -> tuple[np.ndarray, NDArray[np.int64]]:
    width = len(header)
    named = max(i for i, name in enumerate(header) if name.strip()) + 1
    blocks, lines = [], []
    # Files that were joined end to end repeat their header.
    records = (record for record in records if record[1] != header)
    while block := list(itertools.islice(records, max(1, _CELLS_PER_BLOCK // width))):
        for line, cells in block:
            if len(cells) != width:
                if len(cells) < named or any(map(str.strip, cells[width:])):
                    raise FedmooError(
                        f"line {line} of {path} has {len(cells)} cells, but the header has {named}"
                    )
                cells[:] = (cells + [""] * width)[:width]
            lines.append(line)
        limits.check_table_size(path, len(lines), width)
        blocks.append(np.strings.strip(np.array([cells for _, cells in block], dtype=TEXT)))
    if not blocks:
        raise FedmooError(f"{path} has no rows below its header")
    return np.concatenate(blocks), np.array(lines, dtype=np.int64)


def _plain_numbers(cells: np.ndarray) -> NDArray[np.float64] | None:
    try:
        with np.errstate(over="ignore"):
            values = cells.astype(np.float64)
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
    seen: dict[str, int] = {}
    codes = np.array([seen.setdefault(text, len(seen)) for text in cells.tolist()], dtype=np.intp)
    parsed = np.array(list(map(parse_numeral, seen)), dtype="f8,f8,U1")[codes]
    return parsed["f0"], parsed["f1"], parsed["f2"]
