"""What the ledger is charged for a secret cohort: a bound that is the same whoever was drawn.

The true bytes would give the cohort's size, and the true spend its members.
"""

import math
from typing import Any

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.private_selection import Poisson

# The chance that the true total passes the bound.
_LOG_OF_RISK = math.log(1e9)


def margin_of(variance: Any, largest: Any) -> Any:
    """How far a sum of independent terms, none above `largest`, can pass its mean."""
    return np.sqrt(2 * _LOG_OF_RISK * variance) + 2 * _LOG_OF_RISK * largest / 3


class SecretCosts:
    """By Bernstein's inequality, on the totals of bytes and of spend since the run began."""

    def __init__(self, selector: Poisson) -> None:
        self._selector = selector
        # Of the bytes and the spend: the mean, the variance, the largest term and the most.
        self._totals = np.zeros((4, 2))

    def charge(self, ledger: Ledger, nbytes: int) -> None:
        """For a round in which each client that is drawn moves at most `nbytes`."""
        selector, before = self._selector, self._bound()
        pool, chances, enrolment = selector.pool, selector.chances, selector.enrolment
        terms = nbytes * np.array([np.ones(len(pool)), enrolment.costs.price[pool] / MEGABYTE])
        mean, variance, largest, most = self._totals
        self._totals = np.array(
            [
                mean + terms @ chances,
                variance + terms**2 @ (chances * (1 - chances)),
                np.maximum(largest, terms.max(axis=1)),
                most + np.sort(terms)[:, -selector.demand(1).uploads :].sum(axis=1),
            ]
        )
        more_bytes, spend = self._bound() - before
        seconds = enrolment.costs.transfer_seconds(pool, nbytes) + enrolment.training_seconds[pool]
        ledger.charge_unattributed(int(more_bytes), float(spend), float(seconds.max()))

    def _bound(self) -> np.ndarray:
        mean, variance, largest, most = self._totals
        nbytes, spend = np.minimum(mean + margin_of(variance, largest), most)
        return np.array([math.ceil(nbytes), spend])

    def state(self) -> State:
        return {"totals": self._totals}

    def restore(self, state: State) -> None:
        self._totals = state.get("totals", np.zeros((4, 2)))
