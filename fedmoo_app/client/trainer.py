"""What a client does with a request: score the model, train it, and pack the update."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice

import numpy as np
import torch

from fedmoo_app.backends.base import Assignment, Backend, Start
from fedmoo_app.backends.samples import Indices, Samples, batch_sizes
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.seeds import generator, integer_seed
from fedmoo_app.data.federation import HostData
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import ClientState, Reply, Request, Work
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.strategies.update_path import UpdatePath
from fedmoo_app.tasks.base import Objective
from fedmoo_app.tasks.objectives import build_objective
from fedmoo_app.tasks.ranking import sealed
from fedmoo_app.tasks.trial import trial_batch

_SCORES = Work.OBJECTIVE | Work.VALIDATE | Work.TEST | Work.RMS_LOSS


class Trainer:
    """Shared by a host's threads, each of which brings its own backend.

    Nothing of one client stays in a backend for the next, and scoring leaves no trace in training.
    """

    def __init__(
        self, data: HostData, local: LocalTraining, path: UpdatePath, first: Backend, seed: int
    ) -> None:
        self._clients, self._local, self._path, self._seed = data.clients, local, path, seed
        self._train = Samples(data.dataset, "train", first.model.device)
        self._test = Samples(data.dataset, "test", first.model.device)
        self._reference = self._train.fetch(data.held_out) if len(data.held_out) else None
        self.draws_randomly = self._uses_torch_generator(first)

    def start(self, backend: Backend, weights: Vector, server_round: int) -> Start:
        anchor, rate = backend.model.anchor(weights), self._local.rate(server_round)
        return Start(weights, anchor, self._reference, self._local, rate)

    def serve(
        self, backend: Backend, request: Request, start: Start, clients: Sequence[int]
    ) -> list[Reply]:
        """A client whose work raises gets a reply that says so; the others are unharmed."""
        replies, assignments = {}, []
        for client in clients:
            try:
                replies[client] = self.scored(backend, request, start, client)
                if Work.TRAIN in request.work[client]:
                    assignments.append(self._assignment(backend, request, replies[client]))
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
                else:
                    teams += [[each] for each in team if replies[each.client].update is None]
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
        request = Request(number, weights, {client: Work.TRAIN})
        own = replace(self._assignment(backend, request, Reply(client), steps), state=state)
        self._seed_torch(request, client)
        (trained,) = backend.train(self.start(backend, weights, number), [own])
        backend.model.check_frozen()
        return trained, own.metrics["train_loss"]

    def validation_samples(self, client: int) -> int:
        return len(self._clients[client].shard.validation)

    def validation_objective(self, backend: Backend, weights: Vector, client: int) -> float:
        backend.model.load(weights)
        return self._mean_objective(backend, client, self._clients[client].shard.validation)

    def scored(self, backend: Backend, request: Request, start: Start, client: int) -> Reply:
        reply, work, shard = Reply(client), request.work[client], self._clients[client].shard
        if not work & _SCORES:
            return reply
        self._seed_torch(request, client)
        backend.model.load(start.weights)
        if Work.OBJECTIVE in work:
            reply.metrics["objective"] = self._mean_objective(backend, client, shard.train)
        if Work.VALIDATE in work and len(shard.validation):
            reply.tallies["validation"] = backend.tally(self._train.chunks(shard.validation))
        if Work.TEST in work and len(shard.test):
            reply.tallies["test"] = backend.tally(self._test.chunks(shard.test))
        for split, tally in reply.tallies.items():
            ranks = sealed(tally.ranks, Work.EXACT_RANKS in work)
            reply.tallies[split] = replace(tally, ranks=ranks)
        if Work.RMS_LOSS in work:
            chunks = self._train.chunks(shard.train)
            losses = [backend.task.sample_losses(backend.outputs(x), y) for x, y in chunks]
            reply.metrics["rms_loss"] = float(
                np.sqrt(torch.cat(losses).double().square().mean().item())
            )
        backend.model.check_frozen()
        return reply

    @torch.no_grad()
    def _mean_objective(self, backend: Backend, client: int, rows: Indices) -> float:
        objective, chunks = self._objective(backend, client), self._train.chunks(rows)
        return sum(len(y) * float(objective(backend.outputs(x), y)) for x, y in chunks) / len(rows)

    def _assignment(
        self, backend: Backend, request: Request, reply: Reply, own_steps: int = 0
    ) -> Assignment:
        client, settings = reply.client, self._local.settings
        rows, local_steps = self._clients[client].shard.train, own_steps or settings.local_steps

        def batches() -> Iterator[Batch]:
            shuffler = generator(self._seed, "batches", request.server_round, client)
            sizes = batch_sizes(len(rows), settings.batch_size)
            epochs = count() if local_steps else range(settings.local_epochs)
            every = chain.from_iterable(
                self._train.batches(shuffler.permutation(rows), sizes) for _ in epochs
            )
            taken = islice(every, local_steps or None)
            if not settings.augment:
                return taken
            rng = generator(self._seed, "augment", request.server_round, client)
            return (self._local.augmentation(batch, rng) for batch in taken)

        reply.client_state = dict(request.client_state.get(client, {}))
        steps = self._local.steps_for(request.work[client])
        objective = self._objective(backend, client)
        return Assignment(
            client, len(rows), batches, objective, steps, reply.client_state, reply.metrics
        )

    def _train_team(
        self,
        backend: Backend,
        request: Request,
        start: Start,
        team: Sequence[Assignment],
        replies: dict[int, Reply],
    ) -> None:
        self._seed_torch(request, team[0].client)
        trained = backend.train(start, team)
        backend.model.check_frozen()
        for each, weights in zip(team, trained, strict=True):
            rng = generator(self._seed, "codec", request.server_round, each.client)
            with np.errstate(all="ignore"):
                delta = weights - start.weights
                update = self._path.upload(
                    delta, each.state, rng, request.upload_cap, request.upload_coarseness
                )
            replies[each.client].update = update

    def _objective(self, backend: Backend, client: int) -> Objective:
        own = self._clients[client]
        return build_objective(own.objective, backend.task, own.label_counts)

    def _seed_torch(self, request: Request, client: int) -> None:
        if self.draws_randomly:
            torch.manual_seed(integer_seed(self._seed, "dropout", request.server_round, client))

    def _uses_torch_generator(self, backend: Backend) -> bool:
        device = backend.model.device

        def states() -> torch.Tensor:
            gpu = [torch.cuda.get_rng_state()] if device.type == "cuda" else []
            return torch.cat([torch.get_rng_state(), *gpu])

        def batches() -> Iterator[Batch]:
            yield trial_batch(backend.task, device)

        before, start = states(), self.start(backend, backend.model.weights().copy(), 1)
        steps = self._local.steps_for(Work.TRAIN)
        for client in {own.objective: number for number, own in self._clients.items()}.values():
            objective = self._objective(backend, client)
            backend.train(start, [Assignment(client, 0, batches, objective, steps, {}, {})])
        backend.outputs(next(batches())[0])
        # On a GPU, a user's augmentation draws from a generator that only `_seed_torch` seeds.
        return self._local.augmentation.is_users or not torch.equal(before, states())


def failed_reply(client: int, error: Exception) -> Reply:
    kind = "" if isinstance(error, FedmooError) else f"{type(error).__name__}: "
    return Reply(client, failure=f"{kind}{error}")
