"""One round's updates, folded into the next global model."""

import math

import numpy as np

from fedmoo_app.protocol.exchange import Reply, Vector
from fedmoo_app.strategies.aggregators import Aggregator, Contribution, add_scaled
from fedmoo_app.strategies.selectors.base import Cohort
from fedmoo_app.strategies.update_path import Update, UpdateFormat


class Fold:
    """Parameters go to the aggregator. Buffers always take a plain weighted mean, since momentum
    or weights that do not sum to 1 could make a running variance negative.
    """

    def __init__(self, aggregator: Aggregator, update_format: UpdateFormat, cohort: Cohort) -> None:
        self._aggregator, self._format, self._cohort = aggregator, update_format, cohort
        self._buffers = np.zeros(update_format.buffers, np.float32)
        self.train_losses: dict[int, float] = {}
        self.client_state: dict[int, Vector] = {}

    def add(self, reply: Reply, update: Update) -> None:
        weight, objective = self._cohort[reply.client], reply.metrics.get("objective", math.nan)
        with np.errstate(all="ignore"):
            self._aggregator.add(Contribution(reply.client, weight, update.parameters, objective))
            add_scaled(self._buffers, weight, update.buffers)
        self.train_losses[reply.client] = reply.metrics["train_loss"]
        if reply.client_state is not None:
            self.client_state[reply.client] = reply.client_state

    def applied_to(self, weights: Vector) -> Vector:
        accepted = math.fsum(self._cohort[client] for client in self.train_losses)
        boundary = self._format.parameters
        result = np.empty_like(weights)
        with np.errstate(all="ignore"):
            step = self._aggregator.step(math.fsum(self._cohort.values()) / accepted)
            np.add(weights[:boundary], step, out=result[:boundary])
            result[boundary:] = weights[boundary:] + self._buffers / np.float32(accepted)
        return result
