"""The rows of CSV-like text, as people and spreadsheets save it."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.data.readers.header import PROBED_ROWS, Probe, Row, Sought
from fedmoo_app.data.readers.text_files import TextFile
from fedmoo_app.data.readers.text_table import Body, TextTable, filled

_SEPARATORS = ",;\t| "
# Up to this many lines of a quoted text can each look like a row by chance.
_CHANCE_LINES = 3


def read_delimited(path: Path, expected: Collection[str] = ()) -> TextTable:
    sought = Sought(expected)
    return body(TextFile(path, sought, limits.TEXT_FILE_BYTES), sought).whole()


def body(file: TextFile, sought: Sought) -> Body:
    separator, probe = _layout(file, sought)
    header = probe.header(file.path, file.notes)
    # A heading may have line breaks, so only reading the header shows where it ends.
    rows = _rows(file, separator, 1, sought.has_prose)
    return Body(file.path, separator, header, rows, sought)


def _layout(file: TextFile, sought: Sought) -> tuple[str, Probe]:
    lines = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
    number, line = next(lines, (0, ""))
    declared = re.fullmatch(r'\s*"?sep=([ -~\t])"?[,;\t]*\n', line, re.IGNORECASE)
    first_line = number + 1 if declared else 1
    layouts: list[tuple[str, Probe]] = []
    failure: FedmooError = NoSamplesError(f"{file.path} is empty")
    for separator in declared[1] if declared else _SEPARATORS:
        rows: list[Row] = []
        try:
            rows += itertools.islice(filled(_rows(file, separator, first_line)), PROBED_ROWS)
        except FedmooError as error:
            failure = error
        probe = Probe(rows, sought) if rows else None
        # Spaces are everywhere, so they separate only where nothing else does, and evenly.
        if probe and separator == " " and not declared:
            is_settled = any(other.width > 1 or other.fits for _, other in layouts)
            probe = probe if probe.is_even and not is_settled else None
        layouts += [(separator, probe)] if probe else []
    if not layouts:
        raise failure
    return max(layouts, key=lambda layout: layout[1].merit)


def _rows(
    file: TextFile, separator: str, first_line: int, has_prose: bool = False
) -> Iterator[Row]:
    path = file.path
    lines: Iterator[str] = itertools.islice(file.lines(), first_line - 1, None)
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    # A quote that is never closed would swallow the rest unnoticed, but for this last line.
    reader = csv.reader(itertools.chain(lines, ["\0"]), delimiter=separator, skipinitialspace=True)
    line, doubt, has_long_texts = first_line, None, False
    try:
        for cells in reader:
            next_line = first_line + reader.line_num
            if cells and cells[-1].endswith("\0"):
                if cells != ["\0"]:
                    raise csv.Error("a quotation mark is never closed")
            else:
                is_long = next_line - line > 1 and any(map(str.strip, cells))
                if is_long and not _looks_like_rows(cells, separator):
                    has_long_texts = True
                elif is_long:
                    if next_line - line > _CHANCE_LINES and not has_prose:
                        raise _stray_quotes(path, line, next_line - 1)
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
