"""One class a sample, from K logits; or from one, where there are two classes."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmoo_app.tasks.built_in import BuiltIn
from fedmoo_app.tasks.metrics.class_tally import COUNTS, class_tally
from fedmoo_app.tasks.metrics.decision import Decision, positive_class
from fedmoo_app.tasks.metrics.intervals import Interval, mean_of_shares, ranking_intervals, wilson
from fedmoo_app.tasks.metrics.ranking import MOST_COLUMNS, Ranking, are_possible
from fedmoo_app.tasks.metrics.tally import Tally


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels)


class Classification(BuiltIn):
    """Its sums are each class's correct, predicted and actual counts.

    Two classes are ranked in one column, by the second's log-odds. So a client need not know which
    is positive, nor the threshold.
    """

    target_kind = "class"
    main_metric = "accuracy"

    @property
    def widths(self) -> tuple[int, ...]:
        return (2, 1) if self.outputs == 2 else (self.outputs,)

    @property
    def is_ranked(self) -> bool:
        return self.outputs <= MOST_COLUMNS

    @cached_property
    def decision(self) -> Decision | None:
        return Decision(positive_class(self.schema.class_names)) if self.outputs == 2 else None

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

    def predictions(self, outputs: Tensor) -> Tensor:
        guesses = self._guesses(self.logits(outputs).detach().cpu().numpy())
        return torch.from_numpy(guesses).to(outputs.device)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        logits = self.logits(outputs).cpu().numpy()
        with np.errstate(all="ignore"):
            return class_tally(logits, targets.cpu().numpy(), self._guesses(logits))

    def recounted(self, tally: Tally) -> Tally:
        if not (self.decision and self.decision.log_odds):
            return tally
        ranking = Ranking.of(tally.ranks)
        second = self.decision.says_second(ranking.log_odds)
        missed = int(ranking.positives[~second].sum())
        mistaken = int(ranking.negatives[second].sum())
        firsts, seconds = tally.sums["actual"]
        sums = {
            "correct": [firsts - mistaken, seconds - missed],
            "predicted": [firsts - mistaken + missed, seconds - missed + mistaken],
        }
        return replace(tally, sums=tally.sums | sums, mistakes={1: mistaken, 2: missed})

    def scores(self, tally: Tally) -> dict[str, float]:
        """F1 and the other means are over the classes present in the labels."""
        by_class = zip(*(tally.sums[name] for name in COUNTS), strict=True)
        present = [(hits, said, was) for hits, said, was in by_class if was]
        recall = sum(hits / was for hits, _, was in present) / len(present)
        return {
            "loss": tally.loss,
            "accuracy": sum(tally.sums["correct"]) / tally.samples,
            "f1": sum(2 * hits / (said + was) for hits, said, was in present) / len(present),
            **(self._ranking(tally).scores() if tally.ranks else {}),
            "balanced_accuracy": recall if len(present) > 1 else math.nan,
            **{name: hits / was if was else math.nan for name, hits, was in self._recalls(tally)},
        }

    def intervals(self, tally: Tally) -> dict[str, Interval]:
        correct, actual = tally.sums["correct"], tally.sums["actual"]
        rows = self.rows_per_subject
        found = {"accuracy": wilson(sum(correct) / tally.samples, tally.samples / rows)}
        found |= ranking_intervals(self._ranking(tally), rows) if tally.ranks else {}
        recalls = [hits / was for hits, was in zip(correct, actual, strict=True) if was]
        if len(recalls) > 1:
            found["balanced_accuracy"] = mean_of_shares(recalls, [n / rows for n in actual if n])
        shares = self._recalls(tally)
        return found | {name: wilson(hits / was, was / rows) for name, hits, was in shares if was}

    def confusion(self, tally: Tally) -> list[list[int]] | None:
        if not self.is_ranked:
            return None
        matrix = np.diag(tally.sums["correct"])
        matrix.flat[list(tally.mistakes)] = list(tally.mistakes.values())
        rows: list[list[int]] = matrix.tolist()
        return rows

    def is_possible(self, tally: Tally) -> bool:
        if tally.sums.keys() != set(COUNTS) or tally.loss_sum < 0:
            return False
        correct, predicted, actual = columns = [tally.sums[name] for name in COUNTS]
        return (
            all(len(column) == self.outputs for column in columns)
            and all(isinstance(count, int) for column in columns for count in column)
            and all(
                0 <= hits <= min(said, was)
                for hits, said, was in zip(correct, predicted, actual, strict=True)
            )
            and sum(actual) == sum(predicted) == tally.samples
            and (not (tally.ranks or tally.mistakes) or self._sparse_counts_fit(tally))
        )

    def _sparse_counts_fit(self, tally: Tally) -> bool:
        classes, sums = self.outputs, tally.sums
        actual, predicted = list(sums["correct"]), list(sums["correct"])
        for cell, count in tally.mistakes.items():
            was, said = divmod(cell, classes)
            if not 0 <= was < classes or was == said or count < 0:
                return False
            actual[was] += count
            predicted[said] += count
        positives = actual[1:] if classes == 2 else actual
        return (actual, predicted) == (sums["actual"], sums["predicted"]) and (
            not tally.ranks or are_possible(tally.ranks, tally.samples, positives)
        )

    def _guesses(self, logits: np.ndarray) -> np.ndarray:
        if self.decision and self.decision.log_odds:
            return self.decision.says_second(logits[:, 1] - logits[:, 0]).astype(np.int64)
        return np.asarray(logits.argmax(axis=1))

    def _ranking(self, tally: Tally) -> Ranking:
        return Ranking.of(tally.ranks, mirrored=bool(self.decision and not self.decision.positive))

    def _recalls(self, tally: Tally) -> list[tuple[str, float, float]]:
        """Of two classes: the name of each one's recall, its right answers and its samples."""
        if not self.decision:
            return []
        sides = ("sensitivity", self.decision.positive), ("specificity", 1 - self.decision.positive)
        return [(name, tally.sums["correct"][n], tally.sums["actual"][n]) for name, n in sides]
