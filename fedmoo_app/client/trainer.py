"""What a client does with a request: score the model, train it, and pack the update."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from fedmoo_app.backends.base import Assignment, Backend, Start
from fedmoo_app.backends.device_update import DeviceUpdate
from fedmoo_app.backends.samples import Samples
from fedmoo_app.backends.trial import try_out
from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.client.assignments import Assigner, flipping
from fedmoo_app.client.downloads import failed_reply
from fedmoo_app.client.draws import Draws
from fedmoo_app.client.scoring import Scorer
from fedmoo_app.client.uploads import Uploader
from fedmoo_app.data.federation import HostData
from fedmoo_app.privacy.clipping import refuse_running_statistics
from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import ClientState, Pulls, Reply, Request, Work
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.protocol.settings import ModelSettings
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.attacks import hostile_clients
from fedmoo_app.strategies.client_steps import Batch, ClientStep
from fedmoo_app.strategies.corrections import MEMORY
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.strategies.personalisation import LOCAL, PERSONAL, Masked, Pull
from fedmoo_app.strategies.update_path import UpdatePath
from fedmoo_app.strategies.vectors import as_vector
from fedmoo_app.tasks.trial import trial_batch

_SCORES = Work.OBJECTIVE | Work.VALIDATE | Work.TEST | Work.RMS_LOSS | Work.SURVEY


class Trainer:
    """Shared by a host's threads, each of which brings its own backend.

    Nothing of one client stays in a backend for the next, and scoring leaves no trace in training.
    """

    def __init__(
        self,
        data: HostData,
        local: LocalTraining,
        path: UpdatePath,
        first: Backend,
        settings: ModelSettings,
        terms: Terms,
    ) -> None:
        seed = settings.seed
        refuse_running_statistics(terms.privacy, settings.model, first.model.layout)
        self._terms, self._uploader = terms, Uploader(path, terms, seed)
        self._hostile = hostile_clients(local.settings.attack, len(data.clients), seed)
        self._clients, self.local, self._path, self._seed = data.clients, local, path, seed
        train = Samples(data.dataset, "train", first.model.device)
        test = Samples(data.dataset, "test", first.model.device)
        self._assigner = Assigner(data, train, local, seed)
        self._scorer = Scorer(train, test, local.surveyed)
        self._reference = train.fetch(data.held_out) if len(data.held_out) else None
        if not first.model.vector.is_cpu:
            # The server has tried all this, but perhaps on a CPU.
            try_out(first, settings, local, data, self._reference)
        start = self.start(first, first.model.weights().copy(), 1)
        self._draws = Draws(lambda: self._trial(first, start), first.model.device)

    def start(
        self, backend: Backend, weights: Vector, server_round: int, mean: Vector | None = None
    ) -> Start:
        weights, rate = backend.model.whole(weights), self.local.rate(server_round)
        anchor = backend.model.anchor(weights)
        return Start(weights, anchor, self._reference, self.local, rate, mean)

    def serve(
        self, backend: Backend, request: Request, start: Start, clients: Sequence[int]
    ) -> list[Reply]:
        """A client whose work raises gets a reply that says so; the others are unharmed."""
        replies, assignments = {}, []
        for client in clients:
            try:
                replies[client] = reply = self.scored(backend, request, start, client)
                has_rows = len(self._clients[client].shard.train) > 0
                if Work.TRAIN in request.work[client]:
                    own = self._assignment(backend, request, reply)
                    if has_rows or own.gradients:
                        assignments.append(own)
                    else:
                        nothing = np.zeros_like(backend.model.travelling(start.weights))
                        reply.update = self._uploader.upload(request, reply, nothing)
                elif Work.PERSONALISE in request.work[client] and has_rows:
                    self._personalise(backend, request, start, reply)
            except Exception as error:
                replies[client] = failed_reply(client, error)
        teams = backend.teams(assignments)
        while teams:
            team = teams.pop()
            try:
                self._train_team(backend, request, start, team, replies)
            except Exception as error:
                if len(team) == 1:
                    replies[team[0].client] = failed_reply(team[0].client, error)
                    continue
                left = [each for each in team if replies[each.client].update is None]
                smaller = backend.teams(left)
                is_same = any(len(each) == len(team) for each in smaller)
                teams += [[each] for each in left] if is_same else smaller
        return list(replies.values())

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
        own = self._assigner.assignment(backend.task, number, reply, chain, Pulls(), steps)
        trained = self._trained(backend, self.start(backend, weights, number), [own], number)
        return trained[0], own.metrics["train_loss"]

    def validation_samples(self, client: int) -> int:
        return len(self._clients[client].shard.validation)

    def validation_objective(self, backend: Backend, weights: Vector, client: int) -> float:
        backend.model.load(weights)
        objective = self._assigner.objective(backend.task, client)
        rows = self._clients[client].shard.validation
        with self._seeded(backend, 0, client):
            return self._scorer.mean_objective(backend, objective, rows)

    def scored(self, backend: Backend, request: Request, start: Start, client: int) -> Reply:
        """Test scores are of the model as it is saved. The others are with the local tensors."""
        reply, work, shard = Reply(client), request.work[client], self._clients[client].shard
        if query := request.score_query:
            stream = secret_stream(self._terms.privacy_seed, "scores", request.server_round, client)
            backend.model.load(start.weights)
            with self._seeded(backend, request.server_round, client, stream.seed()):
                reply.noised_counts = self._scorer.noised_counts(backend, shard, query, stream)
        if not work & _SCORES:
            return reply
        state = {} if request.baseline else request.client_state.get(client, {})
        own = self._with_local(backend, start, state)
        parts = [(own, work & ~Work.TEST), (start, work & (Work.TEST | Work.EXACT_RANKS))]
        objective = self._assigner.objective(backend.task, client)
        with self._seeded(backend, request.server_round, client):
            for model, part in [(start, work)] if own is start else parts:
                backend.model.load(model.weights)
                self._scorer.score(backend, shard, objective, part, reply)
        backend.model.check_frozen()
        return reply

    def _assignment(self, backend: Backend, request: Request, reply: Reply) -> Assignment:
        client, pulls = reply.client, request.pulls
        reply.client_state = dict(request.client_state.get(client, {}))
        steps = self.local.steps_for(request.work[client], pulls.weights)
        own = self._assigner.assignment(backend.task, request.server_round, reply, steps, pulls)
        if request.noising and self._terms.privacy == "sample":
            stream = secret_stream(self._terms.privacy_seed, "sgd", request.server_round, client)
            own = self._assigner.made_private(own, request.noising, stream, backend.model)
        attack = self._hostile.get(client)
        return flipping(own, backend.task) if attack and attack.flips_labels else own

    def _train_team(
        self,
        backend: Backend,
        request: Request,
        start: Start,
        team: Sequence[Assignment],
        replies: dict[int, Reply],
    ) -> None:
        number, model, personal = request.server_round, backend.model, self.local.personalisation
        # Clients with local tensors train one at a time.
        start = self._with_local(backend, start, team[0].state)
        is_plain = not (model.layout.local or self._hostile)
        on_device = is_plain and backend.rounds_updates and self._uploader.takes_roundable(request)
        uploads = self._rounded_uploads if on_device else self._uploads
        for each, update in zip(
            team, list(uploads(backend, request, start, team, replies)), strict=True
        ):
            with np.errstate(all="ignore"):
                self._remember(each, start, update)
            if personal and personal.pull is not None:
                own = replace(start, weights=each.state.get(PERSONAL, start.weights))
                each.state[PERSONAL] = self._adapted(backend, request, own, each.client, number)
            replies[each.client].update = update

    def _uploads(
        self,
        backend: Backend,
        request: Request,
        start: Start,
        team: Sequence[Assignment],
        replies: dict[int, Reply],
    ) -> Iterator[Payload]:
        for each, delta in zip(team, self._changes(backend, request, start, team), strict=True):
            with np.errstate(all="ignore"):
                if attack := self._hostile.get(each.client):
                    delta[: self._path.parameters] *= np.float32(attack.factor)
                update = self._uploader.upload(request, replies[each.client], delta)
            yield update

    def _changes(
        self, backend: Backend, request: Request, start: Start, team: Sequence[Assignment]
    ) -> list[Vector]:
        """In what travels. A client's local tensors go into its state."""
        model, number = backend.model, request.server_round
        if not model.layout.local:
            with self._training(backend, number, team):
                return backend.changes(start, team)
        (weights,) = self._trained(backend, start, team, number)
        team[0].state[LOCAL] = weights[model.is_local]
        with np.errstate(all="ignore"):
            return [model.travelling(weights - start.weights)]

    def _rounded_uploads(
        self,
        backend: Backend,
        request: Request,
        start: Start,
        team: Sequence[Assignment],
        _: dict[int, Reply],
    ) -> Iterator[Payload]:
        with self._training(backend, request.server_round, team):
            trained = backend.train_on_device(start, team)
        size = self._path.parameters
        for each, weights in zip(team, trained, strict=True):
            update = DeviceUpdate(weights[:size] - start.anchor)
            buffers = weights[size:].cpu().numpy() - start.weights[size:]
            yield self._uploader.upload_roundable(request, each.client, update, buffers)

    def _remember(self, own: Assignment, start: Start, update: Payload) -> None:
        correction, size = self.local.correction, self._path.parameters
        if correction and correction.has_memory:
            # The server mirrors the memory, and knows only the public size.
            samples = np.array([self._clients[own.client].size])
            taken = own.steps_taken or self.local.steps_taken(samples)[0]
            steps = float(self.local.counted(np.array(taken)))
            delta = self._path.uploaded(update).parameters
            sent = Contribution(own.client, math.nan, delta, math.nan, steps, start.rate)
            mean = np.zeros(size, np.float32) if start.mean is None else start.mean
            change = as_vector(correction.change(sent, mean), size, "The correction's change")
            own.state[MEMORY] = own.state.get(MEMORY, np.float32(0)) + change

    def _personalise(self, backend: Backend, request: Request, start: Start, reply: Reply) -> None:
        """At the rate of the run's middle round, since a schedule may have ended at nothing."""
        personal, model, client = self.local.personalisation, backend.model, reply.client
        assert personal is not None
        state, last = request.client_state.get(client, {}), request.server_round
        own = self._with_local(backend, start, state)
        own = replace(own, rate=self.local.rate(max(1, last // 2)))
        weights = state.get(PERSONAL, own.weights)
        for number in range(last, last + personal.passes):
            weights = self._adapted(backend, request, replace(own, weights=weights), client, number)
        reply.client_state = {PERSONAL: weights}
        if model.layout.local:
            reply.client_state = {LOCAL: weights[model.is_local]}
            weights = model.whole(start.weights, reply.client_state[LOCAL])
        if self._terms.privacy and Work.TEST not in request.work[client]:
            return
        model.load(weights)
        with self._seeded(backend, last, client):
            shard = self._clients[client].shard
            self._scorer.score_personal(backend, shard, request.work[client], reply)

    def _adapted(
        self, backend: Backend, request: Request, start: Start, client: int, number: int
    ) -> Vector:
        """A round of training for the client's own model."""
        personal, model = self.local.personalisation, backend.model
        last: list[ClientStep] = [Pull(personal.pull)] if personal and personal.pull else []
        if model.layout.local:
            mask = torch.tensor(model.is_local[: len(model.parameters)], device=model.device)
            last.append(Masked(mask))
        steps = self.local.personal_steps(*last)
        own = self._assigner.assignment(backend.task, number, Reply(client), steps, request.pulls)
        return self._trained(backend, start, [own], number)[0].copy()

    def _trained(
        self, backend: Backend, start: Start, team: Sequence[Assignment], number: int
    ) -> list[Vector]:
        with self._training(backend, number, team):
            return backend.train(start, team)

    @contextmanager
    def _training(
        self, backend: Backend, number: int, team: Sequence[Assignment]
    ) -> Iterator[None]:
        with self._seeded(backend, number, team[0].client, team[0].secret_seed):
            yield
        backend.model.check_frozen()

    def _with_local(self, backend: Backend, start: Start, state: ClientState) -> Start:
        if LOCAL not in state:
            return start
        weights = backend.model.whole(start.weights, state[LOCAL])
        return replace(start, weights=weights, anchor=backend.model.anchor(weights))

    def _seeded(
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
        for client in {own.objective: number for number, own in self._clients.items()}.values():
            objective = self._assigner.objective(backend.task, client)
            own = Assignment(client, 0, batches, objective, steps, {}, {})
            (weights,) = backend.train(start, [own])
        backend.outputs(next(batches())[0])
        return weights.copy()
