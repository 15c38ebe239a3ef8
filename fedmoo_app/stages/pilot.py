"""`pilot`: the first rounds race a few learning rates, and the run goes on from the winner."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.base.traffic import MOST_TRIALS
from fedmoo_app.client.stage import ClientStage, Visit
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import NOT_FINITE, Reply, Transport
from fedmoo_app.protocol.message import Message
from fedmoo_app.records.checkpoint import State
from fedmoo_app.stages.base import Need, Run, Stage

if TYPE_CHECKING:
    from fedmoo_app.backends.base import Start
    from fedmoo_app.server.round import Round
    from fedmoo_app.server.round_result import RoundResult
    from fedmoo_app.server.server import Server

# Between one rate and the next.
_RATIO = 3.0
# A trial takes this share of the run's rounds, and all of them together at most the second.
_TRIAL_SHARE, _MOST_SHARE = 0.05, 0.5
# A short trial favours a high rate, so a higher one must lower the loss by this factor.
_HANDICAP = 1.03
# After a warm start it favours a rate so low that nothing changes, above all if the starting model
# has trained on the validation samples. The rate is then lowered only to avoid this much more loss.
_HARMLESS = 0.5
# A client sends this metric if a `trainer` never read the rate.
IGNORES_RATE = "ignores_rate"


class PilotKeys(Keys):
    topic = Topic.PLANNING

    pilot: bool = key(
        False,
        "The first rounds [race a few learning rates](../how-to/plan.md#your-own-model) around "
        "`learning-rate`. A plan turns this on for an unfamiliar model whose rate you did not set.",
        planned=True,
    )


@dataclass(frozen=True)
class RateFactor(Message):
    """It multiplies the round's learning rate."""

    factor: float


class PilotClient(ClientStage):
    message = RateFactor

    def start(self, visit: Visit) -> Start:
        message = visit.request.get(RateFactor)
        assert message is not None
        return replace(visit.start, rate=visit.start.rate * message.factor)


