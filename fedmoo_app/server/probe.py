"""A selector's only way to the clients. The round meters whatever passes."""

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.exchange import Task, Transport, Vector
from fedmoo_app.server.held_out import HeldOutLoss
from fedmoo_app.server.replies import Answer
from fedmoo_app.server.round import Round
from fedmoo_app.strategies.selectors.enrolment import Clients
from fedmoo_app.strategies.update_path import Update


class MeteredProbe:
    """Clients that fail are left out of the results."""

    def __init__(
        self,
        current: Round,
        transport: Transport | None,
        present: Clients,
        train: Task,
        weights: Vector,
        held_out_loss: HeldOutLoss | None,
    ) -> None:
        self._round, self._transport, self._train = current, transport, train
        self._present, self._weights, self._held_out_loss = present, weights, held_out_loss
        # Those of them that are then selected need not train again.
        self.trained: dict[int, Answer] = {}

    def objectives(self, clients: Clients) -> dict[int, float]:
        answers = self._ask(clients, Task.OBJECTIVE)
        return {client: each.reply.metrics["objective"] for client, each in answers.items()}

    def updates(self, clients: Clients) -> dict[int, Update]:
        new = np.setdiff1d(clients, list(self.trained)) if self.trained else clients
        self.trained |= self._ask(new, self._train)
        known = sorted(self.trained.keys() & np.asarray(clients).tolist())
        return {client: update for client in known if (update := self.trained[client].update)}

    def loss_after(self, step: Vector) -> float:
        assert self._held_out_loss is not None
        return self._held_out_loss(self._weights + step)

    def _ask(self, clients: Clients, task: Task) -> dict[int, Answer]:
        if not len(clients):
            return {}
        if self._transport is None:
            raise FedmooError("This selector probes clients; pass a transport to open_round.")
        if len(away := np.setdiff1d(clients, self._present)):
            raise FedmooError(f"The selector probed client {away[0]}, which is not present.")
        request = self._round.request(dict.fromkeys(sorted(map(int, clients)), task))
        answers = self._round.answers(self._transport.exchange(request))
        return {answer.reply.client: answer for answer in answers}
