"""Any number of labels a sample, each from a logit of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmoo_app.tasks.base import Objective
from fedmoo_app.tasks.built_in import BuiltIn
from fedmoo_app.tasks.metrics.intervals import Interval, ranking_intervals
from fedmoo_app.tasks.metrics.ranking import MOST_COLUMNS, Ranking, are_possible, ranks_of
from fedmoo_app.tasks.metrics.tally import Tally


class Multilabel(BuiltIn):
    """Targets with more than one axis, such as a mask, count as one label at many places.

    A target of NaN is unknown, and adds nothing to the loss or to a score.
    """

    target_kind = "flag"
    main_metric = "f1"

    @property
    def is_ranked(self) -> bool:
        """A mask would add an entry for every pixel."""
        return len(self.schema.target_shape) <= 1 and self.outputs <= MOST_COLUMNS

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(outputs, targets, "mean")

    def own_objective(self, objective: Objective) -> Objective:
        def masked(outputs: Tensor, targets: Tensor) -> Tensor:
            flags = targets.reshape(outputs.shape)
            known = torch.where(flags.isnan(), outputs.detach(), outputs)
            return objective(known, flags.nan_to_num())

        return masked

    def sample_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(outputs, targets, "none").reshape(len(targets), -1).mean(dim=1)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self._logits(outputs).sigmoid()

    def predictions(self, outputs: Tensor) -> Tensor:
        return (self._logits(outputs) > 0).long()

    def sums(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor | int]:
        labels = len(self.schema.target_mean)
        is_known = ~targets.isnan().reshape(-1, labels)
        said = self.predictions(outputs).reshape(-1, labels) * is_known
        was = targets.nan_to_num().long().reshape(-1, labels)
        return {
            "count": is_known.sum(),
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
        entries = np.frombuffer(ranks_of(logits, flags > 0), np.int64)
        return replace(tally, ranks=entries[~np.isnan(flags).ravel()].tobytes())

    def scores(self, tally: Tally) -> dict[str, float]:
        scores, (known,) = super().scores(tally), tally.sums["count"]
        # The mean over the known labels, where training's is over all.
        scores["loss"] *= tally.samples * self.schema.target_size / known if known else 1
        return scores | (Ranking.of(tally.ranks).scores() if tally.ranks else {})

    def intervals(self, tally: Tally) -> dict[str, Interval]:
        return (
            ranking_intervals(Ranking.of(tally.ranks), self.rows_per_subject) if tally.ranks else {}
        )

    def is_possible(self, tally: Tally) -> bool:
        if not super().is_possible(tally):
            return False
        (known,), actual = tally.sums["count"], tally.sums["actual"]
        return not tally.ranks or are_possible(tally.ranks, tally.samples, actual, known)

    def _losses(self, outputs: Tensor, targets: Tensor, reduction: str) -> Tensor:
        weights = (~targets.isnan()).to(targets.dtype)
        return functional.binary_cross_entropy_with_logits(
            self._logits(outputs), targets.nan_to_num(), weights, reduction=reduction
        )

    def _logits(self, outputs: Tensor) -> Tensor:
        return self.unsquashed(outputs).reshape(-1, *self.schema.target_shape)
