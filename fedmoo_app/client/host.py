"""The clients' side of a round. Every engine calls `ClientHost.answer` and nothing else."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue

import torch

from fedmoo_app.backends.base import Backend, Start
from fedmoo_app.backends.build import ModelSettings, build_backend
from fedmoo_app.backends.devices import choose_device
from fedmoo_app.client.frozen_file import FrozenFile
from fedmoo_app.client.trainer import Trainer
from fedmoo_app.data.federation import HostData
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.strategies.local_training import LocalSettings, LocalTraining
from fedmoo_app.strategies.update_path import CodecSettings, UpdatePath

_BYTES_IN_FLIGHT = 128 * 2**20


@dataclass(frozen=True)
class HostSettings:
    model: ModelSettings
    local: LocalSettings
    codecs: CodecSettings
    threads: int


class ClientHost:
    """Hosts any of its data's clients, on `workers` threads that share one copy of the data.

    The kernels and torch release the interpreter lock, so threads use the cores without the
    start-up and the copies that processes would cost.
    """

    def __init__(
        self,
        settings: HostSettings,
        data: HostData,
        workers: int = 1,
        frozen_file: FrozenFile | None = None,
    ) -> None:
        self._settings, self._dataset, self._frozen_file = settings, data.dataset, frozen_file
        self.device = choose_device(settings.model.device)
        self.backend = first = self._new_backend()
        layout = first.model.layout
        self._frozen_digest = first.model.frozen_digest
        self._path = UpdatePath(settings.codecs, layout)
        local = LocalTraining(settings.local)
        self._trainer = Trainer(data, local, self._path, first, settings.model.seed)
        # Torch has one generator a process, so a model with dropout cannot share it among threads.
        self._workers = 1 if self.device.type != "cpu" or self._trainer.draws_randomly else workers
        self._backends = [first]
        self._idle: SimpleQueue[Backend] = SimpleQueue()
        self._idle.put(first)
        self._pool = ThreadPoolExecutor(self._workers, thread_name_prefix="fedmoo-client")

    def answer(self, request: Request) -> Iterator[Reply]:
        """One reply a client, in client order; workers run a bounded distance ahead."""
        clients = sorted(request.work)
        if not self._holds_frozen(request):
            yield from (Reply(client, lacks_frozen=True) for client in clients)
            return
        weights = self._path.downloaded(request.weights)
        start = self._trainer.start(self.backend, weights, request.server_round)
        size = min(self.backend.most_together, max(1, 4 * _BYTES_IN_FLIGHT // weights.nbytes))
        groups = [clients[first : first + size] for first in range(0, len(clients), size)]
        self._add_backends(min(self._workers, len(groups)))
        if self._workers == 1:
            for group in groups:
                yield from self._serve(request, start, group)
            return
        ahead = max(self._workers + 1, _BYTES_IN_FLIGHT // weights.nbytes)
        running: deque[Future[list[Reply]]] = deque()
        try:
            for group in groups:
                running.append(self._pool.submit(self._serve, request, start, group))
                if len(running) >= ahead:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        finally:
            for future in running:
                future.cancel()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _serve(self, request: Request, start: Start, group: list[int]) -> list[Reply]:
        torch.set_num_threads(self._settings.threads)
        backend = self._idle.get()
        try:
            return self._trainer.serve(backend, request, start, group)
        finally:
            self._idle.put(backend)

    def _new_backend(self) -> Backend:
        return build_backend(self._settings.model, self._dataset.schema, self.device, self._dataset)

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
