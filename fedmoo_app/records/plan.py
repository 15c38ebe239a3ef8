"""A plan: what `fedmoo plan --json` prints, and a planned run keeps in its summary."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt

from fedmoo_app.base.cost import Downlink
from fedmoo_app.records.base import Config, Record, Versioned
from fedmoo_app.records.design_point import Complexity
from fedmoo_app.records.schema import NoisedSchema
from fedmoo_app.records.surrogate_file import Choice
from fedmoo_app.records.traits import Traits

Interval = tuple[float, float]
Scope = Literal["counts", "all"]


class _Point(Record):
    n_ac: PositiveInt
    n_sc: PositiveInt
    cost_percent: float  # relative to the training traffic of full participation in float32
    megabytes: float  # all traffic, as a budget counts it
    # The run config that reproduces it.
    settings: Config = Field(default_factory=dict)
    # Where the whole run is planned.
    rounds: PositiveInt | None = None
    spend: float | None = None
    modelled_seconds: float | None = None


class PlanPoint(_Point):
    """Intervals span the middle 90% of held-out errors. "Accuracy" is the plan's `metric`."""

    predicted_loss: float
    predicted_accuracy: float
    accuracy_kept: float  # share of the best pair's, or of full participation's under `all`
    loss_interval: Interval
    accuracy_interval: Interval
    kept_interval: Interval | None  # None: no two design points were comparable


class PlanInputs(Record):
    partitions: PositiveInt
    samples_per_client: float
    classes: int
    complexity: Complexity | None
    rounds: PositiveInt
    parameters: PositiveInt
    downlink: Downlink
    download_bytes: int | None
    upload_bytes: int | None
    budget_bytes: float | None
    traits: Traits | None = None


class PilotRun(Record):
    n_ac: int
    n_sc: int
    rounds: int


class Observation(PilotRun):
    """Validation scores after `rounds`, on the same samples for every run."""

    loss: float
    accuracy: float


class Pilot(Record):
    cost_percent: float
    runs: tuple[PilotRun, ...]
    observations: tuple[Observation, ...]


class Plan(Versioned):
    """Every point respects the budget and the fixed keys. Format 3 has no `complexity`."""

    format: Literal[1, 3]  # type: ignore[assignment]
    scope: Scope = "counts"
    metric: str = "accuracy"
    goal: str
    chosen: PlanPoint
    reason: str
    trade_off: PlanPoint
    diminishing_returns: PlanPoint
    front: tuple[PlanPoint, ...] = Field(min_length=1)  # cheapest first
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    regressors: dict[str, Choice]
    inputs: PlanInputs
    dataset: str = ""
    # These say something only in plans of earlier releases, whose pilot corrected the prediction.
    calibrated: bool
    pilot: Pilot | None = None

    def with_points(self, change: Callable[[Any], Any]) -> Self:
        named = ("chosen", "trade_off", "diminishing_returns")
        changed = {name: change(getattr(self, name)) for name in named}
        return self.model_copy(update=changed | {"front": tuple(map(change, self.front))})


class SafePoint(_Point):
    predicted_loss: None
    predicted_accuracy: None


class SafePlan(Versioned):
    """Format 2: a cautious choice, for a kind of job that the surrogate has no evidence for."""

    format: Literal[2]  # type: ignore[assignment]
    scope: Scope = "counts"
    chosen: SafePoint
    reason: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    dataset: str

    def with_points(self, change: Callable[[Any], Any]) -> Self:
        return self.model_copy(update={"chosen": change(self.chosen)})


class Counts(Record):
    """The counts of a run, and the plan that chose them, if one did."""

    n_ac: PositiveInt
    n_sc: PositiveInt
    plan: Plan | SafePlan | None = None
    # The other keys that the plan set.
    settings: Config = Field(default_factory=dict)
    # What a private run was planned on. Its noise cannot be drawn again.
    noised: NoisedSchema | None = None

    @property
    def model(self) -> Config:
        """That key alone, if the plan is of trees or a linear model."""
        return {key: value for key, value in self.settings.items() if key == "model"}
