"""The tasks that score single tokens: language modelling, and tagging words."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmoo_app.data.tags import NO_TAG, OUTSIDE
from fedmoo_app.records.schema import TRIAL_TOKENS
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.metrics.intervals import Interval, wilson
from fedmoo_app.tasks.metrics.tally import TOKENS, Tally

# A tag's position in its entity. BILOU's L and U are IOBES's E and S.
_POSITIONS = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S"}


class _TokenTask(Task):
    """Its loss is the mean over the scored tokens, whichever samples they are in."""

    longest_gradient = 1.0
    # A pass over all of them may take longer than all of the run's training.
    affordable_samples = 128

    def tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        tally = super().tally(outputs, targets)
        return replace(tally, loss_sum=tally.loss_sum / tally.samples * tally.sums[TOKENS][0])

    def is_possible(self, tally: Tally) -> bool:
        counts = (value for values in tally.sums.values() for value in values)
        return super().is_possible(tally) and min(tally.loss_sum, *counts) >= 0


class LanguageModelling(_TokenTask):
    """The model returns each sample's summed loss, its scored tokens, and how many it got wrong.

    A target is 1 if the sample has an answer. Greedy decoding gives that answer if each of its
    tokens is the likeliest one after those before it, so `exact_match` needs no generation.
    """

    target_kind = "token"
    main_metric = "perplexity"

    @cached_property
    def higher_is_better(self) -> bool:
        return False

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[:, 0].sum() / outputs[:, 1].sum().clamp(min=1)

    def sample_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[:, 0] / outputs[:, 1].clamp(min=1)

    def sums(self, outputs: Tensor, targets: Tensor) -> Mapping[str, Any]:
        _, tokens, wrong = outputs.unbind(dim=1)
        answers = (targets > 0) & (tokens > 0)
        matches = answers & (wrong == 0)
        return {TOKENS: tokens.sum(), "answers": answers.sum(), "matches": matches.sum()}

    def scores(self, tally: Tally) -> dict[str, float]:
        with np.errstate(over="ignore"):
            scores = {"loss": tally.loss, "perplexity": float(np.exp(tally.loss))}
        (answers,), (matches,) = tally.sums["answers"], tally.sums["matches"]
        return scores | ({"exact_match": matches / answers} if answers else {})

    def intervals(self, tally: Tally) -> dict[str, Interval]:
        (answers,), (matches,) = tally.sums["answers"], tally.sums["matches"]
        if not answers:
            return {}
        return {"exact_match": wilson(matches / answers, answers / self.rows_per_subject)}

    def is_possible(self, tally: Tally) -> bool:
        sums = tally.sums
        return super().is_possible(tally) and sums["matches"] <= sums["answers"] <= [tally.samples]

    def trial_targets(self, count: int) -> Tensor:
        return torch.ones(count, dtype=torch.int64)


class TokenClassification(_TokenTask):
    """The model returns N x words x tags logits, which are NaN beyond a sentence's last word."""

    target_kind = "tag"
    main_metric = "f1"

    @cached_property
    def outputs(self) -> int:
        return len(self.schema.tag_names)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        tags = targets[:, : outputs.shape[1]]
        is_word = tags != NO_TAG
        total = functional.cross_entropy(outputs[is_word], tags[is_word], reduction="sum")
        return total / is_word.sum().clamp(min=1)

    def sample_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.stack(list(map(self.loss, outputs[:, None], targets[:, None])))

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=2).where(~outputs[..., 0].isnan(), NO_TAG)

    def sums(self, outputs: Tensor, targets: Tensor) -> Mapping[str, Any]:
        said, tags = self.predictions(outputs), targets[:, : outputs.shape[1]]
        predicted, actual = (
            {(row, *each) for row, own in enumerate(self.named(rows)) for each in entities(own)}
            for rows in (said.cpu().numpy(), tags.cpu().numpy())
        )
        return {
            TOKENS: (tags != NO_TAG).sum(),
            "right words": ((said == tags) & (tags != NO_TAG)).sum(),
            "right entities": len(predicted & actual),
            "predicted entities": len(predicted),
            "actual entities": len(actual),
        }

    def metrics(self, sums: Mapping[str, Any]) -> Mapping[str, Any]:
        """Over all entities. As in seqeval, a share of no entities is 0."""
        right, said, was = (sums[f"{kind} entities"] for kind in ("right", "predicted", "actual"))
        return {
            "f1": 2 * right / max(1, said + was),
            "precision": right / max(1, said),
            "recall": right / max(1, was),
            "accuracy": sums["right words"] / sums[TOKENS] if sums[TOKENS] else math.nan,
        }

    def is_possible(self, tally: Tally) -> bool:
        sums = tally.sums
        return (
            super().is_possible(tally)
            and sums["right entities"] <= min(sums["predicted entities"], sums["actual entities"])
            and sums["right words"] <= sums[TOKENS]
        )

    def named(self, rows: np.ndarray) -> list[list[str]]:
        return [[self.schema.tag_names[n] for n in row if n != NO_TAG] for row in rows.tolist()]

    def trial_targets(self, count: int) -> Tensor:
        return (torch.arange(TRIAL_TOKENS // 2) % self.outputs).repeat(count, 1)


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each one's kind, start and end, by the rules of CoNLL's evaluation: an I may begin one.

    A tag without a position, such as NOUN, makes an entity of its one word.
    """
    kind, start, is_open = None, 0, False
    for place, tag in enumerate([*tags, OUTSIDE]):
        prefix, _, own = tag.partition("-")
        position, own = (_POSITIONS[prefix], own) if prefix in _POSITIONS else ("S", tag)
        if not (is_open and own == kind and position in "IE"):
            if kind is not None:
                yield kind, start, place
            kind, start = None if tag == OUTSIDE else own, place
        is_open = position in "BI"
