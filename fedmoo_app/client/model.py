"""The clients' copy of the model: how it is loaded, scored and trained on a host's samples."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from fedmoo_app.backends.base import Assignment, Backend, Start
from fedmoo_app.backends.compiled import Compiled
from fedmoo_app.backends.samples import Samples
from fedmoo_app.backends.trial import try_out
from fedmoo_app.base.seeds import integer_seed
from fedmoo_app.client.assignments import Assigner
from fedmoo_app.client.draws import Draws
from fedmoo_app.client.scoring import Scorer
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.privacy.clipping import refuse_running_statistics
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import LOCAL, ClientState, Penalties, Reply, Work
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.strategies.client_steps import Batch
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.tasks.trial import trial_batch


class ClientModel:
    """Shared by a host's threads, each of which brings its own backend.

    Nothing of one client stays in a backend for the next, and scoring leaves no trace in training.
    """

    def __init__(self, settings: HostSettings, data: HostData, first: Backend) -> None:
        refuse_running_statistics(settings.terms.privacy, settings.model.model, first.model.layout)
        self.clients = data.clients
        self.local, self._seed = LocalTraining(settings.local), settings.model.seed
        device, is_compiled = first.model.device, isinstance(first, Compiled)
        self.samples = train = Samples(data.dataset, "train", device, is_compiled)
        test = Samples(data.dataset, "test", device, is_compiled)
        self.assigner = Assigner(data, train, self.local, self._seed)
        self.scorer = Scorer(data, train, test, self.local.group_criteria)
        self._reference = train.fetch(data.held_out) if len(data.held_out) else None
        if not first.model.vector.is_cpu:
            # The server has tried all this, but perhaps on a CPU.
            try_out(first, settings.model, self.local, data, self._reference)
        start = self.start(first, first.model.weights().copy(), 1)
        self._draws = Draws(lambda: self._trial(first, start), first.model.device)

    def has_rows(self, client: int) -> bool:
        return len(self.clients[client].shard.train) > 0

    def start(self, backend: Backend, weights: Vector, server_round: int) -> Start:
        weights, rate = backend.model.whole(weights), self.local.rate(server_round)
        return Start(weights, backend.model.anchor(weights), self._reference, self.local, rate)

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

    @contextmanager
    def training(self, backend: Backend, number: int, team: Sequence[Assignment]) -> Iterator[None]:
        with self.seeded(backend, number, team[0].client, team[0].secret_seed):
            yield
        backend.model.check_frozen()

    def trained(
        self, backend: Backend, start: Start, team: Sequence[Assignment], number: int
    ) -> list[Vector]:
        with self.training(backend, number, team):
            return backend.train(start, team)

    # For baselines

    def train_by_itself(
        self,
        backend: Backend,
        weights: Vector,
        client: int,
        number: int,
        steps: int,
        state: ClientState,
        rate_factor: float,
    ) -> tuple[Vector, float]:
        """A baseline's round: the weights, valid until the backend is next used, and the loss."""
        reply, chain = Reply(client, client_state=state), self.local.personal_steps()
        own = self.assigner.assignment(backend.task, number, reply, chain, Penalties(), steps)
        start = self.start(backend, weights, number)
        start = replace(start, rate=start.rate * rate_factor)
        trained = self.trained(backend, start, [own], number)
        return trained[0], own.metrics["train_loss"]

    def validation_samples(self, client: int) -> int:
        return len(self.clients[client].shard.validation)

    def validation_objective(self, backend: Backend, weights: Vector, client: int) -> float:
        backend.model.load(weights)
        objective = self.assigner.objective(backend.task, client)
        rows = self.clients[client].shard.validation
        with self.seeded(backend, 0, client):
            return self.scorer.mean_objective(backend, objective, rows)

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
