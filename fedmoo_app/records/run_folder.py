"""The files of a run's folder. Checkpoints and the sites' cards have modules of their own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import reading
from fedmoo_app.records.base import Config, Record, Versioned
from fedmoo_app.records.conventions import USUAL_CONVENTIONS, Conventions, migrated_description
from fedmoo_app.records.plan import Plan, SafePlan
from fedmoo_app.records.results import STOPS, ClientScores, Results, Scores, Standing
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.table_keys import TableKeys

SUMMARY, ROUNDS, CLIENTS = "summary.json", "rounds.jsonl", "clients.json"
MODEL, EARLIER_MODEL, REPORT = "model.safetensors", "model.earlier.safetensors", "report.html"
BEST_MODEL, EARLIER_BEST_MODEL = "model.best.safetensors", "model.earlier.best.safetensors"
# The trees of `MODEL`, if it has any, in XGBoost's format.
XGBOOST_MODEL = "model.xgboost.json"
# Of a finished run, for as long as a continuation has stopped early and its models remain.
FINISHED_SUMMARY, FINISHED_REPORT = "summary.finished.json", "report.finished.html"
# Folders: of each simulated client's own tensors, and of state that did not fit in memory.
OWN_MODELS, CLIENT_STATE = "personal", "client-state"
# A line for each round that a private run has begun.
PRIVACY_LOG = "privacy.log"
# Of a run that is going on, that was killed, or that had real sites.
STATUS = "status.json"
# The key of a `ModelDescription` in the model file's metadata.
DESCRIPTION = "fedmoo"


class BestRound(Record):
    """Of `model.best.safetensors`."""

    # 0 is the model that the run started from.
    round: NonNegativeInt
    validation_loss: float
    threshold: float | None = None
    weights_sha256: str = ""


class Summary(Results):
    config: Config
    folder: str = ""
    planned: bool = False
    error: str = ""
    weights_sha256: str = ""
    best: BestRound | None = None
    plan: Plan | SafePlan | None = None
    # Set where a continuation stopped early: the folder's models are still those of this round.
    finished_round: PositiveInt | None = None


class Traffic(Record):
    train: NonNegativeInt
    total: NonNegativeInt


class RoundLine(Versioned):
    """Scores are of the model after the round. Bytes, spend and modelled time are totals so far."""

    round: PositiveInt
    cohort: list[str]
    failures: dict[str, str]
    skipped: bool = False
    train_loss: float | None
    objective: float | None = None
    criteria: dict[str, float | None] | None = None
    constraints: dict[str, Standing] | None = None
    validation: Scores | None
    test: Scores | None
    clients: dict[str, ClientScores]
    bytes: Traffic
    spend: float = 0.0
    modelled_seconds: float = 0.0
    seconds: float = 0.0
    # Of real sites that trained: from the request to the reply, or to the end of the wait for it.
    site_seconds: dict[str, float] | None = None


class SiteState(Record):
    """An `away` site is online but takes no part, for a `reason`. `online` tells nothing more."""

    state: Literal["working", "idle", "late", "away", "offline", "online"]
    reason: str | None = None
    # Its latest heartbeat or reply, in seconds since the epoch.
    last_contact: float | None = None


class Writer(Record):
    """The process that is training a run."""

    host: str
    pid: PositiveInt
    began: float


class LiveStatus(Versioned):
    """It has no `writer` once the run has ended in good order."""

    written_at: float
    writer: Writer | None
    rounds: NonNegativeInt
    most_rounds: PositiveInt
    total_bytes: NonNegativeInt
    budget_mb: float
    seconds_left: float | None
    sites: dict[str, SiteState]


class ClientEntry(Record):
    name: str
    enrolled: bool
    label_counts: list[NonNegativeInt]


class ClientList(Versioned):
    """What a report needs to know of the clients, since it cannot load their data.

    Without classes, a client's one count is that of its samples.
    """

    dataset: str
    sites: bool
    metric: str = "accuracy"
    higher_is_better: bool = True
    class_names: list[str]
    # Empty in older files.
    input_kind: str = ""
    clients: list[ClientEntry] = Field(min_length=1)

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        due = len(self.class_names) or 1
        if any(len(client.label_counts) != due for client in self.clients):
            raise ValueError("label counts do not match the class names")
        return self


class ModelDescription(Versioned, Schema):
    """Format 1 had the model, the input's shape and scaling, and the classes' names.

    From format 3 on, the file that holds it has a checksum. Format 4 is written only for a model
    that has `inputs`.
    """

    format: Literal[1, 2, 3, 4]  # type: ignore[assignment]
    model: str
    task: str = "classification"
    trainable: str = "all"
    # Set where the file leaves out a pretrained model's frozen tensors, to the digest of those.
    base_digest: str = ""
    # The layers that never left the clients, and that are untrained in this file.
    untrained: Literal["", "head", "batchnorm"] = ""
    # The commit on the hub that a pretrained model was loaded from.
    base_revision: str = ""
    # The run's, from which a factory draws whatever its state_dict does not hold.
    seed: int = Field(default=0, ge=0)
    label_column: str = ""
    table: TableKeys = TableKeys()
    conventions: Conventions = USUAL_CONVENTIONS
    # Set under privacy, where the noise may have hidden the highest token ids.
    takes_unknown_ids: bool = False
    # Whether its scaling and categories came from noised statistics.
    has_noised_schema: bool = False
    # The `drop-columns` of a run on a Dataset, whose items may be dicts.
    dropped_keys: str = ""
    # Of two classes. The log-odds are what decides, as the probability may round to 0 or 1.
    positive_class: str | None = None
    threshold: float = Field(default=0.5, ge=0, le=1)
    threshold_log_odds: float = 0.0

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return migrated_description(stored) if isinstance(stored, dict) else stored

    @model_validator(mode="after")
    def _can_predict(self) -> Self:
        if 0 in self.std or len(self.class_names) == 1:
            raise ValueError("needs deviations above 0, and not a single class")
        names = self.class_names
        if self.positive_class not in (None, *(names if len(names) == 2 else ())):
            raise ValueError("its positive class is not one of two classes")
        return self


def summary_in(folder: Path, name: str = SUMMARY) -> Summary | None:
    """None if it is missing or damaged."""
    try:
        return Summary.load(folder / name)
    except FedmooError:
        return None


def finished_summary(folder: Path) -> Summary | None:
    """That of the last time that the run finished, which goes with the folder's models."""
    found = (summary_in(folder, name) for name in (SUMMARY, FINISHED_SUMMARY))
    return next((each for each in found if each and each.stop_reason in STOPS), None)


def read_rounds(folder: Path) -> Iterator[RoundLine]:
    path = folder / ROUNDS
    with reading(path), path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            # A last line without its end was torn by a kill.
            if line.endswith(b"\n"):
                yield RoundLine.loads(line, f"{path}, line {number},")
