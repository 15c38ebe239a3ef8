"""Bytes, money and modelled time, as if each client were its own device."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.cost import MEGABYTE, rounded_up
from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.clients.costs import ClientCosts
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.keys import Limits

_TOTALS = ("train_bytes", "total_bytes", "spend", "modelled_seconds")


class Directions(NamedTuple):
    down: NDArray[np.int64]
    up: NDArray[np.int64]


class Outlay(NamedTuple):
    nbytes: float = 0
    spend: float = 0.0
    seconds: float = 0.0


class Room(NamedTuple):
    """The bytes that some clients can still move in one stage: in all, and at most for each."""

    total: float
    each: float = math.inf

    def beyond(self, lengths: NDArray[np.int64]) -> float:
        return float(min(self.total - lengths.sum(), self.each - lengths.max(initial=0)))


class Ledger:
    def __init__(self, limits: Limits, costs: ClientCosts) -> None:
        self.limits = limits
        self.budget = limits.megabytes * MEGABYTE or math.inf
        self.limits_costs = bool(limits.budget_spend or limits.budget_seconds)
        self.is_limited = self.budget < math.inf or self.limits_costs
        self.costs = costs
        self.train_bytes = 0
        self.total_bytes = 0
        self.spend = 0.0
        self.modelled_seconds = 0.0
        # By client. None under a secret cohort, or if the run's first release did not keep them.
        self.directions: Directions | None = Directions(*np.zeros((2, len(costs.price)), np.int64))

    def charge(
        self,
        clients: NDArray[np.int64],
        down: int | NDArray[np.int64],
        up: int | NDArray[np.int64] = 0,
        train_bytes: int = 0,
        working_seconds: float | NDArray[np.float64] = 0.0,
        closes_after: float = math.inf,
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
        self.modelled_seconds += min(float(seconds.max(initial=0)), closes_after)

    def charge_unattributed(self, nbytes: int, spend: float, seconds: float) -> None:
        """Training traffic that is put down to no client."""
        self.train_bytes += nbytes
        self.total_bytes += nbytes
        self.spend += spend
        self.modelled_seconds += seconds
        self.directions = None

    @property
    def left(self) -> float:
        return self.budget - self.total_bytes

    def left_after(self, outlay: Outlay) -> Outlay:
        return Outlay(
            self.left - outlay.nbytes,
            (self.limits.budget_spend or math.inf) - self.spend - outlay.spend,
            (self.limits.budget_seconds or math.inf) - self.modelled_seconds - outlay.seconds,
        )

    def room(self, clients: NDArray[np.int64]) -> Room:
        nbytes, spend, seconds = self.left_after(Outlay())
        if not (self.limits_costs and len(clients)):
            return Room(nbytes)
        price = max(float(self.costs.price[clients].sum()), 1e-300) / MEGABYTE
        slowest = float(self.costs.transfer_seconds(clients, 1).max())
        return Room(nbytes, min(spend / price, seconds / slowest))

    def require(self, outlay: Outlay, purpose: str) -> None:
        left, limits = self.left_after(outlay), self.limits
        if left.nbytes < 0:
            smallest = math.floor((self.total_bytes + outlay.nbytes) / MEGABYTE * 100 + 1) / 100
            key = "budget-mb" if limits.megabytes == limits.budget_mb else "pace-mb"
            raise SettingError(key, limits.megabytes, f"{purpose} need {smallest:g} MB", smallest)
        for key, given, rest in (
            ("budget-spend", limits.budget_spend, left.spend),
            ("budget-seconds", limits.budget_seconds, left.seconds),
        ):
            if rest < 0:
                smallest = rounded_up(given - rest)
                raise SettingError(key, given, f"{purpose} may need {smallest:g}", smallest)

    def state(self) -> State:
        directions = self.directions and np.array(self.directions)
        return {name: getattr(self, name) for name in _TOTALS} | {"directions": directions}

    def restore(self, state: State) -> None:
        for name in _TOTALS:
            setattr(self, name, state[name])
        stored = state.get("directions")
        if stored is None:
            self.directions = None
        else:
            newcomers = len(self.costs.price) - stored.shape[1]
            self.directions = Directions(*np.pad(stored, ((0, 0), (0, newcomers))))
