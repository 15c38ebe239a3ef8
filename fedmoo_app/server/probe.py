"""A selector's only way to the clients. The round's traffic meters whatever passes."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.codecs.uplink import Update
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.server.replies import CheckedReply
from fedmoo_app.server.traffic import RoundTraffic
from fedmoo_app.strategies.selectors.enrolment import Clients


class MeteredProbe:
    """Clients that fail are left out of the results."""

    def __init__(
        self,
        traffic: RoundTraffic,
        present: Clients,
        train: Work,
        weights: Vector,
        held_out_loss: Callable[[Vector], float] | None,
        upload_nbytes: int,
        listeners: Clients,
    ) -> None:
        """The `listeners` get the model whether they are selected or not."""
        self._upload_nbytes, self._listeners = upload_nbytes, listeners
        self._traffic, self._present, self._train = traffic, present, train
        self._weights, self._held_out_loss = weights, held_out_loss
        # Those of them that are then selected need not train again.
        self.trained: dict[int, CheckedReply] = {}

    def objectives(self, clients: Clients) -> dict[int, float]:
        checked = self._ask(clients, Work.OBJECTIVE)
        return {client: each.reply.metrics["objective"] for client, each in checked.items()}

    def updates(self, clients: Clients) -> dict[int, Update]:
        new = np.setdiff1d(clients, list(self.trained)) if self.trained else clients
        self.trained |= self._ask(new, self._train)
        known = sorted(self.trained.keys() & np.asarray(clients).tolist())
        return {client: update for client in known if (update := self.trained[client].update)}

    def bytes_if_selected(self, clients: Clients) -> NDArray[np.float64]:
        nbytes = np.full(len(clients), float(self._upload_nbytes))
        if (needs_model := ~np.isin(clients, self._listeners)).any():
            unserved = np.asarray(clients)[needs_model]
            nbytes[needs_model] += self._traffic.download.estimated_nbytes(unserved)
        return nbytes

    def loss_after(self, step: Vector | Update) -> float:
        if self._held_out_loss is None:
            raise FedmooError(
                "The selector called probe.loss_after, which needs samples of the server's own. "
                "Set `needs_held_out = True` in its class."
            )
        step = np.concatenate(step) if isinstance(step, Update) else np.asarray(step)
        weights, parameters = self._weights.copy(), self._traffic.enrolment.update_path.parameters
        if step.shape not in ((), (parameters,), weights.shape):
            raise FedmooError(
                f"The selector gave probe.loss_after a step of shape {step.shape}. It takes an "
                f"update's {parameters} `parameters`, alone or joined with its `buffers`."
            )
        weights[: len(step) if step.ndim else None] += step
        return self._held_out_loss(weights)

    def _ask(self, clients: Clients, work: Work) -> dict[int, CheckedReply]:
        if not len(clients):
            return {}
        if len(away := np.setdiff1d(clients, self._present)):
            raise FedmooError(f"The selector probed client {away[0]}, which is not present.")
        traffic = self._traffic
        request = traffic.request(dict.fromkeys(sorted(map(int, clients)), work), is_query=True)
        checked = traffic.checked(
            request, traffic.transport.exchange(request) if request.work else ()
        )
        return {each.reply.client: each for each in checked}
