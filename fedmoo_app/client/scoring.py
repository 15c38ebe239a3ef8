"""What a client measures of a model, on its own samples."""

from functools import partial

import numpy as np
import torch

from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.rows import Indices
from fedmoo_app.backends.samples import Samples
from fedmoo_app.client.tallies import as_sent
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.data.clients.partitions import Shard
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.privacy.randomness import Stream
from fedmoo_app.protocol.exchange import (
    PERSONAL_SPLITS,
    STATISTICS_BY_SPLIT,
    GroupStatistics,
    Reply,
    Work,
)
from fedmoo_app.protocol.statistics import ScoreQuery
from fedmoo_app.strategies.fairness import GroupCriterion, measure_groups
from fedmoo_app.tasks.base import Objective
from fedmoo_app.tasks.classification import Classification
from fedmoo_app.tasks.metrics.class_tally import cross_entropies
from fedmoo_app.tasks.metrics.noised_scores import cell_count, cell_of


class Scorer:
    """Of the model that a backend holds."""

    def __init__(
        self,
        data: HostData,
        train: Samples,
        test: Samples,
        group_criteria: dict[str, GroupCriterion],
    ) -> None:
        self._data = data
        self._train, self._test, self._group_criteria = train, test, group_criteria

    def score(
        self, backend: Backend, shard: Shard, objective: Objective, work: Work, reply: Reply
    ) -> None:
        if Work.OBJECTIVE in work:
            rows = shard.train[:: 1 + len(shard.train) // (backend.task.affordable_samples + 1)]
            reply.metrics["objective"] = self.mean_objective(backend, objective, rows)
        for flag, split in ((Work.VALIDATE, "validation"), (Work.TEST, "test")):
            if flag in work:
                self._tally(backend, shard, split, split, work, reply)
        if Work.RMS_LOSS in work:
            chunks = self._train.chunks(shard.train)
            losses = [backend.task.sample_losses(backend.outputs(x), y) for x, y in chunks]
            reply.metrics["rms_loss"] = float(
                np.sqrt(torch.cat(losses).double().square().mean().item())
            )
        for split, flags in STATISTICS_BY_SPLIT.items():
            if flags & work and (found := self._statistics(backend, shard, split)):
                reply.group_statistics[split] = found

    def score_personal(self, backend: Backend, shard: Shard, work: Work, reply: Reply) -> None:
        for split, name in PERSONAL_SPLITS.items():
            self._tally(backend, shard, split, name, work, reply)

    def noised_counts(
        self, backend: Backend, shard: Shard, query: ScoreQuery, stream: Stream
    ) -> list[float]:
        """Each test sample passes the model alone, so that it can move no other's cell.

        The rows of a subject count 1 together.
        """
        task, undo = backend.task, backend.model.undoing()
        assert isinstance(task, Classification)
        counts = query.noise_multiplier * stream.normal(cell_count(query.edges))
        subjects = self._test.by_subject(shard.test)
        weights = (1 / len(own) for own in subjects for _ in own)
        for x, y in self._test.singly(np.concatenate([shard.test[:0], *subjects])):
            logits = task.logits(backend.outputs(x))[0].cpu().numpy()
            counts[cell_of(logits, int(y), query.edges)] += next(weights)
            undo()
        return list(map(float, counts.round(2)))

    @torch.no_grad()
    def mean_objective(self, backend: Backend, objective: Objective, rows: Indices) -> float:
        chunks = self._train.chunks(rows)
        return sum(len(y) * float(objective(backend.outputs(x), y)) for x, y in chunks) / len(rows)

    def _tally(
        self, backend: Backend, shard: Shard, split: str, name: str, work: Work, reply: Reply
    ) -> None:
        samples, rows = self._split(shard, split)
        if len(rows):
            tally = backend.tally(samples.chunks(rows))
            losses = partial(_losses, backend)
            reply.tallies[name] = as_sent(tally, name, work, self._data, shard, losses)

    def _statistics(self, backend: Backend, shard: Shard, split: str) -> GroupStatistics:
        samples, rows = self._split(shard, split)
        criteria = self._group_criteria
        if split == "train" and len(shard.validation):
            # A loss is judged on samples that the model has not seen, wherever there are any.
            criteria = {name: each for name, each in criteria.items() if each.column}
        if not (criteria and len(rows)):
            return {}
        scored = ((backend.outputs(x), y) for x, y in samples.chunks(rows))
        return measure_groups(criteria, backend.task, scored, samples.groups(rows))

    def _split(self, shard: Shard, split: str) -> tuple[Samples, Indices]:
        return self._test if split == "test" else self._train, getattr(shard, split)


@torch.no_grad()
def _losses(backend: Backend, dataset: Dataset) -> np.ndarray:
    task, losses = backend.task, []
    samples = Samples(dataset, "train", backend.model.device)
    for x, y in samples.chunks(np.arange(len(samples))):
        if type(task) is Classification:
            # As a light site computes them, so that both send the same figures.
            logits = task.logits(backend.outputs(x)).cpu().numpy()
            losses.append(cross_entropies(logits, y.cpu().numpy()))
        else:
            losses.append(task.sample_losses(backend.outputs(x), y).float().cpu().numpy())
    return np.concatenate(losses)
