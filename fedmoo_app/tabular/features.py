"""What trees and linear models read from a table's schema."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.data.tables.features import column_of, named_columns
from fedmoo_app.records.schema import Schema

Integers = NDArray[np.int64]
Doubles = NDArray[np.floating[Any]]


class Features:
    """A feature is a number, or else an indicator of a category or of a gap among numbers."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.count = schema, schema.input_shape[0]
        self.names = schema.feature_names or tuple(f"x{n}" for n in range(self.count))
        self.mean, self.std = (
            np.array(each, np.float32).astype(np.float64) for each in (schema.mean, schema.std)
        )
        # By feature: the indicator of its gaps, or -1.
        self.gap_flags: Integers = np.full(self.count, -1)
        self.is_indicator: NDArray[np.bool_] = np.zeros(self.count, bool)
        for column in named_columns(schema):
            self.is_indicator[[n for n in column.positions if n != column.number]] = True
            if column.number is not None and column.gap is not None:
                self.gap_flags[column.number] = column.gap
        self.numbers: Integers = np.flatnonzero(~self.is_indicator)
        self.is_regression = not schema.class_names
        classes = len(schema.class_names)
        # Two classes share one output, the second's log-odds.
        self.outputs = 1 if classes == 2 else classes or schema.target_size

    @cached_property
    def columns(self) -> dict[str, list[int]]:
        """Each column's indicators."""
        found: dict[str, list[int]] = {}
        for place in np.flatnonzero(self.is_indicator).tolist():
            found.setdefault(column_of(self.names[place]), []).append(place)
        return found

    @cached_property
    def draw_weights(self) -> Integers:
        """How often a split tries each feature at first. A column's categories share the weight
        of at most two numbers, so that a column of many rare ones does not crowd out the rest.
        """
        weights = np.ones(self.count)
        for places in self.columns.values():
            spread = np.sqrt(self.mean[places] * (1 - self.mean[places]))
            weights[places] = spread / max(1.0, math.fsum(spread) / 2)
        return np.ceil(1024 * weights).astype(np.int64)

    @cached_property
    def halfway(self) -> NDArray[np.float32]:
        """The standardised value between an indicator's 0 and its 1."""
        return ((0.5 - self.mean) / self.std).astype(np.float32)

    @cached_property
    def target_scaling(self) -> tuple[Doubles, Doubles]:
        """Of a regression: target = shift + scale * output."""
        std = np.array(self.schema.target_std)
        return np.array(self.schema.target_mean), np.where(std > 0, std, 1)

    def standardised_targets(self, targets: NDArray[Any]) -> Doubles:
        """Outputs x rows."""
        shift, scale = self.target_scaling
        return np.asarray((targets.reshape(len(targets), self.outputs) - shift) / scale).T

    def as_task_outputs(self, margins: Doubles) -> NDArray[np.float32]:
        """From outputs x rows to what a model returns: rows x targets, or rows x classes."""
        if self.outputs == 1 and not self.is_regression:
            margins = np.concatenate([np.zeros_like(margins), margins])
        return np.ascontiguousarray(margins.T, np.float32)
