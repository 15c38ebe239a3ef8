"""The clients' side of a round. Both engines call `ClientHost.answer` and nothing else."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from fedmoo_app.backends.batched import can_train_together, train_together
from fedmoo_app.backends.devices import choose_device
from fedmoo_app.backends.preflight import trial_batch
from fedmoo_app.backends.samples import Batch, Samples
from fedmoo_app.base.seeds import generator, integer_seed
from fedmoo_app.client.recycling import Recycler
from fedmoo_app.client.trainer import Learner
from fedmoo_app.data.federation import Holding
from fedmoo_app.protocol.exchange import Reply, Request, Task, Vector
from fedmoo_app.records.settings import Settings
from fedmoo_app.strategies.client_steps import rms_loss, train_measuring_gradients
from fedmoo_app.strategies.update_path import UpdateFormat
from fedmoo_app.tasks.objectives import Objective, build_objective, cross_entropy

_BYTES_IN_FLIGHT = 128 * 2**20
_MOST_CLIENTS_TOGETHER = 64


class ClientHost:
    """Hosts any of a holding's clients, on `workers` threads that share one copy of the data.

    The kernels and torch release the interpreter lock, so threads use the cores without the
    start-up and the copies that processes would cost.
    """

    def __init__(
        self,
        settings: Settings,
        holding: Holding,
        workers: int = 1,
        batched: bool | None = None,
    ) -> None:
        self._settings = settings
        self._holding = holding
        self.device = choose_device(settings.device)
        self._train = Samples(holding.dataset, "train", self.device)
        self._test = Samples(holding.dataset, "test", self.device)
        first = self._new_learner()
        self._format = UpdateFormat.of(settings, first.network)
        self._deltas = Recycler(len(first.network.vector))
        probe = trial_batch(holding.dataset.input_shape, self.device)
        self._draws_randomly = self._uses_torch_generator(first, probe)
        on_gpu = self.device.type != "cpu"
        self.batched = (on_gpu if batched is None else batched) and can_train_together(first, probe)
        # Torch has one generator a process, so a model with dropout cannot share it among threads.
        self._workers = 1 if on_gpu or self._draws_randomly else workers
        self._idle: SimpleQueue[Learner] = SimpleQueue()
        self._idle.put(first)
        self._learners = 1
        self._pool = ThreadPoolExecutor(self._workers, thread_name_prefix="fedmoo-client")

    def answer(self, request: Request) -> Iterator[Reply]:
        """One reply a client, in client order; workers run a bounded distance ahead."""
        request = replace(request, weights=self._format.received(request.weights))
        anchor = self._idle_anchor(request.weights)
        groups = self._groups(request)
        while self._learners < min(self._workers, len(groups)):
            self._idle.put(self._new_learner())
            self._learners += 1
        if self._workers == 1:
            for group in groups:
                yield from self._serve(request, anchor, group)
            return
        ahead = max(self._workers + 1, _BYTES_IN_FLIGHT // request.weights.nbytes)
        running: deque[Future[list[Reply]]] = deque()
        try:
            for group in groups:
                running.append(self._pool.submit(self._serve, request, anchor, group))
                if len(running) >= ahead:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        finally:
            for future in running:
                future.cancel()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _new_learner(self) -> Learner:
        dataset, shared = self._holding.dataset, self._holding.reference
        reference = self._train.fetch(shared) if len(shared) else None
        return Learner(
            self._settings, dataset.input_shape, dataset.num_classes, self.device, reference
        )

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Learner]:
        learner = self._idle.get()
        try:
            yield learner
        finally:
            self._idle.put(learner)

    def _idle_anchor(self, weights: Vector) -> Tensor:
        with self._borrowed() as learner:
            return learner.anchor(weights)

    def _objective(self, client: int) -> Objective:
        held = self._holding.clients[client]
        return build_objective(held.objective, held.label_counts)

    def _uses_torch_generator(self, learner: Learner, probe: Batch) -> bool:
        def states() -> Tensor:
            gpu = [torch.cuda.get_rng_state()] if self.device.type == "cuda" else []
            return torch.cat([torch.get_rng_state(), *gpu])

        before = states()
        clients = self._holding.clients
        for client in {held.objective: number for number, held in clients.items()}.values():
            learner.train(learner.network.parameters, [probe], self._objective(client))
        return not torch.equal(before, states())

    def _groups(self, request: Request) -> list[list[int]]:
        """Runs of clients that one worker serves in one go."""
        clients = sorted(request.tasks)
        if not self.batched:
            return [[client] for client in clients]
        size = min(_MOST_CLIENTS_TOGETHER, max(1, 4 * _BYTES_IN_FLIGHT // request.weights.nbytes))
        return [clients[start : start + size] for start in range(0, len(clients), size)]

    def _serve(self, request: Request, anchor: Tensor, group: list[int]) -> list[Reply]:
        torch.set_num_threads(self._settings.threads)
        replies = {client: Reply(client) for client in group}
        with self._borrowed() as learner:
            if self.batched:
                # Out of GPU memory, say: whoever has no update yet is trained alone below.
                with contextlib.suppress(RuntimeError):
                    self._train_alike_together(learner, request, anchor, replies)
            for client, reply in replies.items():
                try:
                    self._work(learner, request, anchor, reply)
                except Exception as error:
                    replies[client] = Reply(client, failure=f"{type(error).__name__}: {error}")
        return list(replies.values())

    def _work(self, learner: Learner, request: Request, anchor: Tensor, reply: Reply) -> None:
        client = reply.client
        task, shard = request.tasks[client], self._holding.clients[client].shard
        if task == Task.TRAIN and reply.update is not None:
            return
        if self._draws_randomly:
            torch.manual_seed(
                integer_seed(self._settings.seed, "dropout", request.server_round, client)
            )
        objective = self._objective(client)
        learner.network.load(request.weights)
        if Task.OBJECTIVE in task:
            reply.metrics["objective"] = learner.objective_value(
                self._train, shard.train, objective
            )
        if Task.VALIDATE in task and len(shard.validation):
            reply.tallies["validation"] = learner.tally(self._train, shard.validation)
        if Task.TEST in task and len(shard.test):
            reply.tallies["test"] = learner.tally(self._test, shard.test)
        if Task.RMS_LOSS in task:
            reply.metrics["rms_loss"] = rms_loss(learner, self._train.chunks(shard.train))
        if Task.TRAIN in task and reply.update is None:
            batches = learner.epochs(self._train, shard.train, request.server_round, client)
            if Task.GRADIENT_NORM in task:
                loss, norm = train_measuring_gradients(
                    learner, anchor, batches, objective, request.server_round
                )
                reply.metrics["gradient_norm"] = norm
            else:
                loss = learner.train(anchor, batches, objective, request.server_round)
            self._attach_update(request, reply, learner.network.weights(), loss)

    def _train_alike_together(
        self, learner: Learner, request: Request, anchor: Tensor, replies: dict[int, Reply]
    ) -> None:
        clients = self._holding.clients

        def size(client: int) -> int:
            return len(clients[client].shard.train)

        eligible = [
            client
            for client in replies
            if request.tasks[client] & (Task.TRAIN | Task.GRADIENT_NORM) == Task.TRAIN
            and self._objective(client) is cross_entropy
        ]
        for _, same_size in itertools.groupby(sorted(eligible, key=size), key=size):
            cohort = list(same_size)
            if len(cohort) == 1:
                continue
            batches = [
                learner.epochs(
                    self._train, clients[client].shard.train, request.server_round, client
                )
                for client in cohort
            ]
            thetas, losses = train_together(learner, anchor, batches, request.server_round)
            for client, theta, loss in zip(
                cohort, thetas.cpu().numpy(), losses.tolist(), strict=True
            ):
                self._attach_update(request, replies[client], theta, loss)

    def _attach_update(self, request: Request, reply: Reply, trained: Vector, loss: float) -> None:
        rng = generator(self._settings.seed, "codec", request.server_round, reply.client)
        with np.errstate(all="ignore"):
            delta = np.subtract(trained, request.weights, out=self._deltas.empty())
            reply.update, reply.client_state = self._format.pack_with_feedback(
                delta, request.client_state.get(reply.client), rng
            )
        reply.metrics["train_loss"] = loss
