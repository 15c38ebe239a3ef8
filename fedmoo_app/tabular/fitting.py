"""The server's side of a table's fit: trees, a linear model, or both in the same rounds."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedmoo_app.tabular import LINEAR, TREES
from fedmoo_app.tabular.bins import MOST_BINS
from fedmoo_app.tabular.boosting import (
    FULL_ROUNDS,
    Boosting,
    Cohort,
    Losses,
    Penalty,
    PrivateBoosting,
)
from fedmoo_app.tabular.features import Doubles, Features
from fedmoo_app.tabular.history import Derivatives, Kind, Model, record
from fedmoo_app.tabular.linear import Design, LinearFit

# The payload of a client's whole run without a budget, and the most that a budget raises it by.
_USUAL_BYTES, _MOST_STRETCH = 950_000, 4
# Measured: the bytes of a pair of sums with its share of the download, and of the rest of a round.
_PAIR_BYTES, _ROUND_BYTES = 1.17, 130
_LEAST_PAIRS = 24
# A table with more outputs than this gets more bytes.
_USUAL_OUTPUTS = 7
NEWTON_ROUNDS, _MOST_HESSIAN_SIDE = 8, 2000
# Beside trees, a linear model takes at most these rounds.
_RIVAL_ROUNDS = 25
_PRIVATE_BINS = 32
# Without validation samples, the trees need so many rows and rounds to be trusted.
LEAST_UNVALIDATED_ROWS, _LEAST_UNVALIDATED_ROUNDS = 2000, 30
# With these, the cells of the bins are as fine as float32.
_SPARE_PASSES = 3


class Allowance(NamedTuple):
    """The rounds of a run, and the bytes of models and sums that a client may move in them."""

    rounds: int
    nbytes: float = math.inf
    # Under masks, those of an integer. Otherwise they are entropy coded.
    masked_bytes: float = 0.0


def usual_bytes(features: Features, rounds: int, is_budgeted: bool = False) -> float:
    """The most that trees take for a client. A few rounds cannot make use of as many."""
    factor = min(10, max(1, features.outputs / _USUAL_OUTPUTS)) * min(1, 4 * rounds / FULL_ROUNDS)
    return _USUAL_BYTES * factor * (_MOST_STRETCH if is_budgeted else 1)


def linear_round_bytes(design: Design, derivatives: Derivatives) -> int:
    return 8 * (design.size + design.sums_size(derivatives)) + 32


def newton_bytes(design: Design) -> float:
    """Of a usual fit. It is infinite where the server could not solve with the Hessian."""
    rounds = 2 if design.features.is_regression else NEWTON_ROUNDS
    is_possible = design.hessian_side <= _MOST_HESSIAN_SIDE
    return (
        (rounds + 1) * linear_round_bytes(design, Derivatives.HESSIAN) if is_possible else math.inf
    )


@dataclass
class Fit:
    design: Design
    penalty: Penalty
    trees: Boosting | None
    linear: LinearFit | None

    @classmethod
    def sized(
        cls,
        features: Features,
        name: str,
        allowance: Allowance,
        penalty: Penalty,
        is_private: bool = False,
    ) -> "Fit":
        """`name` is the value of `model`."""
        design, (rounds, nbytes, masked_bytes) = Design(features), allowance
        rounds = max(1, rounds)
        if name == LINEAR:
            by_gradients = _RIVAL_ROUNDS * linear_round_bytes(design, Derivatives.GRADIENT)
            has_hessian = newton_bytes(design) < max(nbytes, by_gradients)
            return cls(design, penalty, None, LinearFit(has_hessian, 10**9))
        if is_private:
            return cls(design, penalty, PrivateBoosting(0, rounds, _PRIVATE_BINS, 0), None)
        usual, pair_bytes = usual_bytes(features, rounds, nbytes < math.inf), _PAIR_BYTES
        if masked_bytes and nbytes < math.inf:
            pair_bytes = 2 * masked_bytes + 0.3
            usual *= pair_bytes / _PAIR_BYTES
        linear, spent = (None, 0.0) if name == TREES else _rival(design, nbytes, usual, rounds)
        nbytes = min(nbytes - spent, usual - min(spent, usual / 5))
        bins = int(min(MOST_BINS, nbytes / 20 / pair_bytes / max(1, 3 * len(features.numbers))))
        passes = min(rounds // 8, 3 if bins >= 32 else 1 if bins >= 8 else 0)
        bins = bins if passes else 32
        nbytes -= passes * bins * len(features.numbers) * pair_bytes * 0.7
        pairs = max(_LEAST_PAIRS, int((nbytes / (rounds - passes) - _ROUND_BYTES) / pair_bytes))
        spare = min(_SPARE_PASSES, rounds // 8 - passes) * (passes == 3)
        return cls(design, penalty, Boosting(pairs, rounds - passes, bins, passes, spare), linear)

    def begin(self, model: Model, cohort: Cohort) -> Model:
        model = self.linear.begin(model, self.design) if self.linear else model
        model = self.trees.begin(model, cohort) if self.trees else model
        return self._choosing(model, cohort)

    def sizes(self, model: Model) -> tuple[int, int]:
        """Of the integers and of the real numbers that a client sends for this model."""
        has_losses = len(model.leaves) and not isinstance(self.trees, PrivateBoosting)
        reals = len(Losses._fields) * bool(has_losses) + self.design.sums_size(model.derivatives)
        return len(model.steps), reals

    def most_growth(self, model: Model) -> int:
        """A bound on the bytes that the next round and the end add to the history."""
        linear = 2 * (8 * self.design.size + 16) if self.linear else 0
        return 64 + linear + (self.trees.most_growth(model) if self.trees else 0)

    def next(self, model: Model, totals: Doubles, cohort: Cohort, is_whole: bool) -> Model:
        integers, reals = self.sizes(model)
        of_linear = self.design.sums_size(model.derivatives)
        sums, losses, derivatives = np.split(totals, [integers, integers + reals - of_linear])
        if self.trees and integers:
            own = Losses(*losses.tolist()) if len(losses) else None
            model = self.trees.next(model, sums * model.steps, own, cohort, self.penalty)
        if self.linear and of_linear:
            model = self.linear.next(model, self.design, derivatives, self.penalty.l2, is_whole)
            is_unvalidated = self.linear.outcome and self.linear.loss is None
            if is_unvalidated and cohort.rows < LEAST_UNVALIDATED_ROWS:
                self.trees = None
        return self._choosing(model, cohort)

    @property
    def stop_reason(self) -> str:
        if self.linear and not self.linear.outcome:
            return ""
        return ("plateau" if self.trees.has_ended else "") if self.trees else "converged"

    def closing(self, model: Model) -> bytes:
        """The records that make it the model to save."""
        records = b""
        if self.linear and model.kind == "linear":
            kept = self.linear.kept(model)
            if kept is not model.coefficients:
                records = record(Kind.COEFFICIENTS, kept, [Derivatives.NONE])
        nodes = self.trees.kept_nodes(model) if self.trees else len(model.forest)
        return records + record(Kind.END, [nodes])

    def state(self) -> dict[str, Any]:
        return {name: part and dict(vars(part)) for name, part in self._parts().items()}

    def restore(self, state: dict[str, Any]) -> None:
        """The sizes are those that the run began with, whatever its budget is now."""
        kind = type(self.trees) if self.trees else Boosting
        self.trees = state["trees"] and kind(**state["trees"])
        self.linear = state["linear"] and LinearFit(**state["linear"])

    def _parts(self) -> dict[str, Boosting | LinearFit | None]:
        return {"trees": self.trees, "linear": self.linear}

    def _choosing(self, model: Model, cohort: Cohort) -> Model:
        has_trees = self.trees is not None
        if self.trees and self.linear:
            of_trees, of_linear = self.trees.best_loss, self.linear.loss
            if of_trees is None or of_linear is None:
                is_large = cohort.rows >= LEAST_UNVALIDATED_ROWS
                is_grown = self.trees.grown >= _LEAST_UNVALIDATED_ROUNDS
                has_trees = of_linear is None and is_large and is_grown
            else:
                has_trees = of_trees < of_linear
        if has_trees == (model.kind == "trees"):
            return model
        return model.extended(record(Kind.CHOICE, (), [has_trees]))


def _rival(
    design: Design, nbytes: float, usual: float, rounds: int
) -> tuple[LinearFit | None, float]:
    """The linear model that competes with trees, and its bytes. A prior keeps it from overfitting
    a table with few rows for its columns.
    """
    features = design.features
    prior = max(1.0, (len(features.numbers) + len(features.columns)) / 4)
    by_gradients = _RIVAL_ROUNDS * linear_round_bytes(design, Derivatives.GRADIENT)
    nbytes = min(nbytes / 2, max(by_gradients, min(nbytes, usual) / 10))
    has_hessian = newton_bytes(design) <= nbytes
    each = linear_round_bytes(design, Derivatives(1 + has_hessian))
    most = min(_RIVAL_ROUNDS, int(nbytes / each))
    if not has_hessian and most < min(4, rounds):
        return None, 0
    spent = newton_bytes(design) if has_hessian else min(most, rounds) * each
    return LinearFit(has_hessian, most, prior), spent
