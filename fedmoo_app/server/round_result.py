"""What the server knows about one round."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from fedmoo_app.data.clients.federation import Roster
from fedmoo_app.protocol.exchange import PERSONAL_SPLITS, GroupStatistics, Reply
from fedmoo_app.records.checkpoint import State
from fedmoo_app.records.run_folder import RoundLine
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.metrics.noised_scores import NoisedScores
from fedmoo_app.tasks.metrics.tally import Tally, total

# Of more clients than this, none has its own AUC, intervals or confusion matrix.
MOST_CLIENTS_DETAILED = 200

_SCORES = ("objectives", "tallies", "central_test", "group_statistics", "noised_test")
_BY_CLIENT = ("failures", "train_losses")


@dataclass
class RoundResult:
    """Scores are of the global model after this round; `train_losses` are from during it.

    A loss that a client withheld or masked is NaN. `traffic`, `spend` and `modelled_seconds`
    count from the start of the run.
    """

    server_round: int
    cohort: list[int]
    failures: dict[int, str] = field(default_factory=dict)
    train_losses: dict[int, float] = field(default_factory=dict)
    objectives: dict[int, float] = field(default_factory=dict)
    tallies: dict[str, dict[int, Tally]] = field(default_factory=dict)
    test: dict[str, float] | None = None
    criteria: dict[str, float] | None = None
    traffic: dict[str, int] = field(default_factory=dict)
    spend: float = 0.0
    modelled_seconds: float = 0.0
    seconds: float = 0.0
    skipped: bool = False
    # What `test` was computed from.
    central_test: Tally | None = None
    # The scorers', by split.
    group_statistics: dict[str, list[GroupStatistics]] = field(default_factory=dict)
    # What the server itself found of the constraints and the group criteria.
    central_values: dict[str, float] = field(default_factory=dict)
    constraint_weights: dict[str, float] = field(default_factory=dict)
    # The mean of the masked `train_losses`.
    masked_loss: float | None = None
    noised_test: NoisedScores | None = None

    @property
    def scorers(self) -> set[int]:
        """Those who sent scores."""
        return set(self.objectives).union(*self.tallies.values())

    @property
    def is_detailed(self) -> bool:
        return all(len(each) <= MOST_CLIENTS_DETAILED for each in self.tallies.values())

    def state(self) -> State:
        """The result as its round left it, before the clients' scores come in."""
        state = {name: value for name, value in vars(self).items() if name not in _SCORES}
        return state | {name: list(state[name].items()) for name in _BY_CLIENT}

    @classmethod
    def restored(cls, state: State) -> "RoundResult":
        fields: State = state | {name: dict(state[name]) for name in _BY_CLIENT}
        return cls(**fields)

    def anonymous(self) -> "RoundResult":
        """Of a secret cohort, whose size would show even in the time that it took."""
        return replace(self, cohort=[], failures={}, train_losses={}, seconds=0.0)

    def add_scores(self, reply: Reply) -> None:
        if "objective" in reply.metrics:
            self.objectives[reply.client] = reply.metrics["objective"]
        for split, tally in reply.tallies.items():
            self.tallies.setdefault(split, {})[reply.client] = tally
        for split, statistics in reply.group_statistics.items():
            self.group_statistics.setdefault(split, []).append(statistics)

    def take_personal_scores(self, task: Task) -> None:
        """The scores of the clients' own models replace those of an incomplete shared one."""
        for split, personal in PERSONAL_SPLITS.items():
            self.tallies[split] = self.tallies.get(personal, {})
        self.test, self.noised_test = self.pooled("test", task), None

    def pooled(self, split: str, task: Task) -> dict[str, float] | None:
        """The scores over all clients' samples of a split."""
        tally = self.pooled_tally(split)
        return task.scores(tally) if tally else None

    def pooled_tally(self, split: str) -> Tally | None:
        tallies = self.tallies.get(split)
        return total(tallies.values()) if tallies else None

    def pooled_ranks(self, split: str) -> bytes:
        return b"".join(tally.ranks for tally in self.tallies.get(split, {}).values())

    def overall_test(self) -> Tally | None:
        return self.central_test or self.pooled_tally("test")

    def recounted(self, task: Task) -> "RoundResult":
        """With its scores at the task's threshold."""
        tallies = {
            split: {client: task.recounted(tally) for client, tally in by_client.items()}
            for split, by_client in self.tallies.items()
        }
        central = self.central_test and task.recounted(self.central_test)
        test = (
            self.test if central is None or central is self.central_test else task.scores(central)
        )
        return replace(self, tallies=tallies, central_test=central, test=test)

    def main_scores(self, split: str, task: Task) -> dict[int, float]:
        """Of the clients that have one."""
        tallies = self.tallies.get(split, {})
        metric = task.main_metric
        scores = {client: task.scores(each.unranked())[metric] for client, each in tallies.items()}
        return {client: score for client, score in scores.items() if math.isfinite(score)}

    def line(self, roster: Roster, task: Task, **others: Any) -> RoundLine:
        clients: dict[int, dict[str, Any]] = {}
        losses = {c: loss for c, loss in self.train_losses.items() if not math.isnan(loss)}
        for key, values in (("train_loss", losses), ("objective", self.objectives)):
            for client, value in values.items():
                clients.setdefault(client, {})[key] = value
        is_detailed = self.is_detailed
        for split in ("validation", "test"):
            for client, tally in self.tallies.get(split, {}).items():
                scores = task.scores(tally if is_detailed else tally.unranked())
                clients.setdefault(client, {})[split] = scores
        return RoundLine(
            format=1,
            round=self.server_round,
            cohort=[roster.names[client] for client in self.cohort],
            failures={roster.names[client]: why for client, why in self.failures.items()},
            skipped=self.skipped,
            train_loss=_weighted_mean(losses, roster) if losses else self.masked_loss,
            objective=_weighted_mean(self.objectives, roster),
            validation=self.pooled("validation", task),
            # The server's own scores or, where it has no data, the sites' combined.
            test=self.noised_test.scores
            if self.noised_test
            else self.test or self.pooled("test", task),
            clients={roster.names[client]: clients[client] for client in sorted(clients)},
            bytes=self.traffic,
            spend=self.spend,
            modelled_seconds=self.modelled_seconds,
            seconds=self.seconds,
            **{"criteria": self.criteria} | others,
        )


def _weighted_mean(values: dict[int, float], roster: Roster) -> float | None:
    if not values:
        return None
    weights = roster.importance[list(values)]
    return float((weights * list(values.values())).sum() / weights.sum())
