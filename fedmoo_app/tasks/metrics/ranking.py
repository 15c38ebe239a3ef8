"""How a model ranks samples, as sparse counts that merge by joining their bytes.

A column is one class or label against the rest. Each float32 value of its log-odds is a bin, since
any fixed width fails on scores that are bunched, and probabilities fail on saturated ones. An entry
is one integer, so that a plain sort puts all columns in order:

    column (15 bits) | log-odds, in an order-keeping code (32) | is positive (1) | count (16)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A sample adds an entry to every column, so time and messages grow with their number.
MOST_COLUMNS = 100
# If one class has this share of the samples, accuracy says too little, and AUC takes its place.
_DOMINANT_SHARE = 0.7

Entries = NDArray[np.int64]
Floats = NDArray[np.float64]

_ENTRY = np.dtype("<i8")
_COLUMN, _CODE, _POSITIVE = 49, 17, 16
_COUNT_MASK, _CODE_MASK = 2**16 - 1, 2**32 - 1
_LARGEST = np.finfo(np.float32).max
# A thinned entry stands for at most 1/128 of the samples between it and the nearer end. That moves
# no rank by more than 1/256 of itself, and so neither the AUC nor a precision by more than 0.002.
FINENESS = 128


def ranks_of(log_odds: NDArray[Any], is_positive: NDArray[np.bool_]) -> bytes:
    """Both are samples x columns."""
    # Adding 0 turns -0 into the 0 that it ties with.
    values = np.fmin(np.fmax(log_odds, -_LARGEST), _LARGEST).astype(np.float32) + np.float32(0)
    codes = _in_order(values.view(np.int32)).astype(_ENTRY) + 2**31
    columns = np.arange(values.shape[1], dtype=_ENTRY) << _COLUMN | 1
    entries: Entries = columns | codes << _CODE | is_positive.astype(_ENTRY) << _POSITIVE
    return entries.tobytes()


def sealed(ranks: bytes, fineness: float = FINENESS) -> bytes:
    """One client's, fit to send: in no sample's order, and thinned. A `fineness` of 0 leaves
    nothing, and an infinite one leaves all.
    """
    entries = np.sort(np.frombuffer(ranks if fineness else b"", _ENTRY))
    if not len(entries) or len(entries) <= 4 * fineness * (1 + (entries[-1] >> _COLUMN)):
        return entries.tobytes()
    columns = np.split(entries, np.flatnonzero(np.diff(entries >> _COLUMN)) + 1)
    return b"".join(
        _thinned(column[column >> _POSITIVE & 1 == side], int(fineness)).tobytes()
        for column in columns
        for side in (0, 1)
    )


def most_entries(samples: Entries, fineness: float) -> Floats:
    """Of one column, once it is sealed."""
    if fineness in (0, math.inf):
        return samples.astype(np.float64) * (fineness > 0)
    thinned = 4 + fineness * (10 + 4 * np.log(np.maximum(samples / (8 * fineness), 1)))
    return np.asarray(np.minimum(samples, thinned))


def are_possible(ranks: bytes, samples: int, positives: Sequence[float], known: float = 0) -> bool:
    """Whether every column counts `samples`, of which its number in `positives` are positive.

    Where labels are masked, a column may count fewer, and all together count `known`.
    """
    columns = len(positives)
    if not ranks or len(ranks) % _ENTRY.itemsize:
        return False
    entries = np.frombuffer(ranks, _ENTRY)
    counts = entries & _COUNT_MASK
    if entries.min() < 0 or entries.max() >> _COLUMN >= columns or not counts.all():
        return False
    sides = entries >> _COLUMN << 1 | entries >> _POSITIVE & 1
    found = np.bincount(sides, counts, 2 * columns).reshape(columns, 2)
    fits = found.sum(axis=1).max() <= samples and found.sum() == (known or samples * columns)
    fits = fits and found[:, 1].tolist() == list(positives)
    return bool(fits and np.isfinite(_log_odds(entries)).all())


@dataclass(frozen=True)
class Ranking:
    """For each bin that holds a sample, by column and then by rising log-odds."""

    column: Entries
    log_odds: Floats
    positives: Entries
    negatives: Entries

    @classmethod
    def of(cls, ranks: bytes, mirrored: bool = False) -> "Ranking":
        """If `mirrored`, the positives are the others, and the log-odds theirs."""
        entries = np.frombuffer(ranks, _ENTRY)
        entries = np.sort(entries ^ (_CODE_MASK << _CODE | 1 << _POSITIVE) if mirrored else entries)
        bins, counts = entries >> _CODE, entries & _COUNT_MASK
        starts = np.flatnonzero(np.concatenate([[True], bins[1:] != bins[:-1]]))
        positives = np.add.reduceat(counts * (entries >> _POSITIVE & 1), starts)
        negatives = np.add.reduceat(counts, starts) - positives
        firsts = entries[starts]
        return cls(firsts >> _COLUMN, _log_odds(firsts).astype(np.float64), positives, negatives)

    @cached_property
    def sizes(self) -> tuple[Floats, Floats]:
        """Each column's positives and negatives."""
        return self._by_column(self.positives), self._by_column(self.negatives)

    @cached_property
    def by_column(self) -> dict[str, Floats]:
        """Of the columns that have both positives and negatives: those sizes, and the scores."""
        positives, negatives = self.sizes
        negatives_below = self._below(self.negatives, negatives)
        hits = positives[self.column] - self._below(self.positives, positives)
        alarms = negatives[self.column] - negatives_below
        pairs_in_order = self._by_column(self.positives * (negatives_below + self.negatives / 2))
        precisions = self._by_column(self.positives * hits / (hits + alarms))
        mixed = positives * negatives > 0
        positives, negatives = positives[mixed], negatives[mixed]
        return {
            "positives": positives,
            "negatives": negatives,
            "auc": pairs_in_order[mixed] / (positives * negatives),
            "average_precision": precisions[mixed] / positives,
        }

    def scores(self) -> dict[str, float]:
        """The means over those columns."""
        found = self.by_column
        count = len(found["auc"]) or math.nan
        return {name: float(found[name].sum()) / count for name in ("auc", "average_precision")}

    def _by_column(self, values: NDArray[Any]) -> Floats:
        return np.asarray(np.bincount(self.column, values), np.float64)

    def _below(self, counts: Entries, totals: Floats) -> Floats:
        below: Floats = counts.cumsum() - counts - (totals.cumsum() - totals)[self.column]
        return below


def _in_order(bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """A float's bits as an integer that sorts as the float does; and back."""
    return bits ^ (bits >> 31 & np.int32(2**31 - 1))


def _log_odds(entries: Entries) -> NDArray[np.float32]:
    return _in_order(((entries >> _CODE & _CODE_MASK) - 2**31).astype(np.int32)).view(np.float32)


def _thinned(entries: Entries, fineness: int) -> Entries:
    """Sorted entries of one sample each, in runs that the middle one stands for."""
    size, lower = len(entries), [0]
    while lower[-1] < size // 2:
        width = min(max(1, lower[-1] // fineness), _COUNT_MASK)
        lower.append(min(lower[-1] + width, size // 2))
    edges = np.union1d(lower, size - np.array(lower))
    widths = np.diff(edges)
    thinned: Entries = entries[edges[:-1] + widths // 2] - 1 + widths
    return thinned


def metric_for(class_counts: NDArray[Any]) -> str:
    """The score that plans and comparisons of models go by. A regression has no counts."""
    if not len(class_counts):
        return "r2"
    is_dominated = _DOMINANT_SHARE * class_counts.sum() <= class_counts.max() < class_counts.sum()
    return "auc" if is_dominated and len(class_counts) <= MOST_COLUMNS else "accuracy"
