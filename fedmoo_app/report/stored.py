"""What a report reads: run folders, plans and sweeps."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.point_log import read_log
from fedmoo_app.report.groups import Point

Config = dict[str, bool | int | float | str]
Interval = tuple[float, float]
# These say where and how a run was made, not what it is.
_LOCAL_KEYS = ("data-dir", "output-dir", "device", "threads", "resume", "tensorboard")
_KINDS = "a run's folder, a sweep's .jsonl file or the output of `fedmoo plan --json`"


class Scores(BaseModel):
    """None stands for a score that was not finite."""

    loss: float | None = None
    accuracy: float | None = None
    f1: float | None = None


class ClientScores(BaseModel):
    train_loss: float | None = None
    validation: Scores | None = None
    test: Scores | None = None


class Traffic(BaseModel):
    total: NonNegativeInt


class Round(BaseModel):
    format: Literal[1]
    round: PositiveInt
    cohort: list[str]
    failures: dict[str, str]
    skipped: bool = False
    train_loss: float | None
    validation: Scores | None
    test: Scores | None
    clients: dict[str, ClientScores]
    bytes: Traffic


class PlanPoint(BaseModel):
    n_ac: PositiveInt
    n_sc: PositiveInt
    cost_percent: float
    megabytes: float
    predicted_loss: float
    predicted_accuracy: float
    accuracy_kept: float
    loss_interval: Interval
    accuracy_interval: Interval


class PlanInputs(BaseModel):
    partitions: PositiveInt
    samples_per_client: float
    rounds: PositiveInt
    parameters: PositiveInt


class Plan(BaseModel):
    format: Literal[1]
    dataset: str
    reason: str
    chosen: PlanPoint
    trade_off: PlanPoint
    diminishing_returns: PlanPoint
    front: list[PlanPoint] = Field(min_length=1)
    warnings: list[str]
    notes: list[str]
    inputs: PlanInputs


class Cost(BaseModel):
    total_bytes: NonNegativeInt
    spend: float | None = None
    priced: bool = False


class Results(BaseModel):
    """What a run's summary and a design point have in common."""

    format: Literal[1]
    n_ac: PositiveInt
    n_sc: PositiveInt
    parameters: PositiveInt
    rounds: NonNegativeInt
    stop_reason: str
    cost: Cost
    test: Scores | None = None
    validation: Scores | None = None
    objective: float | None = None
    criteria: dict[str, float | None] | None = None
    worst_client_accuracy: float | None = None


class Summary(Results):
    config: Config
    error: str = ""
    skipped_rounds: int = 0
    seconds_per_round: float | None = None
    clients: dict[str, ClientScores] = {}
    plan: Plan | None = None


class _CurveEntry(BaseModel):
    round: int
    loss: float | None
    accuracy: float | None
    total_bytes: NonNegativeInt
    clients: dict[str, Scores] = {}


class _DesignPoint(Results):
    id: str
    dataset: str
    seed: int
    settings: Config
    samples_per_client: float
    curve: list[_CurveEntry] = []


class Client(BaseModel):
    name: str
    enrolled: bool
    label_counts: list[NonNegativeInt]


class Roster(BaseModel):
    format: Literal[1]
    dataset: str
    sites: bool
    class_names: list[str] = Field(min_length=1)
    clients: list[Client] = Field(min_length=1)

    def model_post_init(self, context: Any) -> None:
        if any(len(client.label_counts) != len(self.class_names) for client in self.clients):
            raise ValueError("label counts do not match the class names")


@dataclass(frozen=True)
class Run:
    """One that was killed, or still goes on, has no summary."""

    name: str
    summary: Summary | None
    roster: Roster | None
    rounds: list[Round]

    def as_point(self) -> Point | None:
        """A finished run, in the shape of a design point."""
        if not (self.summary and self.summary.test):
            return None
        config, clients = self.summary.config, self.roster.clients if self.roster else []
        samples = sum(sum(client.label_counts) for client in clients)
        return {
            **self.summary.model_dump(include=set(Results.model_fields)),
            "dataset": self.roster.dataset if self.roster else config.get("dataset"),
            "seed": config.get("seed"),
            "samples_per_client": samples / max(1, len(clients)),
            "partitions": len(clients),
            "settings": {key: value for key, value in config.items() if key not in _LOCAL_KEYS},
        }


@dataclass(frozen=True)
class Sweep:
    name: str
    points: list[Point]


Source = Run | Sweep | Plan


def read_source(path: Path) -> Source:
    if path.is_dir():
        return read_run(path)
    if path.is_file() and path.name in ("summary.json", "rounds.jsonl"):
        return read_run(path.parent)
    with _reading(path), path.open("rb") as file:
        is_sweep = path.suffix == ".jsonl" or b'"settings"' in file.readline(10_000)
    return _read_sweep(path) if is_sweep else _read_plan(path)


def read_run(folder: Path) -> Run:
    if not (folder / "rounds.jsonl").is_file():
        raise FedmooError(f"{folder} has no rounds.jsonl. Give {_KINDS}.")
    rounds, summary, roster = list(_read_rounds(folder / "rounds.jsonl")), None, None
    if (path := folder / "summary.json").exists():
        with _reading(path):
            summary = Summary.model_validate(json.loads(path.read_bytes()))
        # A stop may cut one round short. More are from a resumed run, which outgrew this summary.
        if len(rounds) > summary.rounds + 1:
            summary = None
    if (path := folder / "clients.json").exists():
        with _reading(path):
            roster = Roster.model_validate(json.loads(path.read_bytes()))
    return Run(folder.resolve().name, summary, roster, rounds)


def _read_rounds(path: Path) -> Iterator[Round]:
    with _reading(path), path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            # A last line without its end was torn by a kill.
            if line.endswith(b"\n"):
                with _reading(f"{path}, line {number},"):
                    yield Round.model_validate(json.loads(line))


def _read_sweep(path: Path) -> Sweep:
    points = read_log(path)
    if not points:
        raise FedmooError(f"{path} holds no design points.")
    for number, point in enumerate(points, start=1):
        with _reading(f"{path}, point {number},"):
            checked = _DesignPoint.model_validate(point)
        point |= checked.model_dump()
    return Sweep(path.stem, list(points))


def _read_plan(path: Path) -> Plan:
    with _reading(path):
        try:
            stored = json.loads(path.read_bytes())
        except ValueError:
            stored = None
        if not (isinstance(stored, dict) and "front" in stored):
            raise FedmooError(f"{path} is not {_KINDS}.")
        return Plan.model_validate(stored)


@contextlib.contextmanager
def _reading(where: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FedmooError(f"Cannot read {where}: {error.strerror}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        if field == "format" and first["type"] == "literal_error":
            raise FedmooError(
                f"{where} has format {first['input']}; this fedmoo reads 1."
            ) from None
        raise FedmooError(f"{where} is damaged ({field or 'content'}: {first['msg']}).") from None
    except ValueError:
        raise FedmooError(f"{where} is damaged (not valid JSON).") from None
