"""Any number of labels a sample, each from a logit of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from fedmoo_app.tasks.base import Objective
from fedmoo_app.tasks.built_in import BuiltIn
from fedmoo_app.tasks.intervals import Interval, ranking_intervals
from fedmoo_app.tasks.ranking import MOST_COLUMNS, Ranking, are_possible, ranks_of
from fedmoo_app.tasks.tally import Tally


class Multilabel(BuiltIn):
    """Targets with more than one axis, such as a mask, count as one label at many places."""

    target_kind = "flag"
    main_metric = "f1"

    @property
    def is_ranked(self) -> bool:
        """A mask would add an entry for every pixel."""
        return len(self.schema.target_shape) <= 1 and self.outputs <= MOST_COLUMNS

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

    def tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        tally = super().tally(outputs, targets)
        if not self.is_ranked:
            return tally
        logits, flags = (
            each.reshape(len(targets), -1).cpu().numpy()
            for each in (self._logits(outputs), targets)
        )
        return replace(tally, ranks=ranks_of(logits, flags > 0))

    def scores(self, tally: Tally) -> dict[str, float]:
        return super().scores(tally) | (Ranking.of(tally.ranks).scores() if tally.ranks else {})

    def intervals(self, tally: Tally) -> dict[str, Interval]:
        return (
            ranking_intervals(Ranking.of(tally.ranks), self.rows_per_subject) if tally.ranks else {}
        )

    def is_possible(self, tally: Tally) -> bool:
        return super().is_possible(tally) and (
            not tally.ranks or are_possible(tally.ranks, tally.samples, tally.sums["actual"])
        )

    def _logits(self, outputs: Tensor) -> Tensor:
        return self.unsquashed(outputs).reshape(-1, *self.schema.target_shape)
