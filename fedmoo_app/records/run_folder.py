"""The files of a run's folder. Checkpoints and the sites' cards have modules of their own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fedmoo_app.base import limits
from fedmoo_app.base.files import reading
from fedmoo_app.records.base import Config, Record, Versioned
from fedmoo_app.records.plan import Plan
from fedmoo_app.records.results import ClientScores, Results, Scores

SUMMARY, ROUNDS, CLIENTS = "summary.json", "rounds.jsonl", "clients.json"
MODEL, EARLIER_MODEL, REPORT = "model.safetensors", "model.earlier.safetensors", "report.html"
# The key of a `ModelDescription` in the model file's metadata.
DESCRIPTION = "fedmoo"


class Summary(Results):
    config: Config
    folder: str = ""
    planned: bool = False
    error: str = ""
    weights_sha256: str = ""
    plan: Plan | None = None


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
    validation: Scores | None
    test: Scores | None
    clients: dict[str, ClientScores]
    bytes: Traffic
    spend: float = 0.0
    modelled_seconds: float = 0.0
    seconds: float = 0.0


class ClientEntry(Record):
    name: str
    enrolled: bool
    label_counts: list[NonNegativeInt]


class ClientList(Versioned):
    """What a report needs to know of the clients, since it cannot load their data."""

    dataset: str
    sites: bool
    class_names: list[str] = Field(min_length=1)
    clients: list[ClientEntry] = Field(min_length=1)

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if any(len(client.label_counts) != len(self.class_names) for client in self.clients):
            raise ValueError("label counts do not match the class names")
        return self


class ModelDescription(Versioned):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str
    input_shape: tuple[PositiveInt] | tuple[PositiveInt, PositiveInt, PositiveInt]
    class_names: tuple[str, ...] = Field(min_length=2, max_length=limits.CLASSES)
    mean: list[float]
    std: list[PositiveFloat]
    feature_names: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        width = self.input_shape[0]
        if {len(self.mean), len(self.std), len(self.feature_names) or width} != {width}:
            raise ValueError("the scaling does not fit the input shape")
        return self


def read_rounds(folder: Path) -> Iterator[RoundLine]:
    path = folder / ROUNDS
    with reading(path), path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            # A last line without its end was torn by a kill.
            if line.endswith(b"\n"):
                yield RoundLine.loads(line, f"{path}, line {number},")
