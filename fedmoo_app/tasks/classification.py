"""Classification scores, from counts that add up across batches and clients."""

from dataclasses import dataclass
from operator import add

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Tally:
    """Summed cross-entropy and, for each class, its correct, predicted and actual counts."""

    loss_sum: float
    correct: list[int]
    predicted: list[int]
    actual: list[int]

    @classmethod
    def of(cls, logits: NDArray[np.float32], labels: NDArray[np.int64]) -> "Tally":
        guesses = logits.argmax(axis=1)
        with np.errstate(invalid="ignore"):
            shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
            losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(labels)), labels]
        correct, predicted, actual = (
            np.bincount(classes, minlength=logits.shape[1]).tolist()
            for classes in (labels[guesses == labels], guesses, labels)
        )
        return cls(float(losses.sum()), correct, predicted, actual)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.loss_sum + other.loss_sum,
            list(map(add, self.correct, other.correct)),
            list(map(add, self.predicted, other.predicted)),
            list(map(add, self.actual, other.actual)),
        )

    def is_possible(self, classes: int) -> bool:
        """Whether some predictions could have given these counts."""
        columns = (self.correct, self.predicted, self.actual)
        return (
            all(len(column) == classes for column in columns)
            and all(0 <= hits <= min(said, was) for hits, said, was in zip(*columns, strict=True))
            and 0 < sum(self.actual) == sum(self.predicted) < 2**53
        )

    def scores(self) -> dict[str, float]:
        """Loss, accuracy and F1; F1 is the mean over the classes present in the labels."""
        samples = sum(self.actual)
        class_f1 = [
            2 * correct / (predicted + actual)
            for correct, predicted, actual in zip(
                self.correct, self.predicted, self.actual, strict=True
            )
            if actual
        ]
        return {
            "loss": self.loss_sum / samples,
            "accuracy": sum(self.correct) / samples,
            "f1": sum(class_f1) / len(class_f1),
        }
