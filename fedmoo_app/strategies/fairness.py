"""Criteria of fairness between groups or clients. Clients report sums, and the server adds them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedmoo_app.protocol.exchange import GroupStatistics, GroupSums
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.tasks.base import Objective, Task

# Each sample's group as `data.groups` keys it; 0 is none.
Keys = NDArray[np.int64]


class _OnSamples:
    needs_held_out = is_moving = False


class WorstLoss(_OnSamples):
    """The highest of the clients' mean losses."""

    column = ""

    def sums(self, task: Task, outputs: Any, targets: Tensor, keys: Keys) -> GroupSums:
        return {0: (len(targets), len(targets) * float(task.loss(outputs, targets)))}

    def value(self, by_client: Iterable[GroupSums]) -> float:
        return max((mean for sums in by_client for mean in means(sums).values()), default=math.nan)


@dataclass(frozen=True)
class Parity(_OnSamples):
    """The widest gap between two groups' shares of positive predictions."""

    column: str

    def counted(self, task: Task, targets: NDArray[Any], keys: Keys) -> NDArray[np.bool_]:
        return np.asarray(keys != 0)

    def sums(self, task: Task, outputs: Any, targets: Tensor, keys: Keys) -> GroupSums:
        assert task.decision is not None
        rows = self.counted(task, targets.cpu().numpy(), keys)
        is_positive = task.predictions(outputs).cpu().numpy()[rows] == task.decision.positive
        groups, codes, counts = np.unique(keys[rows], return_inverse=True, return_counts=True)
        sums = zip(counts.tolist(), np.bincount(codes, is_positive).tolist(), strict=True)
        return dict(zip(groups.tolist(), sums, strict=True))

    def value(self, by_client: Iterable[GroupSums]) -> float:
        rates = means(added(by_client)).values()
        return max(rates) - min(rates) if len(rates) > 1 else math.nan


class Opportunity(Parity):
    """The same among the samples that are truly positive (Hardt et al., 2016)."""

    def counted(self, task: Task, targets: NDArray[Any], keys: Keys) -> NDArray[np.bool_]:
        assert task.decision is not None
        return np.asarray((keys != 0) & (targets == task.decision.positive))


GroupCriterion = WorstLoss | Parity


def added(parts: Iterable[GroupSums]) -> GroupSums:
    whole: GroupSums = {}
    for sums in parts:
        for group, (count, total) in sums.items():
            before = whole.get(group, (0, 0.0))
            whole[group] = before[0] + count, before[1] + total
    return whole


def means(sums: GroupSums) -> dict[int, float]:
    return {group: total / count for group, (count, total) in sums.items()}


@torch.no_grad()
def measure_groups(
    criteria: Mapping[str, GroupCriterion],
    task: Task,
    scored: Iterable[tuple[Any, Tensor]],
    groups: Mapping[str, Keys],
) -> GroupStatistics:
    """`scored` has the outputs and targets of some samples in chunks, and `groups` their keys."""
    parts: dict[str, list[GroupSums]] = {name: [] for name in criteria}
    start = 0
    for outputs, targets in scored:
        for name, criterion in criteria.items():
            keys = groups.get(criterion.column, np.empty(0, np.int64))[start : start + len(targets)]
            parts[name].append(criterion.sums(task, outputs, targets, keys))
        start += len(targets)
    return {name: added(own) for name, own in parts.items()}


class Tilted:
    """An objective plus the mean of tilt * p, with p the positive class's probability.

    Its value stays the objective's. It takes the tilts of the batch that `following` last gave.
    """

    def __init__(self, objective: Objective, task: Task) -> None:
        self._objective, self._task, self._tilts = objective, task, torch.empty(0)

    def following(self, batches: Iterable[Batch], tilts: Iterable[Tensor]) -> Iterator[Batch]:
        for batch, own in zip(batches, tilts, strict=True):
            self._tilts = own
            yield batch

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        assert self._task.decision is not None
        chances = self._task.probabilities(outputs)[:, self._task.decision.positive]
        penalty = (self._tilts.to(chances.device, non_blocking=True) * chances).mean()
        return self._objective(outputs, targets) + (penalty - penalty.detach())
