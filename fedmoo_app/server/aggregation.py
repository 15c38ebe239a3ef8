"""One round's updates, turned into the next global model."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedmoo_app.base.norms import length_of
from fedmoo_app.codecs.uplink import Update
from fedmoo_app.privacy.clipping import shortened
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import WITHIN, Reply
from fedmoo_app.protocol.layout import Layout
from fedmoo_app.protocol.recycling import empty_vector
from fedmoo_app.server.memories import Memories
from fedmoo_app.server.privacy import Privacy
from fedmoo_app.server.secure_sum import Sum
from fedmoo_app.strategies.aggregators.base import Aggregator, Contribution
from fedmoo_app.strategies.aggregators.robust import Robust, median
from fedmoo_app.strategies.selectors.base import Cohort
from fedmoo_app.strategies.vectors import add_scaled, as_vector


@dataclass(frozen=True)
class Method:
    """What a run does to every round's updates."""

    aggregator: Aggregator
    memories: Memories | None = None
    privacy: Privacy | None = None
    norm_bound: float | Literal["median"] = 0.0


class Aggregation:
    """Parameters go to the aggregator. Buffers take a plain weighted mean, since momentum or
    weights that do not sum to 1 could make a running variance negative; against hostile clients,
    their median.

    Until `applied_to`, it changes nothing else, so a round that does not count is just dropped.
    """

    def __init__(self, method: Method, layout: Layout, cohort: Cohort) -> None:
        self._method, self._reducer = method, method.aggregator.new_reducer()
        self._boundary, self._cohort = layout.parameters, cohort
        privacy = method.privacy
        # The noise covers no more than this, whatever the client and the codec have done.
        self._clip = privacy.update_clip if privacy else 0.0
        self._bound = self._clip or method.norm_bound
        self._is_defended = bool(method.norm_bound) or isinstance(method.aggregator, Robust)
        self._buffers, self._within = np.zeros(layout.buffers, np.float32), list[float]()
        self._held: list[Contribution] = []
        self._each_buffers: list[Vector] = []
        self.train_losses: dict[int, float] = {}
        self.masked_loss: float | None = None

    def add(self, reply: Reply, update: Update, steps: float, rate: float) -> None:
        weight, objective = self._cohort[reply.client], reply.metrics.get("objective", math.nan)
        contribution = Contribution(reply.client, weight, update.parameters, objective, steps, rate)
        if isinstance(self._bound, str):
            self._held.append(contribution)
        else:
            self._reduce(contribution, self._bound or math.inf)
        if len(update.buffers):
            with np.errstate(all="ignore"):
                add_scaled(self._buffers, weight, update.buffers)
        if self._is_defended:
            self._each_buffers.append(update.buffers.copy())
        self._within.append(reply.metrics.get(WITHIN, 0.5))
        self.train_losses[reply.client] = reply.metrics.get("train_loss", math.nan)

    def add_sum(self, total: Sum, clients: set[int]) -> None:
        """In place of `add`, for all at once."""
        self._reducer.add(Contribution(min(clients), 1.0, total.parameters))
        self.train_losses = dict.fromkeys(sorted(clients), math.nan)
        self._buffers, self._within = total.buffers, [total.figures.within / self.weight]
        if not self._method.privacy:
            self.masked_loss = total.figures.loss / self.weight

    @property
    def weight(self) -> float:
        """Of those who answered."""
        return math.fsum(self._cohort[client] for client in self.train_losses)

    def applied_to(self, weights: Vector, decay: float, server_round: int) -> Vector:
        method, boundary, result = self._method, self._boundary, empty_vector(len(weights))
        with np.errstate(all="ignore"):
            reduced = self._reduced()
            if method.privacy:
                answered = self.weight
                reduced = method.privacy.released(reduced, self._within, answered, server_round)
            if method.memories:
                reduced = method.memories.close_round(reduced)
            step = method.aggregator.step(reduced, decay)
            step = as_vector(step, boundary, "The aggregator's step")
            np.add(weights[:boundary], step, out=result[:boundary])
            if self._is_defended:
                change = median(self._each_buffers)
            else:
                change = self._buffers / np.float32(self.weight)
            result[boundary:] = weights[boundary:] + change
        return result

    def _reduce(self, contribution: Contribution, bound: float) -> None:
        with np.errstate(all="ignore"):
            if self._method.memories:
                self._method.memories.add(contribution)
            if bound < math.inf:
                contribution = replace(contribution, delta=shortened(contribution.delta, bound))
            self._reducer.add(contribution)

    def _reduced(self) -> Vector:
        bound, whole = self._bound, math.fsum(self._cohort.values())
        if isinstance(bound, str):
            bound = float(np.median([length_of(each.delta) for each in self._held]))
            for each in self._held:
                self._reduce(each, bound)
        reduced = self._reducer.result(1.0 if self._clip else whole / self.weight)
        reduced = as_vector(reduced, self._boundary, "The aggregator's reduce")
        # An aggregator may also go by what clients claim, such as their steps.
        return shortened(reduced, bound * max(1, whole)) if self._method.norm_bound else reduced
