"""Everything sent and received in one round, metered."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.baseline import BaselinePlan
from fedmoo_app.protocol.exchange import Reply, Request, Transport, Work
from fedmoo_app.server.frozen import FrozenDownloads
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.replies import BadReplyError, CheckedReply, ReplyChecker, in_client_order
from fedmoo_app.strategies.selectors.base import Demand
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment

_OTHER_LAYOUT = "its model has other tensors than the server's"
_UNAFFORDABLE = "it builds other frozen tensors, and budget-mb cannot pay for sending the server's"


@dataclass
class RoundTraffic:
    """A client pays for the round's model once, however many requests it gets.

    A budget has set `allowance` aside for the round, and has `spare_bytes` beyond the run's needs.
    """

    template: Request
    transport: Transport
    enrolment: Enrolment
    checker: ReplyChecker
    frozen: FrozenDownloads
    spare_bytes: float
    allowance: Demand | None = None
    failures: dict[int, str] = field(default_factory=dict)
    _asked: set[int] = field(default_factory=set)
    _trainers: set[int] = field(default_factory=set)
    _uploads: dict[int, int] = field(default_factory=dict)
    _frozen_payers: list[int] = field(default_factory=list)

    def request(self, work: dict[int, Work], baseline: BaselinePlan | None = None) -> Request:
        trainers = [client for client in work if Work.TRAIN in work[client]]
        held = self.template.client_state
        self._asked.update(work)
        self._trainers.update(trainers)
        self._check_allowance()
        state = {client: held[client] for client in trainers if client in held}
        return replace(self.template, work=work, client_state=state, baseline=baseline)

    def checked(self, request: Request, replies: Iterable[Reply]) -> Iterator[CheckedReply]:
        """The sound replies, in client order; the rest go to `failures`."""
        for reply in in_client_order(request, self._supplying_frozen(request, replies)):
            work = request.work[reply.client]
            if reply.update is not None and Work.TRAIN in work:
                # A client cannot spend the budget by sending more than it was asked for.
                most = self.enrolment.update_path.nbytes
                self._uploads[reply.client] = min(reply.update.nbytes, most)
            try:
                yield self.checker.checked(reply, work)
            except BadReplyError as reason:
                self.failures[reply.client] = str(reason)

    def settle(self, ledger: Ledger, cohort: Collection[int], audience: Clients | None) -> None:
        """Charge the round. `audience` is who gets the model unasked, where it is broadcast."""
        asked = np.array(sorted(self._asked), np.int64)
        clients, listeners = (asked, len(cohort)) if audience is None else (audience, len(audience))
        download = self.template.weights.nbytes
        nbytes, seconds = np.full(len(clients), download), np.zeros(len(clients))
        senders = list(self._uploads)
        rows = np.searchsorted(clients, senders)
        nbytes[rows] += np.array(list(self._uploads.values()), np.int64)
        seconds[rows] = self.enrolment.training_seconds[senders]
        uploaded = sum(self._uploads.get(client, 0) for client in cohort)
        train_bytes = listeners * download + uploaded if cohort else 0
        ledger.charge(clients, nbytes, train_bytes, seconds)
        if self._frozen_payers:
            ledger.charge(np.array(self._frozen_payers), self.frozen.values.nbytes)

    def _supplying_frozen(self, request: Request, replies: Iterable[Reply]) -> Iterator[Reply]:
        """Asks those again who lack the frozen tensors, this time with them."""
        lacking = set()
        for reply in replies:
            if reply.lacks_frozen and reply.client in request.work:
                lacking.add(reply.client)
            else:
                yield reply
        for client in sorted(lacking):
            payers = self.frozen.payers_for(client)
            if (due := len(payers) * self.frozen.values.nbytes) > max(0, self.spare_bytes):
                lacking.remove(client)
                yield Reply(client, failure=_UNAFFORDABLE)
            else:
                self.spare_bytes -= due
                self._frozen_payers += payers
                self.frozen.note_paid()
        if lacking:
            again = replace(request.only(sorted(lacking)), frozen=self.frozen.values)
            for reply in self.transport.exchange(again):
                yield Reply(reply.client, failure=_OTHER_LAYOUT) if reply.lacks_frozen else reply

    def _check_allowance(self) -> None:
        needed, allowance = Demand(len(self._asked), len(self._trainers)), self.allowance
        if allowance and (
            needed.downloads > allowance.downloads or needed.uploads > allowance.uploads
        ):
            raise FedmooError(
                f"The selector needs {needed} in round {self.template.server_round}, but budget-mb "
                f"was checked against {allowance}. Its `demand` must count its probes."
            )
