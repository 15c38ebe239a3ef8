"""A round while it is open, and how others hear of its end."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fedmoo_app.protocol.exchange import Reply, Request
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


@dataclass(frozen=True)
class Round:
    """One that is open. `scored` is the result that the `scorers`' scores belong to, if any."""

    request: Request
    traffic: RoundTraffic
    present: Clients
    scorers: Clients
    scored: RoundResult | None
    cohort: Cohort = field(default_factory=dict)
    # The cohort's updates that a probe has already brought.
    probed: list[CheckedReply] = field(default_factory=list)
    opened_at: float = 0.0
    # The number of updates of which the quorum is a share.
    due: int = 0

    @property
    def scorers_due(self) -> int:
        """Late ones count too, except for those that `over-select` asked beyond its need."""
        late = len(set(self.scorers.tolist()).intersection(self.traffic.late))
        return len(self.scorers) - min(late, max(0, len(self.cohort) - self.due))

    def exchanged(self) -> Iterable[Reply]:
        return self.traffic.transport.exchange(self.request) if self.request.work else ()
