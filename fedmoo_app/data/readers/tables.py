"""What CSV and parquet tables have in common: a label column, a site column, missing values."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.notes import case_clash
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Inputs, Piece, Table
from fedmoo_app.data.labels import NO_CLASS
from fedmoo_app.data.options import CLASSIFYING, ReadOptions
from fedmoo_app.data.readers.cells import TEXT, normalise_name
from fedmoo_app.data.readers.numerals import parse_numeral
from fedmoo_app.records.schema import TargetKind

_MISSING = (
    *("", "?", "na", "n/a", "<na>", "nan", "null"),
    *("#n/a", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!", "#error!"),
)
# Gaps among numbers, but "-" is also the category beside "+".
_DASHES_AND_DOTS = ("-", "--", "\u2013", "\u2014", ".", "..", "...")
_USUAL_LABELS = ("label", "labels", "fine_label")
_TRUTH_VALUES = {"true": 1, "yes": 1, "false": 0, "no": 0}
_PROBED_ROWS = 1000
_PROBED_CELLS = 5_000_000
_LIKELY_CLASSES = 50


@dataclass(frozen=True)
class Columns:
    """The names of the columns that are no features, as the user typed them."""

    label: str = "label"
    site: str = ""
    options: ReadOptions = CLASSIFYING

    @property
    def label_names(self) -> tuple[str, ...]:
        """Any that a header may have."""
        name = normalise_name(self.label)
        return _USUAL_LABELS if name == "label" else (name, *_listed_names(self.label))

    def label_in(self, table: Table) -> str | None:
        return next((name for name in self.label_names if name in table.header), None)

    def labels_in(self, table: Table) -> tuple[str, ...]:
        first = self.label_in(table)
        if first and (first == normalise_name(self.label) or "," not in self.label):
            return (first,)
        names = _named_in(table, self.label, "label-column to the one that holds the class")
        if len(names) > 1 and self.options.target_kind == "class":
            raise FedmooError(
                f'label-column="{self.label}" names {len(names)} columns, but a sample has one '
                "class. Set task=multilabel or task=regression"
            )
        return names

    def text_in(self, table: Table) -> str:
        name = normalise_name(self.options.text_column)
        if name and name not in table.header:
            raise FedmooError(
                f'{table.path} has no text-column "{self.options.text_column}"; '
                f"it has {listed(table.header)}"
            )
        if name in self.labels_in(table):
            raise FedmooError(f'"{name}" cannot be both text-column and label-column')
        return name

    def non_features(self, table: Table) -> frozenset[str]:
        dropped = self.options.drop_columns
        names = _named_in(table, dropped, "drop-columns to some of them") if dropped.strip() else ()
        return frozenset({*self.labels_in(table), normalise_name(self.site), *names})

    def piece(self, table: Table, inputs: Inputs, labels: np.ndarray, is_test: bool) -> Piece:
        if not self.site:
            return Piece(inputs, labels, is_test)
        site = normalise_name(self.site)
        if site not in table.header:
            raise FedmooError(f'{table.path} has no site column "{self.site}"; {_choices(table)}')
        return Piece(inputs, labels, is_test, _fixed_width(complete_text(table, site)))


def _listed_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(normalise_name, text.split(",")))))


def _named_in(table: Table, text: str, remedy: str) -> tuple[str, ...]:
    """Names between commas. A name may itself hold a comma, so the longest match goes first."""
    words, header = text.split(","), set(table.header)
    names: list[str] = []
    while words:
        joined = (normalise_name(",".join(words[:end])) for end in range(1, len(words) + 1))
        found = [(end, name) for end, name in enumerate(joined, 1) if name in header]
        if not found and (words[0].strip() or (len(words) == 1 and not names)):
            raise FedmooError(
                f'{table.path} has no column "{words[0].strip()}"; {_choices(table)}. Set {remedy}'
            )
        end, name = found[-1] if found else (1, "")
        words, names = words[end:], [*names, name]
    return tuple(dict.fromkeys(filter(None, names)))


def table_targets(table: Table, columns: Sequence[str], kind: TargetKind) -> np.ndarray:
    """N numbers from one column, or N x K from several."""
    targets = []
    for column in columns:
        text, numbers = np.strings.lower(complete_text(table, column)), table.numbers_or_nan(column)
        for word, value in _TRUTH_VALUES.items():
            numbers = np.where(text == word, value, numbers)
        problem = "is no number, as the task needs; names are for task=classification"
        reject_cells(table, column, np.isnan(numbers), problem)
        if kind == "flag":
            reject_cells(table, column, (numbers != 0) & (numbers != 1), "is not 0 or 1")
        if kind == "whole":
            reject_cells(table, column, numbers != np.floor(numbers), "is not a whole number")
        targets.append(numbers)
    return targets[0] if len(targets) == 1 else np.column_stack(targets)


def table_labels(table: Table, column: str) -> np.ndarray:
    """Whole numbers if all labels are, so that 1 and 1.0 are one class; else text."""
    text, numbers = complete_text(table, column), table.numbers_or_nan(column)
    if np.isnan(numbers).any() or np.abs(numbers).max() >= 2**53:
        return _fixed_width(one_spelling(text))
    problem = f"is not a whole number or a name; {NO_CLASS}"
    reject_cells(table, column, numbers != np.floor(numbers), problem)
    is_padded = np.strings.isdigit(text) & np.strings.startswith(text, "0") & (text != "0")
    return _fixed_width(text) if is_padded.any() else numbers.astype(np.int64)


def one_spelling(text: np.ndarray) -> np.ndarray:
    """Spreadsheets, pandas and parquet each spell truth values in their own case."""
    lower = np.strings.lower(text)
    return np.where((lower == "true") | (lower == "false"), lower, text)


def is_missing(text: np.ndarray) -> NDArray[np.bool_]:
    missing = np.isin(np.strings.lower(text), np.array(_MISSING, dtype=TEXT))
    marks = np.isin(text, np.array(_DASHES_AND_DOTS, dtype=TEXT))
    if marks.any():
        others = text[~missing & ~marks][:_PROBED_ROWS].tolist()
        numbers = sum(not np.isnan(parse_numeral(cell)[:2]).all() for cell in others)
        if 2 * numbers > len(others):
            missing |= marks
    return missing


def complete_text(table: Table, column: str) -> np.ndarray:
    text = table.column(column)
    reject_cells(
        table, column, is_missing(text), "is a missing value; fill it in or remove the row"
    )
    return text


def reject_cells(table: Table, column: str, bad: NDArray[np.bool_], problem: str) -> None:
    rows = np.flatnonzero(bad)
    if len(rows):
        text = table.column(column)[rows[0]]
        value = f'"{text[:40]}"' if text else "the empty cell"
        others = f" (the column has {len(rows):,} such cells)" if len(rows) > 1 else ""
        raise FedmooError(
            f'{value} in column "{column}", {table.place(rows[0])}, {problem}{others}'
        )


def case_note(column: str, values: Sequence[str]) -> list[str]:
    return case_clash(values, f'in column "{column}"')


def _choices(table: Table) -> str:
    """A wide table's list is cut short, so the columns that could name groups are singled out."""
    choices = f"it has {listed(table.header)}"
    if len(table) * len(table.header) > _PROBED_CELLS:
        return f"{choices}, the last being {table.header[-1][:40]}"
    few = []
    for name in reversed(table.header):
        with suppress(FedmooError):  # a column of images or lists
            values = table.column(name)[:_PROBED_ROWS].tolist()
            if 1 < len(set(values)) <= min(_LIKELY_CLASSES, len(values) / 2):
                few.append(name)
    return f"{choices}. Those with few different values are {listed(few)}" if few else choices


def _fixed_width(text: np.ndarray) -> np.ndarray:
    return np.array(text.tolist(), dtype=str)
