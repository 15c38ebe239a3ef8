"""The planner's network as it ships: its members' weights, its evidence's ranges and its errors."""

from pydantic import ConfigDict

from fedmoo_app.records.base import Record, Versioned

Matrix = list[list[float]]


class Errors(Record):
    """Of predictions for held-out families, as 5% and 95% quantiles of their errors.

    `score` is on the arcsine scale, over a forecast's uncertainty. `kept` is of the gap to full
    participation, on the same scale but over `error_scale`.
    """

    score: tuple[float, float]
    log_loss: tuple[float, float]
    kept: tuple[float, float]


class NetworkFile(Versioned):
    model_config = ConfigDict(allow_inf_nan=False)

    runs: int
    families: tuple[str, ...]
    # By name, the least and the most that the runs had.
    ranges: dict[str, tuple[float, float]]
    # The weights of `Network.error_columns` in the logarithm of a forecast's uncertainty.
    error_weights: tuple[float, float, float]
    errors: Errors
    regression_errors: Errors
    # The same for plans of the counts, on the scales of `Score`.
    count_errors: Errors
    # By column: the mean, the spread, and the range beyond which an input counts no further.
    columns: Matrix
    # By member, then by layer; a layer's last row is its bias.
    members: list[list[Matrix]]
