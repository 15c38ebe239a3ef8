"""Bytes, money and modelled time, as if each client were its own device."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.cost import MEGABYTE, rounded_up
from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.clients.costs import ClientCosts
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.keys import Limits
from fedmoo_app.server.meter import Charge, Part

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
    def __init__(self, limits: Limits, costs: ClientCosts, surcharge: float = 0.0) -> None:
        """The `surcharge` is the share that the wire adds to every byte. All that the ledger
        reports as left is what remains to be charged before it.
        """
        self.limits, self._surcharge = limits, surcharge
        # What resuming and the study have added, which `budget-mb` counts and `pace-mb` does not.
        self.unpaced_bytes = 0
        # What training must leave of `budget-mb` for the study.
        self.held_back = 0
        self.limits_costs = bool(limits.budget_spend or limits.budget_seconds)
        self.is_limited = self.budget < math.inf or self.limits_costs
        self.costs = costs
        self.train_bytes = 0
        self.total_bytes = 0
        self.spend = 0.0
        self.modelled_seconds = 0.0
        # By client. None under a secret cohort, or if the run's first release did not keep them.
        self.directions: Directions | None = Directions(*np.zeros((2, len(costs.price)), np.int64))
        # Down and up: the bytes of nodes that are no clients, and those of lost rounds.
        self.unassigned = [0, 0]
        # Of `total_bytes`. The rest are models and updates.
        self.parts = Counter[Part]()

    @property
    def budget(self) -> float:
        return min(self._budgets.values())

    @property
    def _budgets(self) -> dict[str, float]:
        limits = self.limits
        return {
            "budget-mb": (limits.budget_mb * MEGABYTE or math.inf) - self._held_back,
            "pace-mb": (limits.pace_mb * MEGABYTE or math.inf) + self.unpaced_bytes,
        }

    @property
    def _held_back(self) -> float:
        return (1 + self._surcharge) * self.held_back

    @property
    def by_part(self) -> dict[Part, int]:
        parts = {part: self.parts[part] for part in get_args(Part)}
        return parts | {"models": self.total_bytes - self.parts.total()}

    @property
    def payload_bytes(self) -> int:
        """Those of models, updates and keys."""
        return self.total_bytes - self.parts.total() + self.parts["keys"]

    def charge(
        self,
        clients: NDArray[np.int64],
        down: int | NDArray[np.int64],
        up: int | NDArray[np.int64] = 0,
        train_bytes: int = 0,
        working_seconds: float | NDArray[np.float64] = 0.0,
        closes_after: float = math.inf,
        part: Part = "models",
    ) -> None:
        """One stage of a run, in which `clients` work side by side and the slowest sets the time.

        `down` and `up` are each one's bytes. What is not `train_bytes` went on probes, evaluation
        and shared samples.
        """
        each = np.zeros(len(clients), np.int64) + down + up
        if part != "models":
            self.parts[part] += int(each.sum())
        if self._surcharge:
            more = (self._surcharge * each).astype(np.int64)
            each, down = each + more, down + more
            self.parts["envelopes"] += int(more.sum())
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
        self.total_bytes += nbytes + int(self._surcharge * nbytes)
        self.spend += spend * (1 + self._surcharge)
        self.modelled_seconds += seconds
        self.directions = None

    def charge_sites(self, charges: Iterable[Charge], names: Sequence[str]) -> None:
        """Traffic beside the rounds, which takes none of their time."""
        clients, seconds = {name: n for n, name in enumerate(names)}, self.modelled_seconds
        for part, site, down, up in charges:
            if site in clients:
                self.charge(np.array([clients[site]]), down, up, part=part)
                continue
            self.unassigned = [self.unassigned[0] + down, self.unassigned[1] + up]
            self.parts[part] += down + up
            self.total_bytes += down + up
            self.spend += float(self.costs.price.mean()) * (down + up) / MEGABYTE
        self.modelled_seconds = seconds

    def charge_outside(self, part: Part, down: int, up: int) -> None:
        """A test client's traffic, which has no price and takes none of the rounds' time."""
        more = int(self._surcharge * (down + up))
        self.parts[part] += (down + up) * (part != "models")
        self.parts["envelopes"] += more
        self.unassigned = [self.unassigned[0] + down + more, self.unassigned[1] + up]
        self.total_bytes += down + up + more

    def left_of(self, limit: float) -> float:
        """Of a limit on all bytes, whatever is held back. 0 is no limit."""
        return ((limit or math.inf) - self.total_bytes) / (1 + self._surcharge)

    @property
    def left(self) -> float:
        return (self.budget - self.total_bytes) / (1 + self._surcharge)

    def left_after(self, outlay: Outlay) -> Outlay:
        limits, factor = self.limits, 1 + self._surcharge
        return Outlay(
            self.left - outlay.nbytes,
            ((limits.budget_spend or math.inf) - self.spend) / factor - outlay.spend,
            ((limits.budget_seconds or math.inf) - self.modelled_seconds) / factor - outlay.seconds,
        )

    def room(self, clients: NDArray[np.int64], reserved: Outlay | None = None) -> Room:
        nbytes, spend, seconds = self.left_after(reserved or Outlay())
        if not (self.limits_costs and len(clients)):
            return Room(nbytes)
        price = max(float(self.costs.price[clients].sum()), 1e-300) / MEGABYTE
        slowest = float(self.costs.transfer_seconds(clients, 1).max())
        return Room(nbytes, min(spend / price, seconds / slowest))

    def require(self, outlay: Outlay, purpose: str) -> None:
        left, limits, factor = self.left_after(outlay), self.limits, 1 + self._surcharge
        if left.nbytes < 0:
            needed = self.total_bytes + factor * outlay.nbytes
            if self.budget == self._budgets["budget-mb"]:
                raise too_small("budget-mb", limits.budget_mb, needed + self._held_back, purpose)
            raise too_small("pace-mb", limits.pace_mb, needed - self.unpaced_bytes, purpose)
        for key, given, rest in (
            ("budget-spend", limits.budget_spend, left.spend),
            ("budget-seconds", limits.budget_seconds, left.seconds),
        ):
            if rest < 0:
                smallest = rounded_up(given - factor * rest)
                raise SettingError(key, given, f"{purpose} may need {smallest:g}", smallest)

    def state(self) -> State:
        directions = self.directions and np.array(self.directions)
        return {name: getattr(self, name) for name in _TOTALS} | {
            "directions": directions,
            "parts": {**self.parts},
            "unassigned": self.unassigned,
            "resumed_bytes": self.unpaced_bytes,
        }

    def restore(self, state: State) -> None:
        for name in _TOTALS:
            setattr(self, name, state[name])
        self.parts, self.unpaced_bytes = Counter(state.get("parts")), state.get("resumed_bytes", 0)
        self.unassigned = state.get("unassigned", [0, 0])
        stored = state.get("directions")
        if stored is None:
            self.directions = None
        else:
            newcomers = len(self.costs.price) - stored.shape[1]
            self.directions = Directions(*np.pad(stored, ((0, 0), (0, newcomers))))


def too_small(key: str, given: float, needed_bytes: float, purpose: str) -> SettingError:
    smallest = math.floor(needed_bytes / MEGABYTE * 100 + 1) / 100
    return SettingError(key, given, f"{purpose} need {smallest:g} MB", smallest)
