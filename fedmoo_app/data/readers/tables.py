"""The columns of a table that the user names: labels, sites, text, and those to leave out."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Inputs, Piece, Table
from fedmoo_app.data.groups import group_keys, refused
from fedmoo_app.data.options import CLASSIFYING, ReadOptions
from fedmoo_app.data.readers.cells import (
    MISSING,
    columns_with_gaps,
    is_missing,
    listed_names,
    normalise_name,
)
from fedmoo_app.data.readers.header import Sought
from fedmoo_app.data.tables.typed_table import TypedTable
from fedmoo_app.records.schema import MARKED_KINDS

_USUAL_LABELS = ("label", "labels", "fine_label")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
# By the kind of target: where a task finds its text and its targets if no key names them.
_USUAL_TEXTS = {
    "token": (*CHAT_COLUMNS, "prompt", "instruction", "question", "input", "text"),
    "tag": ("tokens", "words", "text"),
}
_USUAL_TARGETS = {
    "token": ("answer", "completion", "response", "output", "label"),
    "tag": ("tags", "ner_tags", "labels", "label"),
}
_PROBED_ROWS = 1000
_PROBED_CELLS = 5_000_000
_LIKELY_CLASSES = 50


@dataclass(frozen=True)
class Columns:
    """The names of the columns that are not features, as the user typed them."""

    label: str = "label"
    site: str = ""
    options: ReadOptions = CLASSIFYING

    @property
    def label_names(self) -> tuple[str, ...]:
        """The names under which a header may have the label."""
        name = normalise_name(self.label)
        usual = _USUAL_TARGETS.get(self.options.target_kind, _USUAL_LABELS)
        return usual if name == "label" else (name, *listed_names(self.label))

    @property
    def text_names(self) -> tuple[str, ...]:
        """Likewise for the text."""
        if text := self.options.text_column:
            return tuple(dict.fromkeys([normalise_name(text), *listed_names(text)]))
        return _USUAL_TEXTS.get(self.options.target_kind, ())

    @property
    def sought(self) -> Sought:
        options = self.options
        has_marks = options.target_kind in MARKED_KINDS
        takes_lines = options.target_kind == "token" and options.text_column in ("", "text")
        return Sought(
            expected=self.label_names + self.text_names * has_marks,
            keys=options.table,
            optional=self.label_names,
            has_prose=bool(self.text_names),
            takes_lists=has_marks,
            line_column="text" * takes_lines,
            is_private=options.is_private,
            plain_layout=options.conventions.plain_layout,
            has_classes=options.target_kind == "class",
            sparse=columns_with_gaps(options.features),
        )

    def label_in(self, table: Table) -> str | None:
        return next((name for name in self.label_names if name in table.header), None)

    def labels_in(self, table: Table) -> tuple[str, ...]:
        first = self.label_in(table)
        if first and (first == normalise_name(self.label) or "," not in self.label):
            return (first,)
        names = named_in(table, self.label, "label-column to the one that holds the class")
        if len(names) > 1 and self.options.target_kind == "class":
            raise FedmooError(
                f'label-column="{self.label}" names {len(names)} columns, but a sample has one '
                "class. Set task=multilabel or task=regression"
            )
        return names

    def texts_in(self, table: Table) -> tuple[str, ...]:
        names, unknown = _matched(table, self.options.text_column)
        if unknown:
            raise FedmooError(
                f'{table.path} has no text-column "{unknown[0]}"; it has {listed(table.header)}'
            )
        if names or not self.text_names:
            return names
        own = {*table.header} - names_among(table, self.options.drop_columns)
        if not (usual := [name for name in self.text_names if name in own]):
            raise FedmooError(
                f"{table.path} has {listed(table.header)}; set text-column to the one with the text"
            )
        # Alpaca's records have both.
        is_alpaca = usual[0] == "instruction" and "input" in usual
        return ("instruction", "input") if is_alpaca else (usual[0],)

    def non_features(self, table: Table) -> frozenset[str]:
        dropped = names_among(table, self.options.drop_columns)
        return frozenset({*self.labels_in(table), normalise_name(self.site), *dropped})

    def typed(self, table: Table) -> TypedTable:
        options = self.options
        return TypedTable(table, options.table.missing_values, options.conventions.literal_values)

    def piece(self, table: Table, inputs: Inputs, labels: np.ndarray, is_test: bool) -> Piece:
        for column in self.options.group_columns:
            if column not in table.header:
                raise refused(column, f"is not in the {'test' if is_test else 'training'} data")
        typed = self.typed(table)
        groups = group_keys(list(map(typed.column, self.options.group_columns)), self.options)
        piece = Piece(
            inputs, labels, is_test, groups=groups, positions=table.positions, table=table
        )
        if not self.site:
            return piece
        site = normalise_name(self.site)
        if site not in table.header:
            raise FedmooError(f'{table.path} has no site column "{self.site}"; {_choices(table)}')
        names = typed.column(site)
        gaps = is_missing(names, has_codes=True)
        if self.options.table.missing == "refuse":
            reject_gaps(table, site, gaps)
        return replace(piece, sites=np.where(gaps, MISSING, names))


def named_in(table: Table, text: str, remedy: str) -> tuple[str, ...]:
    names, unknown = _matched(table, text)
    if unknown or not names:
        absent = unknown[0] if unknown else ""
        raise FedmooError(f'{table.path} has no column "{absent}"; {_choices(table)}. Set {remedy}')
    return names


class AbsentColumnsError(FedmooError):
    def __init__(self, message: str, names: Collection[str] = ()) -> None:
        super().__init__(message)
        self.names = names


def check_dropped(tables: Sequence[Table], names: str, key: str = "drop-columns") -> None:
    """Each name must be a column of one of them."""
    unknown = [_matched(table, names)[1] for table in tables]
    if absent := set(unknown[0]).intersection(*unknown):
        try:
            named_in(tables[0], min(absent), f"{key} to some of them")
        except FedmooError as error:
            raise AbsentColumnsError(str(error), absent) from None


def names_among(table: Table, text: str) -> set[str]:
    return set(_matched(table, text)[0])


def kept_columns(table: Table, options: ReadOptions) -> set[str]:
    """The columns that are read as written, and that no check may leave out or refuse."""
    is_literal = options.conventions.literal_values
    return set(table.header) if is_literal else names_among(table, options.keep_columns)


def _matched(table: Table, text: str) -> tuple[tuple[str, ...], list[str]]:
    """Names between commas, and those that the table lacks.

    A name may itself hold a comma, so the longest match goes first.
    """
    words, header = text.split(","), set(table.header)
    most = 1 + max(name.count(",") for name in header)
    names, unknown, start = [], [], 0
    while start < len(words):
        ends = range(min(len(words), start + most), start, -1)
        joined = ((end, normalise_name(",".join(words[start:end]))) for end in ends)
        end, name = next((pair for pair in joined if pair[1] in header), (start + 1, ""))
        names.append(name)
        unknown.append("" if name else words[start].strip())
        start = end
    return tuple(dict.fromkeys(filter(None, names))), list(filter(None, unknown))


def reject_gaps(table: Table, column: str, gaps: NDArray[np.bool_]) -> None:
    reject_cells(table, column, gaps, "is a missing value, and missing=refuse is set")


def reject_cells(
    table: Table, column: str, bad: NDArray[np.bool_], problem: str, remedy: str = ""
) -> None:
    rows = np.flatnonzero(bad)
    if len(rows):
        text = table.column(column)[rows[0]]
        value = f'"{text[:40]}"' if text else "the empty cell"
        others = f" (the column has {len(rows):,} such cells)" if len(rows) > 1 else ""
        raise FedmooError(
            f'{value} in column "{column}", {table.place(rows[0])}, {problem}{others}'
            + (f"; {remedy}" if remedy else "")
        )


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
