"""The server's side of a correction: the mean of the clients' memories."""

import math
from dataclasses import replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.corrections import Correction
from fedmoo_app.strategies.selectors.base import Selector
from fedmoo_app.strategies.vectors import Floats, add_scaled, as_vector

# Of every client's memory together, which the server holds only if their weights change.
_MOST_BYTES = 2 * 10**9


class Memories:
    """A round that is opened and never closed leaves no trace."""

    def __init__(self, correction: Correction, selector: Selector, is_reweighted: bool) -> None:
        enrolment = selector.enrolment
        self._correction, self._path, self._seed = correction, enrolment.update_path, enrolment.seed
        importance = enrolment.roster.importance
        self._shares = self._weights = importance / importance[selector.pool].sum()
        self._mean = self._as_sent = self._next = np.zeros(self._path.parameters, np.float32)
        # The memories would cancel a weight that went to the updates alone.
        self._keeps_each = is_reweighted and correction.has_memory
        self._each: dict[int, Vector] = {}
        self._staged: dict[int, Vector] = {}
        if self._keeps_each:
            _check_reweighting(correction, enrolment.n_ac * self._mean.nbytes)
        # For the clients that train in the open round.
        self.payload: Payload | None = None

    def open_round(self, server_round: int, factors: Floats | None) -> None:
        """`factors` multiply the clients' shares in this round."""
        self._next, self._staged = self._mean.copy(), {}
        if self._keeps_each:
            self._weights = self._shares if factors is None else self._shares * factors
            self._next[:] = 0
            for client in sorted(self._each):
                add_scaled(self._next, self._weights[client], self._each[client])
        if self._correction.sends_mean:
            self.payload = self._path.pack_mean(self._next.copy(), self._seed, server_round)
            self._as_sent = self._path.unpack_mean(self.payload)

    def add(self, contribution: Contribution) -> None:
        if self._correction.has_memory:
            as_known = replace(contribution, weight=math.nan, objective=math.nan)
            change = self._correction.change(as_known, self._as_sent)
            change = as_vector(change, len(self._mean), "The correction's change")
            client = contribution.client
            add_scaled(self._next, self._weights[client], change)
            if self._keeps_each:
                self._staged[client] = self._each.get(client, np.float32(0)) + change

    def close_round(self, update: Vector) -> Vector:
        self._mean, self._each = self._next, self._each | self._staged
        corrected = self._correction.step(update, self._mean)
        return as_vector(corrected, len(update), "The correction's step")

    def state(self) -> State:
        return {"mean": self._mean, "each": {str(n): own for n, own in self._each.items()}}

    def restore(self, state: State) -> None:
        self._mean = state["mean"]
        self._each = {int(client): own for client, own in state["each"].items()}


def _check_reweighting(correction: Correction, nbytes: int) -> None:
    if type(correction).step is not Correction.step:
        raise FedmooError(
            "worst-loss does not go with this correction, which steps by the mean of the clients' "
            "memories: each change in their weights would throw the model. Use correction=scaffold."
        )
    if nbytes > _MOST_BYTES:
        raise FedmooError(
            "With worst-loss, a correction needs every client's memory on the server: "
            f"{nbytes / 1e9:,.1f} GB, and the limit is {_MOST_BYTES / 1e9:g} GB. Lower n-ac, or "
            "drop one of the two."
        )
