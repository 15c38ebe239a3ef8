"""Everything sent and received in one round, metered."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.exchange import (
    LATE,
    NO_REPLY,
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
from fedmoo_app.server.overheads import KEY_MARGIN, OverheadCount
from fedmoo_app.server.replies import CheckedReply, ReplyChecker, in_client_order
from fedmoo_app.server.retransmission import Retransmission
from fedmoo_app.strategies.selectors.base import Demand
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment

_NO_ROOM_TO_ASK = "budget-mb cannot pay for asking it once more in this round"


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
    overhead: OverheadCount
    # Real sites keep the model of a selector's query for the rest of the round.
    is_on_sites: bool
    # Then no client is noted to hold the model, unless all do.
    hides_cohort: bool = False
    failures: dict[int, str] = field(default_factory=dict)
    # In modelled time.
    closes_after: float = math.inf
    # The bytes of each, by client. Those of the `_unmeasured` still lack the model's.
    _downloads: dict[int, int] = field(default_factory=dict)
    _unmeasured: list[int] = field(default_factory=list)
    _uploads: dict[int, int] = field(default_factory=dict)
    _trainers: set[int] = field(default_factory=set)
    _keepers: set[int] = field(default_factory=set)
    _revisits: int = 0
    # Down and up.
    _extra_bytes: dict[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def downloads(self) -> dict[int, int]:
        """The bytes of each, by client."""
        self._measure_downloads()
        return self._downloads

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
        return clients[~np.isin(clients, list(self._downloads))]

    def request(
        self, work: dict[int, Work], baseline: BaselinePlan | None = None, is_query: bool = False
    ) -> Request:
        work = {client: each for client, each in work.items() if self._may_ask(client)}
        trainers = [client for client in work if Work.TRAIN in work[client]]
        held, own = self.template.client_state, self.download.own_payloads(list(work))
        own |= dict.fromkeys(self._keepers.intersection(work), np.empty(0, np.uint8))
        unserved = work.keys() - self._downloads.keys()
        self._downloads |= dict.fromkeys(unserved, 0)
        self._unmeasured += unserved
        if nbytes := self.template.message_bytes:
            for client in set(trainers) - self._trainers:
                self._downloads[client] += nbytes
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
            keeps_model=is_query and self.is_on_sites,
        )

    def checked(self, request: Request, replies: Iterable[Reply]) -> Iterator[CheckedReply]:
        """The sound replies, in client order; the rest go to `failures`."""
        answered = []
        for reply in in_client_order(request, self.retransmission.completed(request, replies)):
            # This codes the deltas of simulated clients, so it is best done while they train.
            self._measure_downloads()
            work = request.work[reply.client]
            if reply.update is not None and Work.TRAIN in work:
                # A client cannot spend the budget by sending more than it was asked for.
                self._uploads[reply.client] = min(reply.update.nbytes, self.limits.upload_cap)
            elif reply.failure == LATE and Work.TRAIN in work:
                self._uploads[reply.client] = min(self.expected_upload, self.limits.upload_cap)
            self._measure(reply)
            self._count_overhead(request, reply)
            if self.failures.get(reply.client) == LATE:
                answered.append(reply.client)
                continue
            try:
                sound = self.checker.checked(reply, work)
            except BadReplyError as reason:
                self.failures[reply.client] = str(reason)
            else:
                answered.append(reply.client)
                self._keepers.update([reply.client] * request.keeps_model)
                yield sound
        # Any other may not have got the model, so it counts as holding the one before.
        if not self.hides_cohort:
            self.download.note_received(np.array(answered, np.int64))

    def unchecked(self, request: Request) -> Iterator[Reply]:
        """The replies to a stage's own exchange, which that stage checks and meters."""
        replies = self.transport.exchange(request) if request.work else ()
        for reply in in_client_order(request, replies):
            self.overhead.note(request, reply)
            yield reply

    def meter_extra(self, client: int, down: int, up: int) -> None:
        """For a stage's own exchanges, such as those of keys."""
        before = self._extra_bytes.get(client, (0, 0))
        self._extra_bytes[client] = before[0] + down, before[1] + up
        self.overhead.add("envelopes", client, int(KEY_MARGIN * down), int(KEY_MARGIN * up))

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
            for client in audience[is_unasked].tolist() if self.overhead.overheads.is_on else ():
                self.overhead.note(self.template, Reply(client))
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
            clients = np.array(list(self._extra_bytes))
            ledger.charge(clients, down, up, int(down.sum() + up.sum()), part="keys")
        self.overhead.settle(ledger)

    def _may_ask(self, client: int) -> bool:
        """Exchanges beyond those that the round was forecast to need are paid from spare bytes."""
        nbytes, meter = self.overhead.overheads.exchange, self.retransmission.meter
        if not (nbytes and client in self._downloads):
            return True
        self._revisits += 1
        if self._revisits <= self.limits.revisits or meter.set_aside(nbytes):
            return True
        self.failures[client] = _NO_ROOM_TO_ASK
        return False

    def _count_overhead(self, request: Request, reply: Reply) -> None:
        """A reply that the server no longer waits for is charged at its expected length."""
        self.overhead.note(request, reply)
        client, is_late = reply.client, reply.failure == LATE
        if is_late or reply.failure.startswith(NO_REPLY):
            work = request.work[client]
            scores = self.overhead.overheads.scores(work, np.array([client]))
            upload = min(self.expected_upload, self.limits.upload_cap) * (Work.TRAIN in work)
            self.overhead.add("repeats", client, 0, scores + upload * (not is_late))

    def _measure(self, reply: Reply) -> None:
        measured, client, times = self.enrolment.measured, reply.client, reply.metrics
        if measured and client in self._uploads and ROUND_TRIP_SECONDS in times:
            nbytes = max(1, self.downloads[client] + self._uploads[client])
            measured.note(client, nbytes, times[ROUND_TRIP_SECONDS], times.get(WORK_SECONDS))

    def _measure_downloads(self) -> None:
        """It must precede `note_received`, which changes the clients' deltas."""
        if clients := self._unmeasured:
            self._unmeasured, lengths = [], self.download.nbytes(np.array(clients, np.int64))
            for client, nbytes in zip(clients, lengths.tolist(), strict=True):
                self._downloads[client] += nbytes

    def _check_limits(self) -> None:
        needed, allowed = Demand(len(self._downloads), len(self._trainers)), self.limits.demand
        if allowed and (needed.downloads > allowed.downloads or needed.uploads > allowed.uploads):
            raise FedmooError(
                f"The selector needs {needed} in round {self.template.server_round}, but budget-mb "
                f"was checked against {allowed}. Its `demand` must count its probes."
            )
