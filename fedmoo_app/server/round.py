"""A round while it is open, and how others hear of its end."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.server.algorithm import Aggregation
from fedmoo_app.server.replies import CheckedReply
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.server.traffic import RoundTraffic
from fedmoo_app.strategies.selectors.base import Cohort
from fedmoo_app.strategies.selectors.enrolment import Clients


class Observer:
    """The clients score round r's model when they receive it for round r + 1, so a round's
    result is complete only after the next model is made.
    """

    def on_model(self, result: RoundResult) -> None:
        """A round has ended. This is the only time at which `Server.state` is consistent."""

    def on_result(self, result: RoundResult) -> None:
        """Nothing more will be added to it."""


@dataclass
class Round:
    """One that is open. The stages may change it."""

    traffic: RoundTraffic
    # The enrolled clients that can be asked.
    present: Clients
    # The clients that score the model which they receive, and the result that gets their scores.
    scorers: Clients
    scored: RoundResult | None
    opened_at: float = 0.0
    # How many would be present if no site were away or busy.
    reachable: int = 0
    # Those that get the model whether they are selected or not.
    listeners: Clients = field(default_factory=lambda: np.empty(0, np.int64))
    cohort: Cohort = field(default_factory=dict)
    # Members of the cohort that cannot train.
    excused: set[int] = field(default_factory=set)
    # The cohort's updates that a probe has already brought.
    probed: list[CheckedReply] = field(default_factory=list)
    # The number of updates of which the quorum is a share.
    due: int = 0
    # Whether the updates that arrive are scaled up for those that do not.
    rescales: bool = True
    # Whether clients may be hostile, so that their buffers are combined by the median.
    is_robust: bool = False
    request: Request = field(init=False)
    aggregation: Aggregation = field(init=False)

    @property
    def number(self) -> int:
        return self.traffic.template.server_round

    @property
    def scorers_due(self) -> int:
        """Late ones count too, except for those that `over-select` asked beyond its need."""
        late = len(set(self.scorers.tolist()).intersection(self.traffic.late))
        return len(self.scorers) - min(late, max(0, len(self.cohort) - self.due))

    def exchanged(self) -> Iterable[Reply]:
        return self.traffic.transport.exchange(self.request) if self.request.work else ()
