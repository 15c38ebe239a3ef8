"""Any number of labels a sample, each from a logit of its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

from fedmoo_app.tasks.base import Objective
from fedmoo_app.tasks.built_in import BuiltIn


class Multilabel(BuiltIn):
    """Targets with more than one axis, such as a mask, count as one label at many places."""

    target_kind = "flag"
    main_metric = "f1"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(self._logits(outputs), targets)

    def own_objective(self, objective: Objective) -> Objective:
        return lambda outputs, targets: objective(outputs, targets.reshape(outputs.shape))

    def sample_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = self._logits(outputs)
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses.reshape(len(targets), -1).mean(dim=1)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self._logits(outputs).sigmoid()

    def predictions(self, outputs: Tensor) -> Tensor:
        return (self._logits(outputs) > 0).long()

    def sums(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor | int]:
        labels = len(self.schema.target_mean)
        said, was = (
            self.predictions(outputs).reshape(-1, labels),
            targets.long().reshape(-1, labels),
        )
        return {
            "count": was.numel(),
            "correct": (said * was).sum(dim=0),
            "predicted": said.sum(dim=0),
            "actual": was.sum(dim=0),
        }

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, float]:
        """F1 is the mean over the labels that occur, and accuracy the share of right answers."""
        hits, both, occurs = sums["correct"], sums["predicted"] + sums["actual"], sums["actual"] > 0
        return {
            "f1": (2 * hits / both)[occurs].sum() / occurs.sum(),
            "micro_f1": 2 * hits.sum() / both.sum(),
            "accuracy": 1 - (both - 2 * hits).sum() / sums["count"],
        }

    def _logits(self, outputs: Tensor) -> Tensor:
        return self.unsquashed(outputs).reshape(-1, *self.schema.target_shape)
