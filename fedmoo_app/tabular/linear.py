"""Linear, logistic and multinomial regression on summed derivatives (GLORE; Wu et al., 2012).

Newton's method gives the pooled fit with its standard errors. Where the Hessian is too large to
send, L-BFGS needs only the gradient.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.tabular.features import Doubles, Features, Integers
from fedmoo_app.tabular.history import Derivatives, Kind, Model, record

# A term is collinear if the earlier ones leave less than this share of its sum of squares.
_COLLINEAR = 1e-9
# Of the Newton decrement, which is the squared distance from the optimum in standard errors.
_CONVERGED, _FLAT, _CLOSE = 1e-14, 1e-6, 1e-3
# How many rounds a fit that has converged waits for a client that is away.
_MOST_WAITS = 20
_MEMORY = 10


class Design:
    """The terms: the intercept, and each standardised feature but a column's commonest category.

    Of several classes the first has no coefficients, and the others' are log-odds against it.
    """

    def __init__(self, features: Features) -> None:
        self.features = features
        self.references = {
            column: places[int(features.mean[places].argmax())]
            for column, places in features.columns.items()
            if len(places) > 1
        }
        self.used: Integers = np.setdiff1d(np.arange(features.count), [*self.references.values()])
        self.is_multinomial = features.outputs > 1 and not features.is_regression
        self.shape = features.outputs - self.is_multinomial, 1 + len(self.used)
        self.size = math.prod(self.shape)
        # All targets of a regression have the same Hessian.
        self.hessian_side = self.size if self.is_multinomial else self.shape[1]

    def sums_size(self, derivatives: Derivatives) -> int:
        triangle = self.hessian_side * (self.hessian_side + 1) // 2
        first = len(LinearLosses._fields) + self.shape[0] + self.size
        return (0, first, first + triangle)[derivatives]

    @cached_property
    def units(self) -> Doubles:
        """By term: how far it moves with a category, or with one deviation of a number."""
        features = self.features
        return np.append(1.0, np.where(features.is_indicator, 1 / features.std, 1)[self.used])

    def matrix(self, raw: NDArray[Any]) -> Doubles:
        """Rows x terms. A gap counts as the mean."""
        x = np.ones((len(raw), self.shape[1]))
        x[:, 1:] = (raw[:, self.used] - self.features.mean[self.used]) / self.features.std[
            self.used
        ]
        x[np.isnan(x)] = 0
        return x

    def by_output(self, coefficients: Doubles) -> Doubles:
        own = coefficients.reshape(self.shape) if len(coefficients) else np.zeros(self.shape)
        return np.pad(own, ((int(self.is_multinomial), 0), (0, 0)))

    def hessian(self, x: Doubles, weights: Doubles, chances: Doubles) -> Doubles:
        """The upper triangle. `weights` are by row, and `chances` outputs x rows."""
        if not self.is_multinomial:
            own = (
                weights if self.features.is_regression else weights * chances[0] * (1 - chances[0])
            )
            return np.asarray(((x.T * own) @ x)[np.triu_indices(x.shape[1])])
        count, terms = self.shape
        blocks = np.zeros((count, terms, count, terms))
        for first, second in itertools.combinations_with_replacement(range(count), 2):
            own = weights * chances[1 + first] * ((first == second) - chances[1 + second])
            blocks[first, :, second] = (x.T * own) @ x
        return blocks.reshape(self.size, self.size)[np.triu_indices(self.size)]

    def to_own_units(self) -> Doubles:
        """The matrix that turns one output's coefficients into those of the raw columns."""
        mean, std = self.features.mean[self.used], self.features.std[self.used]
        matrix = np.diag(np.append(1.0, 1 / std))
        matrix[0, 1:] = -mean / std
        return matrix


class LinearLosses(NamedTuple):
    """They come before each output's squared gradients, the gradient and the Hessian."""

    rows: float
    # Those that do not count exactly once in the task's own loss.
    weighted_rows: float
    # A site may withhold the rest as zeros.
    scored_rows: float
    loss: float
    validation_rows: float
    validation_loss: float


