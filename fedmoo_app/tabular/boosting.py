"""The server's side of gradient boosting: from the clients' sums to the next level of the trees."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedmoo_app.protocol.settings import USUAL_COEFFICIENTS, CriteriaKeys
from fedmoo_app.tabular.features import Doubles, Features, Integers
from fedmoo_app.tabular.forest import (
    NO_CUT,
    ROOT_FACTOR,
    draw_candidates,
    nearest_codes,
    nearest_odds,
)
from fedmoo_app.tabular.history import CODE_UNIT, MOST_LEVEL, Growth, Kind, Model, record

FULL_ROUNDS = 295
# Boosting stops after this many rounds without a lower validation loss.
_PATIENCE = 45
# After each such number of them, the learning rate falls by this factor.
_SLOWING_ROUNDS, _SLOWING = 10, 0.7
# The learning rate of one output, in a run of full length.
_RATE = 0.13
_MOST_TRIES, _LARGEST_GAP = 100, 2.0
# Larger tables are cut into parts, and each round sums over one of them.
_ROWS_A_ROUND = 200_000
_ROUNDS_A_WEIGHING = 4
_FEW_CUTS = 64
_MOST_PRIVATE_DEPTH, _PRIVATE_RIDGE, _PRIVATE_RATE = 6, 3.0, 0.6
_NONE = np.zeros(0, np.int64)


class Penalty(NamedTuple):
    """What lambda's criteria add, for each row, to the loss whose derivatives clients sum:
    l2 * value^2 / 2 + l1 * |value|.
    """

    l2: float = 0.0
    l1: float = 0.0


def penalty_of(keys: CriteriaKeys, features: Features) -> Penalty:
    """The run has refused every criterion but these two."""
    terms = [entry.lower().partition(":") for entry in keys.criteria.split(",") if entry.strip()]
    alpha = keys.lambda_ / (1 - keys.lambda_) / max(1, len(terms))
    # A regression's loss is a mean over its targets, and its derivatives are of half their sum.
    alpha *= features.outputs / 2 if features.is_regression else 1
    l2, l1 = (
        sum(float(number.strip() or usual) for name, _, number in terms if name.strip() == wanted)
        for wanted, usual in USUAL_COEFFICIENTS.items()
    )
    return Penalty(2 * alpha * l2, alpha * l1)


class Losses(NamedTuple):
    """The sums that come with those of the candidate splits. A site may withhold them as zeros."""

    rows: float
    loss: float
    squared_gradients: float
    hessians: float
    validation_rows: float
    validation_loss: float
    # Of the same rows before the latest growth, so that the change holds for any cohort.
    earlier_validation_loss: float


class Cohort(NamedTuple):
    """What the server knows of a round's clients without asking them."""

    clients: int
    rows: int
    # They are not known under privacy.
    class_shares: Doubles | None = None

    @classmethod
    def of(cls, label_counts: Integers, rows: int, features: Features) -> "Cohort":
        """`label_counts` has a row for each client."""
        counts = label_counts.sum(axis=0) + 0.5
        is_known = len(counts) == len(features.schema.class_names)
        return cls(len(label_counts), max(1, rows), counts / counts.sum() if is_known else None)


