"""Design points: measured runs, one JSON object a line."""

import json
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.surrogate.complexity import MEASURES, Complexity

POINT_FORMAT = 1
CORPUS = Path(__file__).parent / "corpus"

log = logging.getLogger(__name__)


class Record(BaseModel):
    """Stored data: immutable, finite, and tolerant of keys it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class CurveScore(Record):
    round: int = Field(ge=0)
    loss: float = Field(ge=0)
    accuracy: float = Field(ge=0, le=1)


class DesignPoint(Record):
    """One run. `loss` and `accuracy` are median test scores of its last five rounds."""

    format: Literal[1]
    id: str
    dataset: str
    seed: int
    settings: dict[str, Any]
    n_ac: int = Field(ge=1)
    n_sc: int = Field(ge=1)
    samples_per_client: float = Field(gt=0)
    classes: int = Field(ge=2)
    parameters: int = Field(ge=1)
    rounds: int = Field(ge=1)
    complexity: Complexity
    loss: float = Field(ge=0)
    accuracy: float = Field(ge=0, le=1)
    curve: tuple[CurveScore, ...] = ()

    @property
    def partitions(self) -> int:
        return int(self.settings["num-partitions"])

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, default in (("num-partitions", None), ("batch-size", 1), ("local-epochs", 1)):
            value = self.settings.get(key, default)
            if not isinstance(value, int | float) or not value > 0:
                raise ValueError(f"settings need a positive {key}")
        if not self.n_sc <= self.n_ac <= self.partitions:
            raise ValueError("expected n_sc <= n_ac <= num-partitions")
        if not all(0 <= getattr(self.complexity, measure) < math.inf for measure in MEASURES):
            raise ValueError("complexity must be finite and not negative")
        return self


def read_points(paths: Path | Iterable[Path] = CORPUS) -> list[DesignPoint]:
    """The points in files, or in the `*.jsonl` files of folders; a repeated id counts once."""
    points: dict[str, DesignPoint] = {}
    for path in [paths] if isinstance(paths, Path) else paths:
        for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
            points.update((point.id, point) for point in _read_file(file))
    return list(points.values())


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    return f"{field}: {problem['msg']}" if field else problem["msg"]


def check_format(stored: object, supported: int, where: str) -> None:
    version = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > supported:
        raise FedmooError(
            f"{where}: format {version} is newer than this fedmoo reads ({supported}); upgrade it."
        )


def _read_file(file: Path) -> Iterator[DesignPoint]:
    try:
        lines = file.read_bytes().rstrip().splitlines()
    except OSError as error:
        raise FedmooError(f"Cannot read design points from {file}: {error.strerror}.") from error
    for number, line in enumerate(lines, start=1):
        where = f"{file}, line {number}"
        if not line.strip():
            continue
        try:
            stored = json.loads(line)
        except ValueError as error:
            if number < len(lines) or not line.lstrip().startswith(b"{"):
                raise FedmooError(f"{where}: not valid JSON.") from error
            log.warning("%s: skipped a torn last line.", where)
            continue
        check_format(stored, POINT_FORMAT, where)
        if _diverged(stored):
            log.warning("%s: skipped a run whose loss is not finite.", where)
            continue
        try:
            yield DesignPoint.model_validate(stored)
        except ValidationError as error:
            raise FedmooError(f"{where}: not a design point ({first_problem(error)}).") from error


def _diverged(stored: object) -> bool:
    loss = stored.get("loss", 0) if isinstance(stored, dict) else 0
    return loss is None or (isinstance(loss, float) and not math.isfinite(loss))
