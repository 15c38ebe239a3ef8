"""A client's samples, objective and state, made into something that a backend can train."""

from collections.abc import Iterator
from itertools import chain, islice, tee

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.backends.base import Assignment
from fedmoo_app.backends.rows import Epochs, Indices
from fedmoo_app.backends.samples import Samples
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.protocol.exchange import Penalties, Reply
from fedmoo_app.strategies.client_steps import Batch, ClientStep
from fedmoo_app.strategies.fairness import Tilted
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.tasks.base import Objective, Task
from fedmoo_app.tasks.objectives import build_objective


class Assigner:
    def __init__(self, data: HostData, train: Samples, local: LocalTraining, seed: int) -> None:
        self._data, self._train, self._local, self._seed = data, train, local, seed

    def objective(self, task: Task, client: int) -> Objective:
        own = self._data.clients[client]
        return build_objective(own.objective, task, own.label_counts)

    def assignment(
        self,
        task: Task,
        number: int,
        reply: Reply,
        steps: tuple[ClientStep, ...],
        penalties: Penalties,
        own_steps: int = 0,
    ) -> Assignment:
        """For round `number`. Training writes into the reply's state and metrics."""
        client, settings = reply.client, self._local.settings
        rows, objective = self._data.clients[client].shard.train, self.objective(task, client)
        epochs = Epochs(rows, settings, (self._seed, number, client), own_steps)
        epochs.draw_if_few()
        sizes, tilted = epochs.sizes, Tilted(objective, task) if penalties.tilts else None

        def batches() -> Iterator[Batch]:
            orders = epochs.orders()
            if tilted:
                orders, again = tee(orders)
            every: Iterator[Batch] = chain.from_iterable(
                self._train.batches(order, sizes) for order in orders
            )
            if settings.augment:
                rng = generator(self._seed, "augment", number, client)
                every = (self._local.augmentation(batch, rng) for batch in every)
            if tilted:
                tilts = (
                    self._tilts(task, order, penalties).split_with_sizes(sizes) for order in again
                )
                every = tilted.following(every, chain.from_iterable(tilts))
            return islice(every, epochs.steps)

        return Assignment(
            client,
            len(rows),
            batches,
            tilted or objective,
            steps,
            reply.client_state,
            reply.metrics,
            stretches=None if settings.augment else lambda: self._train.stretches(epochs),
        )

    def _tilts(self, task: Task, rows: Indices, penalties: Penalties) -> Tensor:
        groups, targets = self._train.groups(rows), self._data.dataset.y_train[rows]
        tilts = np.zeros(len(rows), np.float32)
        for name, by_group in penalties.tilts.items():
            criterion = self._local.fairness[name]
            keys = groups[criterion.column]
            is_counted = criterion.counted(task, targets, keys)
            for group, tilt in by_group.items():
                tilts[is_counted & (keys == group)] += tilt
        return torch.from_numpy(tilts)
