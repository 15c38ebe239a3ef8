"""The server's side of a correction: the mean of the clients' memories."""

import math
from dataclasses import replace

import numpy as np

from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.corrections import Correction
from fedmoo_app.strategies.selectors.base import Selector
from fedmoo_app.strategies.vectors import add_scaled, as_vector


class Memories:
    """A round that is opened and never closed leaves no trace."""

    def __init__(self, correction: Correction, selector: Selector) -> None:
        enrolment = selector.enrolment
        self._correction, self._path, self._seed = correction, enrolment.update_path, enrolment.seed
        importance = enrolment.roster.importance
        self._shares = importance / importance[selector.pool].sum()
        self._mean = self._as_sent = self._next = np.zeros(self._path.parameters, np.float32)
        # For the clients that train in the open round.
        self.payload: Payload | None = None

    def open_round(self, server_round: int) -> None:
        self._next = self._mean.copy()
        if self._correction.sends_mean:
            self.payload = self._path.pack_mean(self._mean, self._seed, server_round)
            self._as_sent = self._path.unpack_mean(self.payload)

    def add(self, contribution: Contribution) -> None:
        if self._correction.has_memory:
            as_known = replace(contribution, weight=math.nan, objective=math.nan)
            change = self._correction.change(as_known, self._as_sent)
            change = as_vector(change, len(self._mean), "The correction's change")
            add_scaled(self._next, self._shares[contribution.client], change)

    def close_round(self, update: Vector) -> Vector:
        self._mean = self._next
        corrected = self._correction.step(update, self._mean)
        return as_vector(corrected, len(update), "The correction's step")

    def state(self) -> State:
        return {"mean": self._mean}

    def restore(self, state: State) -> None:
        self._mean = state["mean"]
