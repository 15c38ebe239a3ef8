"""What the planner knows of a job before it is trained."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from fedmoo_app.records.base import Record

# A learning curve's points: the samples are learnt in so many separate parts.
CURVE_PARTS = (16, 4, 1)

Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# The layers before the last. `none` is a head on given features, and `words` a bag of words.
Hidden = Literal["convolved", "dense", "none", "words"]


class Learnability(Record):
    """A probe's errors, as shares of a constant guess's. The linear one has no hidden layer."""

    samples: PositiveInt
    errors: tuple[Size, Size, Size]
    linear_error: Size
    # Of the inputs, along their main direction. The higher, the lower the rate that suits them.
    curvature: Size
    # If True, an error is 1 - AUC.
    is_ranked: bool = False


class Traits(Record):
    clients: PositiveInt
    samples_per_client: Size
    # 0 for a task without any. A constant guess scores `baseline`.
    classes: NonNegativeInt
    baseline: Size
    parameters: PositiveInt
    hidden: Hidden
    # Of a sample, beside its channels: 0 for a table, 1 for a signal, 2 for an image.
    axes: NonNegativeInt
    # The share of the targets' variance that lies between the clients, beyond chance.
    target_skew: Size
    # The standard deviation of the clients' sizes, over their mean.
    size_skew: Size
    # Whether the clients are real ones, whose inputs may differ too.
    is_natural: bool
    # A head's features' mean squared length, relative to the usual; 1 for any other model.
    scale: Size
    learnability: Learnability | None
    # Whether one class is so common that the score to predict is AUC.
    is_ranked: bool = False

    @property
    def metric(self) -> str:
        """The name of the score that is predicted."""
        return "auc" if self.is_ranked else "accuracy" if self.classes else "r2"