class Pilot(Stage):
    """A hill climb over the powers of `_RATIO`. Each trial starts from the initial weights, with
    the stages before this one as they were built, and is judged by its validation loss.
    """

    name, Config, Client = "pilot", PilotKeys, PilotClient
    metrics = (IGNORES_RATE,)

    def __init__(self, run: Run) -> None:
        self._model, rounds = run.model, run.schedule.num_server_rounds
        parts = [part for stage in run.stages for part in stage.checkpointed().values()]
        self._fresh = [(part, copy.deepcopy(part.state())) for part in parts]
        self._is_warm = run.is_warm
        self._length = max(1, round(_TRIAL_SHARE * rounds))
        self._most_trials = min(MOST_TRIALS, int(_MOST_SHARE * rounds / self._length))
        # The current rate's power, the round after which its trial began, and the losses so far.
        self._power, self._began, self._losses = 0, 0, dict[int, float]()
        # The models of the trials that may still win, by their powers.
        self._leaders: dict[int, Vector] = {}
        # The latest trial's model, which a run ends with if no trial could be validated.
        self._latest = run.model.initial_weights
        # Those of the first trial. A site that joins later would make the losses incomparable.
        self._scorers: list[int] = []
        self._has_diverged, self.is_trial = False, self._most_trials > 1
        self._ignoring: set[int] = set()

    @classmethod
    def build(cls, config: PilotKeys, run: Run) -> Self | None:
        return cls(run) if config.pilot else None

    @classmethod
    def needs(cls, config: PilotKeys) -> dict[str, Need]:
        steering = Need.VALIDATION_SAMPLES | Need.SCORERS | Need.STEERING_SCORES
        return {"pilot": steering | Need.EXACT_DATA | Need.ONE_MODEL} if config.pilot else {}

    def validations_to_come(self, rounds: int) -> int:
        return self.is_trial * (self._most_trials - len(self._losses))

    def between_rounds(self, server: Server, transport: Transport, is_last: bool) -> None:
        length = server.rounds - self._began
        if self.is_trial and (is_last or length >= self._length or self._has_diverged):
            # The budget may end a run between one trial and the next.
            if length:
                self._judge(server, transport)
            self._move_on(server, is_last)
        self.prepare(server.rounds + 1)

    def _judge(self, server: Server, transport: Transport) -> None:
        loss, self._latest = math.inf, server.weights
        if not self._has_diverged:
            self._scorers = self._scorers or server.scorers.tolist()
            self._latest, tally = server.validate(transport, False, np.array(self._scorers))
            loss = tally.loss if tally else math.inf
        self._losses[self._power] = loss
        if loss < math.inf:
            self._leaders[self._power] = self._latest
        if not self._is_warm:
            self._leaders = {p: each for p, each in self._leaders.items() if p == self._best()}

    def _move_on(self, server: Server, is_last: bool) -> None:
        """Start the next trial, or go on from the winner."""
        following = None if is_last else self._following()
        self.is_trial = following is not None
        self._power = self._winner() if following is None else following
        self._began, self._has_diverged = server.rounds, False
        for part, state in self._fresh:
            part.restore(copy.deepcopy(state))
        start = self._latest if is_last else self._model.initial_weights
        server.restart(start if self.is_trial else self._leaders.get(self._power, start))
        if not self.is_trial:
            self._leaders, self._latest = {}, self._model.initial_weights

    def prepare(self, server_round: int) -> None:
        # Every trial has its own rate in full, wherever the schedule stands.
        local = self._model.local
        local.factor = _RATIO**self._power / (local.decay(server_round) if self.is_trial else 1)

    def broadcast(self) -> Sequence[Message]:
        return [RateFactor(self._model.local.factor)]

    def on_reply(self, current: Round, reply: Reply) -> None:
        if IGNORES_RATE in reply.metrics:
            self._ignoring.add(reply.client)

    def record(self, result: RoundResult) -> RoundResult:
        # No other trial would differ from the first, so the run simply goes on.
        if not self._losses and self._ignoring and self._ignoring >= result.train_losses.keys():
            self.is_trial = False
        self._ignoring.clear()
        # If the round counts, an update that is not finite may be its client's fault alone.
        is_lost = result.skipped and NOT_FINITE in result.failures.values()
        self._has_diverged = self.is_trial and is_lost
        return result

    def summary_fields(self) -> dict[str, Any]:
        rate = self._model.local.settings.learning_rate
        trials = [
            {"learning_rate": rate * _RATIO**power, "validation_loss": _finite(loss)}
            for power, loss in sorted(self._losses.items())
        ]
        chosen = {"learning_rate": rate * _RATIO**self._power, "rounds": self._began}
        return {"pilot": chosen | {"trials": trials}} if trials else {}

    def state(self) -> State:
        return {
            "trial": [self._power, self._began, self._length, self._most_trials],
            "losses": [[power, _finite(loss)] for power, loss in self._losses.items()],
            "leaders": {str(power): each for power, each in self._leaders.items()},
            "scorers": self._scorers,
            "has_diverged": self._has_diverged,
            "is_trial": self.is_trial,
        }

    def restore(self, state: State) -> None:
        self._power, self._began, self._length, self._most_trials = state["trial"]
        self._losses = {
            power: math.inf if loss is None else loss for power, loss in state["losses"]
        }
        self._leaders = {int(power): each for power, each in state["leaders"].items()}
        self._has_diverged = state["has_diverged"]
        self.is_trial, self._scorers = state["is_trial"], state["scorers"]

    def _winner(self) -> int:
        best, losses = self._best(), self._losses
        if not self._is_warm or losses[best] == math.inf:
            return best
        most = losses[best] + _HARMLESS * abs(losses[best])
        return max([best, *(power for power in losses if power <= 0 and losses[power] <= most)])

    def _best(self) -> int:
        """If every trial has diverged, it is the lowest rate."""
        return min(self._losses, key=lambda p: (_handicapped(self._losses[p], p), p))

    def _following(self) -> int | None:
        """A neighbour of the lowest loss or of the best that has not been tried, if the race may
        go on. Rates that are far too low differ by less than the handicap, and must still climb.
        """
        best, lowest = self._best(), min(self._losses, key=lambda p: (self._losses[p], p))
        neighbours = [lowest + 1, best + 1] if self._losses[best] < math.inf else []
        neighbours.append(best - 1)
        untried = [power for power in neighbours if power not in self._losses]
        return untried[0] if untried and len(self._losses) < self._most_trials else None


def _handicapped(loss: float, power: int) -> float:
    # A task of the user's own may have a negative loss.
    return float(loss * _HANDICAP ** math.copysign(power, power * loss))


def _finite(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None
