"""One round's updates, turned into the next global model."""

import math

import numpy as np

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.protocol.layout import Layout
from fedmoo_app.protocol.recycling import empty_vector
from fedmoo_app.strategies.aggregators.base import Aggregator, Contribution
from fedmoo_app.strategies.aggregators.robust import median
from fedmoo_app.strategies.selectors.base import Cohort
from fedmoo_app.strategies.vectors import add_scaled, as_vector


class Aggregation:
    """Parameters go to the aggregator. Buffers take a plain weighted mean, since momentum or
    weights that do not sum to 1 could make a running variance negative. If it `is_robust`, they
    take the median.

    Until `applied_to`, it changes nothing else, so a round that does not count is just dropped.
    """

    def __init__(
        self, aggregator: Aggregator, layout: Layout, cohort: Cohort, is_robust: bool = False
    ) -> None:
        self._aggregator, self._reducer = aggregator, aggregator.new_reducer()
        self._boundary, self._cohort, self._is_robust = layout.parameters, cohort, is_robust
        self._buffers = np.zeros(layout.buffers, np.float32)
        self._each_buffers: list[Vector] = []
        # Of every client whose update counts. It is NaN where the client withheld it.
        self.train_losses: dict[int, float] = {}
        self.masked_loss: float | None = None

    @property
    def weight(self) -> float:
        """Of the clients whose updates count."""
        return math.fsum(self._cohort[client] for client in self.train_losses)

    def count(self, reply: Reply, buffers: Vector) -> None:
        """For each update, whose parameters pass the stages and then come to `add`."""
        if len(buffers):
            with np.errstate(all="ignore"):
                add_scaled(self._buffers, self._cohort[reply.client], buffers)
        if self._is_robust:
            self._each_buffers.append(buffers.copy())
        self.train_losses[reply.client] = reply.metrics.get("train_loss", math.nan)

    def add(self, contribution: Contribution) -> None:
        with np.errstate(all="ignore"):
            self._reducer.add(contribution)

    def add_sum(self, parameters: Vector, buffers: Vector, clients: set[int]) -> None:
        """In place of `count` and `add`, where only the weighted sum is known."""
        self._reducer.add(Contribution(min(clients), 1.0, parameters))
        self._buffers, self.train_losses = buffers, dict.fromkeys(sorted(clients), math.nan)

    def total(self, rescales: bool = True) -> Vector:
        scale = math.fsum(self._cohort.values()) / self.weight if rescales else 1.0
        return as_vector(self._reducer.result(scale), self._boundary, "The aggregator's reduce")

    def applied_to(self, weights: Vector, total: Vector, decay: float) -> Vector:
        boundary, result = self._boundary, empty_vector(len(weights))
        step = as_vector(self._aggregator.step(total, decay), boundary, "The aggregator's step")
        np.add(weights[:boundary], step, out=result[:boundary])
        if self._is_robust:
            change = median(self._each_buffers)
        else:
            change = self._buffers / np.float32(self.weight)
        result[boundary:] = weights[boundary:] + change
        return result
