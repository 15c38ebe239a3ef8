"""How much the clients' targets differ: the share of their variance that lies between clients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def label_skew(label_counts: NDArray[np.int64]) -> float:
    """Goodman and Kruskal's tau, beyond what an even deal gives by chance."""
    # A site may name none of its classes.
    label_counts = label_counts[label_counts.any(axis=1)]
    sizes = label_counts.sum(axis=1)
    within = 1 - np.square(label_counts / sizes[:, None]).sum(axis=1)
    total = 1 - np.square(label_counts.sum(axis=0) / sizes.sum()).sum()
    return _beyond_chance(sizes, within, total)


def target_skew(sizes: NDArray[Any], means: NDArray[Any], stds: NDArray[Any]) -> float:
    """The skew of real-valued targets, from moments of shape (clients, targets)."""
    between = np.square(means - np.average(means, axis=0, weights=sizes))
    totals = np.average(between + np.square(stds), axis=0, weights=sizes)
    within = (np.square(stds[:, totals > 0]) / totals[totals > 0]).sum(axis=1)
    return _beyond_chance(sizes, within, float((totals > 0).sum()))


def _beyond_chance(sizes: NDArray[Any], within: NDArray[Any], total: float) -> float:
    samples, clients = sizes.sum(), len(sizes)
    if samples <= clients or total <= 0:
        return 0.0
    unexplained = float(sizes @ within) / (samples - clients) / (total * samples / (samples - 1))
    return round(max(0.0, 1 - float(unexplained)), 4)
