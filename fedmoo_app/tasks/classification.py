"""One class a sample, from K logits; or from one, where there are two classes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmoo_app.tasks.built_in import BuiltIn
from fedmoo_app.tasks.tally import Tally

_COUNTS = ("correct", "predicted", "actual")


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels)


class Classification(BuiltIn):
    """Its sums are each class's correct, predicted and actual counts."""

    target_kind = "class"
    main_metric = "accuracy"

    @property
    def widths(self) -> tuple[int, ...]:
        return (2, 1) if self.outputs == 2 else (self.outputs,)

    def logits(self, outputs: Tensor) -> Tensor:
        """N x K. One logit is the second class's, against 0 for the first."""
        logits = self.unsquashed(outputs).reshape(len(outputs), -1)
        return torch.cat([torch.zeros_like(logits), logits], dim=1) if self.width == 1 else logits

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.logits(outputs), targets)

    def sample_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(outputs), targets, reduction="none")

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).softmax(dim=1)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        return self._tally(self.logits(outputs).cpu().numpy(), targets.cpu().numpy())

    def _tally(self, outputs: np.ndarray, targets: np.ndarray) -> Tally:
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
