"""The clients' side of a round. Every engine calls a host's `answer` and nothing else."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from queue import SimpleQueue
from typing import Any

import torch
from numpy.typing import NDArray

from fedmoo_app.backends.base import Backend
from fedmoo_app.backends.build import build_backend
from fedmoo_app.backends.devices import choose_device
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.machine import with_spare_cores
from fedmoo_app.client.baseline import train_alone
from fedmoo_app.client.downloads import FrozenFile, ModelFiles, downloaded, failed_reply, unreadable
from fedmoo_app.client.model import ClientModel
from fedmoo_app.client.stage import ClientStage, Visit, own_answer
from fedmoo_app.client.table_host import TableHost
from fedmoo_app.client.trainer import Trainer
from fedmoo_app.codecs.downlink import DeltaDecoder, MissingReferenceError
from fedmoo_app.codecs.lattice import IN_NUMPY, Routines
from fedmoo_app.data.clients.federation import HostData
from fedmoo_app.kernels.routines import CompiledRoutines
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import LACKS_START, Reply, Request, digest_of
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.strategies.update_path import UpdatePath
from fedmoo_app.tabular import TABLE_MODELS

_BYTES_IN_FLIGHT, _GROUP_BYTES, _GROUP_CLIENTS = 128 * 2**20, 4 * 2**20, 32

# Does a request's work for a group of clients.
Serve = Callable[[Backend, list[int]], list[Reply]]


def build_host(
    settings: HostSettings,
    data: HostData,
    stages: Sequence[ClientStage],
    workers: int = 1,
    beside_server: bool = False,
) -> "ClientHost | TableHost":
    """For simulated clients."""
    if settings.model.model in TABLE_MODELS:
        return TableHost(settings, data, stages, workers)
    # A site's process codes one update, which would not pay for loading them.
    routines = CompiledRoutines()
    return ClientHost(
        settings, data, stages, workers, beside_server=beside_server, routines=routines
    )


class ClientHost:
    """Hosts any of its data's clients, on `workers` threads that share one copy of the data.

    The kernels and torch release the interpreter lock, so threads use the cores without the
    start-up and the copies that processes would cost.
    """

    def __init__(
        self,
        settings: HostSettings,
        data: HostData,
        stages: Sequence[ClientStage],
        workers: int = 1,
        frozen_file: FrozenFile | None = None,
        model_files: ModelFiles | None = None,
        beside_server: bool = False,
        routines: Routines = IN_NUMPY,
    ) -> None:
        self._settings, self._dataset, self._frozen_file = settings, data.dataset, frozen_file
        self.device = choose_device(settings.model.device)
        self.backend = first = self._new_backend()
        layout = first.model.layout
        self._frozen_digest = first.model.frozen_digest
        self._path = UpdatePath(settings.codecs, layout, beside_server, routines)
        self._held: DeltaDecoder | None = None
        if self._path.sends_differences:
            built = first.model.travelling(first.model.weights())[: layout.parameters]
            self._held = DeltaDecoder(built.copy(), model_files, beside_server)
        self._stages, self._model = stages, ClientModel(settings, data, first)
        self._trainer = Trainer(self._model, stages, self._path, settings.model.seed)
        self.local = self._model.local
        self._workers = workers if self.device.type == "cpu" else 1
        self._backends = [first]
        self._idle: SimpleQueue[Backend] = SimpleQueue()
        self._idle.put(first)
        self._pool = ThreadPoolExecutor(self._workers, thread_name_prefix="fedmoo-client")
        self._is_closed = False

    @property
    def description(self) -> str:
        return self.backend.description

    def answer(self, request: Request) -> Iterator[Reply]:
        """One reply a client, in client order; workers run a bounded distance ahead."""
        clients = sorted(request.work)
        if request.is_keying:
            yield from (own_answer(self._stages, request, client) for client in clients)
            return
        if not self._holds_frozen(request):
            yield from (Reply(client, lacks_frozen=True) for client in clients)
            return
        try:
            weights = self.downloaded(request.weights)
            if request.baseline and not len(weights):
                built = self._new_backend().model
                weights = built.travelling(built.weights()).copy()
                if digest_of(weights) != request.baseline.start_digest:
                    yield from (Reply(client, failure=LACKS_START) for client in clients)
                    return
            visit = self._trainer.received(self.backend, request, weights)
        except (MissingReferenceError, ValueError) as error:
            yield from (unreadable(client, error) for client in clients)
            return

        groups = self._groups(clients, weights.nbytes)
        unserved = {group[0] for group in groups}

        def serve(backend: Backend, group: list[int]) -> list[Reply]:
            own = visit._replace(backend=backend)
            with with_spare_cores(lambda: max(0, self._workers // len(unserved) - 1)):
                if request.baseline:
                    replies = [self._alone(own, weights, client) for client in group]
                else:
                    replies = self._trainer.serve(own, group)
            unserved.remove(group[0])
            return replies

        self._add_backends(min(self._workers, len(groups)))
        if self._workers == 1:
            for group in groups:
                yield from self._serve(serve, group)
            return
        ahead = max(
            self._workers + 1,
            _BYTES_IN_FLIGHT // (max(map(len, groups), default=1) * weights.nbytes),
        )
        running: deque[Future[list[Reply]]] = deque()
        try:
            for group in groups:
                running.append(self._pool.submit(self._serve, serve, group))
                if len(running) >= ahead:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        finally:
            for future in running:
                future.cancel()

    def baseline(self, request: Request, client: int) -> tuple[Vector, Reply]:
        """A client's own model with its scores, for a caller in this process."""
        if not self._holds_frozen(request):
            raise FedmooError("its model has other tensors than the run's")
        visit = self._trainer.received(self.backend, request, request.weights)
        return self._trained_alone(visit, request.weights, client)

    def downloaded(self, download: NDArray[Any]) -> Vector:
        return downloaded(download, self._path, self._held)

    def close(self) -> None:
        # A worker may be far from the end of a baseline.
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)

    def _groups(self, clients: list[int], model_bytes: int) -> list[list[int]]:
        """Handing a small client to a thread costs as much as a step of its training.

        A group has at most half of a worker's share of the samples that are left, so that the
        workers finish together (guided self-scheduling; Polychronopoulos and Kuck, 1987).
        """
        together = min(self.backend.most_together, 16 * _BYTES_IN_FLIGHT // model_bytes)
        most, hosted = min(_GROUP_CLIENTS, _GROUP_BYTES // model_bytes), self._model.clients
        sizes = (hosted[client].size if client in hosted else 0 for client in clients)
        ends = list(accumulate((1 + size for size in sizes), initial=0))
        groups, first = [], 0
        while first < len(clients):
            share = ends[first] + (ends[-1] - ends[first]) // (2 * self._workers)
            fitting = min(bisect_right(ends, share) - 1 - first, most)
            groups.append(clients[first : (first := first + max(1, together, fitting))])
        return groups

    def _serve(self, serve: Serve, group: list[int]) -> list[Reply]:
        torch.set_num_threads(self._settings.threads)
        backend = self._idle.get()
        try:
            return serve(backend, group)
        finally:
            self._idle.put(backend)

    def _alone(self, visit: Visit, weights: Vector, client: int) -> Reply:
        try:
            return self._trained_alone(visit, weights, client)[1]
        except Exception as error:
            return failed_reply(client, error)

    def _trained_alone(self, visit: Visit, weights: Vector, client: int) -> tuple[Vector, Reply]:
        plan, model, backend = visit.request.baseline, self._model, visit.backend
        assert plan is not None
        weights = backend.model.whole(weights)
        own = train_alone(model, backend, plan, weights, client, lambda: self._is_closed)
        return own, self._trainer.scored(visit._replace(start=model.start(backend, own, 1)), client)

    def _new_backend(self) -> Backend:
        settings, dataset = self._settings, self._dataset
        backend = build_backend(settings.model, dataset.schema, self.device, dataset)
        if settings.terms.privacy == "sample":
            backend.prepare_clipping()
        return backend

    def _add_backends(self, count: int) -> None:
        while len(self._backends) < count:
            backend = self._new_backend()
            # A factory need not build the same frozen tensors twice.
            backend.model.load_frozen(self.backend.model.frozen())
            self._backends.append(backend)
            self._idle.put(backend)

    def _holds_frozen(self, request: Request) -> bool:
        """Whether its frozen tensors are the server's, after taking on any that have come."""
        if self._frozen_digest == request.frozen_digest:
            return True
        values = request.frozen
        if values is None and self._frozen_file:
            values = self._frozen_file.read()
        layout = self.backend.model.layout
        if values is None or layout.frozen_digest(values) != request.frozen_digest:
            return False
        for backend in self._backends:
            backend.model.load_frozen(values)
        self._frozen_digest = request.frozen_digest
        if self._frozen_file and request.frozen is not None:
            self._frozen_file.write(values)
        return True
