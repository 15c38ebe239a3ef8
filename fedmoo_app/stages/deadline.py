"""`over-select` and `round-deadline`: rounds that close before every client has answered."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fedmoo_app.base.cost import rounded_up
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.base.seeds import generator
from fedmoo_app.protocol.exchange import (
    LATE,
    Closing,
)
from fedmoo_app.stages.base import Need, Run, Stage

if TYPE_CHECKING:
    from fedmoo_app.server.round import Round
    from fedmoo_app.strategies.selectors.base import Selector


class DeadlineKeys(Keys):
    topic = Topic.TRAFFIC

    over_select: float = key(
        1.0,
        "The server asks this many times `n-sc` clients, and "
        "[closes the round](costs.md#closing-a-round-early) once `n-sc` have answered.",
        ge=1,
        le=100,
    )
    round_deadline: float = key(
        0.0,
        "After this many seconds, a round closes with the clients that have answered. "
        "0 means no deadline.",
        ge=0,
        le=1e9,
        resume="free",
    )


def over_selected(config: DeadlineKeys, n_ac: int, n_sc: int) -> tuple[int, Closing | None]:
    """How many clients a round asks, and when it closes."""
    asked = min(n_ac, math.ceil(round(n_sc * config.over_select, 6)))
    closing = Closing(n_sc * (asked > n_sc), config.round_deadline)
    return max(asked, n_sc), closing if any(closing) else None


def check_closing(config: DeadlineKeys, selector: Selector, name: str) -> None:
    """These clashes show only with the counts, so a site that joins late may cause one."""
    enrolment = selector.enrolment
    if not (closing := enrolment.closing):
        return
    if selector.demand(1).downloads > enrolment.n_sc:
        problem = f"does not go with selector={name}, whose probes wait for everyone"
        if closing.seconds:
            raise SettingError("round-deadline", closing.seconds, problem, 0.0)
        raise SettingError("over-select", config.over_select, problem, 1.0)
    quickest = float(enrolment.round_seconds()[selector.pool].min())
    knows_times = not (enrolment.roster.declared_costs or enrolment.measured)
    if knows_times and 0 < closing.seconds < quickest:
        problem = f"is less than the {quickest:.3g} s that the quickest client needs"
        raise SettingError("round-deadline", closing.seconds, problem, rounded_up(2 * quickest))


@dataclass
class Deadline(Stage):
    """On real sites the transport stops waiting. Simulated clients are late in modelled time."""

    name, Config = "deadline", DeadlineKeys

    closing: Closing
    is_simulated: bool

    @classmethod
    def build(cls, config: DeadlineKeys, run: Run) -> Self | None:
        if not (closing := run.selector.enrolment.closing):
            return None
        return cls(closing, run.model.has_data)

    @classmethod
    def needs(cls, config: DeadlineKeys) -> dict[str, Need]:
        early = Need.EARLY_CLOSE | Need.CLIENT_TIMES
        needs = {"over-select": early | Need.NO_BUDGETED_PLAN} if config.over_select > 1 else {}
        return needs | ({"round-deadline": early} if config.round_deadline else {})

    def send(self, current: Round) -> None:
        if self.is_simulated:
            self._close_in_modelled_time(current)
        else:
            current.request = replace(current.request, closing=self.closing)
        # Sites that are still busy with an earlier round must not make this one's quorum less.
        if current.due == len(current.present) < current.reachable:
            current.due = min(current.traffic.enrolment.n_sc, current.reachable)
        current.due = min(current.due, self.closing.needed or current.due)

    def _close_in_modelled_time(self, current: Round) -> None:
        """The late clients still train, and are charged."""
        traffic, enrolment, (needed, limit) = (
            current.traffic,
            current.traffic.enrolment,
            self.closing,
        )
        clients = np.array(sorted(current.cohort), np.int64)
        nbytes = np.array([traffic.downloads.get(each, 0) for each in clients.tolist()], np.int64)
        seconds = enrolment.costs.transfer_seconds(clients, nbytes + traffic.expected_upload)
        seconds += enrolment.training_seconds[clients]
        # Equal clients must not always lose by their number.
        ties = generator(enrolment.seed, "ties", current.number).random(len(clients))
        order, traffic.closes_after = np.lexsort((ties, seconds)), limit or math.inf
        in_time = order[seconds[order] <= traffic.closes_after][: needed or None]
        if len(in_time) == needed > 0:
            traffic.closes_after = float(seconds[in_time[-1]])
        traffic.failures |= dict.fromkeys(np.delete(clients, in_time).tolist(), LATE)
        current.probed = [
            each for each in current.probed if each.reply.client not in traffic.failures
        ]
