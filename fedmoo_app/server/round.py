"""Everything sent and received in one round, metered."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.exchange import Reply, Request, Task
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.replies import Answer, BadReplyError, check, in_client_order
from fedmoo_app.strategies.selectors.base import Demand
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment


class Round:
    """A client pays for the round's model once, however many requests it gets.

    `allowance` is what a budget has set aside for the round.
    """

    def __init__(
        self, template: Request, enrolment: Enrolment, allowance: Demand | None = None
    ) -> None:
        self.template = template
        self.failures: dict[int, str] = {}
        self._enrolment, self._allowance = enrolment, allowance
        self._request = template
        self._asked: set[int] = set()
        self._trainers: set[int] = set()
        self._uploads: dict[int, int] = {}

    def request(self, tasks: Mapping[int, Task]) -> Request:
        held = self.template.client_state
        state = {each: held[each] for each in tasks if each in held and Task.TRAIN in tasks[each]}
        self._asked.update(tasks)
        if self._allowance:
            self._trainers.update(each for each in tasks if Task.TRAIN in tasks[each])
            self._check(Demand(len(self._asked), len(self._trainers)), self._allowance)
        self._request = replace(self.template, tasks=tasks, client_state=state)
        return self._request

    def answers(self, replies: Iterable[Reply]) -> Iterator[Answer]:
        """The sound replies to the latest request, in client order; the rest go to `failures`."""
        request, update_format = self._request, self._enrolment.update_format
        for reply in in_client_order(request, replies):
            task = request.tasks[reply.client]
            if reply.update is not None and Task.TRAIN in task:
                # A client cannot spend the budget by sending more than it was asked for.
                self._uploads[reply.client] = min(reply.update.nbytes, update_format.nbytes)
            try:
                yield check(reply, task, update_format, self._enrolment.roster)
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
        seconds[rows] = self._enrolment.training_seconds[senders]
        uploaded = sum(self._uploads.get(client, 0) for client in cohort)
        train_bytes = listeners * download + uploaded if cohort else 0
        ledger.charge(clients, nbytes, train_bytes, seconds)

    def _check(self, needed: Demand, allowance: Demand) -> None:
        if needed.downloads > allowance.downloads or needed.uploads > allowance.uploads:
            raise FedmooError(
                f"The selector needs {needed} in round {self.template.server_round}, but budget-mb "
                f"was checked against {allowance}. Its `demand` must count its probes."
            )
