"""A client's side of a round, from top to bottom: score the model, train it, encode the update."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from fedmoo_app.backends.base import Assignment, Backend, Start
from fedmoo_app.backends.device_update import DeviceUpdate
from fedmoo_app.backends.samples import Samples
from fedmoo_app.backends.trial import try_out
from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.client.assignments import Assigner
from fedmoo_app.client.downloads import failed_reply
from fedmoo_app.client.draws import Draws
from fedmoo_app.client.scoring import Scorer
from fedmoo_app.client.stage import ClientStage, Visit, active
from fedmoo_app.client.uploads import Uploader
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.privacy.clipping import refuse_running_statistics
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import LOCAL, ClientState, Penalties, Reply, Request, Work
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.strategies.update_path import UpdatePath
from fedmoo_app.tasks.trial import trial_batch

_SCORES = Work.OBJECTIVE | Work.VALIDATE | Work.TEST | Work.RMS_LOSS | Work.SURVEY


class Trainer:
    """Shared by a host's threads, each of which brings its own backend.

    Nothing of one client stays in a backend for the next, and scoring leaves no trace in training.
    """

    def __init__(
        self,
        settings: HostSettings,
        data: HostData,
        stages: Sequence[ClientStage],
        path: UpdatePath,
        first: Backend,
    ) -> None:
        refuse_running_statistics(settings.terms.privacy, settings.model.model, first.model.layout)
        self.clients, self.path, self._stages = data.clients, path, stages
        self.local, self._seed = LocalTraining(settings.local), settings.model.seed
        self.samples = train = Samples(data.dataset, "train", first.model.device)
        test = Samples(data.dataset, "test", first.model.device)
        self.assigner = Assigner(data, train, self.local, self._seed)
        self.scorer = Scorer(train, test, self.local.surveyed)
        self._uploader = Uploader(path, stages, self._seed)
        self._reference = train.fetch(data.held_out) if len(data.held_out) else None
        if not first.model.vector.is_cpu:
            # The server has tried all this, but perhaps on a CPU.
            try_out(first, settings.model, self.local, data, self._reference)
        start = self.start(first, first.model.weights().copy(), 1)
        self._draws = Draws(lambda: self._trial(first, start), first.model.device)

    # A round

    def start(self, backend: Backend, weights: Vector, server_round: int) -> Start:
        weights, rate = backend.model.whole(weights), self.local.rate(server_round)
        return Start(weights, backend.model.anchor(weights), self._reference, self.local, rate)

    def received(self, backend: Backend, request: Request, weights: Vector) -> Start:
        """What the request's clients train from."""
        start = self.start(backend, weights, request.server_round)
        for stage in active(self._stages, request):
            start = stage.start(Visit(self, backend, request, start))
        return start

    def serve(
        self, backend: Backend, request: Request, start: Start, clients: Sequence[int]
    ) -> list[Reply]:
        """A client whose work raises gets a reply that says so; the others are unharmed."""
        visit, replies, assignments = Visit(self, backend, request, start), {}, []
        for client in clients:
            try:
                replies[client] = reply = self.scored(backend, request, start, client)
                if Work.TRAIN not in request.work[client]:
                    for stage in active(self._stages, request):
                        stage.finish(visit, reply)
                elif (own := self._assignment(visit, reply)).gradients or self.has_rows(client):
                    assignments.append(own)
                else:
                    nothing = np.zeros_like(backend.model.travelling(start.weights))
                    reply.update = self._uploader.upload(request, reply, nothing)
            except Exception as error:
                replies[client] = failed_reply(client, error)
        teams = backend.teams(assignments)
        while teams:
            team = teams.pop()
            try:
                self._train_team(visit, team, replies)
            except Exception as error:
                if len(team) == 1:
                    replies[team[0].client] = failed_reply(team[0].client, error)
                    continue
                left = [each for each in team if replies[each.client].update is None]
                smaller = backend.teams(left)
                is_same = any(len(each) == len(team) for each in smaller)
                teams += [[each] for each in left] if is_same else smaller
        return list(replies.values())

    def scored(self, backend: Backend, request: Request, start: Start, client: int) -> Reply:
        """Test scores are of the model as it is saved. The others are with the local tensors."""
        reply, work, shard = Reply(client), request.work[client], self.clients[client].shard
        for stage in active(self._stages, request):
            stage.score(Visit(self, backend, request, start), reply)
        if not work & _SCORES:
            return reply
        state = {} if request.baseline else request.client_state.get(client, {})
        own = self.with_local(backend, start, state)
        parts = [(own, work & ~Work.TEST), (start, work & (Work.TEST | Work.EXACT_RANKS))]
        objective = self.assigner.objective(backend.task, client)
        with self.seeded(backend, request.server_round, client):
            for model, part in [(start, work)] if own is start else parts:
                backend.model.load(model.weights)
                self.scorer.score(backend, shard, objective, part, reply)
        backend.model.check_frozen()
        return reply

    def _assignment(self, visit: Visit, reply: Reply) -> Assignment:
        request, client = visit.request, reply.client
        penalties = request.get(Penalties) or Penalties()
        reply.client_state = dict(request.client_state.get(client, {}))
        steps = self.local.steps_for(request.work[client], penalties.weights)
        task, number = visit.backend.task, request.server_round
        assignment = self.assigner.assignment(task, number, reply, steps, penalties)
        for stage in active(self._stages, request):
            assignment = stage.assign(visit, assignment)
        return assignment

    def _train_team(
        self, visit: Visit, team: Sequence[Assignment], replies: dict[int, Reply]
    ) -> None:
        backend, request = visit.backend, visit.request
        # Clients with local tensors train one at a time.
        visit = visit._replace(start=self.with_local(backend, visit.start, team[0].state))
        on_device = backend.rounds_updates and not backend.model.layout.local
        if on_device and self._uploader.takes_roundable(request):
            uploads = list(self._rounded_uploads(visit, team))
        else:
            pairs = zip(team, self._updates(visit, team), strict=True)
            with np.errstate(all="ignore"):
                uploads = [self._uploader.upload(request, replies[a.client], u) for a, u in pairs]
        for assignment, upload in zip(team, uploads, strict=True):
            for stage in active(self._stages, request):
                stage.after_upload(visit, assignment, upload)
            replies[assignment.client].update = upload

    def _updates(self, visit: Visit, team: Sequence[Assignment]) -> list[Vector]:
        """Of the tensors that travel. A client's local tensors go into its state."""
        backend, start, number = visit.backend, visit.start, visit.request.server_round
        if not backend.model.layout.local:
            with self._training(backend, number, team):
                return backend.changes(start, team)
        (weights,) = self.trained(backend, start, team, number)
        team[0].state[LOCAL] = weights[backend.model.is_local]
        with np.errstate(all="ignore"):
            return [backend.model.travelling(weights - start.weights)]

    def _rounded_uploads(self, visit: Visit, team: Sequence[Assignment]) -> Iterator[Payload]:
        _, backend, request, start = visit
        with self._training(backend, request.server_round, team):
            trained = backend.train_on_device(start, team)
        size = self.path.parameters
        for each, weights in zip(team, trained, strict=True):
            update = DeviceUpdate(weights[:size] - start.anchor)
            buffers = weights[size:].cpu().numpy() - start.weights[size:]
            yield self._uploader.upload_roundable(request, each.client, update, buffers)

    # For baselines

    def train_by_itself(
        self,
        backend: Backend,
        weights: Vector,
        client: int,
        number: int,
        steps: int,
        state: ClientState,
    ) -> tuple[Vector, float]:
        """A baseline's round: the weights, valid until the backend is next used, and the loss."""
        reply, chain = Reply(client, client_state=state), self.local.personal_steps()
        own = self.assigner.assignment(backend.task, number, reply, chain, Penalties(), steps)
        trained = self.trained(backend, self.start(backend, weights, number), [own], number)
        return trained[0], own.metrics["train_loss"]

    def validation_samples(self, client: int) -> int:
        return len(self.clients[client].shard.validation)

    def validation_objective(self, backend: Backend, weights: Vector, client: int) -> float:
        backend.model.load(weights)
        objective = self.assigner.objective(backend.task, client)
        rows = self.clients[client].shard.validation
        with self.seeded(backend, 0, client):
            return self.scorer.mean_objective(backend, objective, rows)

    # For the above, and for the stages

    def has_rows(self, client: int) -> bool:
        return len(self.clients[client].shard.train) > 0

    def trained(
        self, backend: Backend, start: Start, team: Sequence[Assignment], number: int
    ) -> list[Vector]:
        with self._training(backend, number, team):
            return backend.train(start, team)

    @contextmanager
    def _training(
        self, backend: Backend, number: int, team: Sequence[Assignment]
    ) -> Iterator[None]:
        with self.seeded(backend, number, team[0].client, team[0].secret_seed):
            yield
        backend.model.check_frozen()

    def with_local(self, backend: Backend, start: Start, state: ClientState) -> Start:
        if LOCAL not in state:
            return start
        weights = backend.model.whole(start.weights, state[LOCAL])
        return replace(start, weights=weights, anchor=backend.model.anchor(weights))

    def seeded(
        self, backend: Backend, server_round: int, client: int, secret: int = 0
    ) -> AbstractContextManager[None]:
        if not (backend.draws or self._draws.any):
            return nullcontext()
        seed = secret or integer_seed(self._seed, "dropout", server_round, client)
        backend.reseed(seed % 2**63)
        return self._draws.seeded(seed)

    def _trial(self, backend: Backend, start: Start) -> Vector:
        """All that a client may do, with each of the objectives."""

        def batches() -> Iterator[Batch]:
            yield trial_batch(backend.task, backend.model.device)

        steps = self.local.steps_for(Work.TRAIN, dict.fromkeys(self.local.restrained, 1.0))
        backend.reseed(0)
        for client in {own.objective: number for number, own in self.clients.items()}.values():
            objective = self.assigner.objective(backend.task, client)
            own = Assignment(client, 0, batches, objective, steps, {}, {})
            (weights,) = backend.train(start, [own])
        backend.outputs(next(batches())[0])
        return weights.copy()
