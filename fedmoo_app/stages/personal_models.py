"""`personalise`: each client trains a model of its own, which never leaves it.

The methods are in `strategies/personalisation.py`. Layers that stay local are part of the layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.base.registry import is_none
from fedmoo_app.client.stage import ClientStage, Visit
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import (
    LOCAL,
    PERSONAL,
    Penalties,
    Reply,
    Request,
    Work,
)
from fedmoo_app.server.stage import Duties
from fedmoo_app.stages.base import Need, Run, Stage

if TYPE_CHECKING:
    from fedmoo_app.backends.base import Assignment, Start
    from fedmoo_app.server.model import ServerModel
    from fedmoo_app.server.round import Round
    from fedmoo_app.server.round_result import RoundResult
    from fedmoo_app.strategies.personalisation import Personalisation


class PersonalisationKeys(Keys):
    topic = Topic.TRAINING

    personalise: str = key(
        "",
        "Each client gets [a model of its own](../how-to/personalise.md), by `finetune:ROUNDS`, "
        "`ditto:MU`, `head` or `batchnorm`.",
        label="Personalise",
    )


class PersonalClient(ClientStage):
    def is_active(self, request: Request) -> bool:
        return not is_none(self.settings.local.personalise)

    def after_upload(self, visit: Visit, assignment: Assignment, upload: Payload) -> None:
        """Under Ditto, a client also trains its own model whenever it is selected."""
        if _method(visit).pull is not None:
            state, number = assignment.state, visit.request.server_round
            own = replace(visit.start, weights=state.get(PERSONAL, visit.start.weights))
            state[PERSONAL] = _adapted(visit, own, assignment.client, number)

    def finish(self, visit: Visit, reply: Reply) -> None:
        """At the rate of the run's middle round, since a schedule may have ended at nothing."""
        model, backend, request, start = visit[:4]
        flat, client, work = backend.model, reply.client, request.work[reply.client]
        if Work.PERSONALISE not in work or not model.has_rows(client):
            return
        state, last = request.client_state.get(client, {}), request.server_round
        own = model.with_local(backend, start, state)
        own = replace(own, rate=model.local.rate(max(1, last // 2)))
        weights = state.get(PERSONAL, own.weights)
        for number in range(last, last + _method(visit).passes):
            weights = _adapted(visit, replace(own, weights=weights), client, number)
        reply.client_state = {PERSONAL: weights}
        if flat.layout.local:
            reply.client_state = {LOCAL: weights[flat.is_local]}
            weights = flat.whole(start.weights, reply.client_state[LOCAL])
        if self.settings.terms.privacy and Work.TEST not in work:
            return
        flat.load(weights)
        with model.seeded(backend, last, client):
            model.scorer.score_personal(backend, model.clients[client].shard, work, reply)


def _method(visit: Visit) -> Personalisation:
    method = visit.model.local.personalisation
    assert method is not None, "the stage is active"
    return method


def _adapted(visit: Visit, start: Start, client: int, number: int) -> Vector:
    """A round of training for the client's own model."""
    model, backend, flat = visit.model, visit.backend, visit.backend.model
    is_local = flat.is_local[: len(flat.parameters)] if flat.layout.local else None
    steps = model.local.personal_steps(*_method(visit).steps(is_local, flat.device))
    penalties = visit.request.get(Penalties) or Penalties()
    own = model.assigner.assignment(backend.task, number, Reply(client), steps, penalties)
    return model.trained(backend, start, [own], number)[0].copy()


@dataclass
class PersonalModels(Stage):
    name, Config, Client = "personal_models", PersonalisationKeys, PersonalClient

    model: ServerModel

    @classmethod
    def build(cls, config: PersonalisationKeys, run: Run) -> Self | None:
        return cls(run.model) if run.model.local.personalisation else None

    @classmethod
    def needs(cls, config: PersonalisationKeys) -> dict[str, Need]:
        needs = Need.TORCH | Need.LOCAL_STEPS | Need.EVERY_SCORER | Need.NO_THRESHOLD
        return {} if is_none(config.personalise) else {"personalise": needs}

    def reveals(self) -> Iterator[str]:
        yield "the clients' own models"

    def duties(self, duties: Duties) -> Duties:
        return duties._replace(final=duties.final | Work.PERSONALISE)

    def client_state(self) -> dict[str, int]:
        local = self.model.layout.local
        return {LOCAL: local} if local else {PERSONAL: len(self.model.initial_weights)}

    def may_keep(self, weights: Vector) -> bool:
        # Clients make their own layers only for the last model, so no other can be used.
        return not self.model.layout.local

    def close_final(self, final: Round, result: RoundResult) -> None:
        if self.model.layout.local:
            result.take_personal_scores(self.model.task)
