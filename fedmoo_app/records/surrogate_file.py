"""A surrogate file: which regressors won, how wrong they were, and the points to fit them to."""

import json
import math
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.records.base import Record, Versioned
from fedmoo_app.records.design_point import Measurement

Target = Literal["loss", "accuracy"]
TARGETS: tuple[Target, ...] = ("loss", "accuracy")


class Choice(Record):
    regressor: str
    measure: str


class Score(Record):
    """How one regressor and complexity measure predict one target on held-out runs.

    `regret` compares the predicted best with the measured best, among pairs of equal P and D_c;
    `surrogate/paper/evaluation.py` defines it. It and `rank_correlation` are means over datasets. A
    figure is None when the points cannot give it.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    target: Target
    regressor: str
    measure: str
    r2: float | None
    mse: float
    rank_correlation: float | None
    regret: float | None
    level_errors: tuple[float, float]  # 5% and 95% quantiles of measured - predicted badness
    kept_errors: tuple[float, float] | None  # the same for accuracy kept, over `kept_scale`


class Evaluation(Record):
    held_out: Literal["datasets", "points"]
    datasets: tuple[str, ...]
    scores: tuple[Score, ...]

    def best(self, target: Target, regressor: str | None = None) -> Score:
        """The lowest regret, then the lowest MSE."""
        rivals = [s for s in self.scores if s.target == target and regressor in (None, s.regressor)]
        if not rivals:
            raise FedmooError(f"The surrogate was fitted without {regressor or target}; refit it.")
        return min(rivals, key=lambda s: (math.inf if s.regret is None else s.regret, s.mse))


class SurrogateFile(Versioned):
    format: Literal[1] = 1
    chosen: dict[Target, Choice]
    evaluation: Evaluation
    points: tuple[Measurement, ...] | None  # None: the shipped corpus
    points_digest: str

    def save(self, path: Path) -> None:
        text = self.model_dump_json(indent=None if self.points else 1)
        write_atomically(path, f"{text}\n".encode())

    @classmethod
    def read(cls, path: Path) -> "SurrogateFile":
        try:
            stored = json.loads(path.read_bytes())
        except OSError as error:
            raise FedmooError(f"Cannot read the surrogate {path}: {error.strerror}.") from error
        except ValueError as error:
            raise FedmooError(f"{path} is not a surrogate file (not one JSON value).") from error
        file = cls.parse(stored, path, "is not a surrogate file")
        if set(file.chosen) != set(TARGETS):
            raise FedmooError(f"{path} must choose a regressor for both loss and accuracy.")
        return file
