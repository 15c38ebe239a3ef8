"""Whether the difference between two scores on the same test samples may be chance."""

import math
from dataclasses import dataclass
from typing import Literal

from fedmoo_app.base.score_lines import chance_margin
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
    is_same = math.isclose(score, other, rel_tol=1e-9)
    advantage = 0.0 if is_same else metric.badness(other) - metric.badness(score)
    if samples is not None and samples < _FEWEST_SAMPLES:
        return Difference(advantage, "unclear")
    if interval is None or interval[0] == interval[1]:
        return Difference(advantage, "untested")
    is_clear = abs(advantage) > chance_margin(score, interval)
    return Difference(advantage, "clear" if is_clear else "unclear")
