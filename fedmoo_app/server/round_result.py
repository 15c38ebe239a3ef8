"""What is known about one round."""

from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any

from fedmoo_app.data.federation import Roster
from fedmoo_app.protocol.exchange import Reply, State
from fedmoo_app.tasks.classification import Tally

_SCORES = ("objectives", "tallies")
_BY_CLIENT = ("failures", "train_losses")


@dataclass
class RoundRecord:
    """Scores are of the global model after this round; `train_loss` is from during it.

    `traffic`, `spend` and `modelled_seconds` count from the start of the run.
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

    def state(self) -> State:
        """The record as its round left it, before the clients' scores come in."""
        state = {name: value for name, value in vars(self).items() if name not in _SCORES}
        return state | {name: list(state[name].items()) for name in _BY_CLIENT}

    @classmethod
    def restored(cls, state: State) -> "RoundRecord":
        fields: State = state | {name: dict(state[name]) for name in _BY_CLIENT}
        return cls(**fields)

    def add_scores(self, reply: Reply) -> None:
        if "objective" in reply.metrics:
            self.objectives[reply.client] = reply.metrics["objective"]
        for split, tally in reply.tallies.items():
            self.tallies.setdefault(split, {})[reply.client] = tally

    def pooled(self, split: str) -> dict[str, float] | None:
        """The scores over all clients' samples of a split."""
        return reduce(add, self.tallies[split].values()).scores() if split in self.tallies else None

    def test_scores(self) -> dict[str, float] | None:
        """The coordinator's own, or, where it has no data, the sites' combined."""
        return self.test or self.pooled("test")

    def accuracies(self, split: str) -> dict[int, float]:
        tallies = self.tallies.get(split, {})
        return {client: tally.scores()["accuracy"] for client, tally in tallies.items()}

    def as_json(self, roster: Roster) -> dict[str, Any]:
        clients: dict[int, dict[str, Any]] = {}
        for key, values in (("train_loss", self.train_losses), ("objective", self.objectives)):
            for client, value in values.items():
                clients.setdefault(client, {})[key] = value
        for split, tallies in self.tallies.items():
            for client, tally in tallies.items():
                clients.setdefault(client, {})[split] = tally.scores()
        return {
            "round": self.server_round,
            "cohort": [roster.names[client] for client in self.cohort],
            "failures": {roster.names[client]: why for client, why in self.failures.items()},
            "skipped": self.skipped,
            "train_loss": _weighted_mean(self.train_losses, roster),
            "objective": _weighted_mean(self.objectives, roster),
            "criteria": self.criteria,
            "validation": self.pooled("validation"),
            "test": self.test_scores(),
            "clients": {roster.names[client]: clients[client] for client in sorted(clients)},
            "bytes": self.traffic,
            "spend": self.spend,
            "modelled_seconds": self.modelled_seconds,
            "seconds": self.seconds,
        }


def _weighted_mean(values: dict[int, float], roster: Roster) -> float | None:
    if not values:
        return None
    weights = roster.importance[list(values)]
    return float((weights * list(values.values())).sum() / weights.sum())
