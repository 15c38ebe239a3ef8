"""What a run's summary says of its trees or its linear model."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from fedmoo_app.records.base import Record


class Coefficient(Record):
    """In the units of its column and of the target, or in log-odds.

    `outcome` is the target, or the class whose log-odds it changes. A category is compared with
    its column's `reference`. A collinear term has no `estimate`, and a separating one no interval.
    """

    term: str
    outcome: str
    estimate: float | None
    standard_error: float | None = None
    # 95%, by Wald's method, and the two-sided p-value that goes with it.
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    reference: str = ""
    problem: Literal["", "collinear", "separation"] = ""


class Fitted(Record):
    kind: Literal["trees", "linear"]
    # By kind, the lowest mean objective on the validation samples.
    validation_losses: dict[str, float] = Field(default_factory=dict)
    trees: NonNegativeInt | None = None
    leaves: NonNegativeInt | None = None
    # Of a linear model: its training rows, and the class that log-odds are against.
    rows: NonNegativeInt | None = None
    reference_class: str | None = None
    coefficients: list[Coefficient] = Field(default_factory=list)
    # Why the coefficients have no intervals, if they have none.
    without_intervals: str = ""
