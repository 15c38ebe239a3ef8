"""The interface between the planner and whatever knows how designs will turn out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fedmoo_app.records.plan import PlanPoint, SafePlan
from fedmoo_app.records.surrogate_file import Choice, Target
from fedmoo_app.records.traits import Traits
from fedmoo_app.surrogate.arrays import Floats
from fedmoo_app.surrogate.designs import Designs
from fedmoo_app.surrogate.question import Question


def to_badness(target: Target, scores: ArrayLike) -> Floats:
    """The log of the loss, or the log-odds of an error. Both are unbounded, and lower is better."""
    values = np.asarray(scores, dtype=np.float64)
    if target == "loss":
        return np.asarray(np.log(values.clip(min=1e-4)))
    return np.asarray(np.log(1 / values.clip(1e-3, 1 - 1e-3) - 1))


def from_badness(target: Target, badness: ArrayLike) -> Floats:
    odds: Floats = np.exp(np.asarray(badness, dtype=np.float64).clip(-20, 20))
    return odds if target == "loss" else 1 / (1 + odds)


def stretched(score: Floats) -> Floats:
    """The arcsine scale, on which high and low scores have errors of about the same size."""
    return np.asarray(np.arcsin(np.sqrt(np.clip(score, 0, 1))))


def unstretched(angle: Floats) -> Floats:
    return np.asarray(np.sin(np.clip(angle, 0, np.pi / 2)) ** 2)


class Forecast(NamedTuple):
    """The predicted test loss and score (accuracy, or R² for regression) of each design."""

    loss: Floats
    score: Floats
    # The errors of the scores are expected to be in proportion to this.
    uncertainty: Floats | float = 1.0
    # The spread among an ensemble's members, on the arcsine scale.
    disagreement: Floats | float = 0.0

    @classmethod
    def from_badness(cls, badness: Mapping[Target, Floats]) -> "Forecast":
        return cls(
            from_badness("loss", badness["loss"]), from_badness("accuracy", badness["accuracy"])
        )

    def badness(self, target: Target) -> Floats:
        """The inverse of `from_badness`. Unlike measured scores, these need no clipping."""
        return np.asarray(np.log(self.loss if target == "loss" else 1 / self.score - 1))


class Intervals(NamedTuple):
    """The middle 90% of held-out errors around a forecast, as arrays of shape (designs, 2)."""

    loss: Floats
    score: Floats
    # Of the score as a share of the reference score. It is None if that was never measured.
    kept: Floats | None


class HeldOutErrors(Protocol):
    """How wrong a predictor was on jobs that it was not fitted to."""

    def intervals(self, forecast: Forecast, reference: float) -> Intervals: ...

    def score_to_keep(self, share: float, reference: float, front: Forecast) -> float:
        """The predicted score to aim at, so that a run is likely to keep `share` of `reference`."""


class Predictor(ABC):
    @abstractmethod
    def predict(self, traits: Traits, designs: Designs) -> Forecast | None:
        """Return None if it has no evidence from which to predict this job."""


class ScorePredictor(Predictor):
    """A predictor with evidence, whose forecasts the planner searches."""

    errors: HeldOutErrors
    # What a plan reports as the source of its predictions.
    regressors: dict[str, Choice]

    @abstractmethod
    def predict(self, traits: Traits, designs: Designs) -> Forecast: ...

    def predict_for_search(self, traits: Traits, designs: Designs) -> Forecast:
        """It may leave out `uncertainty`, which only the intervals of a finished plan need."""
        return self.predict(traits, designs)

    @abstractmethod
    def warnings(self, question: Question, chosen: PlanPoint) -> Iterable[str]:
        """Say where the job or the chosen design lies outside the evidence."""


class Rule(Predictor):
    """A predictor without evidence. There is nothing to search, so it recommends one design."""

    def predict(self, traits: Traits, designs: Designs) -> None:
        return None

    @abstractmethod
    def recommend(self, question: Question) -> SafePlan: ...


def kept_scale(predicted_kept: Floats) -> Floats:
    """Errors in the share kept grow with the predicted shortfall. Seed noise sets their floor."""
    return np.abs(1 - predicted_kept) + 0.01


@dataclass(frozen=True)
class BadnessErrors:
    """The errors of predictions for the counts, as 5% and 95% quantiles on the badness scale."""

    loss: tuple[float, float]
    score: tuple[float, float]
    # Of the share kept, divided by `kept_scale`.
    kept: tuple[float, float] | None
    # Multiplies the errors for a job outside the evidence.
    widening: float = 1.0

    def intervals(self, forecast: Forecast, reference: float) -> Intervals:
        def ends(target: Target, errors: tuple[float, float]) -> Floats:
            moved = forecast.badness(target)[:, None] + self.widening * np.array(errors)
            return np.sort(from_badness(target, moved))

        kept = None
        if self.kept:
            shares = np.minimum(1, forecast.score / reference)
            moves = np.outer(kept_scale(shares), self.widening * np.array(self.kept))
            kept = (shares[:, None] + moves).clip(0, 1)
        return Intervals(ends("loss", self.loss), ends("accuracy", self.score), kept)

    def score_to_keep(self, share: float, reference: float, front: Forecast) -> float:
        return (1 - (1 - share) / self.widening) * reference