@dataclass
class LinearFit:
    """Its fields are its state in a checkpoint, so their arrays are replaced, not written into."""

    has_hessian: bool
    # The rounds that it may still take.
    rounds: int
    # The precision of a Gaussian prior on each coefficient in `Design.units`, or 0.
    prior: float = 0.0
    # The last coefficients that lowered the objective, with what the clients sent for them.
    point: Doubles = field(default_factory=lambda: np.zeros(0))
    gradient: Doubles = field(default_factory=lambda: np.zeros(0))
    hessian: Doubles = field(default_factory=lambda: np.zeros((0, 0)))
    losses: list[float] = field(default_factory=list)
    squared_gradients: Doubles = field(default_factory=lambda: np.zeros(0))
    objective: float = 0.0
    decrement: float = 0.0
    direction: Doubles = field(default_factory=lambda: np.zeros(0))
    # Of L-BFGS: pairs of a step and the change in the gradient.
    memory: Doubles = field(default_factory=lambda: np.zeros(0))
    # By term, as `most_rows` rows show it: its regression on the earlier ones, if it is collinear.
    aliases: Doubles = field(default_factory=lambda: np.zeros((0, 0)))
    most_rows: float = 0.0
    waits: int = 0
    is_penalised: bool = False
    # "converged", "separated" or "stopped", once it has ended.
    outcome: str = ""

    @property
    def loss(self) -> float | None:
        """The mean validation loss at `point`."""
        own = LinearLosses(*self.losses) if self.losses else None
        return own.validation_loss / own.validation_rows if own and own.validation_rows else None

    @property
    def is_collinear(self) -> NDArray[np.bool_]:
        return np.asarray(np.diag(self.aliases) != 0)

    def begin(self, model: Model, design: Design) -> Model:
        start = model.coefficients if len(model.coefficients) else np.zeros(design.size)
        return self._asking(model, start)

    def kept(self, model: Model) -> Doubles:
        """Newton's next point is better than the last; that of L-BFGS is only a trial."""
        return model.coefficients if self.has_hessian or not len(self.point) else self.point

    def next(self, model: Model, design: Design, sums: Doubles, l2: float, is_whole: bool) -> Model:
        """`is_whole` says that every client has answered."""
        ends = np.cumsum([len(LinearLosses._fields), design.shape[0], design.size])
        head, squares, gradient, triangle = np.split(sums, ends)
        losses, at = LinearLosses(*head.tolist()), model.coefficients
        ridge = l2 * losses.rows + self.prior * design.units**2
        ridge = np.tile(np.append(0, ridge[1:]), design.shape[0])
        gradient, self.is_penalised = gradient + ridge * at, bool(ridge.any())
        # A regression's loss is the mean squared error, and its derivatives are of half the sum.
        factor = design.shape[0] / 2 if model.features.is_regression else 1
        objective = factor * losses.loss + float(ridge @ at**2) / 2
        self.rounds -= 1
        is_comparable = bool(self.losses) and self.losses[:3] == list(losses[:3])
        if is_comparable and self._has_overshot(at, losses, objective, gradient):
            following = self.point + (at - self.point) / 3
        else:
            if is_comparable and not self.has_hessian:
                self._remember(at - self.point, gradient - self.gradient)
            self.point, self.gradient, self.objective = at, gradient, objective
            self.losses, self.squared_gradients = list(losses), squares
            if self.has_hessian:
                self._newton(design, triangle, ridge)
            else:
                self._quasi_newton(design, ridge)
            self._judge(design, is_whole)
            following = at + self.direction
        if self.rounds <= 0:
            self.outcome = self.outcome or "stopped"
        # Beside trees, a small site sends only its Hessian's diagonal, so a step may overshoot.
        is_untried = self.outcome == "stopped" and self.prior
        is_last_trial = is_untried or (self.outcome and not self.has_hessian)
        return self._asking(model, self.point if is_last_trial else following)

    def covariance(self, design: Design) -> Doubles:
        """Of the coefficients in `hessian`, before a regression's residual variance."""
        free = self._free(design)
        covariance = np.zeros_like(self.hessian)
        covariance[np.ix_(free, free)] = _solve(self.hessian[np.ix_(free, free)], np.eye(len(free)))
        return covariance

    def collinear_terms(self) -> Iterator[tuple[int, list[int]]]:
        """Each with the terms that determine it, the intercept aside."""
        for term in np.flatnonzero(self.is_collinear).tolist():
            yield term, (1 + np.flatnonzero(abs(self.aliases[term, 1:term]) > 1e-4)).tolist()

    def _asking(self, model: Model, coefficients: Doubles) -> Model:
        wanted = Derivatives.NONE if self.outcome else Derivatives(1 + self.has_hessian)
        return model.extended(record(Kind.COEFFICIENTS, coefficients, [wanted]))

    def _has_overshot(
        self, at: Doubles, losses: LinearLosses, objective: float, gradient: Doubles
    ) -> bool:
        if self.decrement < _FLAT:
            return False
        if losses.scored_rows == losses.rows:
            return objective > self.objective + 1e-7 * (1 + abs(self.objective))
        return bool((at - self.point) @ (gradient + 0.9 * self.gradient) > 0)

    def _free(self, design: Design) -> Integers:
        return np.flatnonzero(~np.resize(self.is_collinear, design.hessian_side))

    def _newton(self, design: Design, triangle: Doubles, ridge: Doubles) -> None:
        side, terms = design.hessian_side, design.shape[1]
        hessian = np.zeros((side, side))
        hessian[np.triu_indices(side)] = triangle
        self.hessian = hessian + np.triu(hessian, 1).T + np.diag(ridge[:side])
        if self.losses[0] > self.most_rows or not len(self.aliases):
            self.aliases, self.most_rows = _aliases(self.hessian[:terms, :terms]), self.losses[0]
        free, gradient = self._free(design), self.gradient.reshape(-1, side).T
        direction = np.zeros_like(gradient)
        direction[free] = -_solve(self.hessian[np.ix_(free, free)], gradient[free])
        self.direction = direction.T.ravel()

    def _remember(self, step: Doubles, change: Doubles) -> None:
        if step @ change > 1e-10 * np.linalg.norm(step) * np.linalg.norm(change):
            pairs = self.memory.reshape(-1, 2, len(step))[1 - _MEMORY :]
            self.memory = np.concatenate([pairs, [[step, change]]])

    def _quasi_newton(self, design: Design, ridge: Doubles) -> None:
        """The two-loop recursion (Nocedal, 1980), from the diagonal of the Hessian at zero."""
        diagonal = self.losses[0] / (1 if design.features.is_regression else 4) + ridge + 1e-9
        pairs, own, shares = self.memory.reshape(-1, 2, design.size), -self.gradient, []
        for step, change in pairs[::-1]:
            shares.append(step @ own / (step @ change))
            own = own - shares[-1] * change
        own = own / diagonal
        if len(pairs):
            step, change = pairs[-1]
            own *= step @ change / (change @ (change / diagonal))
        else:
            # Correlated features would make a longer first step overshoot.
            own /= max(1.0, float(np.linalg.norm(own)))
        for (step, change), share in zip(pairs, shares[::-1], strict=True):
            own = own + step * (share - change @ own / (step @ change))
        self.direction = own

    def _judge(self, design: Design, is_whole: bool) -> None:
        before, self.decrement = self.decrement, float(-self.gradient @ self.direction)
        outcome = ""
        if self.decrement < (_CLOSE if self.prior else _CONVERGED if self.has_hessian else _FLAT):
            outcome = "converged"
        elif 0.05 * before < self.decrement < before < _FLAT:
            # Near a finite optimum Newton's method converges quadratically, and its steps vanish.
            is_moving = abs(self.direction.reshape(design.shape) * design.units).max() > 0.01
            outcome = (
                "separated" if is_moving and not design.features.is_regression else "converged"
            )
        self.waits = 0 if is_whole else self.waits + bool(outcome)
        if is_whole or self.waits > _MOST_WAITS:
            self.outcome = outcome


