"""From a client's trained change to the bytes that leave it: clipped, then packed or masked."""

import math

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.norms import length_of
from fedmoo_app.base.seeds import generator
from fedmoo_app.client.masking import Masker, as_words
from fedmoo_app.codecs.lattice import Roundable
from fedmoo_app.privacy.clipping import shortened
from fedmoo_app.privacy.masks import Figures
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import NOISED, WITHIN, Reply, Request
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.strategies.update_path import UpdatePath


class Uploader:
    def __init__(self, path: UpdatePath, terms: Terms, seed: int) -> None:
        self._path, self._terms, self._seed = path, terms, seed

    def upload(self, request: Request, reply: Reply, delta: Vector) -> Payload:
        """It changes `delta`, and takes from the reply's metrics what must not travel in plain."""
        noising, keying = request.noising, request.keying.get(reply.client)
        if self._terms.privacy == "sample" and not reply.metrics.pop(NOISED, 0):
            raise FedmooError("under privacy=sample, it sends no update but one of DP-SGD")
        if self._terms.privacy or request.withholds_loss:
            reply.metrics.pop("train_loss", None)
        if self._path.is_verbatim and not (noising or keying):
            return delta.view(np.uint8)
        rng = self._rng(request, reply.client)
        parameters, buffers = np.split(delta, [self._path.parameters])
        clip = noising.clip if noising and self._terms.privacy == "client" else 0.0
        if noising and clip:
            if noising.is_adaptive:
                reply.metrics[WITHIN] = float(length_of(parameters) <= clip)
            parameters[:] = shortened(parameters, clip)
        if not (keying and keying.masking):
            cap, coarseness = request.upload_cap, request.upload_coarseness
            return self._path.upload(delta, reply.client_state, rng, cap, coarseness)
        figures = Figures(reply.metrics.pop("train_loss", 0.0), reply.metrics.pop(WITHIN, 0.0))
        if not clip:
            # The server sets the next round's step and reach by their means.
            figures = figures._replace(
                root_mean_square=length_of(parameters) / math.sqrt(len(parameters)),
                largest=float(abs(parameters).max()),
            )
        words = as_words(parameters, buffers, figures, keying.masking, rng, clip)
        return Masker(request, reply).masked(keying.masking, words)

    def takes_roundable(self, request: Request) -> bool:
        return self._path.takes_roundable and not (self._terms.privacy or request.keying)

    def upload_roundable(
        self, request: Request, client: int, update: Roundable, buffers: Vector
    ) -> Payload:
        limits = request.upload_cap, request.upload_coarseness
        return self._path.upload_roundable(update, buffers, self._rng(request, client), *limits)

    def _rng(self, request: Request, client: int) -> np.random.Generator:
        return generator(self._seed, "codec", request.server_round, client)
