"""Scores as sums, so that batches and clients merge by addition."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import add

# A task that has this sum takes the mean of its loss over these, and not over the samples.
TOKENS = "scored tokens"


@dataclass(frozen=True)
class Tally:
    """`sums` are the task's own; `Task.scores` turns the whole into metrics.

    The next two are sparse counts. `ranks` is as `ranking.py` packs it, and `mistakes` counts
    the wrong answers by actual class * classes + predicted class.

    Only a client's tally of the final model has the last two. `calibration.py` and `importance.py`
    merge them, and `total` leaves them out.
    """

    samples: int
    loss_sum: float
    sums: dict[str, list[int | float]]
    ranks: bytes = b""
    mistakes: dict[int, int] = field(default_factory=dict)
    calibration: list[float] = field(default_factory=list)
    importance: dict[int, list[float]] = field(default_factory=dict)

    def __add__(self, other: "Tally") -> "Tally":
        return total((self, other))

    @property
    def loss(self) -> float:
        return self.loss_sum / (max(1, *self.sums[TOKENS]) if TOKENS in self.sums else self.samples)

    def unranked(self) -> "Tally":
        """Much quicker to score, where the AUC is not wanted."""
        return Tally(self.samples, self.loss_sum, self.sums, b"", self.mistakes)


def total(tallies: Iterable[Tally]) -> Tally:
    """Of one or more. Adding them in pairs would copy the ranks again and again."""
    rest = iter(tallies)
    first = next(rest)
    samples, loss_sum, sums = first.samples, first.loss_sum, first.sums
    ranks, mistakes = [first.ranks], Counter(first.mistakes)
    for each in rest:
        samples, loss_sum = samples + each.samples, loss_sum + each.loss_sum
        sums = {name: list(map(add, own, each.sums[name])) for name, own in sums.items()}
        ranks.append(each.ranks)
        mistakes.update(each.mistakes)
    return Tally(samples, loss_sum, sums, b"".join(ranks), dict(mistakes))
