"""From a client's trained update, through the stages and the codec, to the bytes that leave it."""

from collections.abc import Sequence

import numpy as np

from fedmoo_app.base.seeds import generator
from fedmoo_app.client.stage import ClientStage, active
from fedmoo_app.codecs.lattice import Roundable
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.strategies.update_path import UpdatePath


class Uploader:
    def __init__(self, path: UpdatePath, stages: Sequence[ClientStage], seed: int) -> None:
        self._path, self._stages, self._seed = path, stages, seed

    def upload(self, request: Request, reply: Reply, update: Vector) -> Payload:
        """It may change `update`, and takes from the reply's metrics what must not travel."""
        if request.withholds_loss:
            reply.metrics.pop("train_loss", None)
        stages = [stage for stage in active(self._stages, request) if stage.reads_updates]
        if self._path.is_verbatim and not stages:
            return update.view(np.uint8)
        size, rng = self._path.parameters, self._rng(request, reply.client)
        for stage in stages:
            stage.on_update(request, reply, update[:size])
        for stage in stages:
            if (encoded := stage.encode(request, reply, update, size, rng)) is not None:
                return encoded
        cap, coarseness = request.upload_cap, request.upload_coarseness
        return self._path.upload(update, reply.client_state, rng, cap, coarseness)

    def takes_roundable(self, request: Request) -> bool:
        is_read = any(stage.reads_updates for stage in active(self._stages, request))
        return self._path.takes_roundable and not is_read

    def upload_roundable(
        self, request: Request, client: int, update: Roundable, buffers: Vector
    ) -> Payload:
        limits = request.upload_cap, request.upload_coarseness
        return self._path.upload_roundable(update, buffers, self._rng(request, client), *limits)

    def _rng(self, request: Request, client: int) -> np.random.Generator:
        return generator(self._seed, "codec", request.server_round, client)
