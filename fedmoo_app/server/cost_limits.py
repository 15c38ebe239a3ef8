"""Which clients a round can still afford, in money and in modelled time."""

import math
from typing import NamedTuple

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.server.ledger import Ledger, Outlay
from fedmoo_app.strategies.selectors.base import Demand
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment


class Longest(NamedTuple):
    """The most bytes for one client: in the round, at the end, and once before its first round."""

    download: int
    upload: int
    final: int
    frozen: int


class CostLimits:
    def __init__(
        self, ledger: Ledger, enrolment: Enrolment, pool: Clients, scorers: Clients
    ) -> None:
        self._ledger, self._enrolment, self._costs = ledger, enrolment, ledger.costs
        self._pool, self._scorers = pool[np.argsort(ledger.costs.price[pool], stable=True)], scorers

    def affordable(self, demand: Demand, longest: Longest) -> tuple[Clients, float] | None:
        """The pool without its dearest and slowest, as far as they could pass a limit; and the
        bytes more that any one of the rest could move. None if too few are left for a cohort.
        """
        left = self._ledger.left_after(self._beside_the_round(longest))
        spare_seconds = left.seconds - self._seconds(self._pool, longest)
        clients, spare_seconds = self._pool[spare_seconds >= 0], spare_seconds[spare_seconds >= 0]
        spare_spend = left.spend - self._spend_of_cheapest(clients, demand, longest)
        if (count := int((spare_spend >= 0).sum())) < self._enrolment.n_sc:
            return None
        clients, price = clients[:count], max(self._costs.price[clients[count - 1]], 1e-300)
        in_time = spare_seconds[:count] / self._costs.transfer_seconds(clients, 1)
        return np.sort(clients), min(
            float(spare_spend[count - 1]) * MEGABYTE / float(price), in_time.min()
        )

    def least(self, demand: Demand, longest: Longest) -> Outlay:
        """Enough for a round of the quickest, and of the cheapest that are in time."""
        seconds, beside = self._seconds(self._pool, longest), self._beside_the_round(longest)
        enough = np.sort(seconds)[self._enrolment.n_sc - 1]
        in_time = self._ledger.left_after(beside).seconds >= seconds
        clients = self._pool[in_time | (seconds <= enough)]
        spend = self._spend_of_cheapest(clients, demand, longest)[self._enrolment.n_sc - 1]
        return Outlay(0, beside.spend + float(spend), beside.seconds + float(enough))

    def bytes_left(self, final_bytes: int) -> float:
        """What the money pays for: the final evaluation, and the rest at the pool's mean price.

        A selector that has drawn cheaper clients will go on so; a dear draw is only bad luck.
        """
        ledger, prices = self._ledger, self._costs.price / MEGABYTE
        final = final_bytes * float(prices[self._scorers].mean()) if len(self._scorers) else 0.0
        paid = ledger.spend / ledger.total_bytes if ledger.spend else math.inf
        price = min(paid, max(float(prices[self._pool].mean()), 1e-300))
        return final_bytes + ledger.left_after(Outlay(spend=final)).spend / price

    def _beside_the_round(self, longest: Longest) -> Outlay:
        stages = ((self._scorers, longest.final), (self._pool, longest.frozen))
        spend = sum(float(self._costs.price[who].sum()) * nbytes for who, nbytes in stages)
        seconds = sum(self._costs.transfer_seconds(*stage).max(initial=0) for stage in stages)
        return Outlay(0, spend / MEGABYTE, float(seconds))

    def _seconds(self, clients: Clients, longest: Longest) -> np.ndarray:
        transfers = self._costs.transfer_seconds(clients, longest.download + longest.upload)
        return np.asarray(transfers + self._enrolment.training_seconds[clients])

    def _spend_of_cheapest(self, clients: Clients, demand: Demand, longest: Longest) -> np.ndarray:
        """The most that a round could cost among the first of them, the first two, and so on."""
        sums, counts = np.cumsum([0, *self._costs.price[clients]]), np.arange(1, len(clients) + 1)
        downloads, uploads = (sums[counts] - sums[(counts - most).clip(min=0)] for most in demand)
        return np.asarray((longest.download * downloads + longest.upload * uploads) / MEGABYTE)
