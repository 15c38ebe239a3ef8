"""Scores as sums, so that batches and clients merge by addition."""

from dataclasses import dataclass
from operator import add


@dataclass(frozen=True)
class Tally:
    """`sums` are the task's own; `Task.scores` turns the whole into metrics."""

    samples: int
    loss_sum: float
    sums: dict[str, list[int | float]]

    def __add__(self, other: "Tally") -> "Tally":
        sums = {name: list(map(add, own, other.sums[name])) for name, own in self.sums.items()}
        return Tally(self.samples + other.samples, self.loss_sum + other.loss_sum, sums)
