"""`min-category-rows` for a table's sums: no value, leaf or class of a few rows may stand out.

Withholding a small sum is not enough, since the server has it as the difference of two others. So
a site changes the rows that it sums over, and every sum and every round sees the same change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.data.tables.features import column_of
from fedmoo_app.kernels.trees import Bins as BinnedRows
from fedmoo_app.kernels.trees import split_sums
from fedmoo_app.tabular.bins import grouped
from fedmoo_app.tabular.features import Doubles, Features, Integers
from fedmoo_app.tabular.forest import NO_CUT
from fedmoo_app.tabular.history import Model
from fedmoo_app.tabular.linear import Design

# The server ends the run at a failure that starts like this.
EXACT_FIT_REFUSAL = "the exact sums of model=linear would disclose single rows"
# The Hessians of two rounds give away all rows if there are no more of them than terms.
_ROWS_A_TERM = 2
# At a leverage of 1, some combination of the Hessian's rows is that one row of the table.
_MOST_LEVERAGE = 0.95
_ROWS_AT_ONCE = 8192


def replace_rare_values(raw: NDArray[Any], features: Features, least: int) -> list[str]:
    """In place, and returns the columns that it changed.

    A category, or a gap or its absence, that fewer than `least` rows have becomes the commonest
    one. So do the few exceptions in a column of numbers that is otherwise constant.
    """
    changed = []
    for column, places in features.columns.items():
        is_set = raw[:, places] > 0.5
        levels = np.where(is_set.any(axis=1), is_set.argmax(axis=1), len(places))
        counts = np.bincount(levels, minlength=1)
        is_rare = (counts[levels] < least) & (levels != counts.argmax())
        raw[np.ix_(is_rare, places)] = np.arange(len(places)) == counts.argmax()
        changed += [column] * bool(is_rare.any())
    for feature in features.numbers:
        values, flag = raw[:, feature], features.gap_flags[feature]
        is_gap = raw[:, flag] > 0.5 if flag >= 0 else np.zeros(len(raw), bool)
        values[is_gap] = np.nan
        rows = np.flatnonzero(~is_gap)
        filled = np.nan_to_num(values[rows], nan=features.mean[feature])
        if (is_rare := _few_exceptions(filled, least)).any():
            values[rows[is_rare]] = _middle(filled)
            changed.append(column_of(features.names[feature]))
    return changed


def merge_small_bins(binned: BinnedRows, features: Features, least: int) -> None:
    """In place. Neighbouring bins form groups of `least` rows or more, which no cut divides."""
    for feature in features.numbers:
        cumulative = np.bincount(binned[:, feature], minlength=2)[1:].cumsum()
        sizes = grouped(cumulative, least)
        if len(sizes := sizes[sizes > 0]):
            ends = sizes.cumsum()
            middles = 1 + cumulative.searchsorted(ends - sizes // 2)
            binned[:, feature] = np.append(0, middles[ends.searchsorted(cumulative)])[
                binned[:, feature]
            ]


def tests_without_small_sides(
    model: Model, binned: BinnedRows, terms: Integers, least: int
) -> Integers:
    """The forest's tests, but a split with a small side sends all these rows to its larger one.

    A child then has all of its parent's rows, or differs from it by `least` rows or more.
    """
    forest, trees, tests = model.forest, model.candidates.trees, model.forest.tests.copy()
    is_above, nodes = np.zeros(len(forest), bool), model.leaves
    while len(nodes := forest.parents[nodes[forest.depths[nodes] > 0]]):
        is_above[nodes] = True
    for depth in range(trees[:, 1].max()):
        nodes = np.flatnonzero(is_above & (forest.depths == depth))
        upper, spans = trees[trees[:, 1] > depth], np.zeros((len(forest), 2), np.int64)
        upper[:, 1], spans[nodes, 0], spans[nodes, 1] = depth, 2 * np.arange(len(nodes)), 2
        splits = tests[nodes].repeat(2, axis=0)
        splits[::2, 2] = NO_CUT
        total, left = split_sums(binned, upper, tests, spans, splits, terms)[:, 2].reshape(-1, 2).T
        is_small = np.minimum(left, total - left) < least
        tests[nodes[is_small], 2] = NO_CUT
        tests[nodes[is_small], 3] += (2 * left <= total)[is_small]
    return tests


class LinearRows(NamedTuple):
    """The rows whose derivatives a site may send."""

    raw: NDArray[Any]
    targets: NDArray[Any]
    # Otherwise it sends only the diagonal.
    allows_hessian: bool
    # Why its sums are not those of its true rows, or "".
    problem: str


def linear_rows(
    raw: NDArray[Any],
    targets: NDArray[Any],
    design: Design,
    least: int,
    others: int,
    for_hessian: bool,
) -> LinearRows:
    """`others` counts the site's further rows. Its disclosed means cover those too, so the rows
    that these sums leave out must be none, or `least` or more.
    """
    raw, problems, allows_hessian = raw.copy(), list[str](), True
    while len(raw):
        columns = replace_rare_values(raw, design.features, least)
        problems += [f'fewer than {least} rows stand out in column "{each}"' for each in columns]
        terms = 1 + int(np.count_nonzero(np.ptp(np.nan_to_num(raw[:, design.used]), axis=0)))
        allows_hessian = not for_hessian or len(raw) >= _ROWS_A_TERM * terms
        exposed = _exposed(raw, targets, design, least, others, for_hessian and allows_hessian)
        problem, is_out = next((each for each in exposed if each[1].any()), ("", None))
        if is_out is None:
            break
        raw, targets, others = raw[~is_out], targets[~is_out], others + int(is_out.sum())
        problems.append(problem)
    problems += [f"it has fewer than {_ROWS_A_TERM} rows for each term"] * (not allows_hessian)
    return LinearRows(raw, targets, allows_hessian, next(iter(problems), ""))


def _exposed(
    raw: NDArray[Any],
    targets: NDArray[Any],
    design: Design,
    least: int,
    others: int,
    for_hessian: bool,
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Each reason to leave rows out, with those rows."""
    yield f"it has fewer than {least} rows", np.full(len(raw), len(raw) < least)
    if design.features.is_regression:
        for values in targets.reshape(len(raw), -1).T:
            yield f"fewer than {least} rows stand out in a target", _few_exceptions(values, least)
    else:
        yield f"a class has fewer than {least} rows", np.bincount(targets)[targets] < least
    if for_hessian:
        yield "a row is far from all others", _leverages(raw, design) > _MOST_LEVERAGE
    problem = f"fewer than {least} rows are not trained on, and its means would show them"
    yield problem, np.arange(len(raw)) < (least - others) * (others > 0)


def _leverages(raw: NDArray[Any], design: Design) -> Doubles:
    pieces = np.split(raw, range(_ROWS_AT_ONCE, len(raw), _ROWS_AT_ONCE))
    gram = np.asarray(sum(x.T @ x for x in map(design.matrix, pieces)))
    scale = np.outer(*[np.sqrt(np.diag(gram)).clip(1e-150)] * 2)
    inverse = np.linalg.pinv(gram / scale, 1e-11, hermitian=True) / scale
    return np.concatenate([(x @ inverse * x).sum(axis=1) for x in map(design.matrix, pieces)])


def _few_exceptions(values: NDArray[Any], least: int) -> NDArray[np.bool_]:
    differs = values != (_middle(values) if len(values) else 0)
    return np.asarray(differs & (np.count_nonzero(differs) < least))


def _middle(values: NDArray[Any]) -> Any:
    return np.partition(values, len(values) // 2)[len(values) // 2]
