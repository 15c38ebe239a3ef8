"""A client's side of a round, from top to bottom: take the model, score it, and send the sums."""

from collections.abc import Sequence

from fedmoo_app.backends.base import Backend
from fedmoo_app.client.downloads import failed_reply
from fedmoo_app.client.model import ClientModel
from fedmoo_app.client.stage import ClientAlgorithm, ClientStage, Visit, active
from fedmoo_app.client.uploads import Uploader
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import OF_RANKS, Reply, Request, Work
from fedmoo_app.strategies.update_path import UpdatePath

_SCORES = Work.OBJECTIVE | Work.VALIDATE | Work.TEST | Work.RMS_LOSS | Work.GROUP_STATISTICS


class Trainer:
    """Shared by a host's threads. Each puts its own backend into the `Visit`."""

    def __init__(
        self, model: ClientModel, stages: Sequence[ClientStage], path: UpdatePath, seed: int
    ) -> None:
        self._model, self._stages, self._path, self._seed = model, stages, path, seed
        self._algorithm = ClientAlgorithm.among(stages)

    def received(self, backend: Backend, request: Request, weights: Vector) -> Visit:
        """What all of the request's clients work from."""
        stages = active(self._stages, request)
        start = self._model.start(backend, weights, request.server_round)
        uploader = Uploader(request, self._path, stages, self._seed)
        visit = Visit(self._model, backend, request, start, stages, uploader)
        for stage in stages:
            visit = visit._replace(start=stage.start(visit))
        return visit

    def serve(self, visit: Visit, clients: Sequence[int]) -> list[Reply]:
        """A client whose work raises gets a reply that says so; the others are unharmed."""
        replies, trainers = {}, []
        for client in clients:
            try:
                replies[client] = reply = self.scored(visit, client)
                if Work.TRAIN in visit.request.work[client]:
                    reply.client_state = dict(visit.request.client_state.get(client, {}))
                    trainers.append(reply)
                else:
                    for stage in visit.stages:
                        stage.finish(visit, reply)
            except Exception as error:
                replies[client] = failed_reply(client, error)
        for client, failure in self._algorithm.on_clients(visit, trainers):
            replies[client] = failed_reply(client, failure)
        return list(replies.values())

    def scored(self, visit: Visit, client: int) -> Reply:
        """Test scores are of the model as it is saved. The others are with the local tensors."""
        model, backend, request, start = self._model, visit.backend, visit.request, visit.start
        reply, work, shard = Reply(client), request.work[client], model.clients[client].shard
        for stage in visit.stages:
            stage.score(visit, reply)
        if not work & _SCORES:
            return reply
        state = {} if request.baseline else request.client_state.get(client, {})
        own = model.with_local(backend, start, state)
        parts = [(own, work & ~Work.TEST), (start, work & (Work.TEST | OF_RANKS))]
        objective = model.assigner.objective(backend.task, client)
        with model.seeded(backend, request.server_round, client):
            for version, part in [(start, work)] if own is start else parts:
                backend.model.load(version.weights)
                model.scorer.score(backend, shard, objective, part, reply)
        backend.model.check_frozen()
        return reply
