"""The clients' side of a table's fit: a model's margins on their rows, and the sums over those."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.text import finite_number
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.kernels.trees import Bins as BinnedRows
from fedmoo_app.kernels.trees import add_leaves
from fedmoo_app.tabular.bins import Bins
from fedmoo_app.tabular.boosting import Losses
from fedmoo_app.tabular.disclosure import (
    EXACT_FIT_REFUSAL,
    CoarseTable,
    LinearRows,
    coarse_table,
    linear_rows,
    noise_secret,
    perturbed_sums,
)
from fedmoo_app.tabular.features import Doubles, Features, Integers
from fedmoo_app.tabular.forest import UNIT, Forest, change_between
from fedmoo_app.tabular.history import Derivatives, Model
from fedmoo_app.tabular.linear import Design, LinearLosses

_VALUES_AT_ONCE = 2**19
_NO_FOREST = Forest()
# From margins and targets to the sum of a user's loss, and its gradient.
OwnLoss = Callable[[Doubles, NDArray[Any]], tuple[float, Doubles]]


class Terms(NamedTuple):
    """Of some rows. The Hessian is the task's own, times each row's weight."""

    loss: float
    # Outputs x rows.
    gradients: Doubles
    chances: Doubles
    weights: Doubles | float = 1.0


def is_own_objective(spec: str) -> bool:
    name, colon, _ = spec.partition(":")
    return bool(colon) and name.strip().lower() not in ("cross-entropy", "class-weighted", "focal")


class Objective:
    """A client's entry of `objectives`, with its derivatives by the margins."""

    def __init__(
        self, spec: str, features: Features, label_counts: Integers, own: OwnLoss | None = None
    ) -> None:
        name, _, number = (part.strip() for part in spec.lower().partition(":"))
        self._features, self.own = features, own
        self.is_plain = name == "cross-entropy" and not own
        self._gamma, self._class_weights = 0.0, None
        if own or self.is_plain:
            return
        gamma = finite_number(number or "2")
        if features.is_regression:
            problem = "is for task=classification; leave it out for the task's own loss"
            raise SettingError("objectives", spec, problem, "cross-entropy")
        if name == "class-weighted" and not number:
            held = np.count_nonzero(label_counts)
            self._class_weights = label_counts.sum() / (max(1, held) * label_counts.clip(min=1))
            # A validation row of a class that the client does not train on counts once.
            self._class_weights[label_counts == 0] = 1
        elif name == "focal" and gamma is not None and gamma >= 0:
            self._gamma = gamma
        else:
            problem = "is not one of cross-entropy, class-weighted, focal:GAMMA or module:function"
            raise SettingError("objectives", spec, problem, "focal:2")

    def __call__(self, margins: Doubles, targets: NDArray[Any]) -> Terms:
        if self._features.is_regression:
            errors = margins - self._features.standardised_targets(targets)
            terms = Terms(float(np.square(errors).sum()) / len(errors), errors, errors)
        else:
            terms = self._of_classes(margins, targets)
        if self.own and len(targets):
            loss, gradients = self.own(margins, targets)
            terms = terms._replace(loss=loss, gradients=gradients)
        return terms

    def hessians(self, terms: Terms) -> Doubles:
        """The diagonal, as outputs x rows."""
        if self._features.is_regression:
            return np.ones_like(terms.gradients)
        return terms.chances * (1 - terms.chances) * terms.weights

    def _of_classes(self, margins: Doubles, targets: Integers) -> Terms:
        if len(margins) == 1:
            chances = 1 / (1 + np.exp(-margins.clip(-700, 700)))
            gradients = chances - targets
            right = np.where(targets == 1, chances[0], 1 - chances[0])
        else:
            chances, rows = np.exp(margins - margins.max(axis=0)), np.arange(len(targets))
            chances /= chances.sum(axis=0)
            gradients, right = chances.copy(), chances[targets, rows]
            gradients[targets, rows] -= 1
        losses, gamma = -np.log(right.clip(1e-16)), self._gamma
        if self._class_weights is not None:
            weights = self._class_weights[targets]
            return Terms(float((weights * losses).sum()), gradients * weights, chances, weights)
        if not gamma:
            return Terms(float(losses.sum()), gradients, chances)
        wrong = (1 - right).clip(1e-12)
        slope = wrong**gamma * (1 + gamma * right * losses / wrong)
        # The true Hessian may be negative. This one is exact where the model is sure and right.
        weights = slope * (1 + gamma * right)
        return Terms(float((wrong**gamma * losses).sum()), gradients * slope, chances, weights)


