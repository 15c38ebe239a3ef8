"""Gathers the rows below a header into tables: one for the whole file, or one after another."""

import datetime
import itertools
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.data.readers.cells import TEXT, normalise_name
from fedmoo_app.data.readers.header import Header, Row, Sought
from fedmoo_app.data.readers.text_table import TextTable

_CELLS_PER_BLOCK = 1 << 16
_MARKS = {"auto": "", "point": ".", "comma": ","}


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
