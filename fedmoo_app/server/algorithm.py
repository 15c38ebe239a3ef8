"""The server's half of an algorithm: it adds up what the clients send, and makes the next model."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.codecs.uplink import Update
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.server.stage import ServerStage
from fedmoo_app.strategies.aggregators.base import Contribution, Reducer
from fedmoo_app.strategies.selectors.base import Cohort

if TYPE_CHECKING:  # Light sites import the stages, and have no torch.
    from fedmoo_app.server.round import Round


class ServerAlgorithm(ServerStage):
    """The first of a run's stages. Its `broadcast` and its `state` are those of any stage."""

    # The fewest updates among which it can outvote a hostile one; 1 if it does not try.
    least_outvoting = 1
    # If not, its clients send sums along a `SumsPath`, which it resizes in `prepare`.
    trains_networks: ClassVar[bool] = True

    def aggregation(self, current: Round) -> Aggregation:
        path = current.traffic.enrolment.update_path
        return Aggregation(current.cohort, _DoubleSum(path.upload_size + path.upload_buffers))

    def apply(self, current: Round, weights: Vector, sums: NDArray[Any]) -> Vector:
        """Return the next model as a new vector. It is called only for a round that counts.

        `sums` adds up the clients' own, each times its weight in `current.cohort`, and is scaled
        up for those that failed. For plain totals, set those weights to 1 in `open`.
        """
        raise NotImplementedError


class Aggregation:
    """One round's sum. It changes nothing else, so a round that does not count is just dropped."""

    def __init__(self, cohort: Cohort, reducer: Reducer) -> None:
        self._cohort, self._reducer = cohort, reducer
        # Of every client whose update counts. It is NaN where the client withheld it.
        self.train_losses: dict[int, float] = {}
        self.masked_loss: float | None = None

    @property
    def weight(self) -> float:
        """Of the clients whose updates count."""
        return math.fsum(self._cohort[client] for client in self.train_losses)

    def count(self, reply: Reply, update: Update) -> Contribution:
        """What it returns passes the stages, and then comes to `add`."""
        self.train_losses[reply.client] = reply.metrics.get("train_loss", math.nan)
        return Contribution(reply.client, self._cohort[reply.client], update.parameters)

    def add(self, contribution: Contribution) -> None:
        with np.errstate(all="ignore"):
            self._reducer.add(contribution)

    def add_sum(self, total: Update, clients: set[int]) -> None:
        """In place of `count` and `add`, where only the weighted sum is known."""
        self._reducer.add(Contribution(min(clients), 1.0, total.parameters))
        self.train_losses = dict.fromkeys(sorted(clients), math.nan)

    def total(self, rescales: bool = True) -> Vector:
        scale = math.fsum(self._cohort.values()) / self.weight if rescales else 1.0
        return self._reducer.result(scale)


class _DoubleSum(Reducer):
    def __init__(self, size: int) -> None:
        self._sums: NDArray[Any] = np.zeros(size, np.float64)

    def add(self, contribution: Contribution) -> None:
        self._sums += np.float64(contribution.weight) * contribution.delta

    def result(self, rescale: float) -> NDArray[Any]:
        self._sums *= rescale
        return self._sums
