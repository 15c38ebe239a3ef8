"""How a run went: what its summary and a design point have in common."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from fedmoo_app.records.base import Record, Versioned
from fedmoo_app.records.fitted import Fitted

STOPS = {
    "rounds": "all rounds done",
    "budget": "another round would exceed the budget",
    "target": "the validation score reached its target",
    "privacy": "another round would pass epsilon",
    "converged": "the fit has converged",
    "plateau": "the validation loss stopped falling",
}
# The keys of an evaluation that stand beside its scores.
NO_SCORES = {
    *("format", "data", "scored", "samples", "metric", "classes", "notes"),
    *("test_samples", "intervals", "confusion", "positive_class", "threshold"),
}


class Scores(Record):
    """None stands for a score that was not finite. A task may add scores of its own."""

    model_config = ConfigDict(extra="allow")

    loss: float | None = None
    accuracy: float | None = None
    f1: float | None = None

    def of(self, metric: str) -> float | None:
        score: float | None = self.model_dump().get(metric)
        return score


class CalibrationBin(Record):
    """The mean `predicted` probability of the answers in a bin, and how many of them came true."""

    count: NonNegativeInt
    predicted: float
    observed: float


class Evidence(Record):
    """The details behind the `test` scores of a finished run."""

    test_samples: NonNegativeInt | None = None
    # 95%, by metric.
    intervals: dict[str, tuple[float, float]] | None = None
    # A row for each actual class and a column for each predicted one, as the classes are listed.
    confusion: list[list[NonNegativeInt]] | None = None
    brier: float | None = None
    calibration: list[CalibrationBin] | None = None


class ClientScores(Evidence):
    train_loss: float | None = None
    objective: float | None = None
    validation: Scores | None = None
    test: Scores | None = None
    down_bytes: NonNegativeInt | None = None
    up_bytes: NonNegativeInt | None = None


class OutsideTest(Evidence):
    """The saved model's scores on all rows of the test clients, together and by client."""

    test: Scores
    clients: dict[str, ClientScores]


class Importance(Record):
    """How much the held-out loss rises when a column is permuted."""

    loss_increase: float
    standard_error: float | None = None


class ColumnSummary(Record):
    """A column has `quartiles` or `categories`. Its `other` values count towards neither."""

    values: NonNegativeInt
    gaps: NonNegativeInt
    quartiles: list[float] | None = None
    categories: dict[str, NonNegativeInt] | None = None
    other: NonNegativeInt = 0


class DataSummary(Record):
    rows: NonNegativeInt
    columns: dict[str, ColumnSummary]


class DataTable(Record):
    """`pooled` is of the clients that may train, and so leaves out the test clients."""

    pooled: DataSummary
    clients: dict[str, DataSummary] = Field(default_factory=dict)
    test_clients: dict[str, DataSummary] = Field(default_factory=dict)


class ClientBaselines(Record):
    """On the client's own test samples."""

    alone: Scores | None = None
    pooled: Scores | None = None


class Baselines(ClientBaselines):
    """`alone` is over all those samples, each scored by its own client's model."""

    # The run's own model on the samples of `alone`, which are fewer than `test`'s if a client is
    # not enrolled.
    federated: Scores | None = None
    federated_intervals: dict[str, tuple[float, float]] = Field(default_factory=dict)
    # On the validation samples that chose their rounds, for tuning them as the run is tuned.
    validation: ClientBaselines | None = None
    clients: dict[str, ClientBaselines] = Field(default_factory=dict)
    # Whole sentences, such as why a score is null.
    notes: list[str] = Field(default_factory=list)


class Standing(Record):
    """A constraint's values. `met` is judged by `validation` or, where that is null, by `test`."""

    limit: float
    validation: float | None = None
    test: float | None = None
    weight: float | None = None
    met: bool


class Personal(Scores):
    """The scores of the clients' own models, each on its client's test samples, taken together."""

    worst_client: str | None = None
    worst_client_accuracy: float | None = None
    validation: Scores | None = None
    clients: dict[str, Scores] = Field(default_factory=dict)
    # Of real sites: the folder in which each keeps its model.
    kept_in: dict[str, str] = Field(default_factory=dict)


class Guarantee(Record):
    """`steps` Gaussian steps, each sampling at `sampling_rate`, have spent `epsilon`, together
    with one step without sampling for the noised statistics, whose thresholds took part of `delta`.
    """

    unit: str
    # Where the unit is all the rows of a subject, by these columns.
    subject_columns: list[str] = Field(default_factory=list)
    epsilon: float
    delta: float
    noise_multiplier: float
    sampling_rate: float
    steps: NonNegativeInt
    statistics_noise_multiplier: float | None = None
    statistics_delta: float = 0.0
    # Whether `test` is from noised counts.
    noised_scores: bool = False
    # The last one, if it is adaptive.
    clip: float
    # False under `privacy-seed`.
    private: bool
    statement: str
    # Phrases, each for something that left the clients without noise.
    not_covered: list[str]


