"""Decides how each column of a table is read. The training rows alone decide it."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Table
from fedmoo_app.data.dataset import Column, rows_by
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import (
    MISSING,
    TEXT,
    category_of,
    is_missing,
    is_numeral,
    one_spelling,
    ranked,
    respelt,
)
from fedmoo_app.data.readers.tables import kept_columns, named_in, names_among, reject_cells
from fedmoo_app.data.readers.text_table import COMMA_REMEDY
from fedmoo_app.data.tables import identifiers
from fedmoo_app.data.tables.features import NO_NUMBER, column_of, feature_name, wanted_features
from fedmoo_app.data.tables.identifiers import TELLING_ROWS
from fedmoo_app.data.tables.label_copies import CopyFinder, refuse_needed_copies
from fedmoo_app.data.tables.spellings import spelling_key, spelling_notes, usual_spellings
from fedmoo_app.data.tables.typed_table import TypedTable, cells_where, limit_in

# Such as V27 and E888.1 among the numbers of ICD-9, and the answers 2,4 to a question of choices.
_CODE, _LIST = re.compile(r"[A-Z]{1,2}[0-9]{2,}(\.[0-9]+)?"), re.compile(r"\d\d?(, ?[1-9]\d?)+")
_MOST_STEPS, _MOST_LISTS, _LEAST_ROWS_PER_CODE = 10, 64, 5
_AS_WRITTEN = ". To read the column as it is written, name it in keep-columns"


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of all tables, concatenated. `labels` are their classes, if they have any."""

    tables: Sequence[TypedTable]
    labels: np.ndarray | None
    sites: NDArray[np.int64]
    is_train: NDArray[np.bool_]
    label_columns: Sequence[str] = ()

    def of_each(self, cells: Callable[[TypedTable], np.ndarray]) -> np.ndarray:
        return np.concatenate(list(map(cells, self.tables)))[self.is_train]

    def text(self, column: str) -> np.ndarray:
        return self.of_each(lambda table: table.column(column))

    def numbers(self, column: str) -> np.ndarray:
        return self.of_each(lambda table: table.numbers_or_nan(column))

    @cached_property
    def shared_labels(self) -> list[str]:
        """The label columns that every table has under that name."""
        return [n for n in self.label_columns if all(n in each.header for each in self.tables)]

    @cached_property
    def classes(self) -> list[tuple[np.ndarray, NDArray[np.bool_]]]:
        """Class numbers and a mask of the labelled rows, for the targets and each label column."""
        texts = [respelt(self.text(column), spelling_key) for column in self.shared_labels]
        found = [(ranked(text)[1], ~is_missing(text)) for text in texts]
        if self.labels is not None:
            classes = ranked(self.labels[self.is_train])[1]
            found = [each for each in found if each[0].max() > classes.max()]
            found.append((classes, np.ones(len(classes), bool)))
        return [(classes, is_known) for classes, is_known in found if is_known.any()]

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
    columns = reader.copies.applied(columns, names_among(first, options.keep_columns))
    reader.refuse_mixed(columns)
    left_out = ", ".join(f'"{each.name}" ({each.reason})' for each in columns if each.reason)
    hint = f'. To learn from its text, set text-column="{reader.prose[0]}"' if reader.prose else ""
    if not hint and any(each.is_text and each.reason for each in columns):
        hint = ". To keep a column's values as categories, list it in category-columns"
    wanted = set(map(column_of, wanted_features(rows.tables, options)))
    copies = [each.name for each in columns if each.repeats_label and not each.features]
    refuse_needed_copies(columns, wanted)
    if copies or reader.dates:
        hint += f". To keep {listed([*copies, *reader.dates])}, set keep-columns"
    if not (wanted or any(each.features for each in columns)):
        rest = f": left out were {left_out}" if left_out else " beside the label"
        raise FedmooError(f"{first.path} has no column to learn from{rest}{hint}")
    if left_out:
        notes.append(f"columns left out: {left_out}{hint}")
    return columns


