"""A classifier's sums, from NumPy arrays."""

from collections import Counter

import numpy as np

from fedmoo_app.tasks.metrics.ranking import MOST_COLUMNS, ranks_of
from fedmoo_app.tasks.metrics.tally import Tally

COUNTS = ("correct", "predicted", "actual")


def cross_entropies(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return _losses(_shifted(logits), targets)


def _losses(shifted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.asarray(
        np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(targets)), targets]
    )


def class_tally(logits: np.ndarray, targets: np.ndarray, guesses: np.ndarray) -> Tally:
    classes, is_right = logits.shape[1], guesses == targets
    shifted = _shifted(logits)
    loss_sum = float(_losses(shifted, targets).sum())
    counts = (
        np.bincount(each, minlength=classes).tolist()
        for each in (targets[is_right], guesses, targets)
    )
    sums = dict(zip(COUNTS, counts, strict=True))
    if classes > MOST_COLUMNS:
        return Tally(len(targets), loss_sum, sums)
    if classes == 2:
        ranks = ranks_of(logits[:, 1:] - logits[:, :1], targets[:, None] == 1)
    else:
        ranks = ranks_of(_against_the_rest(shifted), targets[:, None] == np.arange(classes))
    mistakes = Counter((targets * classes + guesses)[~is_right].tolist())
    return Tally(len(targets), loss_sum, sums, ranks, dict(mistakes))


def _shifted(logits: np.ndarray) -> np.ndarray:
    return np.asarray(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))


def _against_the_rest(shifted: np.ndarray) -> np.ndarray:
    """Each class's log-odds, from logits whose largest is 0."""
    rows, top = np.arange(len(shifted)), shifted.argmax(axis=1)
    odds = np.exp(shifted)
    log_odds = shifted - np.log(odds.sum(axis=1, keepdims=True) - odds)
    # The likeliest class's rest would be lost in that subtraction.
    rest = shifted.copy()
    rest[rows, top] = np.finfo(np.float32).min
    second = rest.max(axis=1)
    log_odds[rows, top] = -second - np.log(np.exp(rest - second[:, None]).sum(axis=1))
    return np.asarray(log_odds)
