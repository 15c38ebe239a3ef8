"""One class a sample, from K logits."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.tally import Tally

_COUNTS = ("correct", "predicted", "actual")


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels)


class Classification(Task):
    """Its sums are each class's correct, predicted and actual counts."""

    main_metric = "accuracy"

    def __init__(self, classes: int) -> None:
        self.outputs = classes

    @property
    def loss(self) -> Objective:
        return cross_entropy

    def sample_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def trial_targets(self, count: int) -> Tensor:
        return torch.arange(count) % self.outputs

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def tally(self, outputs: NDArray[np.float32], targets: NDArray[np.int64]) -> Tally:
        guesses = outputs.argmax(axis=1)
        with np.errstate(invalid="ignore"):
            shifted = outputs.astype(np.float64) - outputs.max(axis=1, keepdims=True)
            losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(targets)), targets]
        counts = (
            np.bincount(classes, minlength=self.outputs).tolist()
            for classes in (targets[guesses == targets], guesses, targets)
        )
        return Tally(len(targets), float(losses.sum()), dict(zip(_COUNTS, counts, strict=True)))

    def scores(self, tally: Tally) -> dict[str, float]:
        """F1 is the mean over the classes present in the labels."""
        by_class = zip(*(tally.sums[name] for name in _COUNTS), strict=True)
        class_f1 = [2 * hits / (said + was) for hits, said, was in by_class if was]
        return {
            "loss": tally.loss_sum / tally.samples,
            "accuracy": sum(tally.sums["correct"]) / tally.samples,
            "f1": sum(class_f1) / len(class_f1),
        }

    def is_possible(self, tally: Tally) -> bool:
        if tally.sums.keys() != set(_COUNTS) or tally.loss_sum < 0:
            return False
        correct, predicted, actual = columns = [tally.sums[name] for name in _COUNTS]
        return (
            all(len(column) == self.outputs for column in columns)
            and all(isinstance(count, int) for column in columns for count in column)
            and all(
                0 <= hits <= min(said, was)
                for hits, said, was in zip(correct, predicted, actual, strict=True)
            )
            and sum(actual) == sum(predicted) == tally.samples
        )
