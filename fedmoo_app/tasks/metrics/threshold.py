"""The key `threshold`: a probability, or a rule that is met on validation samples."""

import math
from dataclasses import dataclass

import numpy as np

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import finite_number
from fedmoo_app.tasks.metrics.decision import Decision
from fedmoo_app.tasks.metrics.ranking import Ranking

_SHARES = ("sensitivity", "specificity")
# A rule needs enough samples of a class for a few of them to fall on the wrong side.
_FEWEST_SAMPLES, _FEWEST_MISSES, _PLENTY = 20, 3, 300


@dataclass(frozen=True)
class ThresholdRule:
    """Without a `goal`, `value` is the probability itself."""

    goal: str = ""
    value: float = 0.5

    @classmethod
    def parse(cls, spec: str) -> "ThresholdRule":
        goal, colon, argument = (part.strip() for part in spec.lower().partition(":"))
        if goal == "balanced" and not colon:
            return cls(goal)
        if goal in _SHARES:
            share = finite_number(argument)
            if share is None or not 0 < share <= 1:
                problem = "needs a share above 0 and up to 1 after the colon"
                raise SettingError("threshold", spec, problem, f"{goal}:0.9")
            return cls(goal, share)
        probability = finite_number(spec)
        if probability is None or not 0 < probability < 1:
            problem = (
                "is not a probability between 0 and 1, sensitivity:SHARE, specificity:SHARE "
                "or balanced"
            )
            raise SettingError("threshold", spec, problem, "sensitivity:0.9")
        return cls("", probability)

    @property
    def is_argmax(self) -> bool:
        return self == ThresholdRule()

    def samples_needed(self) -> tuple[int, int]:
        """How many positive and negative validation samples the rule can be trusted on."""
        if self.goal not in _SHARES:
            return (_FEWEST_SAMPLES, _FEWEST_SAMPLES) if self.goal else (0, 0)
        misses = max(1 - self.value, _FEWEST_MISSES / _PLENTY)
        needed = max(_FEWEST_SAMPLES, round(_FEWEST_MISSES / misses))
        return (needed, 0) if self.goal == "sensitivity" else (0, needed)

    def decision(self, positive: int, validation_ranks: bytes) -> Decision | None:
        """None if the validation samples lack a class that the rule is about."""
        if not self.goal:
            return Decision(positive, self.value, math.log(self.value / (1 - self.value)))
        if not validation_ranks:
            return None
        ranking = Ranking.of(validation_ranks, mirrored=not positive)
        sizes = zip(self.samples_needed(), ranking.sizes, strict=True)
        if any(needed and not size[0] for needed, size in sizes):
            return None
        log_odds = self._best_cut(ranking)
        return Decision(positive, math.exp(-np.logaddexp(0, -log_odds)), log_odds)

    def _best_cut(self, ranking: Ranking) -> float:
        """Halfway between two samples, so that rounding cannot carry either across."""
        values = ranking.log_odds
        ends = values[0] - 1 - abs(values[0]) / 64, values[-1] + 1 + abs(values[-1]) / 64
        cuts = np.r_[ends[0], (values[1:] + values[:-1]) / 2, ends[1]]
        missed, cleared = np.r_[0, ranking.positives.cumsum()], np.r_[0, ranking.negatives.cumsum()]
        sensitivity = (missed[-1] - missed) / max(1, missed[-1])
        specificity = cleared / max(1, cleared[-1])
        if self.goal == "balanced":
            merit = sensitivity + specificity
            best = np.flatnonzero(merit >= merit.max() - 1e-12)
            return float(cuts[best[len(best) // 2]])
        asked, other = (sensitivity, specificity)[:: 1 if self.goal == "sensitivity" else -1]
        meeting = np.flatnonzero(asked >= self.value)
        # More of what was asked is taken only where it costs none of the other.
        spare = asked[meeting] if other.any() else -asked[meeting]
        return float(cuts[meeting[np.lexsort((spare, other[meeting]))[-1]]])
