"""`min-category-rows` for a table's sums: no value, leaf or class of a few rows may stand out.

Withholding a small sum is not enough, since the server has it as the difference of two others. So
a site changes the rows that it sums over, and every sum and every round sees the same change.
Trees ask for so many sums that some still differ by one row, so theirs also get secret noise.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.data.tables.features import column_of
from fedmoo_app.kernels.trees import Bins as BinnedRows
from fedmoo_app.privacy.randomness import Stream
from fedmoo_app.tabular.features import Doubles, Features, Integers
from fedmoo_app.tabular.forest import UNIT, Candidates
from fedmoo_app.tabular.history import Model
from fedmoo_app.tabular.linear import Design

# The server ends the run at a failure that starts like this.
EXACT_FIT_REFUSAL = "the exact sums of model=linear would disclose single rows"
# The Hessians of two rounds give away all rows if there are no more of them than terms.
_ROWS_A_TERM = 2
# At a leverage of 1, some combination of the Hessian's rows is that one row of the table.
_MOST_LEVERAGE = 0.95
_ROWS_AT_ONCE = 8192
# The deviation of the noise in a sum for trees, as a share of the most that one row adds to it.
_NOISE = 0.5
# The kernel only adds, so a leaf's largest gradient is bounded by this norm, in this fixed point.
_NORM, _NORM_UNIT = 8, 2.0**-40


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


class CoarseTable(NamedTuple):
    """A site's counts and sums for trees depend on its training rows only through this."""

    raw: NDArray[Any]
    targets: NDArray[Any]
    # By class: the rows that were left out, for each row that is kept.
    rare_shares: Doubles
    # A hash of the true rows, so that every engine and restart has the same.
    secret: bytes


def coarse_table(
    raw: NDArray[Any], targets: NDArray[Any], features: Features, least: int
) -> CoarseTable:
    """Every class, target and value of a column in it is shared by `least` rows or more."""
    rare_shares, is_kept = np.zeros(0), np.full(len(raw), len(raw) >= least)
    if not features.is_regression:
        is_rare = np.bincount(targets, minlength=len(features.schema.class_names)) < least
        is_kept = ~is_rare[targets]
        # The site discloses only the total of its rare classes, so they get equal shares.
        rare_shares = is_rare * (~is_kept).sum() / max(1, is_rare.sum() * is_kept.sum())
    raw, targets = raw[is_kept], targets[is_kept]
    secret = hashlib.sha256(raw.tobytes() + targets.tobytes()).digest()
    if not len(raw):
        return CoarseTable(raw, targets, rare_shares, secret)
    replace_rare_values(raw, features, least)
    for feature in features.numbers:
        flag = features.gap_flags[feature]
        rows = raw[:, flag] <= 0.5 if flag >= 0 else slice(None)
        if len(values := np.nan_to_num(raw[rows, feature], nan=features.mean[feature])):
            # A mean would show how far out an outlier is, and trees need only the order.
            end = min(least - 1, (len(values) - 1) // 2)
            values = values.clip(*np.sort(values)[[end, -1 - end]])
            raw[rows, feature] = _microaggregated(values, least)
    if features.is_regression:
        targets = np.apply_along_axis(_microaggregated, 0, targets, least)
    return CoarseTable(raw, targets, rare_shares, secret)


def _microaggregated(values: NDArray[Any], least: int) -> NDArray[Any]:
    """A value that few rows have becomes the mean of its group of `least` neighbours.

    A mean of zeros and one other value would give that away, so a group that has a common value
    takes that instead.
    """
    order, starts = values.argsort(stable=True), np.arange(len(values) // least) * least
    own, sizes = values[order], np.diff(starts, append=len(values))
    is_common = own.searchsorted(own, "right") - own.searchsorted(own) >= least
    common = np.maximum.reduceat(np.where(is_common, own, -np.inf), starts)
    means = np.add.reduceat(own, starts, dtype=np.float64) / sizes
    shared, result = np.where(common > -np.inf, common, means), np.empty_like(values)
    result[order] = np.where(is_common, own, shared.repeat(sizes))
    return result


def noise_secret(table: CoarseTable, model: Model, site_secret: bytes) -> bytes:
    """A simulated client has only its rows. A real site adds a secret, since a server could test a
    guess at the rows by the noise that they give. It also adds the request, since equal noise for
    two requests would show that no row lies where they differ.
    """
    if not site_secret:
        return table.secret
    request = hashlib.sha256(model.history).digest() + model.candidates.tests.tobytes()
    return site_secret + table.secret + request


def perturbed_sums(
    model: Model, binned: BinnedRows, terms: Doubles, least: int, secret: bytes
) -> Doubles:
    """The gradients and the Hessians on the left of each candidate, from `terms`, which has those
    by output and row. A leaf with fewer than `least` rows has zeros.
    """
    if len(binned) < least:
        return np.zeros((2, len(model.candidates.tests)))
    totals = model.candidates.totals
    outputs = model.forest.outputs[model.leaves[model.candidates.leaves]]
    if model.features.is_regression:
        # Clipping would bias a skewed target, and noise for the site's largest error would drown
        # every other leaf. So each leaf has its own bound.
        largest = abs(terms).max(axis=2, initial=UNIT)
        powers = np.ceil((terms[0] / largest[0][:, None]) ** _NORM / _NORM_UNIT)
        exact, bounds = model.split_sums(binned, terms, powers), largest[:, outputs]
        bounds[0] *= np.minimum(1, exact[totals, 3] * _NORM_UNIT) ** (1 / _NORM)
    else:
        clips = np.partition(abs(terms), -least)[..., -least, None]
        exact, bounds = model.split_sums(binned, terms.clip(-clips, clips)), clips[:, outputs, 0]
    # Asking again gives the same noise, which cannot be averaged. Other sums get other noise.
    stream = Stream(hashlib.sha256(secret + exact.tobytes()).digest())
    # By Box and Muller, since a light site has no SciPy.
    radii, turns = stream.uniform(2 * len(exact)).reshape(2, -1)
    normal = np.sqrt(-2 * np.log(radii)) * np.sin(2 * np.pi * (turns + np.array([[0], [0.25]])))
    sums = exact[:, :2].T * UNIT + _NOISE * bounds * normal
    sources = _sources(model.candidates, exact[:, 2], least)
    return np.asarray(sums[:, sources] * (sources >= 0) * (exact[totals, 2] >= least))


def _sources(candidates: Candidates, left: Integers, least: int) -> Integers:
    """For each candidate, the one whose sums are sent for it, or -1 for zeros. `left` are its rows.

    The server knows that a leaf's cuts of one column are nested, so they must differ from each
    other, and from the leaf, by no rows or by `least` or more.
    """
    right = left[candidates.totals] - left
    sources = np.where(left > right, candidates.totals, -1)
    own = np.flatnonzero(np.minimum(left, right) >= least)
    columns = candidates.leaves[own] << 32 | candidates.tests[own, 0]
    order = np.lexsort((left[own], columns))
    own, ranks = own[order], np.arange(len(own)) - columns[order].searchsorted(columns[order])
    sources[own] = own
    for rank in range(1, ranks.max(initial=0) + 1):
        places = np.flatnonzero(ranks == rank)
        cuts, lower = own[places], sources[own[places - 1]]
        sources[cuts] = np.where(left[cuts] - left[lower] < least, lower, cuts)
    return sources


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
