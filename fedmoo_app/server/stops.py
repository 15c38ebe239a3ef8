"""When a run has gone well enough, or too badly, to go on."""

from collections import Counter
from collections.abc import Collection

from fedmoo_app.base.errors import DivergenceError, FedmooError, SettingError
from fedmoo_app.protocol.exchange import State
from fedmoo_app.records.settings import Settings
from fedmoo_app.server.replies import DIVERGED_LOSS, NOT_FINITE
from fedmoo_app.server.round_result import RoundRecord

# With 30% of replies lost, a cohort of three misses this many quorums in a row once in 200,000.
MOST_SKIPS_IN_A_ROW = 8


def is_quorum(answered: int, asked: int, quorum: float) -> bool:
    return answered > 0 and answered / asked >= quorum


class EarlyStop:
    """`target-accuracy` and `patience`, both on the clients' pooled validation samples."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._best_loss: float | None = None
        self._evaluations_since = 0
        config = settings.as_config()
        for stop in ("target-accuracy", "patience"):
            for key, example in (("validation-fraction", 0.1), ("eval-every", 10)):
                if config[stop] and not config[key]:
                    problem = f"leaves {stop}={config[stop]} no validation scores to act on"
                    raise SettingError(key, config[key], problem, example)

    def verdict(self, record: RoundRecord, asked: int) -> str:
        """The stop that a scored round calls for, if any. Too few scores decide nothing."""
        settings = self._settings
        if not (settings.target_accuracy or settings.patience):
            return ""
        scores = record.pooled("validation")
        if not scores or not is_quorum(len(record.objectives), asked, settings.quorum):
            return ""
        if 0 < settings.target_accuracy <= scores["accuracy"]:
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


class Health:
    """Raises when training has diverged or the clients keep failing."""

    def __init__(self, settings: Settings, alpha: float) -> None:
        self._settings, self._alpha = settings, alpha
        self.skipped_rounds = 0
        self._skips_in_a_row = 0
        self._last_reason = "no client was available"

    def admit(self, record: RoundRecord) -> bool:
        """Whether enough of the cohort answered for the round to count."""
        usable, asked = len(record.train_losses), len(record.cohort)
        if is_quorum(usable, asked, self._settings.quorum):
            self._skips_in_a_row = 0
            return True
        if not usable:
            reasons = [record.failures[client] for client in record.cohort or record.failures]
            self.check_reasons(record.server_round, reasons, "update")
        self.skipped_rounds += 1
        # A round that simulated absence left empty is no one's failure.
        if record.failures:
            self._skips_in_a_row += 1
            self._last_reason = Counter(record.failures.values()).most_common(1)[0][0]
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise FedmooError(
                f"{MOST_SKIPS_IN_A_ROW} rounds in a row got too few usable updates for "
                f"quorum={self._settings.quorum:g}; round {record.server_round} got {usable} of "
                f"{asked}. The commonest reason: {self._last_reason}"
            )
        return False

    def check_trained(self, rounds: int) -> None:
        if self.skipped_rounds == rounds:
            raise FedmooError(
                f"No round got enough usable updates for quorum={self._settings.quorum:g}, so "
                f"the model is untrained. The commonest reason: {self._last_reason}"
            )

    def check_reasons(self, server_round: int, reasons: Collection[str], subject: str) -> None:
        """`reasons` are why every client failed."""
        if set(reasons) == {NOT_FINITE}:
            raise self.divergence(server_round, f"no client's {subject} is finite")

    def check_loss(self, record: RoundRecord) -> None:
        scores = record.test_scores()
        if scores and not scores["loss"] < DIVERGED_LOSS:
            raise self.divergence(record.server_round, f"the test loss is {scores['loss']:.3g}")

    def divergence(self, server_round: int, symptom: str) -> DivergenceError:
        settings = self._settings
        suspects = f"learning-rate={settings.learning_rate:g}"
        if self._alpha:
            suspects += f', lambda={settings.lambda_:g} or criteria="{settings.criteria}"'
        return DivergenceError(
            f"Training diverged in round {server_round}: {symptom}. The steps are too large; "
            f"lower {suspects}. No model was saved."
        )

    def state(self) -> State:
        return {"skipped_rounds": self.skipped_rounds}

    def restore(self, state: State) -> None:
        """Whoever resumes has seen to the clients, so they get a full run of chances again."""
        self.skipped_rounds, self._skips_in_a_row = state["skipped_rounds"], 0
