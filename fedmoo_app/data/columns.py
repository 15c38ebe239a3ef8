"""Decides how each column of a table is read. The training rows alone decide it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data import identifiers
from fedmoo_app.data.content import Table
from fedmoo_app.data.dataset import Column, rows_by
from fedmoo_app.data.features import feature_name, wanted_features
from fedmoo_app.data.identifiers import TELLING_ROWS
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import (
    MISSING,
    TEXT,
    category_of,
    is_missing,
    one_spelling,
    ranked,
)
from fedmoo_app.data.readers.tables import case_note, named_in, names_among, reject_cells


@dataclass(frozen=True, eq=False)
class Rows:
    """Of all tables, one after another. `labels` are their classes, if they have any."""

    tables: Sequence[Table]
    labels: np.ndarray | None
    sites: NDArray[np.int64]
    is_train: NDArray[np.bool_]

    def text(self, column: str) -> np.ndarray:
        return np.concatenate([table.column(column) for table in self.tables])[self.is_train]

    def numbers(self, column: str) -> np.ndarray:
        parts = [table.numbers_or_nan(column) for table in self.tables]
        return np.concatenate(parts)[self.is_train]

    @cached_property
    def classes(self) -> np.ndarray:
        return np.empty(0) if self.labels is None else ranked(self.labels[self.is_train])[1]

    @cached_property
    def groupings(self) -> list[list[np.ndarray]]:
        """A row counter may start again in each file and at each site."""
        files = np.repeat(np.arange(len(self.tables)), list(map(len, self.tables)))
        keys = (files, self.sites, files * len(self.sites) + self.sites)
        return [rows_by(key[self.is_train]) for key in keys]


def read_columns(
    rows: Rows, non_features: Collection[str], options: ReadOptions, notes: list[str]
) -> tuple[Column, ...]:
    first = rows.tables[0]
    _check_same_columns(rows.tables, non_features)
    if rows.labels is not None and len(rows.labels) >= TELLING_ROWS:
        names, codes = ranked(rows.labels)
        if single := list(map(str, names[np.bincount(codes) == 1].tolist())):
            notes.append(f"classes of a single row: {listed(single)}")
    reader = _Reader(rows, options, notes)
    columns = tuple(reader.read(name) for name in first.header if name not in non_features)
    reader.refuse_mixed()
    left_out = ", ".join(f'"{each.name}" ({each.reason})' for each in columns if each.reason)
    hint = f'. To learn from its text, set text-column="{reader.prose[0]}"' if reader.prose else ""
    if not hint and any(each.is_text and each.reason for each in columns):
        hint = ". To keep a column's values as categories, list it in category-columns"
    if not (wanted_features(rows.tables, options) or any(each.features for each in columns)):
        rest = f": left out were {left_out}" if left_out else " beside the label"
        raise FedmooError(f"{first.path} has no column to learn from{rest}{hint}")
    if left_out:
        notes.append(f"columns left out: {left_out}{hint}")
    return columns


class _Reader:
    def __init__(self, rows: Rows, options: ReadOptions, notes: list[str]) -> None:
        self._rows, self._options, self._notes = rows, options, notes
        self._is_wary, self._first = not options.has_first_rules, rows.tables[0]
        given = options.category_columns
        remedy = "category-columns to some of them"
        self._listed = set(named_in(self._first, given, remedy) if given.strip() else ())
        self._cleared = names_among(self._first, options.cleared_columns)
        self._mixed: list[str] = []
        self.prose: list[str] = []

    def read(self, name: str) -> Column:
        spelling = self._first.spellings[name]
        is_named = self._is_wary and identifiers.is_named_identifier(name, spelling)
        if name not in self._cleared and (is_named or identifiers.is_plain_identifier(name)):
            return Column(name, "withheld", "named like an identifier")
        numbers = np.empty(0) if name in self._listed else self._rows.numbers(name)
        is_number = ~np.isnan(numbers)
        if is_number.size and is_number.all():
            return self._numbers(name, numbers, 0)
        text = self._rows.text(name)
        gaps = is_missing(text, has_codes=True)
        if gaps.all() or (self._is_wary and is_missing(text, among_numbers=True).all()):
            return Column(name, "empty", "empty")
        if self._options.table.missing == "drop" and gaps.mean() > 0.9:
            return Column(name, "empty", "so empty that missing=drop would leave few rows")
        if 2 * is_number.sum() < (~gaps).sum():
            return self._categories(name, text, gaps)
        if is_number.sum() == (~is_missing(text)).sum():
            return self._numbers(name, numbers[is_number], len(text) - int(is_number.sum()))
        column = self._numbers(name, numbers[is_number], int(gaps.sum()))
        self._mixed += [name] if column.features else []
        return column

    def refuse_mixed(self) -> None:
        """Names them all, so that one change mends the run."""
        remedy = f'if these are codes, set category-columns="{",".join(self._mixed)}"'
        for table in self._rows.tables if self._mixed else ():
            name = self._mixed[0]
            is_text = np.isnan(table.numbers_or_nan(name)) & ~is_missing(table.column(name))
            reject_cells(table, name, is_text, "is no number, in a column of numbers", remedy)

    def _numbers(self, name: str, values: np.ndarray, gaps: int) -> Column:
        splits = [[values]]
        for groups in () if gaps else self._rows.groupings:
            if len(groups) > 1 and sum(map(len, groups)) == len(values):
                splits.append([values[group] for group in groups if len(group) >= TELLING_ROWS])
        for parts in splits:
            counters = (identifiers.counts_rows(name, part, self._is_wary) for part in parts)
            if 2 * sum(map(len, parts)) > len(values) and all(counters):
                return Column(name, "withheld", "it numbers the rows")
        if identifiers.may_identify(name, values):
            self._notes.append(
                f'column "{name}" looks like an identifier, but is used as a feature; list it in '
                "drop-columns to leave it out"
            )
        self._note_mirror(name, np.unique(values, return_inverse=True)[1])
        features = (name, feature_name(name, MISSING)) if gaps else (name,)
        return Column(name, "numbers", features=features, gaps=gaps)

    def _categories(self, name: str, text: np.ndarray, gaps: NDArray[np.bool_]) -> Column:
        spelt, codes = ranked(np.where(gaps, MISSING, text))
        spelling = category_of if name in self._listed else one_spelling
        distinct, merged = ranked(np.array(list(map(spelling, spelt.tolist())), dtype=TEXT))
        codes, values = merged[codes], [each for each in distinct.tolist() if each != MISSING]
        count, filled = len(values), int((~gaps).sum())
        is_sparse = len(text) >= TELLING_ROWS and count > filled / 2 and name not in self._listed
        is_varied = is_sparse or count > limits.CATEGORIES
        if is_varied and name in self._cleared:
            raise FedmooError(
                f'column "{name}" of category-columns has {count:,} different values; the limit '
                f"is {limits.CATEGORIES}"
            )
        if is_varied and _is_prose(values):
            self.prose.append(name)
        if self._is_wary and name not in self._cleared:
            are_dates = identifiers.are_dates(values)
            if reason := "dates" if are_dates else identifiers.why_identifying(name, values):
                return Column(name, "withheld", reason, is_text=True)
        if is_varied:
            return Column(name, "unused", f"text with {count:,} different values", is_text=True)
        self._notes += case_note(name, values)
        self._note_mirror(name, codes)
        kept = distinct[self._is_common(codes) | (distinct == MISSING)].tolist()
        if not set(kept) - {MISSING}:
            return Column(name, "unused", "every category is rarer than min-category-rows")
        features = tuple(feature_name(name, value) for value in kept)
        role: Any = "cleared" if name in self._cleared else "categories"
        return Column(name, role, features=features, gaps=int(gaps.sum()), is_text=True)

    def _is_common(self, codes: np.ndarray) -> NDArray[np.bool_]:
        """For each category, whether some site has enough rows of it."""
        count = int(codes.max()) + 1
        pairs = self._rows.sites[self._rows.is_train] * count + codes
        if not self._options.min_category_rows:
            return np.ones(count, bool)
        found, sizes = np.unique(pairs, return_counts=True)
        return np.isin(np.arange(count), found[sizes >= self._options.min_category_rows] % count)

    def _note_mirror(self, name: str, codes: np.ndarray) -> None:
        classes = self._rows.classes
        if len(codes) == len(classes) >= TELLING_ROWS and codes.max() == classes.max():
            count = classes.max() + 1
            if len(np.unique(codes * count + classes)) == count > 1:
                self._notes.append(
                    f'column "{name}" repeats the label; list it in drop-columns unless that is '
                    "meant"
                )


def _check_same_columns(tables: Sequence[Table], non_features: Collection[str]) -> None:
    for table in tables[1:]:
        for one, other in ((tables[0], table), (table, tables[0])):
            extra = set(one.header) - set(other.header) - set(non_features)
            if extra := {
                n for n in extra if not identifiers.is_named_identifier(n, one.spellings[n])
            }:
                raise FedmooError(
                    f"{other.path} lacks columns of {one.path}: {listed(sorted(extra))}. To do "
                    "without them, list them in drop-columns"
                )


def _is_prose(values: list[str]) -> bool:
    """Longer than a person's name, in words or, for scripts without spaces, in bytes."""
    texts = values[:: len(values) // 1000 + 1]
    words = sum(max(len(text.split()), (len(text.encode()) - len(text)) / 6) for text in texts)
    return words >= 3 * len(texts)
