"""A client's side of differential privacy. It goes by the run's terms, whatever a request says."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.norms import length_of
from fedmoo_app.client.stage import ClientStage, Visit
from fedmoo_app.privacy.clipping import shortened
from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import (
    NOISED,
    OF_TRAINING,
    WITHIN,
    Penalties,
    Reply,
    Request,
)
from fedmoo_app.protocol.protection import UNNOISED_REFUSAL, Noising, Terms
from fedmoo_app.protocol.statistics import ScoreQuery

if TYPE_CHECKING:
    from fedmoo_app.backends.base import Assignment
    from fedmoo_app.strategies.client_steps import Batch


def update_clip(terms: Terms, request: Request) -> float:
    """The bound on the L2 norm of a whole update, or 0."""
    noising = request.get(Noising)
    return noising.clip if noising and terms.privacy == "client" else 0.0


class PrivateClient(ClientStage):
    private_metrics = (WITHIN,)

    def admit(self, request: Request, run: str) -> Request:
        privacy, noising = self.settings.terms.privacy, request.get(Noising)
        if privacy:
            is_sound = noising and noising.run == run and 1e-9 <= noising.clip <= 1e6
            tilts = (request.get(Penalties) or Penalties()).tilts
            is_exact = any(work & OF_TRAINING for work in request.work.values())
            if request.baseline or tilts or is_exact or not is_sound:
                raise FedmooError(UNNOISED_REFUSAL)
        return request if privacy == "sample" else request.without(ScoreQuery)

    def is_active(self, request: Request) -> bool:
        return bool(self.settings.terms.privacy)

    def score(self, visit: Visit, reply: Reply) -> None:
        model, backend, request, start = visit[:4]
        if query := request.get(ScoreQuery):
            number, client = request.server_round, reply.client
            stream = secret_stream(self.settings.terms.privacy_seed, "scores", number, client)
            shard = model.clients[client].shard
            backend.model.load(start.weights)
            with model.seeded(backend, number, client, stream.seed()):
                reply.noised_counts = model.scorer.noised_counts(backend, shard, query, stream)

    def assign(self, visit: Visit, assignment: Assignment) -> Assignment:
        model, backend, request = visit[:3]
        terms, noising, client = self.settings.terms, request.get(Noising), assignment.client
        if not (noising and terms.privacy == "sample"):
            return assignment
        # Late, as it needs torch.
        from fedmoo_app.stages.privacy.dp_sgd import PrivateSgd

        stream = secret_stream(terms.privacy_seed, "sgd", request.server_round, client)
        seed, data, augment = stream.seed(), model.clients[client], model.local.augmentation
        sgd = PrivateSgd(
            noising, stream, model.samples, data, augment, backend, assignment.objective
        )

        def batches() -> Iterator[Batch]:
            yield from sgd.batches()
            assignment.metrics[NOISED] = 1.0
            if noising.is_adaptive:
                assignment.metrics[WITHIN] = sgd.share_within()

        return replace(
            assignment,
            batches=batches,
            gradients=sgd.gradients,
            steps_taken=noising.steps,
            secret_seed=seed,
        )

    def on_update(self, request: Request, reply: Reply, parameters: Vector) -> None:
        terms, noising = self.settings.terms, request.get(Noising)
        if terms.privacy == "sample" and not reply.metrics.pop(NOISED, 0):
            raise FedmooError(
                "under privacy=sample, it sends no update but one of DP-SGD or of noised sums"
            )
        reply.metrics.pop("train_loss", None)
        if noising and (clip := update_clip(terms, request)):
            if noising.is_adaptive:
                reply.metrics[WITHIN] = float(length_of(parameters) <= clip)
            parameters[:] = shortened(parameters, clip)
