"""`attack`: simulated clients that are hostile, to try the defences on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.base.registry import Method, Number, is_none, look_up
from fedmoo_app.base.seeds import generator
from fedmoo_app.client.stage import ClientStage, Visit
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import (
    Reply,
    Request,
)
from fedmoo_app.protocol.message import Message
from fedmoo_app.stages.base import Need, Run, Stage

if TYPE_CHECKING:
    from fedmoo_app.backends.base import Assignment


class AttackKeys(Keys):
    topic = Topic.PRIVACY

    attack: str = key(
        "",
        "A share of the simulated clients is malicious, with `sign-flip:SHARE`, "
        "`label-flip:SHARE` or `scale:SHARE`.",
    )


@dataclass(frozen=True)
class Tactic:
    """A hostile client multiplies its update by `factor`, or takes class k for class K - 1 - k."""

    factor: float = 1.0
    flips_labels: bool = False


_SHARE = Number("the share of clients, from 0 to 1", 0.2, lambda share: 0 <= share <= 1)
ATTACKS = {
    "sign-flip": Method(Tactic(factor=-1), _SHARE),
    "label-flip": Method(Tactic(flips_labels=True), _SHARE),
    "scale": Method(Tactic(factor=100), _SHARE),
}


def _parsed(spec: str) -> tuple[Tactic, float]:
    """With the share of clients that make it."""
    if is_none(spec):
        return Tactic(), 0.0
    attack, (share,) = look_up("attack", spec, ATTACKS)
    return attack, share


@dataclass(frozen=True)
class Hostile(Message):
    clients: list[int]


class AttackClient(ClientStage):
    message = Hostile

    def assign(self, visit: Visit, assignment: Assignment) -> Assignment:
        if not self._tactic(visit.request, assignment.client).flips_labels:
            return assignment
        last, objective = len(visit.backend.task.schema.class_names) - 1, assignment.objective
        return replace(assignment, objective=lambda outputs, y: objective(outputs, last - y))

    def on_update(self, request: Request, reply: Reply, parameters: Vector) -> None:
        parameters *= np.float32(self._tactic(request, reply.client).factor)

    def _tactic(self, request: Request, client: int) -> Tactic:
        """It comes from the settings, in which a real site refuses any attack."""
        hostile = request.get(Hostile)
        is_hostile = hostile and client in hostile.clients
        return _parsed(self.settings.local.attack)[0] if is_hostile else Tactic()


@dataclass
class Attack(Stage):
    name, Config, Client = "attack", AttackKeys, AttackClient

    hostile: list[int]

    @classmethod
    def build(cls, config: AttackKeys, run: Run) -> Self | None:
        share, clients = _parsed(config.attack)[1], len(run.federation.roster)
        order = generator(run.selector.enrolment.seed, "attack").permutation(clients)
        return cls(sorted(order[: round(share * clients)].tolist())) if share else None

    @classmethod
    def needs(cls, config: AttackKeys) -> dict[str, Need]:
        flips = _parsed(config.attack)[0].flips_labels
        needs = Need.CLASSES | Need.LOCAL_STEPS if flips else Need.MODEL_UPDATES
        return {} if is_none(config.attack) else {"attack": Need.SIMULATION | needs}

    def broadcast(self) -> Sequence[Message]:
        return [Hostile(self.hostile)]
