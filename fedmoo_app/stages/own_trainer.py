"""`trainer`: gradient training in which the user's own function takes the local steps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.base.registry import is_none
from fedmoo_app.client.stage import ClientAlgorithm, Visit
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.protocol.message import Message
from fedmoo_app.protocol.settings import TrainingKeys
from fedmoo_app.stages.base import Ban, Need, Run
from fedmoo_app.stages.gradient import GradientTraining
from fedmoo_app.stages.pilot import IGNORES_RATE, RateFactor

_EXAMPLE = "my_methods:train"


def load_trainer(spec: str) -> Callable[..., Any]:
    if ":" not in spec:
        raise SettingError("trainer", spec, "must name a function as module:function", _EXAMPLE)
    function = load_callable("trainer", spec.strip(), _EXAMPLE)
    try:
        inspect.signature(function).bind("model", "data", "context")
    except (TypeError, ValueError):
        problem = "must take three arguments: the model, the client's data and a context"
        raise SettingError("trainer", spec, problem, _EXAMPLE) from None
    return function


class OwnTrainerClient(ClientAlgorithm):
    def on_client(self, visit: Visit, reply: Reply) -> Vector:
        # Late, as it needs torch.
        from fedmoo_app.client.own_loop import own_update

        function = load_trainer(self.settings.local.trainer)
        update, has_read_rate = own_update(function, visit, reply, self.settings.model.seed)
        if visit.request.get(RateFactor) and not has_read_rate:
            reply.metrics[IGNORES_RATE] = 1.0
        return update


class OwnTrainer(GradientTraining):
    """The function is not tried before the first round, since made-up samples might fail a sound
    loop.
    """

    Config, Client = TrainingKeys, OwnTrainerClient

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.suspect += f", or find what makes NaN in trainer={run.model.local.settings.trainer}"

    @classmethod
    def trains(cls, model: str, trainer: str) -> bool:
        return not is_none(trainer)

    @classmethod
    def check(cls, config: TrainingKeys) -> None:
        load_trainer(config.trainer)

    @classmethod
    def needs(cls, config: TrainingKeys) -> dict[str, Need]:
        return {"trainer": Need.TORCH}

    @classmethod
    def bans(cls, config: TrainingKeys) -> Iterator[Ban]:
        reason = "it needs fedmoo's own local training, which your function replaces"
        for need in (Need.LOCAL_STEPS, Need.FITTING_ALONE, Need.NOISED_SAMPLES):
            yield Ban(need, f"trainer={config.trainer}", reason)

    def broadcast(self) -> Sequence[Message]:
        return ()