class Cost(Record):
    """`modelled_bits` is the cost formula; `message_bytes` is what the engine really carried."""

    modelled_bits: NonNegativeInt
    train_bytes: NonNegativeInt
    total_bytes: NonNegativeInt
    # The parts of `total_bytes`. Earlier releases did not tell them apart.
    down_bytes: NonNegativeInt | None = None
    up_bytes: NonNegativeInt | None = None
    # Under a secret cohort, the bytes, the spend and the time are bounds that do not depend on it.
    is_upper_bound: bool = False
    spend: float | None = None
    priced: bool = False
    modelled_seconds: float | None = None
    message_bytes: NonNegativeInt | None = None
    # Under `ledger=wire`: `total_bytes` by purpose, and an estimate of the polling beside it.
    parts: dict[str, NonNegativeInt] | None = None
    idle_bytes: NonNegativeInt | None = None


class RunSize(Versioned):
    n_ac: PositiveInt
    n_sc: PositiveInt
    parameters: PositiveInt
    rounds: NonNegativeInt


class Trial(Record):
    learning_rate: float
    # None if it diverged.
    validation_loss: float | None


class Race(Record):
    """A pilot's trials, the rounds that they took together, and the rate that won."""

    learning_rate: float
    rounds: int
    trials: list[Trial]


class Results(RunSize, Evidence):
    """A run that failed has none of the scores.

    `metric` is the task's main one. The fields that are named after accuracy hold its values.
    """

    metric: str = "accuracy"
    higher_is_better: bool = True
    skipped_rounds: int = 0
    stop_reason: str
    seconds_per_round: float | None = None
    cost: Cost
    test: Scores | None = None
    validation: Scores | None = None
    objective: float | None = None
    criteria: dict[str, float | None] | None = None
    moving_criteria: list[str] | None = None  # read it with `fixed_criteria`
    worst_client: str | None = None
    worst_client_accuracy: float | None = None
    client_accuracy_std: float | None = None
    worst_validation_accuracy: float | None = None
    clients: dict[str, ClientScores] = Field(default_factory=dict)
    # Of two classes: the positive one is predicted from this probability on.
    positive_class: str | None = None
    threshold: float | None = None
    baselines: Baselines | None = None
    outside_test: OutsideTest | None = None
    data_table: DataTable | None = None
    # By column, the most important first.
    importance: dict[str, Importance] | None = None
    # Whole sentences: which of those two is missing or partial, and why.
    study_notes: list[str] = Field(default_factory=list)
    constraints: dict[str, Standing] | None = None
    personal: Personal | None = None
    privacy: Guarantee | None = None
    pilot: Race | None = None
    # Of trees and linear models.
    fitted: Fitted | None = None
    # Under keep-best, the round whose model is saved. 0 is the model that the run started from.
    saved_round: int | None = None
    # The names of the clients that `attack` made hostile.
    hostile_clients: list[str] | None = None
    # Whole sentences: why the result may mislead, and what was left out or changed on the way.
    warnings: list[str] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)

    def as_used(self) -> Self:
        """With the scores of the clients' own models, if any, in place of the shared one's."""
        if not (personal := self.personal):
            return self
        unknown = dict.fromkeys(("intervals", "confusion", "brier", "calibration"))
        clients = {
            name: own.model_copy(update=unknown | {"test": personal.clients.get(name)})
            for name, own in self.clients.items()
        }
        worst = personal.model_dump(include={"worst_client", "worst_client_accuracy"})
        scores = personal.model_dump(
            exclude=Personal.model_fields.keys() - Scores.model_fields.keys()
        )
        samples = sum(
            self.clients[name].test_samples or 0 for name in personal.clients.keys() & self.clients
        )
        own = {"test": Scores(**scores), "validation": personal.validation, "clients": clients}
        return self.model_copy(update=unknown | worst | own | {"test_samples": samples})


def fixed_criteria(results: Mapping[str, Any]) -> list[str]:
    """Those of stored `Results` whose anchor does not move from round to round."""
    specs, moving = results.get("criteria") or {}, results.get("moving_criteria")
    if moving is None:
        # Files without the key were written when only this one moved.
        moving = [spec for spec in specs if spec.partition(":")[0].strip() == "proximal"]
    return [spec for spec in specs if spec not in moving]
