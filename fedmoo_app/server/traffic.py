"""Everything sent and received in one round, metered."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.exchange import (
    LATE,
    ROUND_TRIP_SECONDS,
    WORK_SECONDS,
    BadReplyError,
    BaselinePlan,
    Reply,
    Request,
    Transport,
    Work,
    among,
)
from fedmoo_app.server.budget import RoundLimits
from fedmoo_app.server.downloads import Download
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.replies import CheckedReply, ReplyChecker, in_client_order
from fedmoo_app.server.retransmission import Retransmission
from fedmoo_app.strategies.selectors.base import Demand
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment


@dataclass
class RoundTraffic:
    """A client pays for the round's model once, however many requests it gets."""

    template: Request
    download: Download
    transport: Transport
    enrolment: Enrolment
    checker: ReplyChecker
    retransmission: Retransmission
    limits: RoundLimits
    scores_need_state: bool
    expected_upload: int
    # Then no client is noted to hold the model, unless all do.
    hides_cohort: bool = False
    failures: dict[int, str] = field(default_factory=dict)
    # In modelled time.
    closes_after: float = math.inf
    # The bytes of each, by client.
    downloads: dict[int, int] = field(default_factory=dict)
    _uploads: dict[int, int] = field(default_factory=dict)
    _trainers: set[int] = field(default_factory=set)
    # Down and up.
    _extra_bytes: dict[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def late(self) -> list[int]:
        return [client for client, reason in self.failures.items() if reason == LATE]

    @property
    def sound_uploads(self) -> list[int]:
        return [nbytes for client, nbytes in self._uploads.items() if client not in self.failures]

    @property
    def upload_bytes(self) -> int:
        return sum(self._uploads.values())

    def unserved(self, clients: Clients) -> Clients:
        """Those of them that no request of this round has gone to."""
        return clients[~np.isin(clients, list(self.downloads))]

    def request(self, work: dict[int, Work], baseline: BaselinePlan | None = None) -> Request:
        trainers = [client for client in work if Work.TRAIN in work[client]]
        held, own = self.template.client_state, self.download.own_payloads(list(work))
        self._meter(np.array(list(work.keys() - self.downloads.keys()), np.int64))
        if nbytes := self.template.message_bytes:
            for client in set(trainers) - self._trainers:
                self.downloads[client] += nbytes
        self._trainers.update(trainers)
        self._check_limits()
        finishers = [client for client in work if Work.PERSONALISE in work[client]]
        state = among(held, work if self.scores_need_state else trainers + finishers)
        return replace(
            self.template,
            work=work,
            client_state=state,
            baseline=baseline,
            own_weights=own,
            messages=self.template.messages_for(work),
        )

    def checked(self, request: Request, replies: Iterable[Reply]) -> Iterator[CheckedReply]:
        """The sound replies, in client order; the rest go to `failures`."""
        answered = []
        for reply in in_client_order(request, self.retransmission.completed(request, replies)):
            work = request.work[reply.client]
            if reply.update is not None and Work.TRAIN in work:
                # A client cannot spend the budget by sending more than it was asked for.
                self._uploads[reply.client] = min(reply.update.nbytes, self.limits.upload_cap)
            elif reply.failure == LATE and Work.TRAIN in work:
                self._uploads[reply.client] = min(self.expected_upload, self.limits.upload_cap)
            self._measure(reply)
            if self.failures.get(reply.client) == LATE:
                answered.append(reply.client)
                continue
            try:
                sound = self.checker.checked(reply, work)
            except BadReplyError as reason:
                self.failures[reply.client] = str(reason)
            else:
                answered.append(reply.client)
                yield sound
        # Any other may not have got the model, so it counts as holding the one before.
        if not self.hides_cohort:
            self.download.note_received(np.array(answered, np.int64))

    def unchecked(self, request: Request) -> Iterator[Reply]:
        """The replies to a stage's own exchange, which that stage checks and meters."""
        return in_client_order(request, self.transport.exchange(request) if request.work else ())

    def meter_extra(self, client: int, down: int, up: int) -> None:
        """For a stage's own exchanges, such as those of keys."""
        before = self._extra_bytes.get(client, (0, 0))
        self._extra_bytes[client] = before[0] + down, before[1] + up

    def settle(self, ledger: Ledger, cohort: Collection[int], audience: Clients | None) -> None:
        """Charge the round. `audience` is who gets the model unasked, where it is broadcast."""
        clients = np.array(sorted(self.downloads), np.int64)
        down = np.array([self.downloads[client] for client in clients.tolist()], np.int64)
        if audience is not None:
            is_unasked = ~np.isin(audience, clients)
            clients, asked_down, down = audience, down, np.zeros(len(audience), np.int64)
            down[~is_unasked] = asked_down
            down[is_unasked] = self.download.nbytes(audience[is_unasked])
            self.download.note_received(audience[is_unasked])
        up, seconds = np.zeros_like(down), np.zeros(len(clients))
        senders = list(self._uploads)
        rows = np.searchsorted(clients, senders)
        up[rows] = list(self._uploads.values())
        seconds[rows] = self.enrolment.training_seconds[senders]
        is_selected = np.isin(clients, list(cohort))
        listened = down[is_selected] if audience is None else down
        train_bytes = int(listened.sum() + up[is_selected].sum()) if cohort else 0
        ledger.charge(clients, down, up, train_bytes, seconds, self.closes_after)
        self.retransmission.settle(ledger)
        if self._extra_bytes:
            down, up = np.array(list(self._extra_bytes.values())).T
            ledger.charge(np.array(list(self._extra_bytes)), down, up, int(down.sum() + up.sum()))

    def _measure(self, reply: Reply) -> None:
        measured, client, times = self.enrolment.measured, reply.client, reply.metrics
        if measured and client in self._uploads and ROUND_TRIP_SECONDS in times:
            nbytes = max(1, self.downloads[client] + self._uploads[client])
            measured.note(client, nbytes, times[ROUND_TRIP_SECONDS], times.get(WORK_SECONDS))

    def _meter(self, clients: Clients) -> None:
        lengths = self.download.nbytes(clients)
        self.downloads |= zip(clients.tolist(), lengths.tolist(), strict=True)

    def _check_limits(self) -> None:
        needed, allowed = Demand(len(self.downloads), len(self._trainers)), self.limits.demand
        if allowed and (needed.downloads > allowed.downloads or needed.uploads > allowed.uploads):
            raise FedmooError(
                f"The selector needs {needed} in round {self.template.server_round}, but budget-mb "
                f"was checked against {allowed}. Its `demand` must count its probes."
            )
