"""A design point: one training run, kept as one line of a sweep's results."""

import math
from dataclasses import astuple, dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from fedmoo_app.records.base import Record
from fedmoo_app.records.results import Results, RunSize, Scores

# Stored as null where training diverged.
Loss = Annotated[float, BeforeValidator(lambda loss: math.nan if loss is None else loss)]
Accuracy = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Complexity:
    """Zero for separated classes; comparable only under the same embedding."""

    csg: float
    auls: float
    cmsauls: float


class CurveScore(Record):
    round: NonNegativeInt
    loss: Loss
    accuracy: Accuracy


class CurveEntry(Record):
    round: NonNegativeInt
    loss: Loss
    accuracy: Accuracy | None = None
    score: float | None = None
    total_bytes: NonNegativeInt
    spend: float | None = None
    modelled_seconds: float | None = None
    validation: Scores | None = None
    objective: float | None = None
    criteria: dict[str, float | None] | None = None
    clients: dict[str, Scores] = Field(default_factory=dict)


class _Measured(RunSize):
    """`loss`, `accuracy` and `score` are the median test scores of the last five rounds."""

    id: str
    dataset: str
    seed: int
    settings: dict[str, Any]
    samples_per_client: float = Field(gt=0, allow_inf_nan=False)
    loss: Loss


class DesignPoint(_Measured, Results):
    """Format 2 is for a kind of job that the planner does not learn from.

    It has no `complexity`, and may lack classes and `accuracy`. Its `score` is the main metric's.
    """

    format: Literal[1, 2]  # type: ignore[assignment]
    classes: NonNegativeInt
    complexity: Complexity | None = None
    accuracy: Accuracy | None = None
    score: float | None = None
    curve: tuple[CurveEntry, ...] = ()
    # What a plan set in place of `settings`.
    planned_settings: dict[str, Any] = Field(default_factory=dict)
    # The named methods that it is a run of, each with its place among those of the sweep file.
    methods: dict[str, NonNegativeInt] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.format == 1 and None in (self.complexity, self.accuracy):
            raise ValueError("needs its complexity and its accuracy")
        return self


class Measurement(_Measured):
    """The part of a design point that a surrogate learns from, and keeps in its file."""

    classes: int = Field(ge=2)
    complexity: Complexity
    accuracy: Accuracy
    curve: tuple[CurveScore, ...] = ()

    @property
    def partitions(self) -> int:
        return int(self.settings["num-partitions"])

    @model_validator(mode="after")
    def _is_evidence(self) -> Self:
        for key, default in (("num-partitions", None), ("batch-size", 1), ("local-epochs", 1)):
            value = self.settings.get(key, default)
            if not isinstance(value, int | float) or not value > 0:
                raise ValueError(f"settings need a positive {key}")
        if not (self.n_sc <= self.n_ac <= self.partitions and self.rounds):
            raise ValueError("expected n_sc <= n_ac <= num-partitions, and a round or more")
        figures = (*astuple(self.complexity), self.loss, *(score.loss for score in self.curve))
        if not all(0 <= figure < math.inf for figure in figures):
            raise ValueError("losses and complexity must be finite and not negative")
        return self