class _Reader:
    def __init__(self, rows: Rows, options: ReadOptions, notes: list[str]) -> None:
        self._rows, self._options, self._notes = rows, options, notes
        self._first, self._is_literal = rows.tables[0], rows.tables[0].is_literal
        self._withholds = not options.conventions.keeps_identifiers
        given = options.category_columns
        remedy = "category-columns to some of them"
        self._listed = set(named_in(self._first, given, remedy) if given.strip() else ())
        self._cleared = names_among(self._first, options.cleared_columns)
        self._kept = kept_columns(self._first, options)
        self._coded = set(filter(self._holds_codes, self._first.header))
        self._listed |= self._coded
        self._mixed: list[str] = []
        self.dates: list[str] = []
        self.prose: list[str] = []
        has_numbers = options.target_kind in ("real", "whole") and not self._is_literal
        self.copies = CopyFinder(
            [] if self._is_literal else rows.classes,
            list(map(rows.numbers, rows.shared_labels)) if has_numbers else [],
            rows.sites[rows.is_train],
        )

    def read(self, name: str) -> Column:
        spelling = self._first.spellings[name]
        is_named = self._withholds and identifiers.is_named_identifier(name, spelling)
        is_exempt = name in self._cleared or name in self._coded
        if not is_exempt and (is_named or identifiers.is_plain_identifier(name)):
            return Column(name, "withheld", "named like an identifier")
        numbers = np.empty(0) if name in self._listed else self._rows.numbers(name)
        is_number = ~np.isnan(numbers)
        has_limits = is_number.size and any(each.has_limits(name) for each in self._rows.tables)
        if is_number.size and is_number.all() and not has_limits:
            return self._numbers(name, numbers, 0)
        text = self._rows.text(name)
        gaps = is_missing(text, has_codes=True)
        if gaps.all() or (self._withholds and is_missing(text, among_numbers=True).all()):
            return Column(name, "empty", "empty")
        unfilled = gaps
        if is_number.size and not self._is_literal:
            unfilled = self._rows.of_each(lambda table: table.gaps_among_numbers(name))
            has_codes = self._rows.of_each(lambda table: table.has_code(name)).any()
            if has_codes and unfilled.all():
                return Column(name, "empty", "it holds only codes for gaps")
            if self._are_categories(text, numbers, unfilled):
                is_number, unfilled = is_number[:0], gaps
        if self._options.table.missing == "drop" and unfilled.mean() > 0.9:
            return Column(name, "empty", "so empty that missing=drop would leave few rows")
        is_text = 2 * is_number.sum() < (~unfilled).sum()
        if is_text and not (is_number.size and self._has_stray_commas(text[~is_number & ~gaps])):
            return self._categories(name, text, gaps)
        if self._is_literal and is_number.sum() == (~is_missing(text)).sum():
            unfilled = ~is_number
        column = self._numbers(name, numbers, int(unfilled.sum()))
        self._mixed += [name] if column.features and not (is_number | unfilled).all() else []
        return column

    def refuse_mixed(self, columns: Sequence[Column]) -> None:
        """Refuses columns that mix numbers and text, and names them all in one message."""
        mixed = [each.name for each in columns if each.features and each.name in self._mixed]
        for table in self._rows.tables if mixed else ():
            name = mixed[0]
            is_text = np.isnan(table.numbers_or_nan(name)) & ~table.gaps_among_numbers(name)
            remedy = f'if these are codes, set category-columns="{",".join(mixed)}"'
            remedy += ", and if they stand for gaps, name them in missing-values"
            if self._has_stray_commas(table.column(name)[is_text]):
                remedy = f"other numbers have decimal points, so {COMMA_REMEDY}"
            reject_cells(table, name, is_text, NO_NUMBER, remedy)

    def _holds_codes(self, name: str) -> bool:
        """Whether a column that is named like an identifier numbers a few kinds, which repeat."""
        options, first = self._options, self._first
        if options.conventions.withholds_codes or not identifiers.is_code_heading(name):
            return False
        is_shared = all(name in each.header for each in self._rows.tables)
        if not is_shared or name in names_among(first, options.subject_column):
            return False
        text = self._rows.text(name)
        filled = text[~is_missing(text, among_numbers=True)]
        distinct = set(filled.tolist())
        repeats = len(filled) >= _LEAST_ROWS_PER_CODE * len(distinct)
        is_likely = repeats or bool(self._wanted_categories(name))
        return is_likely and identifiers.are_few_codes(distinct)

    def _has_stray_commas(self, non_numbers: np.ndarray) -> bool:
        if self._is_literal or not len(non_numbers):
            return False
        return bool(cells_where(non_numbers, lambda cell: "," in cell and is_numeral(cell)).all())

    def _are_categories(
        self, text: np.ndarray, numbers: np.ndarray, gaps: NDArray[np.bool_]
    ) -> bool:
        """Whether cells that read as numbers are bands, codes or choices, as the others show."""
        is_limit = cells_where(text, limit_in)
        plain = np.unique(numbers[~is_limit & ~np.isnan(numbers)])
        others = set(text[np.isnan(numbers) & ~gaps].tolist())
        if not len(plain):
            # As in <30 and >30; but a site may have no result above one limit of detection.
            if len(set(text[is_limit].tolist())) == 1 and not others:
                return False
            return bool(is_limit.any() or gaps.all() or _are_lists(others, plain))
        is_count = len(plain) <= _MOST_STEPS and (plain % 1 == 0).all()
        if is_count and not others and np.isin(numbers[is_limit], plain).any():
            return True  # as in 0, 1, 2 and >2
        are_codes = len(others) > 1 and all(map(_CODE.fullmatch, others))
        return are_codes or _are_lists(others, plain)

    def _numbers(self, name: str, numbers: np.ndarray, gaps: int) -> Column:
        values = numbers[~np.isnan(numbers)]
        is_open = name not in self._kept and len(values) > 0
        spelling = self._first.spellings[name]
        if is_open and identifiers.are_serial_dates(name, spelling, values).mean() >= 0.9:
            self.dates.append(name)
            return Column(name, "withheld", "dates")
        has_codes = bool(gaps) and self._rows.of_each(lambda table: table.has_code(name)).any()
        splits = [] if has_codes else [[values]]
        for groups in () if gaps else self._rows.groupings:
            if len(groups) > 1 and sum(map(len, groups)) == len(values):
                splits.append([values[group] for group in groups if len(group) >= TELLING_ROWS])
        for parts in splits:
            counters = (identifiers.counts_rows(name, part, self._withholds) for part in parts)
            if 2 * sum(map(len, parts)) > len(values) and all(counters):
                return Column(name, "withheld", "it numbers the rows")
        if is_open and identifiers.numbers_people(name, values):
            return Column(name, "withheld", "named like an identifier")
        if identifiers.may_identify(name, values):
            self._notes.append(
                f'column "{name}" looks like an identifier, but is used as a feature; list it in '
                "drop-columns to leave it out"
            )
        features = (name, feature_name(name, MISSING)) if gaps else (name,)
        if has_codes:
            self._note_codes(name)
        self.copies.add_numbers(name, numbers)
        return Column(name, "numbers", features=features, gaps=gaps)

    def _note_codes(self, name: str) -> None:
        written = self._rows.of_each(lambda table: table.written_numbers(name))
        codes = np.unique(written[np.isnan(self._rows.numbers(name)) & ~np.isnan(written)])
        if len(codes):
            self._notes.append(
                f'in column "{name}", {listed([f"{code:.7g}" for code in codes])} is far outside '
                f"the other values and is read as a gap{_AS_WRITTEN}"
            )

    def _categories(self, name: str, text: np.ndarray, gaps: NDArray[np.bool_]) -> Column:
        spelt, codes = ranked(np.where(gaps, MISSING, text))
        spelling = category_of if name in self._listed else one_spelling
        distinct, merged = ranked(np.array(list(map(spelling, spelt.tolist())), dtype=TEXT))
        codes, usual = merged[codes], {}
        if name not in self._kept:
            counts = dict(zip(distinct.tolist(), np.bincount(codes).tolist(), strict=True))
            usual = usual_spellings(counts, self._wanted_categories(name))
            distinct, merged = ranked(np.array(list(usual.values()), dtype=TEXT))
            codes = merged[codes]
        values = [each for each in distinct.tolist() if each != MISSING]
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
        if self._withholds and name not in self._cleared and name not in self._coded:
            are_dates = identifiers.are_dates(values)
            if reason := "dates" if are_dates else identifiers.why_identifying(name, values):
                return Column(name, "withheld", reason, is_text=True)
        if is_varied:
            return Column(name, "unused", f"text with {count:,} different values", is_text=True)
        self._notes += spelling_notes(usual, f'in column "{name}"', _AS_WRITTEN)
        kept = distinct[self._is_common(codes) | (distinct == MISSING)].tolist()
        if not set(kept) - {MISSING}:
            return Column(name, "unused", "every category is rarer than min-category-rows")
        features = tuple(feature_name(name, value) for value in kept)
        role: Any = "cleared" if name in self._cleared else "categories"
        keys = ranked(respelt(distinct, spelling_key))[1]
        self.copies.add_categories(name, keys[codes], gaps)
        return Column(name, role, features=features, gaps=int(gaps.sum()), is_text=True)

    def _wanted_categories(self, name: str) -> list[str]:
        prefix = feature_name(name, "")
        return [f.removeprefix(prefix) for f in self._options.features if f.startswith(prefix)]

    def _is_common(self, codes: np.ndarray) -> NDArray[np.bool_]:
        """For each category, whether some site has enough rows of it."""
        count = int(codes.max()) + 1
        pairs = self._rows.sites[self._rows.is_train] * count + codes
        if not self._options.min_category_rows:
            return np.ones(count, bool)
        found, sizes = np.unique(pairs, return_counts=True)
        return np.isin(np.arange(count), found[sizes >= self._options.min_category_rows] % count)


def _are_lists(others: set[str], plain: np.ndarray) -> bool:
    """Choices come in rising order, which the digits of decimals such as 5,1 do not."""
    are_choices = 0 < len(others) <= _MOST_LISTS and ((plain % 1 == 0) & (plain < 100)).all()
    if not (are_choices and all(map(_LIST.fullmatch, others))):
        return False
    lists = [list(map(int, each.split(","))) for each in others]
    return all(each == sorted(set(each)) and each[0] > 0 for each in lists)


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
