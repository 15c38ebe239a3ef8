"""Turns a table's columns into features: numbers as they are, categories one-hot."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Table
from fedmoo_app.data.dataset import rows_by
from fedmoo_app.data.inputs import UNIT_RATIO
from fedmoo_app.data.readers.tables import (
    case_note,
    complete_text,
    is_missing,
    one_spelling,
    reject_cells,
)

_IDENTIFIER = re.compile(r"(.*_)?(id|uuid|guid)|id_.*|index|index_level_\d+|unnamed(_1|:_0)")
_NUMBERING = re.compile(r"(.*(nr|nummer|number|_id)|(.*_)?(no|num|mrn))\.?")
# Fewer rows than this can all differ by chance.
_TELLING_ROWS = 20


def choose_features(
    tables: Sequence[Table],
    non_features: Collection[str],
    labels: np.ndarray | None,
    sites: NDArray[np.int64],
    is_train: NDArray[np.bool_],
    notes: list[str],
) -> tuple[str, ...]:
    """Feature names, one-hot ones as "column=value". The training rows alone decide them.

    `labels` are the rows' classes, if they have any.
    """
    _check_same_columns(tables, non_features)
    classes = np.empty(0) if labels is None else np.unique(labels[is_train], return_inverse=True)[1]
    files = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    # A row counter may start again in each file and at each site.
    groupings = [rows_by(key[is_train]) for key in (files, sites, files * len(sites) + sites)]
    if labels is not None and len(labels) >= _TELLING_ROWS:
        names, counts = np.unique(labels, return_counts=True)
        if single := names[counts == 1].astype(str).tolist():
            notes.append(f"classes of a single row: {listed(single)}")
    features: list[str] = []
    left_out, prose = [], []
    for column in tables[0].header:
        if column in non_features:
            continue
        values = _training_values(tables, column, is_train)
        if reason := _reason_to_leave_out(column, values, groupings):
            left_out.append(f'"{column}" ({reason})')
            prose += [column] if _is_prose(values) else []
            continue
        distinct, codes = np.unique(values, return_inverse=True)
        if values.dtype.kind == "f":
            features.append(column)
            if _may_identify(column, distinct, len(values)):
                notes.append(
                    f'column "{column}" looks like an identifier, but is used as a feature; '
                    'end its name with "_id" to leave it out'
                )
        else:
            features += [f"{_prefix(column)}={value}" for value in distinct]
            notes += case_note(column, distinct.tolist())
        if _mirrors(codes, classes):
            notes.append(f'column "{column}" repeats the label; remove it unless that is meant')
    hint = f'. To learn from its text, set text-column="{prose[0]}"' if prose else ""
    if not features:
        rest = f": left out were {', '.join(left_out)}" if left_out else " beside the label"
        raise FedmooError(f"{tables[0].path} has no column to learn from{rest}{hint}")
    if left_out:
        notes.append(f"columns left out: {', '.join(left_out)}{hint}")
    return tuple(features)


def encode(tables: Sequence[Table], features: Sequence[str], notes: list[str]) -> np.ndarray:
    """N x F float32. A category that is not among the features sets none of its column's."""
    ends = list(itertools.accumulate(map(len, tables)))
    limits.check_decoded_size(tables[0].path, 4 * ends[-1] * len(features))
    x = np.zeros((ends[-1], len(features)), np.float32)
    unseen: Counter[str] = Counter()
    blocks = np.split(x, ends[:-1])
    for table, block in zip(tables, blocks, strict=True):
        columns = _positions(table, features)
        for column, positions in columns.items():
            if None in positions:
                block[:, positions[None]] = _complete_numbers(table, column, columns)
                continue
            values = one_spelling(_complete_text(table, column, columns)).tolist()
            hot = np.array([positions.get(value, -1) for value in values])
            block[np.flatnonzero(hot >= 0), hot[hot >= 0]] = 1
            unseen[column] += int((hot < 0).sum())
    for column, positions in columns.items():
        if None in positions and len(tables) > 1:
            notes += _unit_notes(tables, [block[:, positions[None]] for block in blocks], column)
    for column, count in (+unseen).items():
        notes.append(
            f'in {count:,} of {len(x):,} rows, column "{column}" has a category that training '
            "never saw; it counts as none of the known ones"
        )
    return x


def _prefix(column: str) -> str:
    """Keeps "=" out of a column's part of a feature name."""
    return column.replace("=", "_")


def _positions(table: Table, features: Sequence[str]) -> dict[str, dict[str | None, int]]:
    """Each column's features by category; a numeric column has the one category None."""
    header, by_prefix = set(table.header), {_prefix(name): name for name in table.header}
    positions: dict[str, dict[str | None, int]] = {}
    absent = {}
    for position, feature in enumerate(features):
        prefix, equals, category = feature.partition("=")
        if feature in header:
            positions[feature] = {None: position}
        elif equals and prefix in by_prefix:
            positions.setdefault(by_prefix[prefix], {})[category] = position
        else:
            absent[prefix] = True
    if absent:
        raise FedmooError(
            f"{table.path} lacks columns that the model needs: {listed(absent)}; "
            f"it has {listed(table.header)}"
        )
    return positions


