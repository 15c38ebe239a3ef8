"""Choose a surrogate's regressors, and fit them."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.design_point import Measurement
from fedmoo_app.records.surrogate_file import TARGETS, Choice, Score, SurrogateFile, Target
from fedmoo_app.surrogate.paper.evaluation import Evaluator
from fedmoo_app.surrogate.paper.features import Model, examples_of
from fedmoo_app.surrogate.paper.points import CORPUS, read_packed_points, read_points
from fedmoo_app.surrogate.paper.regressors import (
    MEASURE_CHOICES,
    REGRESSORS,
    check_names,
    fit_model,
)

DEFAULT_SURROGATE = Path(__file__).parent / "default.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surrogate:
    """A fitted model for each target, with its held-out score and the evidence behind it."""

    models: Mapping[Target, Model]
    scores: Mapping[Target, Score]
    points: Sequence[Measurement]
    held_out: Literal["datasets", "points"]


def fitted(file: SurrogateFile, regressor: str | None = None) -> Surrogate:
    """Fit the chosen regressors, or `regressor` with the measure that suited it best."""
    if regressor is not None:
        check_names(regressor)
    points = file.points or (read_points(CORPUS) if CORPUS.exists() else read_packed_points())
    if not points:
        raise FedmooError(f"The shipped design points are missing from {CORPUS}.")
    if _digest(points) != file.points_digest:
        log.warning("The design points changed after the surrogate was fitted; fit it again.")
    scores = {
        target: file.evaluation.best(target, regressor or file.chosen[target].regressor)
        for target in TARGETS
    }
    examples = examples_of(points)
    models = {t: fit_model(examples, t, s.regressor, s.measure) for t, s in scores.items()}
    return Surrogate(models, scores, points, file.evaluation.held_out)


def fit(
    points: Sequence[Measurement] | Evaluator | None = None,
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
    return SurrogateFile.read(path or DEFAULT_SURROGATE)


def _digest(points: Iterable[Measurement]) -> str:
    scores = sorted((point.id, point.loss, point.accuracy) for point in points)
    return hashlib.sha256(json.dumps(scores).encode()).hexdigest()[:16]