class Rows:
    """Some rows of a split. It keeps their bins, and their margins under the last forest it saw.

    With a `table`, they are rows of that instead.
    """

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        rows: Integers,
        design: Design,
        table: CoarseTable | None = None,
    ) -> None:
        self._dataset, self._split, self.rows, self._design = dataset, split, rows, design
        self.table = table
        self._bins: Bins | None = None
        self._binned: BinnedRows = np.zeros((0, 0), np.uint8)
        self._forest, self._margins = _NO_FOREST, np.zeros((0, 0), np.int64)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def targets(self) -> NDArray[Any]:
        return np.concatenate([targets for _, targets in self._pieces()])

    def part(self, number: int, count: int) -> "Rows":
        return Rows(self._dataset, self._split, self.rows[number::count], self._design, self.table)

    def coarsened(self, least: int) -> "Rows":
        table = coarse_table(self.raw(), self.targets, self._design.features, least)
        return Rows(self._dataset, self._split, np.arange(len(table.raw)), self._design, table)

    def raw(self) -> NDArray[Any]:
        return np.concatenate([raw for raw, _ in self._pieces()])

    def standardised(self) -> NDArray[np.float32]:
        return np.concatenate([self._dataset.standardised(raw) for raw, _ in self._pieces()])

    def binned(self, bins: Bins) -> BinnedRows:
        if bins is not self._bins:
            pieces = [bins.of(self._dataset.standardised(raw)) for raw, _ in self._pieces()]
            self._bins, self._binned, self._forest = bins, np.concatenate(pieces), _NO_FOREST
        return self._binned

    def margins(self, model: Model) -> Doubles:
        """Outputs x rows, of whichever kind the model has chosen."""
        if model.kind == "trees":
            return self.tree_margins(model, model.forest)
        coefficients = self._design.by_output(model.coefficients)
        return np.concatenate([coefficients @ x.T for x, _ in self.matrices()], axis=1)

    def tree_margins(self, model: Model, forest: Forest) -> Doubles:
        shape = model.features.outputs, len(self)
        if not (model.bins and len(forest)):
            return np.zeros(shape)
        binned = self.binned(model.bins)
        if forest is not self._forest:
            change = change_between(self._forest, forest)
            if change.is_from_zero or self._forest is _NO_FOREST:
                self._margins = np.zeros(shape, np.int64)
            add_leaves(binned, change.trees, forest.tests, change.values, self._margins)
            self._forest = forest
        return self._margins * UNIT

    def split_sums(
        self, model: Model, terms: Doubles, least: int = 0, site_secret: bytes = b""
    ) -> Doubles:
        """Of the gradients and the Hessians in `terms`, on the left of each candidate."""
        assert model.bins is not None
        if self.table:
            secret = noise_secret(self.table, model, site_secret)
            return perturbed_sums(model, self.binned(model.bins), terms, least, secret)
        return model.split_sums(self.binned(model.bins), terms)[:, :2].T * UNIT

    def matrices(self) -> Iterator[tuple[Doubles, NDArray[Any]]]:
        return ((self._design.matrix(raw), targets) for raw, targets in self._pieces())

    def _pieces(self) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """At least one, even without rows."""
        features = self._design.features
        if not len(self):
            kind = np.float32 if features.is_regression else np.int64
            yield np.zeros((0, features.count), np.float32), np.zeros(0, kind)
        size = max(256, _VALUES_AT_ONCE // features.count)
        for start in range(0, len(self), size):
            rows, table = self.rows[start : start + size], self.table
            yield (
                (table.raw[rows], table.targets[rows])
                if table
                else self._dataset.raw(self._split, rows)
            )


class Noise(NamedTuple):
    """Of a private round. Each row's terms have an L2 norm of at most `clip` times its `share`."""

    clip: float
    multiplier: float
    normal: Callable[[int], Doubles]
    # By training row: one over the rows of its subject.
    shares: Doubles


def hessian_scale(features: Features) -> float:
    """What Hessians are multiplied by before clipping and noise. With two classes, this leaves
    every row within a norm of 1.
    """
    return 0.5 if features.is_regression else 3.0


class Disclosure(NamedTuple):
    """How `min-category-rows` holds for a client."""

    least_rows: int = 0
    # The rows that its disclosed means cover, and that it does not train on.
    other_rows: int = 0
    # Whether a linear model must have the true sums, which may then leave only under a mask.
    is_exact: bool = False
    is_masked: bool = False
    # A real site's own, for the noise in its sums for trees.
    secret: bytes = b""


class ClientRows:
    """One client's, with the sums that it may disclose."""

    def __init__(
        self, train: Rows, validation: Rows, design: Design, objective: Objective, rule: Disclosure
    ) -> None:
        self.train, self.validation, self._design = train, validation, design
        self._objective, self._rule, self._parts = objective, rule, list[Rows]()
        self._linear_rows: dict[Derivatives, LinearRows] = {}
        # The mean over the rows of the latest sums.
        self.train_loss = 0.0

    @cached_property
    def _for_trees(self) -> Rows:
        least = self._rule.least_rows
        return self.train.coarsened(least) if least > 1 else self.train

    def mean_objective(self, model: Model) -> float:
        return self._mean_loss(model, self.train)

    def _mean_loss(self, model: Model, rows: Rows) -> float:
        parts = self._parts if self._parts and rows is self._for_trees else [rows]
        losses = (self._objective(each.margins(model), each.targets).loss for each in parts)
        return math.fsum(losses) / max(1, len(rows))

    def sums(
        self, model: Model, weight: float, rng: np.random.Generator, withholds_loss: bool = False
    ) -> tuple[Doubles, Doubles]:
        """The integers and the real numbers that the model asks for, each times `weight`."""
        integers: Doubles = np.zeros(0)
        reals = [integers]
        if model.bins and model.count_step:
            counts = model.bins.counts(self._for_trees.standardised())
            integers = np.floor(counts / model.steps + rng.random(len(counts)))
            self.train_loss = self._mean_loss(model, self._for_trees)
        if model.derivatives:
            reals.append(self._linear_sums(model, weight, withholds_loss))
        if len(model.leaves):
            sums, losses = self._tree_sums(model)
            integers = _rounded(model, weight * sums, rng)
            # Rounded like this, they have the very same total under masks, and so the trees do too.
            reals.insert(0, np.rint(weight * np.array(losses) / UNIT) * UNIT * (not withholds_loss))
        return integers, np.concatenate(reals)

    def noised_sums(
        self, model: Model, weight: float, rng: np.random.Generator, noise: Noise
    ) -> Doubles:
        """One step of the Gaussian mechanism, whatever trees and tests the server has asked for."""
        if model.count_step or model.derivatives or self._objective.own or not len(model.leaves):
            raise FedmooError("under privacy=sample, it sends nothing but the sums of leaves")
        rows, candidates, scale = self.train, model.candidates, hessian_scale(model.features)
        terms = self._objective(rows.tree_margins(model, model.forest), rows.targets)
        both = np.stack([terms.gradients, scale * self._objective.hessians(terms)])
        both *= noise.shares / np.maximum(1, np.sqrt(np.square(both).sum(axis=(0, 1))) / noise.clip)
        # A server can make a row's terms overflow, and no clip bounds a NaN.
        sums = rows.split_sums(model, np.nan_to_num(both))
        # A row reaches one leaf of each tree, and adds to at most all of that leaf's sums.
        touches = np.bincount(candidates.trees[:, 2]).max() * candidates.spans[:, 1].max()
        deviation = noise.multiplier * noise.clip * math.sqrt(touches)
        sums = sums + deviation * noise.normal(sums.size).reshape(sums.shape)
        return _rounded(model, weight * sums / np.array([[1], [scale]]), rng)

    def _tree_sums(self, model: Model) -> tuple[Doubles, Losses]:
        if len(self._parts) != model.parts:
            self._parts = [self._for_trees.part(n, model.parts) for n in range(model.parts)]
        rows, held_out = self._parts[model.growths % model.parts], self.validation
        terms = self._objective(rows.tree_margins(model, model.forest), rows.targets)
        hessians, least = self._objective.hessians(terms), self._rule.least_rows
        both = np.stack([terms.gradients, hessians])
        if rows.table and rows.table.rare_shares.any() and self._objective.is_plain:
            # The rows left out are spread over all others, so that their classes stay as likely.
            shares = rows.table.rare_shares
            both[0] += shares.sum() * terms.chances - shares[-len(hessians) :, None]
        sums = rows.split_sums(model, both, least, self._rule.secret)
        before, now = (
            self._objective(held_out.tree_margins(model, each), held_out.targets).loss
            for each in (model.earlier, model.forest)
        )
        self.train_loss = terms.loss / max(1, len(rows))
        own = len(rows), terms.loss, float(np.square(terms.gradients).sum()), float(hessians.sum())
        own = own if len(rows) >= least else (0, 0.0, 0.0, 0.0)
        losses = Losses(*own, len(held_out), now, before)
        return sums, losses

    def _linear_sums(self, model: Model, weight: float, withholds_loss: bool) -> Doubles:
        design, allowed, count = self._design, self._allowed(model.derivatives), 0
        coefficients, skipped = design.by_output(model.coefficients), int(design.is_multinomial)
        head = len(LinearLosses._fields)
        sums, loss = np.zeros(design.sums_size(model.derivatives) - head), 0.0
        for x, targets in _matrices(allowed, design) if allowed else self.train.matrices():
            terms, count = self._objective(coefficients @ x.T, targets), count + len(x)
            gradients, loss = terms.gradients[skipped:], loss + terms.loss
            parts = [
                np.square(gradients).sum(axis=1) * (not withholds_loss),
                (gradients @ x).ravel(),
            ]
            if model.derivatives is Derivatives.HESSIAN:
                parts.append(design.hessian(x, np.ones(len(x)) * terms.weights, terms.chances))
            if allowed and not allowed.allows_hessian:
                parts[-1] *= np.equal(*np.triu_indices(design.hessian_side))
            sums += np.concatenate(parts)
        validation = math.fsum(
            self._objective(coefficients @ x.T, targets).loss
            for x, targets in self.validation.matrices()
        )
        self.train_loss = loss / max(1, count)
        scores = np.array([count, loss, len(self.validation), validation]) * (not withholds_loss)
        weighted = count * (weight != 1 or not self._objective.is_plain)
        return weight * np.concatenate([[count, weighted], scores, sums])

    def _allowed(self, derivatives: Derivatives) -> LinearRows | None:
        """None if they are the true rows."""
        least, others, is_exact, is_masked, _ = self._rule
        if least <= 1 or (is_exact and is_masked):
            return None
        if derivatives not in self._linear_rows:
            rows, for_hessian = self.train, derivatives is Derivatives.HESSIAN
            self._linear_rows[derivatives] = linear_rows(
                rows.raw(), rows.targets, self._design, least, others, for_hessian
            )
        allowed = self._linear_rows[derivatives]
        if allowed.problem and is_exact:
            raise FedmooError(f"{EXACT_FIT_REFUSAL}: {allowed.problem}")
        return allowed if allowed.problem else None


def _matrices(rows: LinearRows, design: Design) -> Iterator[tuple[Doubles, NDArray[Any]]]:
    size = max(256, _VALUES_AT_ONCE // design.features.count)
    for start in range(0, len(rows.raw), size):
        yield design.matrix(rows.raw[start : start + size]), rows.targets[start : start + size]


def _rounded(model: Model, sums: Doubles, rng: np.random.Generator) -> Doubles:
    """Small Hessians of many clients must add up, so they are rounded at random. One draw serves
    a whole leaf, which keeps the right side of a split from having a Hessian without rows.
    """
    draws = rng.random(len(model.leaves))[model.candidates.leaves]
    return np.floor(sums.ravel() / model.steps + np.append(np.full(len(draws), 0.5), draws))