def _check_same_columns(tables: Sequence[Table], non_features: Collection[str]) -> None:
    for table in tables[1:]:
        for one, other in ((tables[0], table), (table, tables[0])):
            extra = set(one.header) - set(other.header) - set(non_features)
            if extra := {name for name in extra if not _IDENTIFIER.fullmatch(name)}:
                raise FedmooError(
                    f"{other.path} lacks columns of {one.path}: {listed(sorted(extra))}"
                )


def _training_values(
    tables: Sequence[Table], column: str, is_train: NDArray[np.bool_]
) -> np.ndarray:
    """Numbers if at least half of the values are; else text. Missing values are skipped."""
    if _IDENTIFIER.fullmatch(column):
        return np.empty(0)
    numbers = np.concatenate([table.numbers_or_nan(column) for table in tables])[is_train]
    is_number = ~np.isnan(numbers)
    if is_number.all():
        return np.asarray(numbers)
    text = np.concatenate([table.column(column) for table in tables])[is_train]
    text = text[~is_missing(text)]
    return (
        np.asarray(numbers[is_number]) if 2 * is_number.sum() >= len(text) else one_spelling(text)
    )


def _reason_to_leave_out(
    column: str, values: np.ndarray, groupings: Sequence[list[np.ndarray]]
) -> str:
    if _IDENTIFIER.fullmatch(column):
        return "named like an identifier"
    rows = len(values)
    if rows == 0:
        return "empty"
    if values.dtype.kind != "f":
        distinct = len(np.unique(values))
        is_sparse = rows >= _TELLING_ROWS and distinct > rows / 2
        too_many = is_sparse or distinct > limits.CATEGORIES
        return f"text with {distinct:,} different values" if too_many else ""
    splits = [[values]]
    for groups in groupings:
        if len(groups) > 1 and sum(map(len, groups)) == rows:
            splits.append([values[group] for group in groups if len(group) >= _TELLING_ROWS])
    for parts in splits:
        if 2 * sum(map(len, parts)) > rows and all(_is_counter(column, part) for part in parts):
            return "it numbers the rows"
    return ""


def _is_counter(column: str, values: np.ndarray) -> bool:
    rows = len(values)
    if rows < _TELLING_ROWS or len(np.unique(values)) < rows or (values != np.floor(values)).any():
        return False
    return bool(np.ptp(values) < 2 * rows) or column.endswith(("id", "_no", "number"))


def _may_identify(column: str, distinct: np.ndarray, rows: int) -> bool:
    """Too doubtful to leave out: incomes differ in every row too."""
    if len(distinct) < _TELLING_ROWS or (distinct != np.floor(distinct)).any():
        return False
    return len(distinct) == rows or bool(_NUMBERING.fullmatch(column))


def _mirrors(codes: np.ndarray, classes: np.ndarray) -> bool:
    if len(codes) != len(classes) or len(codes) < _TELLING_ROWS or codes.max() != classes.max():
        return False
    count = classes.max() + 1
    return bool(len(np.unique(codes * count + classes)) == count > 1)


def _is_prose(values: np.ndarray) -> bool:
    """Longer than a person's name, in words or, for scripts without spaces, in bytes."""
    texts = values[:1000].tolist() if values.dtype.kind != "f" else []
    words = sum(max(len(text.split()), (len(text.encode()) - len(text)) / 6) for text in texts)
    return bool(texts) and words >= 3 * len(texts)


def _complete_text(table: Table, column: str, used: Collection[str]) -> np.ndarray:
    """Names every column with gaps, so that one pass through the file mends them all."""
    try:
        return complete_text(table, column)
    except FedmooError as error:
        others = [name for name in used if name != column and is_missing(table.column(name)).any()]
        if not others:
            raise
        raise FedmooError(f"{error}. Values are also missing in {listed(others)}") from error


def _complete_numbers(table: Table, column: str, used: Collection[str]) -> NDArray[np.float64]:
    numbers = table.numbers_or_nan(column)
    if np.isnan(numbers).any():
        _complete_text(table, column, used)
        reject_cells(table, column, np.isnan(numbers), "is no number, in a column of numbers")
    too_large = np.abs(numbers) > np.finfo(np.float32).max
    reject_cells(table, column, too_large, "is too large for float32")
    if _ends_in_its_total(numbers):
        is_last = np.arange(len(numbers)) == len(numbers) - 1
        reject_cells(table, column, is_last, "is the sum of the cells above; remove the totals row")
    return numbers


def _ends_in_its_total(numbers: NDArray[np.float64]) -> bool:
    """Only where it dwarfs every other value, since small counts add up by chance."""
    above, last = numbers[:-1], numbers[-1]
    dwarfs = abs(last) > 5 * np.abs(above).max(initial=0)
    return bool(dwarfs and np.isclose(last, above.sum(), rtol=1e-3, atol=0))


def _unit_notes(tables: Sequence[Table], blocks: list[np.ndarray], column: str) -> list[str]:
    """`blocks` has each table's values. Only a note, since sites can really differ that much."""
    sizes = [
        (size, str(table.path))
        for table, values in zip(tables, blocks, strict=True)
        if len(values) >= _TELLING_ROWS and (size := float(np.median(np.abs(values))))
    ]
    if not sizes or max(sizes)[0] <= UNIT_RATIO * min(sizes)[0]:
        return []
    places = " but ".join(f"{size:.3g} in {path}" for size, path in (min(sizes), max(sizes)))
    return [f'column "{column}" is around {places}; check that both use one unit']
