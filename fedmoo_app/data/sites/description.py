"""The table of the data: each client's description of its columns, and how those are pooled.

A client gives no category or quantile that rests on fewer than `min-category-rows` rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.data.clients.partitions import Shard
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.sites.quantiles import USUAL_PARTS, Sketch, quantiles, sketch
from fedmoo_app.data.tables.features import table_columns
from fedmoo_app.records.results import ColumnSummary, DataSummary
from fedmoo_app.records.schema import Schema

# Of a wider table, only the first columns are described. The same holds for the targets.
MOST_DESCRIBED = 500
_QUARTILES = (0.25, 0.5, 0.75)
# Deflated, at most: the fields' names, a column, a count and a knot.
_BASE_BYTES, _COLUMN_BYTES, _COUNT_BYTES, _KNOT_BYTES = 150, 10, 4, 5


@dataclass(frozen=True)
class ColumnCounts:
    """A column has `numbers` or `categories`. A category that is too rare to name counts 0."""

    gaps: int
    numbers: Sketch | None
    categories: list[int]


@dataclass(frozen=True)
class Description:
    """The inputs' columns and then the targets'. None stands for one that the client withholds."""

    rows: int
    columns: list[ColumnCounts | None]


class Describer:
    """For the clients of one schema. A column of numbers has None in place of its categories."""

    def __init__(self, schema: Schema, label: str = "label") -> None:
        self._inputs = table_columns(schema)[:MOST_DESCRIBED]
        self._headings: list[tuple[str, Sequence[str] | None]] = [
            (each.name, list(each.categories) if each.number is None else None)
            for each in self._inputs
        ]
        self._headings += _target_headings(schema, label)[:MOST_DESCRIBED]

    @property
    def most_bytes(self) -> int:
        """Of one client's description."""
        sizes = (
            USUAL_PARTS * _KNOT_BYTES if names is None else len(names) * _COUNT_BYTES
            for _, names in self._headings
        )
        return _BASE_BYTES + sum(_COLUMN_BYTES + each for each in sizes)

    def describe(self, dataset: Dataset, shard: Shard, least_rows: int) -> Description:
        """Of all of a client's rows that the run can use: for training, validation or testing."""
        parts = ("train", np.concatenate([shard.train, shard.validation])), ("test", shard.test)
        y = np.concatenate([dataset.split(split)[1][rows] for split, rows in parts])
        columns: list[ColumnCounts | None] = [None] * len(self._inputs)
        if self._inputs and not dataset.is_lazy:
            x = np.concatenate([dataset.raw(split, rows)[0] for split, rows in parts])
            withheld = {each.name for each in dataset.columns if each.role == "withheld"}
            columns = list(self._of_inputs(x, withheld, least_rows))
        columns += self._of_targets(y, dataset.schema, least_rows)
        return Description(len(y), columns)

    def is_sound(self, description: Description) -> bool:
        rows = description.rows
        if not (0 <= rows < 2**40 and len(description.columns) == len(self._headings)):
            return False
        for (_, names), own in zip(self._headings, description.columns, strict=True):
            if own is None:
                continue
            counts = [own.gaps, *own.categories, own.numbers.count if own.numbers else 0]
            fits = len(own.categories) == len(names or ()) and (names is None) == bool(own.numbers)
            if not (fits and min(counts) >= 0 and sum(counts) <= rows):
                return False
            if own.numbers and not own.numbers.is_sound:
                return False
        return True

    def summary(self, descriptions: Sequence[Description]) -> DataSummary:
        """Of one client, or of several together."""
        columns = {}
        for place, (name, names) in enumerate(self._headings):
            if told := [(d.rows, own) for d in descriptions if (own := d.columns[place])]:
                columns[name] = _pooled(sum(rows for rows, _ in told), [c for _, c in told], names)
        return DataSummary(rows=sum(each.rows for each in descriptions), columns=columns)

    def _of_inputs(
        self, x: np.ndarray, withheld: set[str], least: int
    ) -> Iterator[ColumnCounts | None]:
        counts = np.count_nonzero(x, axis=0).tolist()
        for column in self._inputs:
            if column.name in withheld:
                yield None
            elif column.number is not None:
                yield _of_numbers(x[:, column.number], least)
            else:
                own = [counts[position] for position in column.categories.values()]
                gaps = 0 if column.gap is None else counts[column.gap]
                yield _of_categories(own, gaps, len(x), least)

    def _of_targets(
        self, y: np.ndarray, schema: Schema, least: int
    ) -> Iterator[ColumnCounts | None]:
        for number in range(len(self._headings) - len(self._inputs)):
            if schema.class_names:
                counts = np.bincount(y, minlength=len(schema.class_names)).tolist()
                yield _of_categories(counts, 0, len(y), least)
            elif not y.size:
                yield None
            elif schema.target_kind == "flag":
                own = y.reshape(len(y), -1)[:, number]
                counts = [int((own == flag).sum()) for flag in (0, 1)]
                yield _of_categories(counts, len(y) - sum(counts), len(y), least)
            else:
                yield _of_numbers(y.reshape(len(y), -1)[:, number].astype(float), least)


def _target_headings(schema: Schema, label: str) -> list[tuple[str, Sequence[str] | None]]:
    if schema.class_names:
        return [(label, schema.class_names)]
    if schema.has_marks or schema.padded_target_shape or len(schema.target_shape) > 1:
        return []
    size = schema.target_size
    names = schema.target_names or [f"target-{n}" if size > 1 else label for n in range(size)]
    return [(name, ("0", "1") if schema.target_kind == "flag" else None) for name in names]


def _of_numbers(values: NDArray[np.floating], least: int) -> ColumnCounts:
    numbers = sketch(values, least)
    if numbers.count < min(least, len(values)):
        # As on its card, a site does not tell that it has a few values among the gaps.
        numbers = Sketch(0, [])
    return ColumnCounts(len(values) - numbers.count, numbers, [])


def _of_categories(counts: list[int], gaps: int, rows: int, least: int) -> ColumnCounts:
    gaps = rows if gaps and rows - gaps < least else gaps
    return ColumnCounts(gaps, None, [count * (count >= least) for count in counts])


def _pooled(rows: int, told: Sequence[ColumnCounts], names: Sequence[str] | None) -> ColumnSummary:
    gaps = sum(each.gaps for each in told)
    if names is None:
        sketches = [each.numbers for each in told if each.numbers]
        described = sum(each.count for each in sketches if each.knots)
        return ColumnSummary(
            values=rows - gaps,
            gaps=gaps,
            quartiles=quantiles(sketches, _QUARTILES) or None,
            other=rows - gaps - described,
        )
    counts = list(map(sum, zip(*(each.categories for each in told), strict=True)))
    return ColumnSummary(
        values=rows - gaps,
        gaps=gaps,
        categories={name: count for name, count in zip(names, counts, strict=True) if count},
        other=rows - gaps - sum(counts),
    )
