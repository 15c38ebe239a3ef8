"""The weight of one constraint or group criterion, round by round.

Each is the largest of some pieces: a gap for each pair of groups, a loss for each client, or a
single value. Every piece has a multiplier, mu <- max(0, mu + rate (piece - aim)), and their sum is
capped. So a limit that cannot be met pulls no harder than the cap, on the worst pieces. A criterion
under lambda is the same with an aim of 0, and with its weight for the cap.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from fedmoo_app.protocol.exchange import GroupSums
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.criteria import LONGEST_PULL, Criterion
from fedmoo_app.strategies.fairness import Opportunity, Parity, means
from fedmoo_app.strategies.terms import Term
from fedmoo_app.strategies.vectors import Floats, nearest_with_sum

# The aim lies this share below the limit, so that the noise of the last rounds stays under it.
MARGIN = 0.1
# A damping adds so many times the latest step to the weight, but not to the multiplier.
_GAP_RATE, _GAP_DAMPING, _GAP_CAP, _MOST_TILT = 0.5, 2.0, 2.0, 20.0
_JITTER_RATE = 0.2
# Among true positives, a gap may hardly answer its weight, which then grows by this factor too.
_GROWTH_WHEN_STUCK = 1.12
# At five times this rate, the clients take turns at being the worst.
_LOSS_RATE, _LOSS_CAP = 0.1, 4.0
_VALUE_RATE, _VALUE_DAMPING = 0.05, 8.0
# A weight's effect on a moving criterion does not add up over the rounds, and its slope at a
# round's end overstates its pull.
_MOVING_RATE, _MOVING_SLACK = 1.0, 8.0
# A value is judged by where its trend leads in so many rounds, since momentum carries it on.
_LOOK_AHEAD = 4
_GAINS = (1 / 64, 64.0)


def aim_of(term: Term) -> float:
    """For the criterion before its coefficient."""
    limit = term.limit or 0.0
    return (limit - MARGIN * abs(limit)) / term.coefficient if limit else 0.0


def capped(multipliers: Floats, cap: float) -> Floats:
    flat, zeros = multipliers.ravel(), np.zeros(multipliers.size)
    if flat.clip(min=0).sum() <= cap:
        return multipliers.clip(min=0)
    return nearest_with_sum(flat, cap, zeros, zeros + cap).reshape(multipliers.shape)


class LatestSums:
    """Each client's latest sums by group in one split, since a cohort may lack a group altogether.

    `shares` are the clients', of the pool's data.
    """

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


class Gaps:
    """Of a fairness criterion."""

    def __init__(self, term: Term, alpha: float, shares: Floats, sizes: Floats) -> None:
        self._aim, self._sizes = aim_of(term), sizes
        self._cap = alpha * term.coefficient if term.limit is None else _GAP_CAP
        self._latest = {split: LatestSums(shares) for split in ("train", "validation")}
        self._groups: list[int] = []
        # Row g and column h: for the rate of g less that of h.
        self._multipliers = np.zeros((0, 0))
        self.tilts: dict[int, float] = {}
        self._gap = self._jitter = 0.0
        self._may_stick = isinstance(term.criterion, Opportunity)

    @property
    def weight(self) -> float:
        return float(self._multipliers.sum())

    def update(
        self, fresh: Mapping[str, dict[int, GroupSums]], cohort: Mapping[int, float]
    ) -> None:
        known, reported = len(self._groups), {key for own in fresh["train"].values() for key in own}
        self._groups = groups = self._groups + sorted(reported.difference(self._groups))
        (counts, on_train), (_, on_validation) = (
            latest.estimate(fresh[split], groups, cohort) for split, latest in self._latest.items()
        )
        if len(groups) < 2:
            return
        multipliers = np.pad(self._multipliers, (0, len(groups) - known)) if known > 1 else 0.0
        train, validation = (np.subtract.outer(each, each) for each in (on_train, on_validation))
        before, aim = self._gap, self._aim_for(float(np.nanmax(train)))
        is_far = self._may_stick and self._gap > 1.5 * aim > 0
        is_stuck = is_far and abs(self._gap - before) < (self._gap - aim) / 4
        # Validation samples may be few, so they can lower the aim, but not past 0.
        errors = train + np.nan_to_num(validation - train).clip(0, max(0, aim)) - aim
        shares = counts.clip(min=1) / self._sizes[self._latest["train"].has_reported].sum()
        # A small group's rate answers the more strongly to the same weight.
        rates = 4 * _GAP_RATE / np.add.outer(1 / shares, 1 / shares) / (len(groups) - 1)
        steps = rates * np.nan_to_num(errors) * (1 - np.eye(len(groups)))
        growth = np.where(is_stuck & (steps > 0), _GROWTH_WHEN_STUCK, 1)
        multipliers = capped(growth * multipliers + steps, self._cap)
        self._multipliers = multipliers - np.minimum(multipliers, multipliers.T)
        damped = capped(self._multipliers + _GAP_DAMPING * steps, self._cap)
        net = damped.sum(axis=1) - damped.sum(axis=0)
        tilts = (net / shares).clip(-_MOST_TILT, _MOST_TILT)
        self.tilts = {
            group: tilt for group, tilt in zip(groups, tilts.tolist(), strict=True) if tilt
        }

    def state(self) -> State:
        return {split: latest.state() for split, latest in self._latest.items()} | {
            "groups": self._groups,
            "multipliers": self._multipliers,
            "tilts": list(self.tilts.items()),
            "gap": self._gap,
            "jitter": self._jitter,
        }

    def restore(self, state: State) -> None:
        for split, latest in self._latest.items():
            latest.restore(state[split])
        self._groups, self._multipliers = state["groups"], state["multipliers"]
        self.tilts, self._gap, self._jitter = dict(state["tilts"]), state["gap"], state["jitter"]

    def _aim_for(self, gap: float) -> float:
        """Lower by as much as the gap jumps from round to round, but by no more than half."""
        self._jitter += _JITTER_RATE * (abs(gap - self._gap) - self._jitter)
        self._gap = gap
        limit = self._aim / (1 - MARGIN)
        return min(self._aim, max(limit - self._jitter, limit / 2))


class Losses:
    """Of `worst-loss`. A client's multiplier adds to its share of the objective."""

    def __init__(self, term: Term, alpha: float, clients: int, pool_size: int) -> None:
        self._aim, self._pool_size = aim_of(term), pool_size
        self._cap = alpha * term.coefficient if term.limit is None else _LOSS_CAP
        self.multipliers, self._losses = np.zeros(clients), np.full(clients, np.nan)

    @property
    def weight(self) -> float:
        return float(self.multipliers.sum())

    def update(
        self, fresh: Mapping[str, dict[int, GroupSums]], cohort: Mapping[int, float]
    ) -> None:
        self._losses = losses = self._losses.copy()
        for client, sums in fresh["train"].items():
            losses[client] = means(fresh["validation"][client] or sums).get(0, losses[client])
        if (is_known := np.isfinite(losses)).any():
            scale = max(float(abs(losses[is_known]).mean()), abs(self._aim), 1e-12)
            errors = ((losses[is_known] - self._aim) / scale).clip(-2, 2)
            rate = _LOSS_RATE * (1 + self.weight) / self._pool_size
            self.multipliers = self.multipliers.copy()
            self.multipliers[is_known] = capped(
                self.multipliers[is_known] + rate * errors, self._cap
            )

    def state(self) -> State:
        return {"multipliers": self.multipliers, "losses": self._losses}

    def restore(self, state: State) -> None:
        self.multipliers, self._losses = state["multipliers"], state["losses"]


