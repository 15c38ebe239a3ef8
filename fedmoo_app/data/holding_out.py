"""Holds out a fifth of the samples for testing, at each site that has no test split of its own."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.content import Piece
from fedmoo_app.data.dataset import rows_by
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import ranked
from fedmoo_app.data.tables.subjects import Subjects, usual_labels

_TEST_FRACTION, _TEST_BLOCK = 0.2, 5

Mask = NDArray[np.bool_]


def held_out(
    pieces: Sequence[Piece],
    y: np.ndarray,
    sites: np.ndarray,
    subjects: Subjects,
    options: ReadOptions,
) -> Mask:
    is_test = np.repeat([piece.is_test for piece in pieces], [len(p.labels) for p in pieces])
    lacking = [rows for rows in rows_by(sites) if not is_test[rows].any()]
    is_stratified = options.target_kind == "class" and not options.conventions.unstratified_split
    labels = y if is_stratified else np.zeros(len(y))
    if options.is_private:
        is_chosen = _by_position(pieces, subjects.keys)
    elif len(subjects.keys):
        is_chosen = _by_subject(subjects.keys, ranked(labels)[1], sites)
    else:
        is_chosen = np.zeros(len(y), bool)
        for rows in lacking:
            is_chosen[rows] = _stratified(ranked(labels[rows])[1])
    for rows in lacking:
        is_test[rows] = is_chosen[rows] & ~is_chosen[rows].all()
    if is_test.all() or not is_test.any():
        _refuse_too_few(len(y), subjects, options, bool(is_test.all()))
    return is_test


def _refuse_too_few(rows: int, subjects: Subjects, options: ReadOptions, has_test: bool) -> None:
    if len(subjects.keys):
        count, has_classes = len(np.unique(subjects.keys)), options.target_kind == "class"
        problem = f'the column "{subjects.column}" has {count} subjects, too few for a test split'
        problem += " whose classes also occur in training" * (
            has_classes and not options.is_private
        )
        raise SettingError("subject-column", subjects.column, problem, "none")
    if options.is_private:
        raise FedmooError(f"it has too few samples to hold one in {_TEST_BLOCK} out for testing")
    if not has_test:
        has_classes = options.target_kind == "class"
        what = "every class has" if has_classes else "there is"
        hint = ". If the labels are quantities, set task=regression" * (has_classes and rows > 9)
        raise FedmooError(f"{what} a single sample, which leaves none to test on{hint}")


def _by_position(pieces: Sequence[Piece], keys: np.ndarray) -> Mask:
    """One row of each five in a file, or one subject in five by its hash.

    The choice does not depend on any other cell, or on rows that are appended later.
    """
    positions = np.concatenate(
        [1 + np.arange(len(p.labels)) if p.positions is None else p.positions for p in pieces]
    )
    if len(keys):
        positions = np.where(keys < 0, positions, keys)
    block, place = np.divmod(positions.astype(np.uint64), np.uint64(_TEST_BLOCK))
    # Fibonacci hashing, so that data with a period of five are not split by it.
    chosen = ((block * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) + 2) % _TEST_BLOCK
    return np.asarray(place == chosen)


def _by_subject(keys: np.ndarray, labels: np.ndarray, sites: np.ndarray) -> Mask:
    """A subject who is at several sites is drawn at the first of them."""
    firsts, usual, numbers = usual_labels(keys, labels)
    is_chosen = np.zeros(len(firsts), bool)
    for own in rows_by(sites[firsts]):
        is_chosen[own] = _stratified(usual[own])
    return np.asarray(is_chosen[numbers])


def _stratified(labels: np.ndarray) -> np.ndarray:
    """Its seed is fixed, so that all runs share one test set."""
    rng = generator(0, "test-split")
    mask = np.zeros(len(labels), dtype=bool)
    for members in rows_by(labels):
        if len(members) > 1:
            mask[rng.permutation(members)[: max(1, round(_TEST_FRACTION * len(members)))]] = True
    return mask
