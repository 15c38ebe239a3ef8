"""Everything sent and received in one round, metered."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.seeds import generator
from fedmoo_app.protocol.baseline import BaselinePlan
from fedmoo_app.protocol.exchange import (
    LATE,
    ROUND_TRIP_SECONDS,
    WORK_SECONDS,
    Closing,
    Reply,
    Request,
    Transport,
    Work,
    among,
)
from fedmoo_app.protocol.protection import Keying
from fedmoo_app.server.budget import RoundLimits
from fedmoo_app.server.downloads import Download
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.replies import BadReplyError, CheckedReply, ReplyChecker, in_client_order
from fedmoo_app.server.resupply import Resupply
from fedmoo_app.server.secret_costs import SecretCosts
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
    resupply: Resupply
    allowance: RoundLimits
    scores_need_state: bool
    expected_upload: int
    # Then no client is noted to hold the model, unless all do.
    hides_cohort: bool = False
    failures: dict[int, str] = field(default_factory=dict)
    # The bytes of each, by client.
    _downloads: dict[int, int] = field(default_factory=dict)
    _uploads: dict[int, int] = field(default_factory=dict)
    _trainers: set[int] = field(default_factory=set)
    # Of secure aggregation: down and up.
    _key_bytes: dict[int, tuple[int, int]] = field(default_factory=dict)
    # In modelled time.
    _closes_after: float = math.inf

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

    def request(self, work: dict[int, Work], baseline: BaselinePlan | None = None) -> Request:
        trainers = [client for client in work if Work.TRAIN in work[client]]
        held, own = self.template.client_state, self.download.own_payloads(list(work))
        self._meter(np.array(list(work.keys() - self._downloads.keys()), np.int64))
        if (mean := self.template.mean) is not None:
            for client in set(trainers) - self._trainers:
                self._downloads[client] += mean.nbytes
        self._trainers.update(trainers)
        self._check_allowance()
        finishers = [client for client in work if Work.PERSONALISE in work[client]]
        state = among(held, work if self.scores_need_state else trainers + finishers)
        return replace(
            self.template, work=work, client_state=state, baseline=baseline, own_weights=own
        )

    def close_by_model(self, closing: Closing, cohort: Collection[int]) -> None:
        """Of simulated clients. The late ones still train, and are charged."""
        clients = np.array(sorted(cohort), np.int64)
        nbytes = np.array([self._downloads.get(each, 0) for each in clients.tolist()], np.int64)
        seconds = self.enrolment.costs.transfer_seconds(clients, nbytes + self.expected_upload)
        seconds += self.enrolment.training_seconds[clients]
        # Equal clients must not always lose by their number.
        ties = generator(self.enrolment.seed, "ties", self.template.server_round).random(
            len(clients)
        )
        order, self._closes_after = np.lexsort((ties, seconds)), closing.seconds or math.inf
        in_time = order[seconds[order] <= self._closes_after][: closing.needed or None]
        if len(in_time) == closing.needed > 0:
            self._closes_after = float(seconds[in_time[-1]])
        self.failures |= dict.fromkeys(np.delete(clients, in_time).tolist(), LATE)

    def checked(self, request: Request, replies: Iterable[Reply]) -> Iterator[CheckedReply]:
        """The sound replies, in client order; the rest go to `failures`."""
        answered = []
        for reply in in_client_order(request, self.resupply.completed(request, replies)):
            work = request.work[reply.client]
            if reply.update is not None and Work.TRAIN in work:
                # A client cannot spend the budget by sending more than it was asked for.
                self._uploads[reply.client] = min(reply.update.nbytes, self.allowance.upload_cap)
            elif reply.failure == LATE and Work.TRAIN in work:
                self._uploads[reply.client] = min(self.expected_upload, self.allowance.upload_cap)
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

    def keying_request(self, keying: dict[int, Keying]) -> Request:
        for client, own in keying.items():
            self.meter_keys(client, own.nbytes, 0)
        work = dict.fromkeys(keying, Work.KEYS)
        return Request(self.template.server_round, np.empty(0, np.float32), work)

    def keyed(self, request: Request) -> Iterator[Reply]:
        return in_client_order(request, self.transport.exchange(request) if request.work else ())

    def meter_keys(self, client: int, down: int, up: int) -> None:
        before = self._key_bytes.get(client, (0, 0))
        self._key_bytes[client] = before[0] + down, before[1] + up

    def settle(self, ledger: Ledger, cohort: Collection[int], audience: Clients | None) -> None:
        """Charge the round. `audience` is who gets the model unasked, where it is broadcast."""
        clients = np.array(sorted(self._downloads), np.int64)
        down = np.array([self._downloads[client] for client in clients.tolist()], np.int64)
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
        ledger.charge(clients, down, up, train_bytes, seconds, self._closes_after)
        self.resupply.settle(ledger)
        if self._key_bytes:
            down, up = np.array(list(self._key_bytes.values())).T
            ledger.charge(np.array(list(self._key_bytes)), down, up, int(down.sum() + up.sum()))

    def settle_in_secret(
        self,
        ledger: Ledger,
        costs: SecretCosts,
        pool: Clients,
        listeners: Clients,
        is_broadcast: bool,
    ) -> None:
        """`listeners` get the model whether they are drawn or not."""
        down, is_owed = self.download.nbytes(listeners), not is_broadcast
        ledger.charge(listeners, down, 0, int(down.sum()) * is_broadcast)
        each = self.allowance.upload_cap + is_owed * self.download.most_bytes(pool, 1, False)
        costs.charge(ledger, each)
        if is_broadcast:
            self.download.note_received(listeners)
        self.resupply.settle(ledger, int(pool[ledger.costs.price[pool].argmax()]))

    def _measure(self, reply: Reply) -> None:
        measured, client, times = self.enrolment.measured, reply.client, reply.metrics
        if measured and client in self._uploads and ROUND_TRIP_SECONDS in times:
            nbytes = max(1, self._downloads[client] + self._uploads[client])
            measured.note(client, nbytes, times[ROUND_TRIP_SECONDS], times.get(WORK_SECONDS))

    def _meter(self, clients: Clients) -> None:
        lengths = self.download.nbytes(clients)
        self._downloads |= zip(clients.tolist(), lengths.tolist(), strict=True)

    def _check_allowance(self) -> None:
        needed, allowed = Demand(len(self._downloads), len(self._trainers)), self.allowance.demand
        if allowed and (needed.downloads > allowed.downloads or needed.uploads > allowed.uploads):
            raise FedmooError(
                f"The selector needs {needed} in round {self.template.server_round}, but budget-mb "
                f"was checked against {allowed}. Its `demand` must count its probes."
            )
