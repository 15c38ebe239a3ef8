"""`keep-best`: validate the model that would be saved now and then, and save the best of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fedmoo_app.base.keys import Keys, Topic, key
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Transport
from fedmoo_app.records.checkpoint import State
from fedmoo_app.stages.base import Need, Run, Stage
from fedmoo_app.tasks.metrics.ranking import metric_for
from fedmoo_app.tasks.metrics.tally import Tally

if TYPE_CHECKING:
    from fedmoo_app.server.server import Server
    from fedmoo_app.strategies.selectors.base import Selector


class BestModelKeys(Keys):
    topic = Topic.TRAFFIC

    keep_best: bool = key(
        False,
        "Each evaluation validates the model that would be saved, and the run saves "
        "[the best of them](scores.md#the-best-model).",
        planned=True,
    )


class _Standing(NamedTuple):
    """A model's validation scores. Both scores are signed so that higher is better."""

    server_round: int
    loss: float
    # AUC where one class dominates, and otherwise the same as the task's main score.
    score: float
    main_score: float


class KeepBest(Stage):
    """A later model replaces the best one if it has a lower loss or a higher score, because a
    classifier's accuracy often goes on rising while overconfidence raises its loss. It must be no
    worse than a warm start in either.
    """

    name, Config = "keep_best", BestModelKeys

    def __init__(self, run: Run) -> None:
        self._task, self._schedule, self._is_warm = run.model.task, run.schedule, run.is_warm
        self._start: _Standing | None = None
        self._best: _Standing | None = None
        self._weights: Vector | None = None
        # The latest round whose model was validated.
        self._validated = -1
        self._has_ended = False
        # If so, the model that has met `target-accuracy` is saved, whichever is the best.
        self._is_on_target = False

    @classmethod
    def build(cls, config: BestModelKeys, run: Run) -> Self | None:
        return cls(run) if config.keep_best else None

    @classmethod
    def needs(cls, config: BestModelKeys) -> dict[str, Need]:
        steering = Need.VALIDATION_SAMPLES | Need.SCORERS | Need.STEERING_SCORES
        need = steering | Need.EXACT_DATA | Need.ONE_MODEL | Need.NO_CONSTRAINTS
        return {"keep-best": need} if config.keep_best else {}

    @property
    def saved_round(self) -> int | None:
        return self._best.server_round if self._has_ended and self._best else None

    def validations_to_come(self, rounds: int) -> int:
        evaluations = self._schedule.evaluations_from(max(rounds, self._validated + 1))
        return evaluations + 1 + (self._lacks_start and self._validated < rounds)

    def between_rounds(self, server: Server, transport: Transport, is_last: bool) -> None:
        rounds = server.rounds
        is_due = is_last or server.is_evaluated(rounds) or (self._is_warm and not rounds)
        has_rival = self._best or self._is_warm or not is_last
        if is_due and has_rival and self._validated < rounds:
            self._validated = rounds
            if self._lacks_start:
                self._validate_start(server, transport)
            if rounds and not self._lacks_start:
                self._validate_latest(server, transport)
        self._has_ended = is_last and not self._is_on_target

    @property
    def _lacks_start(self) -> bool:
        """Whether the present scorers have yet to validate a warm start."""
        return self._is_warm and not self._start

    def _validate_start(self, server: Server, transport: Transport) -> None:
        start = server.model.initial_weights
        _, tally = server.validate(transport, is_recorded=not server.rounds, weights=start)
        if tally:
            self._start = self._best = self._standing(0, tally)
            self._weights = start

    def _validate_latest(self, server: Server, transport: Transport) -> None:
        weights, tally = server.validate(transport, is_recorded=True)
        if tally:
            new, start = self._standing(server.rounds, tally), self._start
            if self._compare(new, weights) and server.stop_reason == "plateau":
                server.stop_reason = ""
            is_worse = start is not None and new.main_score < start.main_score
            self._is_on_target = server.stop_reason == "target" and not is_worse

    def to_save(self, weights: Vector) -> Vector:
        return self._weights if self._has_ended and self._weights is not None else weights

    def summary_fields(self) -> dict[str, Any]:
        return {} if self.saved_round is None else {"saved_round": self.saved_round}

    def add_client(self, selector: Selector) -> None:
        # The scores so far may be of other validation samples.
        self._start = None
        # After a warm start, the best model stands until the start has been validated again.
        if not self._is_warm:
            self._best = self._weights = None

    def state(self) -> State:
        start, best = (each and list(each) for each in (self._start, self._best))
        return {
            "start": start,
            "best": best,
            "weights": self._weights,
            "validated": self._validated,
        }

    def restore(self, state: State) -> None:
        self._start, self._best = (state[k] and _Standing(*state[k]) for k in ("start", "best"))
        self._weights, self._validated = state["weights"], state["validated"]
        self._has_ended = self._is_on_target = False

    def _standing(self, server_round: int, tally: Tally) -> _Standing:
        task = self._task
        is_ranked = metric_for(np.array(tally.sums.get("actual", []))) == "auc"
        scores = task.scores(tally if is_ranked else tally.unranked())
        main = scores[task.main_metric] * (1 if task.higher_is_better else -1)
        return _Standing(server_round, tally.loss, scores.get("auc", main), main)

    def _compare(self, new: _Standing, weights: Vector) -> bool:
        """Return True if the model has become the best."""
        start, best = self._start, self._best
        if start and (new.loss > start.loss or new.main_score < start.main_score):
            return False
        if best and not (new.loss < best.loss or new.score > best.score):
            return False
        self._best, self._weights = new, weights
        return True
