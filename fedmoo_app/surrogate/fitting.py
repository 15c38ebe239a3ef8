"""Surrogate files: which regressors won, how wrong they were, and the points to fit them to."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.surrogate.evaluation import Evaluation, Evaluator, Score
from fedmoo_app.surrogate.features import TARGETS, Model, Target, examples_of
from fedmoo_app.surrogate.points import (
    CORPUS,
    DesignPoint,
    Record,
    check_format,
    first_problem,
    read_points,
)
from fedmoo_app.surrogate.regressors import MEASURE_CHOICES, REGRESSORS, check_names, fit_model

SURROGATE_FORMAT = 1
DEFAULT_SURROGATE = Path(__file__).parent / "default.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surrogate:
    """A fitted model for each target, with its held-out score and the evidence behind it."""

    models: Mapping[Target, Model]
    scores: Mapping[Target, Score]
    points: Sequence[DesignPoint]
    held_out: Literal["datasets", "points"]
    calibrated: bool = False


class Choice(Record):
    regressor: str
    measure: str


class SurrogateFile(Record):
    format: Literal[1] = 1
    chosen: dict[Target, Choice]
    evaluation: Evaluation
    points: tuple[DesignPoint, ...] | None  # None: the shipped corpus
    points_digest: str

    def save(self, path: Path) -> None:
        partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            text = self.model_dump_json(indent=None if self.points else 1)
            partial.write_text(text + "\n", encoding="utf-8")
            partial.replace(path)
        except OSError as error:
            raise FedmooError(f"Cannot write {path}: {error.strerror}.") from error

    def surrogate(self, regressor: str | None = None) -> Surrogate:
        """Fit the chosen regressors, or `regressor` with the measure that suited it best."""
        if regressor is not None:
            check_names(regressor)
        points = self.points or read_points(CORPUS)
        if not points:
            raise FedmooError(f"The shipped design points are missing from {CORPUS}.")
        if _digest(points) != self.points_digest:
            log.warning("The design points changed after the surrogate was fitted; fit it again.")
        scores = {
            target: self.evaluation.best(target, regressor or self.chosen[target].regressor)
            for target in TARGETS
        }
        examples = examples_of(points)
        models = {t: fit_model(examples, t, s.regressor, s.measure) for t, s in scores.items()}
        return Surrogate(models, scores, points, self.evaluation.held_out)


def fit(
    points: Sequence[DesignPoint] | Evaluator | None = None,
    without: str | None = None,
    regressors: Iterable[str] = REGRESSORS,
    measures: Iterable[str] = MEASURE_CHOICES,
) -> SurrogateFile:
    """Choose, for each target, the regressor and measure with the lowest held-out regret.

    With no points the file refers to the shipped corpus. `without` keeps a dataset out of both
    fitting and selection; pass one `Evaluator` to several such calls to share their fits.
    """
    if isinstance(points, Evaluator):
        evaluator = points
    else:
        evaluator = Evaluator(read_points(CORPUS) if points is None else points)
    evaluation = evaluator.evaluate(without, regressors, measures)
    used = tuple(point for point in evaluator.points if point.dataset != without)
    winners = map(evaluation.best, TARGETS)
    return SurrogateFile(
        chosen={s.target: Choice(regressor=s.regressor, measure=s.measure) for s in winners},
        evaluation=evaluation,
        points=None if points is None and without is None else used,
        points_digest=_digest(used),
    )


def read_surrogate_file(path: Path | None = None) -> SurrogateFile:
    path = path or DEFAULT_SURROGATE
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored, SURROGATE_FORMAT, str(path))
        file = SurrogateFile.model_validate(stored)
    except OSError as error:
        raise FedmooError(f"Cannot read the surrogate {path}: {error.strerror}.") from error
    except ValueError as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else "not one JSON value"
        raise FedmooError(f"{path} is not a surrogate file ({cause}).") from error
    if set(file.chosen) != set(TARGETS):
        raise FedmooError(f"{path} must choose a regressor for both loss and accuracy.")
    return file


def load_surrogate(path: Path | None = None, regressor: str | None = None) -> Surrogate:
    """Open a surrogate file, by default the shipped one."""
    return read_surrogate_file(path).surrogate(regressor)


def _digest(points: Iterable[DesignPoint]) -> str:
    scores = sorted((point.id, point.loss, point.accuracy) for point in points)
    return hashlib.sha256(json.dumps(scores).encode()).hexdigest()[:16]