class Value:
    """Of a criterion that the server computes itself, in units that it knows nothing of.

    So its rate is a share of the weight that would close the error in one round. That share grows
    while the error stands still, and halves when the error changes its sign.
    """

    def __init__(self, term: Term, criterion: Criterion) -> None:
        self._aim, self._criterion = aim_of(term), criterion
        self.weight = self._multiplier = self._error = 0.0
        self._gain = 1.0
        self._value: float | None = None

    def update(self, value: float, slope: float, steps: float, rate: float) -> None:
        """`slope` is the length of its gradient. A round has `steps` at the learning `rate`."""
        if not (math.isfinite(value) and 1e-15 < slope < math.inf):
            return
        before, self._value = self._value, value
        error, is_moving = value - self._aim, self._criterion.is_moving
        if before is not None and not is_moving:
            # One that is positive falls by a share, and does not pass 0.
            by_shares = 0 < value < before and value * (value / before) ** _LOOK_AHEAD
            error = (by_shares or value + _LOOK_AHEAD * min(value - before, 0)) - self._aim
        if error * self._error < 0:
            self._gain = max(self._gain / 2, _GAINS[0])
        elif abs(error) > 0.9 * abs(self._error) and self.weight:
            self._gain = min(self._gain * 1.3, _GAINS[1])
        share, damping = (_MOVING_RATE, 0) if is_moving else (_VALUE_RATE, _VALUE_DAMPING)
        step = share * error / (steps * rate * slope**2)
        longest = LONGEST_PULL * (_MOVING_SLACK if is_moving else 1)
        # Past the second bound, a step would overshoot the criterion's minimum.
        cap = 1 / max(slope / longest, rate * self._criterion.curvature)
        self._error = error
        self._multiplier = min(max(self._multiplier + self._gain * step, 0), cap)
        self.weight = min(max(self._multiplier + damping * step, 0), cap)

    def state(self) -> State:
        return {"numbers": [self.weight, self._multiplier, self._error, self._gain, self._value]}

    def restore(self, state: State) -> None:
        self.weight, self._multiplier, self._error, self._gain, self._value = state["numbers"]


class Multipliers:
    """Those of a run's terms, by their kind."""

    def __init__(
        self, terms: Iterable[Term], alpha: float, shares: Floats, sizes: Floats, pool_size: int
    ) -> None:
        self.gaps: dict[Term, Gaps] = {}
        self.losses: dict[Term, Losses] = {}
        self.values: dict[Term, Value] = {}
        # In the order of the terms, which is also that of a checkpoint.
        self.all: dict[Term, Gaps | Losses | Value] = {}
        for term in terms:
            if isinstance(term.criterion, Parity):
                self.all[term] = self.gaps[term] = Gaps(term, alpha, shares, sizes)
            elif not isinstance(term.criterion, Criterion):
                self.all[term] = self.losses[term] = Losses(term, alpha, len(sizes), pool_size)
            elif term.limit is not None:
                self.all[term] = self.values[term] = Value(term, term.criterion)
