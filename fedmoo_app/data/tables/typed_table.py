"""A table of any format, with its cells read as people type them: gaps, codes and limits."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import finite_number, listed
from fedmoo_app.data.content import Table
from fedmoo_app.data.readers.cells import (
    is_missing,
    is_numeral,
    normalise_name,
    parse_numeral,
    ranked,
    respelt,
)
from fedmoo_app.data.readers.text_table import TextTable
from fedmoo_app.data.tables.gap_codes import PLAIN_CODES, Codes, are_among
from fedmoo_app.data.tables.spellings import spelling_key

_LIMIT = re.compile("(?:[<>]=?|[\u2264\u2265])\\s*(.+)")
# Among numbers only, and as `spelling_key` gives them. Stata and SAS write .a to .z.
GAP_WORD = re.compile(
    r"\.[a-z_]|n[./]?a|n[./]?d|unk|unknown|missing|pending|nodata"
    r"|not(done|measured|recorded|tested|known|available|applicable)"
)


def limit_in(text: str) -> str:
    """The numeral of a result beyond a limit, such as "<0.3"; else ""."""
    match = _LIMIT.fullmatch(text)
    return match[1] if match and is_numeral(match[1]) else ""


def is_gap_word(text: str) -> bool:
    return bool(GAP_WORD.fullmatch(spelling_key(text)))


def cells_where(text: np.ndarray, test: Callable[[str], object]) -> NDArray[np.bool_]:
    distinct, codes = ranked(text)
    return np.array([bool(test(each)) for each in distinct.tolist()], bool)[codes]


@dataclass(frozen=True, eq=False)
class TypedTable:
    """A `Table` in which the cells that `missing_values` names are empty.

    `codes` gives the numbers that stand for a gap in a column besides; None means the plain ones.
    One that `is_literal` recognises no undeclared codes, detection limits or words for gaps.
    """

    table: Table
    missing_values: str = ""
    is_literal: bool = False
    codes: Callable[[str], Codes | None] = lambda _: None
    _written: dict[str, NDArray[np.float64]] = field(default_factory=dict, init=False)
    _limited: set[str] = field(default_factory=set, init=False)

    @property
    def path(self) -> Path | str:
        return self.table.path

    @property
    def header(self) -> tuple[str, ...]:
        return self.table.header

    @property
    def spellings(self) -> Mapping[str, str]:
        return self.table.spellings

    @property
    def notes(self) -> tuple[str, ...]:
        return self.table.notes

    @property
    def positions(self) -> NDArray[np.int64]:
        return self.table.positions

    def __len__(self) -> int:
        return len(self.table)

    def place(self, row: int) -> str:
        return self.table.place(row)

    def only(self, rows: NDArray[np.bool_]) -> "TypedTable":
        return replace(self, table=self.table.only(rows))

    def column(self, name: str) -> np.ndarray:
        text = self.table.column(name)
        if not (declared := set(map(spelling_key, declared_gaps(self.missing_values, name)))):
            return text
        return np.where(cells_where(text, lambda each: spelling_key(each) in declared), "", text)

    def numbers_or_nan(self, name: str) -> NDArray[np.float64]:
        values = self.written_numbers(name)
        return np.where(self.has_code(name), np.nan, values)

    def written_numbers(self, name: str) -> NDArray[np.float64]:
        """With the undeclared codes still in them. A result beyond a limit is that limit."""
        if name not in self._written:
            self._written[name] = self._read(name)
        values = self._written[name]
        declared = self._declared_numbers(name)
        return np.where(are_among(values, declared), np.nan, values) if declared else values

    def has_code(self, name: str) -> NDArray[np.bool_]:
        self.written_numbers(name)
        codes = () if self.is_literal else self.codes(name)
        codes = (*(PLAIN_CODES if codes is None else codes), *self._declared_numbers(name))
        return are_among(self._written[name], codes)

    def has_limits(self, name: str) -> bool:
        self.written_numbers(name)
        return name in self._limited

    def gaps_among_numbers(self, name: str) -> NDArray[np.bool_]:
        """A cell that is neither one of these nor a number is an error."""
        is_open, gaps = np.isnan(self.numbers_or_nan(name)), self.has_code(name)
        if is_open.any():
            text = self.column(name)[is_open]
            gaps[is_open] |= is_missing(text, among_numbers=True)
            gaps[is_open] |= not self.is_literal and cells_where(text, is_gap_word)
        return gaps

    def _declared_numbers(self, name: str) -> list[float]:
        numbers = map(finite_number, declared_gaps(self.missing_values, name))
        return [number for number in numbers if number is not None]

    def _read(self, name: str) -> NDArray[np.float64]:
        table = self.table
        if isinstance(table, TextTable):
            # Under privacy, a server's `missing-values` must not steer which cells raise doubt.
            values = self._parsed(name, (table if table.is_private else self).column(name))
        else:
            values = table.numbers_or_nan(name)
        if not self.is_literal and (is_open := np.isnan(values)).any():
            text = table.column(name).copy()
            plain = respelt(text[is_open], lambda n: "" if is_gap_word(n) else limit_in(n) or n)
            if (is_changed := plain != text[is_open]).any():
                self._limited.update([name] * bool((plain[is_changed] != "").any()))
                is_private = isinstance(table, TextTable) and table.is_private
                is_blank = np.zeros(len(text), bool) if is_private else self.column(name) == ""
                text[is_open] = plain
                values = self._parsed(name, np.where(is_blank, "", text))
        if declared_gaps(self.missing_values, name):
            return np.where(self.column(name) == "", np.nan, values)
        return values

    def _parsed(self, name: str, text: np.ndarray) -> NDArray[np.float64]:
        if isinstance(self.table, TextTable):
            return self.table.numbers_in(name, text, not self.is_literal)
        distinct, codes = ranked(text)
        numbers = [np.nan if "," in each else parse_numeral(each)[0] for each in distinct.tolist()]
        return np.array(numbers)[codes]


def check_declared(tables: Sequence[Table], missing_values: str) -> None:
    """A misspelt column would leave its codes among the measurements."""
    header = {name for table in tables for name in table.header}
    for entry in missing_values.split(","):
        column, _, code = entry.rpartition(":")
        is_for_a_column = column.strip()[:1].isalpha() and finite_number(code) is not None
        if is_for_a_column and normalise_name(column) not in header:
            problem = f'there is no column "{column.strip()}" among {listed(tables[0].header)}'
            raise SettingError("missing-values", missing_values, problem, "-999,chol:0")


@cache
def declared_gaps(missing_values: str, column: str) -> tuple[str, ...]:
    """An entry such as chol:0 holds for that column alone."""
    entries = [entry.strip() for entry in missing_values.split(",")]
    pairs = (entry.rpartition(":") for entry in entries)
    own = [code.strip() for name, _, code in pairs if name and normalise_name(name) == column]
    return tuple(filter(None, (*entries, *own)))
