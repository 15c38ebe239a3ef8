"""When a run has gone well enough, or too badly, to go on, and its best model so far."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import DivergenceError, FedmooError
from fedmoo_app.protocol.exchange import LATE, NOT_FINITE, is_quorum
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.keys import StopSettings
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.metrics.tally import Tally

# With 30% of replies lost, a cohort of three misses this many quorums in a row once in 200,000.
MOST_SKIPS_IN_A_ROW = 8


def validated(result: RoundResult, asked: int, quorum: float) -> Tally | None:
    """The pooled validation tally, unless too few of the clients asked sent scores."""
    is_enough = is_quorum(len(result.scorers), asked, quorum)
    return result.pooled_tally("validation") if is_enough else None


class EarlyStop:
    """`target-accuracy` and `patience`, both on the clients' pooled validation samples."""

    def __init__(self, settings: StopSettings, task: Task) -> None:
        self._settings, self._task = settings, task
        self._best_loss: float | None = None
        self._evaluations_since = 0

    def verdict(self, result: RoundResult, asked: int) -> str:
        """The stop that a scored round calls for, if any. Too few scores decide nothing."""
        settings = self._settings
        if not (settings.target_accuracy or settings.patience):
            return ""
        tally = validated(result, asked, settings.quorum)
        if not tally:
            return ""
        scores = self._task.scores(tally.unranked())
        target, score = settings.target_accuracy, scores[self._task.main_metric]
        if target and (score >= target if self._task.higher_is_better else score <= target):
            return "target"
        if self._best_loss is None or scores["loss"] < self._best_loss:
            self._best_loss, self._evaluations_since = scores["loss"], 0
        else:
            self._evaluations_since += 1
        return "plateau" if 0 < settings.patience <= self._evaluations_since else ""

    def state(self) -> State:
        return {"best_loss": self._best_loss, "evaluations_since": self._evaluations_since}

    def restore(self, state: State) -> None:
        self._best_loss, self._evaluations_since = state["best_loss"], state["evaluations_since"]


@dataclass(frozen=True)
class BestModel:
    """The model with the lowest pooled validation loss.

    `download` is the model as its scorers got it, so a downlink codec may have packed it.
    Of two classes, `ranks` are the validation samples', from which any threshold rule can choose.
    """

    server_round: int
    loss: float
    download: NDArray[Any]
    ranks: bytes

    def state(self, held: State) -> State:
        """Weights that are among the checkpoint's `held` ones are only named."""
        same = (name for name, each in held.items() if each is self.download)
        ranks = np.frombuffer(self.ranks, np.uint8)
        return vars(self) | {"download": next(same, self.download), "ranks": ranks}

    @classmethod
    def restored(cls, state: State, held: State) -> "BestModel":
        download = state["download"]
        download = held[download] if isinstance(download, str) else download
        return cls(state["server_round"], state["loss"], download, state["ranks"].tobytes())


class Health:
    """Raises when training has diverged or the clients keep failing.

    An update that is not finite may be its client's fault alone. To blame the settings takes the
    whole pool in one round, or several clients for as long as a run may go without a good round.
    """

    def __init__(self, quorum: float, suspects: str, least_cohort: int = 1) -> None:
        self._least_cohort = least_cohort
        self._quorum, self._suspects = quorum, suspects
        self.pool_size = self.skipped_rounds = 0
        # A trial of a learning rate may diverge.
        self.is_trial = False
        # The rounds with failures since the last good one.
        self._skipped: list[RoundResult] = []

    def admit(self, result: RoundResult, counts_anyway: bool = False, due: int = 0) -> bool:
        """Whether enough of the cohort answered for the round to count, or it `counts_anyway`.

        `due` is the number of updates that the round waited for, if not the cohort's size.
        """
        usable, due = len(result.train_losses), due or len(result.cohort)
        late = sum(result.failures.get(client) == LATE for client in result.cohort)
        # Whoever is quickest must not get past a robust aggregator.
        can_outvote = not late or usable >= self._least_cohort
        if can_outvote and is_quorum(usable, due, self._quorum):
            self._skipped = []
            return True
        # A round that simulated absence left empty is no one's failure.
        if result.failures:
            self._skipped.append(result)
        gives_up = len(self._skipped) >= MOST_SKIPS_IN_A_ROW
        self._check_overflows(gives_up)
        self.skipped_rounds += not counts_anyway
        if gives_up:
            raise FedmooError(
                f"{MOST_SKIPS_IN_A_ROW} rounds in a row got too few usable updates for "
                f"quorum={self._quorum:g}; round {result.server_round} got {usable} of "
                f"{due}. The commonest reason: {self._last_reason()}"
            )
        return counts_anyway

    def check_trained(self, rounds: int) -> None:
        if self.skipped_rounds == rounds:
            self._check_overflows(gives_up=True)
            raise FedmooError(
                f"No round got enough usable updates for quorum={self._quorum:g}, so "
                f"the model is untrained. The commonest reason: {self._last_reason()}"
            )

    def check_final_failures(self, server_round: int, failures: Mapping[int, str]) -> None:
        """For a final evaluation that no client passed, where the server has no scores either."""
        if set(failures.values()) == {NOT_FINITE}:
            raise self.divergence(server_round, "no client's loss is finite")

    def check_test_loss(self, server_round: int, loss: float, limit: float) -> None:
        if not loss < limit:
            raise self.divergence(server_round, f"the test loss is {loss:.3g}")

    def divergence(self, server_round: int, symptom: str) -> DivergenceError:
        return DivergenceError(
            f"Training diverged in round {server_round}: {symptom}. The steps are too large; "
            f"lower {self._suspects}. No model was saved."
        )

    def state(self) -> State:
        return {"skipped_rounds": self.skipped_rounds}

    def restore(self, state: State) -> None:
        """Whoever resumes has seen to the clients, so they get a full run of chances again."""
        self.skipped_rounds, self._skipped = state["skipped_rounds"], []

    def _check_overflows(self, gives_up: bool) -> None:
        failed = [
            (client, result.failures.get(client))
            for result in self._skipped
            for client in result.cohort or result.failures
        ]
        if {reason for _, reason in failed} != {NOT_FINITE}:
            return
        clients = len({client for client, _ in failed})
        latest = Counter(self._skipped[-1].failures.values())
        all_at_once = not self.is_trial and latest[NOT_FINITE] == self.pool_size > 1
        if all_at_once or (gives_up and clients >= min(2, self.pool_size)):
            raise self.divergence(self._skipped[0].server_round, "no client's update is finite")

    def _last_reason(self) -> str:
        if not self._skipped:
            return "no client was available or selected"
        reason = Counter(self._skipped[-1].failures.values()).most_common(1)[0][0]
        return f"{reason}. Raise round-deadline, or lower quorum." if reason == LATE else reason
