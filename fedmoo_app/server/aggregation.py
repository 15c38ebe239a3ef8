"""One round's updates, turned into the next global model."""

import math

import numpy as np

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import ClientState, Reply
from fedmoo_app.protocol.layout import Layout
from fedmoo_app.strategies.aggregators import Aggregator
from fedmoo_app.strategies.aggregators.reducers import Contribution, add_scaled
from fedmoo_app.strategies.selectors.base import Cohort
from fedmoo_app.strategies.update_path import Update


class Aggregation:
    """Parameters go to the aggregator. Buffers always take a plain weighted mean, since momentum
    or weights that do not sum to 1 could make a running variance negative.

    Until `applied_to`, it changes nothing else, so a round that does not count is just dropped.
    """

    def __init__(self, aggregator: Aggregator, layout: Layout, cohort: Cohort) -> None:
        self._reducer, self._optimizer = aggregator.new_reducer(), aggregator.optimizer
        self._boundary, self._cohort = layout.parameters, cohort
        self._buffers = np.zeros(layout.buffers, np.float32)
        self.train_losses: dict[int, float] = {}
        self.client_state: dict[int, ClientState] = {}

    def add(self, reply: Reply, update: Update) -> None:
        weight, objective = self._cohort[reply.client], reply.metrics.get("objective", math.nan)
        with np.errstate(all="ignore"):
            self._reducer.add(Contribution(reply.client, weight, update.parameters, objective))
            add_scaled(self._buffers, weight, update.buffers)
        self.train_losses[reply.client] = reply.metrics["train_loss"]
        if reply.client_state:
            self.client_state[reply.client] = reply.client_state

    def applied_to(self, weights: Vector) -> Vector:
        accepted = math.fsum(self._cohort[client] for client in self.train_losses)
        boundary, result = self._boundary, np.empty_like(weights)
        with np.errstate(all="ignore"):
            reduced = self._reducer.result(math.fsum(self._cohort.values()) / accepted)
            np.add(weights[:boundary], self._optimizer.step(reduced), out=result[:boundary])
            result[boundary:] = weights[boundary:] + self._buffers / np.float32(accepted)
        return result
