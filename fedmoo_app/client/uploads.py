"""From a client's update, through the stages and the codec, to the bytes that leave it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.seeds import generator
from fedmoo_app.codecs.lattice import Roundable
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.strategies.update_path import UpdatePath

if TYPE_CHECKING:
    from fedmoo_app.client.stage import ClientStage


class Uploader:
    """For one request, and the stages that are active in it."""

    def __init__(
        self, request: Request, path: UpdatePath, stages: Sequence[ClientStage], seed: int
    ) -> None:
        self._request, self.path, self._seed = request, path, seed
        self._stages = [stage for stage in stages if stage.reads_updates]
        self._limits = request.upload_cap, request.upload_coarseness

    def upload(self, reply: Reply, update: NDArray[Any]) -> Payload:
        """It may change `update`, and takes from the reply's metrics what must not travel."""
        request, path = self._request, self.path
        if request.withholds_loss:
            reply.metrics.pop("train_loss", None)
        update = np.ascontiguousarray(update, path.upload_dtype)
        if path.is_verbatim and not self._stages:
            return update.view(np.uint8)
        rng = self._rng(reply.client)
        for stage in self._stages:
            stage.on_update(request, reply, update[: path.upload_size])
        for stage in self._stages:
            if (encoded := stage.encode(request, reply, update, path, rng)) is not None:
                return encoded
        return path.upload(update, reply.client_state, rng, *self._limits)

    def upload_zeros(self, reply: Reply) -> Payload:
        """For a client without samples."""
        return self.upload(reply, np.zeros(self.path.upload_size + self.path.upload_buffers))

    @property
    def takes_roundable(self) -> bool:
        return self.path.takes_roundable and not self._stages

    def upload_roundable(self, client: int, update: Roundable, buffers: Vector) -> Payload:
        return self.path.upload_roundable(update, buffers, self._rng(client), *self._limits)

    def _rng(self, client: int) -> np.random.Generator:
        return generator(self._seed, "codec", self._request.server_round, client)
