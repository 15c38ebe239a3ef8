"""Each client's latest sums by group, since a round's cohort may lack a group altogether."""

from collections.abc import Mapping

import numpy as np

from fedmoo_app.protocol.exchange import GroupSums
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.vectors import Floats


class LatestSums:
    """Of one split. `shares` are the clients', of the pool's data."""

    def __init__(self, shares: Floats) -> None:
        self._shares = shares
        self.has_reported = np.zeros(len(shares), bool)
        # Clients x groups x (samples, positive predictions).
        self._sums = np.zeros((len(shares), 0, 2), np.int32)

    def estimate(
        self, fresh: Mapping[int, GroupSums], groups: list[int], cohort: Mapping[int, float]
    ) -> tuple[Floats, Floats]:
        """Each group's samples and its rate, or NaN. The cohort's change stands in for the others'.

        `groups` only ever grows at its end.
        """
        clients = np.array(list(fresh), np.int64)
        self._sums = sums = np.pad(
            self._sums, ((0, 0), (0, len(groups) - self._sums.shape[1]), (0, 0))
        )
        before, was_seen = sums[clients], self.has_reported[clients]
        for client, own in fresh.items():
            sums[client] = np.reshape([own.get(group, (0, 0)) for group in groups], (-1, 2))
        counts, hits = sums.sum(axis=0, dtype=float).T
        if len(seen := clients[was_seen]):
            weights = np.array([cohort[client] for client in seen.tolist()])
            known = self._shares[self.has_reported].sum()
            stands_for = known * weights / weights.sum() / self._shares[seen] - 1
            now, then = sums[seen], before[was_seen]
            change = (now - then)[..., 1] * (np.minimum(now, then)[..., 0] > 0)
            hits = hits + (stands_for[:, None] * change).sum(axis=0)
        self.has_reported = self.has_reported.copy()
        self.has_reported[clients] = True
        return counts, hits.clip(0, counts) / np.where(counts > 0, counts, np.nan)

    def state(self) -> State:
        return {"sums": self._sums, "has_reported": self.has_reported}

    def restore(self, state: State) -> None:
        self._sums, self.has_reported = state["sums"], state["has_reported"]
