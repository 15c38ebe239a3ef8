"""Targets other than classes: arrays of real numbers, of whole numbers, or of 0 and 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.inputs import as_array, finite_floats, moments
from fedmoo_app.records.schema import TargetKind

_STRATA = 10


def target_array(
    role: str, values: ArrayLike, kind: TargetKind, is_masked: bool = False
) -> np.ndarray:
    """int64 for whole numbers, else float32. If it `is_masked`, NaN is a flag that is unknown."""
    y = as_array(role, values)
    if y.dtype.kind == "O":
        y = np.array(y.tolist())
    if y.dtype.kind not in "buif":
        raise FedmooError(
            f'{role} hold "{y.flat[0]}", but the task needs numbers; names are for '
            "task=classification"
        )
    if kind == "flag":
        is_bad = (y != 0) & (y != 1) & ~(np.isnan(y) & is_masked)
        _reject(role, y, is_bad, "is not 0 or 1, as each label of this task must be")
        return np.ascontiguousarray(y, np.float32)
    if kind != "whole":
        return finite_floats(role, y)
    if y.dtype.kind == "f":
        _reject(role, y, ~((y == np.floor(y)) & (abs(y) < 2.0**53)), "is not a whole number")
    return np.ascontiguousarray(y, np.int64)


def described(train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
    """Their fields of a `Schema`. The scaling is the training targets' alone."""
    mean, std = moments(train if train.ndim == 2 else train.reshape(len(train), -1, 1))
    highest = max(train.max(), test.max(initial=0)) if train.dtype.kind == "i" else 0
    return {
        "target_shape": train.shape[1:],
        "target_levels": max(0, int(highest)) + 1 if train.dtype.kind == "i" else 0,
        "target_mean": mean.tolist(),
        "target_std": std.tolist(),
    }


def precision_notes(y: np.ndarray) -> list[str]:
    if y.dtype != np.float32 or not y.size or y.ndim > 2:
        return []
    mean, std = moments(y.reshape(len(y), -1))
    if not ((std > 0) & (np.spacing(abs(mean).astype(np.float32)) > std / 100)).any():
        return []
    return ["the targets vary too little for float32 at their size; subtract a constant from them"]


def check_same_order(one: Sequence[str], other: Sequence[str], whose: str) -> None:
    """Targets are matched by position, and may be renamed, but two may not swap names."""
    if any(name in one and one.index(name) != place for place, name in enumerate(other)):
        raise FedmooError(
            f"{whose} has the targets {listed(other)}, but they must be in the order {listed(one)}"
        )


def strata(train: np.ndarray, test: np.ndarray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The targets' deciles, which stand in for classes in a partition with label skew.

    Vectors are ordered by their first value, then their second; larger arrays by their mean.
    """
    rows = np.nan_to_num(np.concatenate([train, test]))
    keys = rows if rows.ndim <= 2 else rows.reshape(len(rows), -1).mean(axis=1)
    _, codes, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    tenths = (np.cumsum(counts) - counts) * _STRATA // len(rows)
    numbered = np.unique(tenths, return_inverse=True)[1][codes.reshape(-1)]
    return numbered[: len(train)], numbered[len(train) :]


def _reject(role: str, y: np.ndarray, bad: np.ndarray, problem: str) -> None:
    if bad.any():
        place = np.unravel_index(bad.argmax(), y.shape)
        raise FedmooError(f"{y[place]} in row {place[0]} of {role} {problem}")
