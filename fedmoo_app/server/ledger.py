"""Bytes, money and modelled time, as if each client were its own device."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.client_costs import ClientCosts
from fedmoo_app.records.checkpoint import State

_TOTALS = ("train_bytes", "total_bytes", "spend", "modelled_seconds")


class Directions(NamedTuple):
    down: NDArray[np.int64]
    up: NDArray[np.int64]


@dataclass(frozen=True)
class Limits:
    """0 is none."""

    budget_mb: float = 0.0
    pace_mb: float = 0.0

    @property
    def megabytes(self) -> float:
        return min(self.budget_mb or math.inf, self.pace_mb or math.inf)


class Ledger:
    def __init__(self, limits: Limits, costs: ClientCosts) -> None:
        self.limits = limits
        self.budget = limits.megabytes * MEGABYTE
        self.is_limited = self.budget < math.inf
        self.costs = costs
        self.train_bytes = 0
        self.total_bytes = 0
        self.spend = 0.0
        self.modelled_seconds = 0.0
        # By client. None in a run that began in a release which did not tell them apart.
        self.directions: Directions | None = Directions(*np.zeros((2, len(costs.price)), np.int64))

    def charge(
        self,
        clients: NDArray[np.int64],
        down: int | NDArray[np.int64],
        up: int | NDArray[np.int64] = 0,
        train_bytes: int = 0,
        working_seconds: float | NDArray[np.float64] = 0.0,
    ) -> None:
        """One stage of a run, in which `clients` work side by side and the slowest sets the time.

        `down` and `up` are each one's bytes. What is not `train_bytes` went on probes, evaluation
        and shared samples.
        """
        each = np.zeros(len(clients), np.int64) + down + up
        if self.directions:
            np.add.at(self.directions.down, clients, down)
            np.add.at(self.directions.up, clients, up)
        self.train_bytes += train_bytes
        self.total_bytes += int(each.sum())
        self.spend += float((self.costs.price[clients] * each).sum()) / MEGABYTE
        seconds = self.costs.transfer_seconds(clients, each) + working_seconds
        self.modelled_seconds += float(seconds.max(initial=0))

    @property
    def left(self) -> float:
        return self.budget - self.total_bytes

    def affords(self, nbytes: int) -> bool:
        return self.total_bytes + nbytes <= self.budget

    def require(self, nbytes: int, purpose: str) -> None:
        if not self.affords(nbytes):
            smallest = math.floor((self.total_bytes + nbytes) / MEGABYTE * 100 + 1) / 100
            given = self.limits.megabytes
            key = "budget-mb" if given == self.limits.budget_mb else "pace-mb"
            raise SettingError(key, given, f"{purpose} need {smallest:g} MB", smallest)

    def state(self) -> State:
        directions = self.directions and np.array(self.directions)
        return {name: getattr(self, name) for name in _TOTALS} | {"directions": directions}

    def restore(self, state: State) -> None:
        for name in _TOTALS:
            setattr(self, name, state[name])
        stored = state.get("directions")
        self.directions = None if stored is None else Directions(*stored.copy())