def _solve(matrix: Doubles, right: Doubles) -> Doubles:
    """Under separation the matrix is all but singular, so it is scaled and gets a tiny ridge."""
    scale = 1 / np.sqrt(np.diag(matrix).clip(1e-12))[:, None]
    scaled = matrix * scale * scale.T + 1e-15 * len(matrix) * np.eye(len(matrix))
    try:
        return np.asarray(scale * np.linalg.solve(scaled, scale * right))
    except np.linalg.LinAlgError:
        return np.asarray(scale * np.linalg.lstsq(scaled, scale * right)[0])


def _aliases(hessian: Doubles) -> Doubles:
    """By the sweep operator, in the order of the terms, so that the later of a pair is left out.

    A collinear term has 1 on the diagonal, and every other has a row of zeros.
    """
    swept, aliases = hessian.copy(), np.zeros_like(hessian)
    for term in range(len(hessian)):
        pivot, row = swept[term, term], swept[term, term + 1 :]
        if pivot <= _COLLINEAR * max(hessian[term, term], 1e-3 * hessian[0, 0]):
            aliases[term, :term], aliases[term, term] = swept[:term, term], 1
            row[:] = 0
            continue
        row /= pivot
        others = np.arange(len(hessian)) != term
        swept[others, term + 1 :] -= np.outer(swept[others, term], row)
    return aliases
