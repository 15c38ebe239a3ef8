"""Headers of several rows: groups above the names, and questions, units or parts below them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.readers.cells import is_gap, normalise_name
from fedmoo_app.data.readers.numerals import is_numeral

if TYPE_CHECKING:
    from fedmoo_app.data.readers.header import Header, Row, Sought

Cells = list[str]

_MOST_DETECTED = 3
_TELLING_ROWS = 10
_GAP_WORDS = ("unknown", "missing", "none", "refused")


def rows_of_parts(rows: "list[Row]", sought: "Sought") -> "list[Row]":
    """The one with "pulse" or "Visit 2", where "Visit 2 pulse" is expected. Else all of them."""
    if sought.is_private or sought.plain_layout:
        return rows
    cuts = [(name, gap) for name in sought.names for gap in re.finditer("_", name)]
    worded = [row for row in rows[:5] if not any(map(is_numeral, row[1]))]
    for parts in ({n[gap.end() :] for n, gap in cuts}, {n[: gap.start()] for n, gap in cuts}):
        for row in worded:
            if sum(normalise_name(cell) in parts for cell in row[1]) > 1:
                return [row]
    return rows


def extended(
    header: "Header", path: Path, rows: "Sequence[Row]", in_file: bool, sought: "Sought"
) -> "Header":
    """A header of one row, with those of the `rows` around it that belong to it too."""
    if sought.plain_layout and not sought.keys.header_rows:
        return header
    main = (header.first_line - 1, header.names)
    names, upper, lower = _Stack(path, rows, main, in_file, sought).header()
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


class _Stack:
    """The rows around a header's `main` row. If that is not `in_file`, `columns` supplied it."""

    def __init__(
        self, path: Path, rows: "Sequence[Row]", main: "Row", in_file: bool, sought: "Sought"
    ) -> None:
        self.path, self.keys, self.sought, self.in_file = path, sought.keys, sought, in_file
        line, self.names = main
        self.main = self._padded(self.names)
        self.lower = [row for row in rows if row[0] > line]
        # Where files were joined end to end, the header comes again.
        self.lower = list(takewhile(lambda row: row[1] != self.names, self.lower)) or self.lower
        self.below = [self._padded(cells) for _, cells in self.lower]
        # Nearest first. A blank line or a title, which fills only the first cell, ends them.
        earlier = [row for row in reversed(rows) if row[0] < line and in_file]
        self.upper: list[Row] = []
        for row in earlier:
            if not any(self._padded(row[1])[1:]) or line - row[0] > 1 + "".join(row[1]).count("\n"):
                break
            self.upper.append(row)
            line = row[0]

    def header(self) -> "tuple[Cells, list[Row], list[Row]]":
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
    counts = numbers[0] <= 1 and all(b in (a + 1, numbers[0]) for a, b in pairwise(numbers))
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
