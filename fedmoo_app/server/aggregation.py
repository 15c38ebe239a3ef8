"""One round's updates, turned into the next global model."""

import math

import numpy as np

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.protocol.layout import Layout
from fedmoo_app.server.memories import Memories
from fedmoo_app.strategies.aggregators.base import Aggregator, Contribution
from fedmoo_app.strategies.selectors.base import Cohort
from fedmoo_app.strategies.update_path import Update
from fedmoo_app.strategies.vectors import add_scaled, as_vector


class Aggregation:
    """Parameters go to the aggregator. Buffers always take a plain weighted mean, since momentum
    or weights that do not sum to 1 could make a running variance negative.

    Until `applied_to`, it changes nothing else, so a round that does not count is just dropped.
    """

    def __init__(
        self, aggregator: Aggregator, layout: Layout, cohort: Cohort, memories: Memories | None
    ) -> None:
        self._aggregator, self._reducer = aggregator, aggregator.new_reducer()
        self._boundary, self._cohort, self._memories = layout.parameters, cohort, memories
        self._buffers = np.zeros(layout.buffers, np.float32)
        self.train_losses: dict[int, float] = {}

    def add(self, reply: Reply, update: Update, steps: float, rate: float) -> None:
        weight, objective = self._cohort[reply.client], reply.metrics.get("objective", math.nan)
        contribution = Contribution(reply.client, weight, update.parameters, objective, steps, rate)
        with np.errstate(all="ignore"):
            if self._memories:
                self._memories.add(contribution)
            self._reducer.add(contribution)
            add_scaled(self._buffers, weight, update.buffers)
        self.train_losses[reply.client] = reply.metrics["train_loss"]

    def applied_to(self, weights: Vector, decay: float) -> Vector:
        accepted = math.fsum(self._cohort[client] for client in self.train_losses)
        boundary, result = self._boundary, np.empty_like(weights)
        with np.errstate(all="ignore"):
            reduced = self._reducer.result(math.fsum(self._cohort.values()) / accepted)
            reduced = as_vector(reduced, boundary, "The aggregator's reduce")
            if self._memories:
                reduced = self._memories.close_round(reduced)
            step = self._aggregator.step(reduced, decay)
            step = as_vector(step, boundary, "The aggregator's step")
            np.add(weights[:boundary], step, out=result[:boundary])
            result[boundary:] = weights[boundary:] + self._buffers / np.float32(accepted)
        return result
