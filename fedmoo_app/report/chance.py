"""Whether the difference between two scores on the same test samples may be chance."""

import math
from dataclasses import dataclass
from typing import Literal

from fedmoo_app.report.metric import Interval, Metric

Certainty = Literal["clear", "unclear", "untested"]
_FEWEST_SAMPLES = 10


@dataclass(frozen=True)
class Difference:
    """`advantage` is above 0 where the first score is the better, whichever way the metric runs."""

    advantage: float
    certainty: Certainty

    @property
    def verdict(self) -> str:
        if not self.advantage:
            return "same"
        outcome = "gain" if self.advantage > 0 else "loss"
        return outcome if self.certainty == "clear" else f"{self.certainty} {outcome}"


def difference(
    metric: Metric, score: float, other: float, interval: Interval | None, samples: int | None
) -> Difference:
    """Only `score` has an interval. The other is taken to be as uncertain, and independent.

    That errs towards "unclear", as two models tend to miss the same samples.
    """
    is_same = math.isclose(score, other, rel_tol=1e-9)
    advantage = 0.0 if is_same else metric.badness(other) - metric.badness(score)
    if samples is not None and samples < _FEWEST_SAMPLES:
        return Difference(advantage, "unclear")
    if interval is None or interval[0] == interval[1]:
        return Difference(advantage, "untested")
    margin = math.sqrt(2) * max(score - interval[0], interval[1] - score)
    return Difference(advantage, "clear" if abs(advantage) > margin else "unclear")
