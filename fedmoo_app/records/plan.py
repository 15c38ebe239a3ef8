"""A plan: what `fedmoo plan --json` prints, and a planned run keeps in its summary."""

from typing import Literal

from pydantic import Field, PositiveInt

from fedmoo_app.base.cost import Downlink
from fedmoo_app.records.base import Record, Versioned
from fedmoo_app.records.design_point import Complexity
from fedmoo_app.records.surrogate_file import Choice

Interval = tuple[float, float]


class PlanPoint(Record):
    """Intervals span the middle 90% of held-out errors."""

    n_ac: PositiveInt
    n_sc: PositiveInt
    cost_percent: float  # training traffic, relative to full participation in float32
    megabytes: float  # all traffic, as a budget counts it
    predicted_loss: float
    predicted_accuracy: float
    accuracy_kept: float  # share of the best predicted with no budget and no fixed count
    loss_interval: Interval
    accuracy_interval: Interval
    kept_interval: Interval | None  # None: no two design points were comparable


class PlanInputs(Record):
    partitions: PositiveInt
    samples_per_client: float
    classes: int
    complexity: Complexity
    rounds: PositiveInt
    parameters: PositiveInt
    downlink: Downlink
    download_bytes: int | None
    upload_bytes: int | None
    budget_bytes: float | None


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
    """Every point respects the budget and the fixed counts."""

    goal: str
    chosen: PlanPoint
    reason: str
    trade_off: PlanPoint
    diminishing_returns: PlanPoint
    front: tuple[PlanPoint, ...] = Field(min_length=1)  # cost against loss, cheapest first
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    regressors: dict[str, Choice]
    calibrated: bool
    inputs: PlanInputs
    dataset: str = ""
    pilot: Pilot | None = None


class SafePoint(Record):
    n_ac: PositiveInt
    n_sc: PositiveInt
    cost_percent: float
    megabytes: float
    predicted_loss: None
    predicted_accuracy: None


class SafePlan(Versioned):
    """Format 2: counts by a rule, for a kind of job that the surrogate has no evidence for."""

    format: Literal[2]  # type: ignore[assignment]
    chosen: SafePoint
    reason: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    dataset: str


class Counts(Record):
    """The counts of a run, and the plan that chose them, if one did."""

    n_ac: PositiveInt
    n_sc: PositiveInt
    plan: Plan | SafePlan | None = None