@dataclass
class Boosting:
    """Each round splits every open leaf by the best of a few random candidates, as extremely
    randomised trees do (Geurts et al., 2006), with XGBoost's gain and Newton step.

    Its fields are its state in a checkpoint, so their arrays are replaced and never written into.
    """

    # The pairs of sums that a client sends in a round.
    pairs: int
    rounds: int
    bins: int
    # The rounds of counts that are still to refine the bins.
    passes: int
    # The further ones that a column with far outliers may add.
    spare_passes: int = 0
    # The roots that are due, and the next one's output.
    due: float = 1.0
    next_output: int = 0
    slowing: float = 1.0
    # By output: a root's Hessian, and the Newton step of all rows that no root has taken yet.
    hessians: Doubles = field(default_factory=lambda: np.zeros(0))
    offsets: Doubles = field(default_factory=lambda: np.zeros(0))
    # By feature: the decaying sums of its candidates' gains and of their number.
    gains: Doubles = field(default_factory=lambda: np.zeros((2, 0)))
    # The mean validation loss: of a constant model, now, and at its lowest.
    first_loss: float = 0.0
    loss: float | None = None
    best_loss: float | None = None
    best_nodes: int = 0
    rounds_since_best: int = 0
    grown: int = 0

    @property
    def has_ended(self) -> bool:
        return self.rounds_since_best >= _PATIENCE

    def kept_nodes(self, model: Model) -> int:
        """The latest growth has not been validated. It counts if the one before it was the best."""
        return self.best_nodes if self.rounds_since_best else len(model.forest)

    def most_growth(self, model: Model) -> int:
        """A bound on the bytes that the next round adds to the history."""
        features, cells = model.features, model.bins.cells if model.bins and model.count_step else 0
        roots = features.outputs * (not len(model.forest)) + math.ceil(self._roots(model))
        return 160 + cells + 12 * len(model.leaves) + 8 * roots + features.count

    def begin(self, model: Model, cohort: Cohort) -> Model:
        features, outputs = model.features, model.features.outputs
        shares = cohort.class_shares
        if features.is_regression:
            hessians, offsets, self.first_loss = np.ones(outputs), np.zeros(outputs), 1.0
        else:
            shares = np.full(max(2, outputs), 1 / max(2, outputs)) if shares is None else shares
            hessians, offsets = (shares * (1 - shares))[-outputs:], np.log(shares / shares.max())
            offsets = offsets[1:] - offsets[0] if outputs == 1 else offsets
            self.first_loss = float(-(shares * np.log(shares)).sum())
        self.hessians, self.offsets = hessians * cohort.rows / _parts(cohort), 0 * offsets
        self.gains = np.zeros((2, features.count))
        if len(model.forest):
            return self._grown(model, cohort, 1.0)
        self.offsets, self.passes = offsets, self.passes * bool(len(features.numbers))
        cells = min(32, self.bins) if self.passes else self.bins
        model = model.extended(record(Kind.FIRST_BINS, [self._count_step(cohort)], [cells]))
        return model if self.passes else self._grown(model, cohort, 1.0)

    def next(
        self, model: Model, sums: Doubles, losses: Losses | None, cohort: Cohort, penalty: Penalty
    ) -> Model:
        if model.bins and model.count_step:
            if self.passes == 2 and self.spare_passes and model.bins.is_crowded(sums):
                self.spare_passes -= 1
            else:
                self.passes -= 1
            parts = model.bins.refinement(sums, self.bins, is_last=not self.passes)
            model = model.extended(record(Kind.BINS, [self._count_step(cohort)], parts))
            return model if self.passes else self._grown(model, cohort, 1.0)
        assert losses is not None
        self._validate(model, losses)
        dispersion = model.scales.dispersion
        if losses.hessians > 0:
            dispersion = max(1e-8, losses.squared_gradients / losses.hessians)
        return self._grown(model, cohort, dispersion, self._splits(model, sums, cohort, penalty))

    def _count_step(self, cohort: Cohort) -> float:
        return max(1, cohort.rows // (4 * cohort.clients * self.bins)) if self.passes else 0

    def _validate(self, model: Model, losses: Losses) -> None:
        if losses.validation_rows <= 0:
            if self.best_loss is None and losses.rows > 0:
                self.loss = losses.loss / losses.rows
            return
        now, before = (each / losses.validation_rows for each in losses[-2:])
        if self.best_loss is None or self.loss is None:
            self.loss, self.best_loss = now, math.inf
        else:
            self.loss += now - before
        self.rounds_since_best += 1
        if self.loss < self.best_loss - 1e-6 * self.first_loss:
            self.best_loss, self.best_nodes = self.loss, len(model.forest)
            self.rounds_since_best = 0
        elif self.rounds_since_best % _SLOWING_ROUNDS == 0:
            self.slowing *= _SLOWING

    def _unexplained(self, model: Model) -> float:
        """From 0 to 1. The noisier the targets, the shallower the trees that validate best."""
        share = min(1.0, max(1e-4, (self.loss or self.first_loss) / max(1e-9, self.first_loss)))
        return math.sqrt(share) if model.features.is_regression else share

    def _least_tries(self, model: Model) -> int:
        return min(16 if model.features.is_regression else 8, max(3, self.pairs // 24))

    def _roots(self, model: Model) -> float:
        """For each round. They leave most of the sums to the levels below them."""
        affordable = self.pairs / (5 * (ROOT_FACTOR * self._least_tries(model) + 1))
        return min(affordable, self._usual_roots(model))

    def _usual_roots(self, model: Model) -> float:
        return (2.0 if model.features.is_regression else 1.5) * math.sqrt(model.features.outputs)

    def _rate(self, model: Model) -> float:
        """All open trees step at once, so the more of them there are, the less each may take."""
        outputs, roots = model.features.outputs, self._roots(model)
        haste = max(1, FULL_ROUNDS / self.rounds) * self._usual_roots(model) / roots
        rate = min(_RATE * math.sqrt(outputs * haste), 0.4 * outputs / roots, 0.6)
        # The last rounds average out the noise of the earlier ones.
        return rate * self.slowing * min(1, max(0.3, 3 * (1 - self.grown / self.rounds)))

    def _splits(self, model: Model, sums: Doubles, cohort: Cohort, penalty: Penalty) -> "_Splits":
        candidates, (clients, dispersion) = model.candidates, model.scales[::-1]
        (left_g, left_h), (step_g, step_h) = sums.reshape(2, -1), model.steps.reshape(2, -1)
        total_g, total_h = left_g[candidates.totals], left_h[candidates.totals].clip(1e-9)
        sides = np.stack([left_h, total_h - left_h]).clip(1e-9)
        rows, is_regression = cohort.rows / model.parts, model.features.is_regression
        ridge = penalty.l2 * rows + (
            10 if is_regression else 1 + 12 * self._unexplained(model) ** 2
        )
        share = sides[0] / sides.sum(axis=0)
        contrast = left_g - share * total_g
        contrast = np.sign(contrast) * (abs(contrast) - penalty.l1 * rows).clip(0)
        # The clients' rounding errors count as further noise.
        rounding = clients * (step_g**2 / 12 + (step_h * total_g / total_h) ** 2 / 6)
        curvature = share * sides[1] + ridge + rounding * (1 + share**2) / dispersion
        least = 1.0 if is_regression else 0.1
        is_real = candidates.tests[:, 2] != NO_CUT
        is_sound = sides.min(axis=0) >= np.maximum(least, 0.4 * step_h * math.sqrt(clients))
        gains = contrast**2 / curvature / dispersion * (is_real & is_sound)
        tried = candidates.tests[is_real, 0]
        seen = (
            np.bincount(tried, w, len(self.gains[0])) for w in (gains[is_real].clip(0, 30), None)
        )
        self.gains = 0.98 * self.gains + list(seen)
        firsts = np.unique(candidates.totals)
        self._note_roots(model, left_g[firsts], left_h[firsts], ridge)

        least_gain = 0.1 * math.log(1 + model.tries)
        assert model.bins is not None
        if model.bins.cut_counts.sum() <= _FEW_CUTS:
            # Once their main effects are fitted, no root would split to reach the interactions.
            gains = gains + 2 * least_gain * (is_real & is_sound)
        best = np.lexsort((-gains, candidates.leaves))[firsts]
        # Few leaves fail this. The room in the next round decides which of them grow on.
        is_split = gains[best] > least_gain
        best, rate = best[is_split], self._rate(model)
        gaps = rate * (-contrast[best] / curvature[best]).clip(-_LARGEST_GAP, _LARGEST_GAP)
        step, nodes = rate * math.sqrt(dispersion) / 2, model.leaves[is_split]
        codes = nearest_codes(gaps * np.sqrt(model.forest.hessians[nodes]) / step)
        size = max(0.0, math.log(cohort.rows / 30_000, 3))
        depth = min(14, max(4, 1.2 / self._unexplained(model) ** 2) + size)
        may_open = (sides[:, best] > 4 * least) & (model.forest.depths[nodes] + 1.5 < depth)
        promise = (sides[:, best] * np.sqrt(gains[best]) * may_open).T.ravel()
        tests, odds = candidates.tests[best, :3], nearest_odds(*sides[:, best])
        return _Splits(step, is_split.astype(np.int64), tests, odds, codes, promise)

    def _note_roots(
        self, model: Model, gradients: Doubles, hessians: Doubles, ridge: float
    ) -> None:
        is_root = model.forest.depths[model.leaves] == 0
        outputs = model.forest.outputs[model.leaves[is_root]]
        self.hessians, self.offsets = self.hessians.copy(), self.offsets.copy()
        self.hessians[outputs] = np.maximum(hessians[is_root], self.hessians[outputs] / 2)
        steps = -gradients[is_root] / (self.hessians[outputs] + ridge)
        self.offsets[outputs] = 0.3 * steps.clip(-1, 1)

    def _new_roots(self, model: Model, count: int) -> Integers:
        """The first `count` are to be open. A new forest has one for every output's offset."""
        outputs = model.features.outputs
        own = (
            self.next_output + np.arange(max(count, outputs * (not len(model.forest))))
        ) % outputs
        values = self.offsets[own] * (np.arange(len(own)) < outputs)
        self.offsets = self.offsets * ~np.isin(np.arange(outputs), own)
        self.next_output = (self.next_output + count) % outputs
        codes = nearest_codes(np.stack([values, self.hessians[own].clip(0.01)]) / CODE_UNIT)
        return np.column_stack([own, *codes])

    def _level_changes(self, model: Model) -> Integers:
        """Features whose candidates gain more are tried more often."""
        if not self.gains.any() or (self.grown > 4 and self.grown % _ROUNDS_A_WEIGHING):
            return _NONE
        means, prior = self.gains[0] / (self.gains[1] + 5), model.features.draw_weights
        weights = (1 + 2 * means / max(1e-9, means @ prior / prior.sum())) ** 2
        return np.asarray((nearest_codes(weights) - 1).clip(0, MOST_LEVEL) - model.levels)

    def _grown(
        self, model: Model, cohort: Cohort, dispersion: float, splits: "_Splits | None" = None
    ) -> Model:
        splits, least = splits or _Splits(), self._least_tries(model)
        self.due += self._roots(model)
        count = max(int(self.due), not splits.promise.any())
        room = max(0, (self.pairs - count * (ROOT_FACTOR * least + 1)) // (least + 1))
        opened = np.argsort(-splits.promise, stable=True)[:room]
        roots = self._new_roots(model, count)
        is_open: np.ndarray = np.append(
            np.zeros_like(splits.promise, np.int64), np.arange(len(roots)) < count
        )
        is_open[opened] = splits.promise[opened] > 0
        tries = self.pairs // (is_open.sum() + (ROOT_FACTOR - 1) * count) - 1
        self.due, self.grown = max(0, self.due - count), self.grown + 1
        scales = dispersion, cohort.clients, int(np.clip(tries, least, _MOST_TRIES)), _parts(cohort)
        new = roots, is_open, self._level_changes(model)
        return model.extended(Growth(splits.step, *scales, *splits[1:5], *new).record())


class _Splits(NamedTuple):
    step: float = 0.0
    is_split: Integers = _NONE
    tests: Integers = _NONE.reshape(0, 3)
    odds: Integers = _NONE
    gaps: Integers = _NONE
    # By child: what splitting it further may gain, or 0 if it stays a leaf.
    promise: Doubles = np.zeros(0)


def _parts(cohort: Cohort) -> int:
    parts: int = math.ceil(cohort.rows / _ROWS_A_ROUND)
    return parts


@dataclass
class PrivateBoosting(Boosting):
    """Totally random trees with Newton leaves (Maddock et al., 2022). No split depends on the data,
    so a row adds to one pair of sums in each tree, and only those sums need noise.
    """

    # The deviation of the noise in a total of gradients.
    noise: float = 0.0

    def most_growth(self, model: Model) -> int:
        return 500 + 16 * model.features.outputs * int(2**_MOST_PRIVATE_DEPTH)

    def next(
        self, model: Model, sums: Doubles, losses: Losses | None, cohort: Cohort, penalty: Penalty
    ) -> Model:
        gradients, hessians = sums.reshape(2, -1)
        gradients = np.sign(gradients) * (abs(gradients) - penalty.l1 * cohort.rows).clip(0)
        # This ridge shrinks the leaves whose sums are mostly noise.
        ridge = 1 + penalty.l2 * cohort.rows + _PRIVATE_RIDGE * self.noise
        values = (-gradients / (hessians.clip(0) + ridge)).clip(-_LARGEST_GAP, _LARGEST_GAP)
        rate = _PRIVATE_RATE * min(1, max(0.3, 2 * (1 - self.grown / self.rounds)))
        model = model.extended(record(Kind.LEAVES, (), nearest_codes(rate * values / CODE_UNIT)))
        return self._grown(model, cohort, 1.0)

    def _grown(
        self, model: Model, cohort: Cohort, dispersion: float, splits: _Splits | None = None
    ) -> Model:
        """A whole tree for each output."""
        assert model.bins is not None
        bins, scales = model.bins, (0.0, dispersion, cohort.clients, 0, 1)
        roots = self._new_roots(model, model.features.outputs)
        self.grown += 1
        unsplit = Growth(*scales, *_Splits()[1:5], roots, np.ones_like(roots[:, 0]), _NONE)
        model = model.extended(unsplit.record())
        # Each level halves a leaf's sums, and leaves the noise as it is.
        depth = math.log2(self.hessians.mean() / self.noise) - 1.6 if self.noise else 3
        for _ in range(min(_MOST_PRIVATE_DEPTH, max(3, round(depth)))):
            forest, leaves, seed = model.forest, model.leaves, model.seed + (model.growths << 32)
            drawn = draw_candidates(forest, leaves, bins, model.features.draw_weights, 8, seed)
            first, count = drawn.spans[leaves].T
            if not (count > 1).all():
                break
            zeros, is_open = np.zeros_like(leaves), np.ones(2 * len(leaves), np.int64)
            splits = _Splits(0, zeros + 1, drawn.tests[first + 1, :3], zeros, zeros)
            growth = Growth(*scales, *splits[1:5], roots[:0], is_open, _NONE)
            model = model.extended(growth.record())
        return model
