"""The server's half of a stage: the points at which a feature can act on a round."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Reply, Transport, Work
from fedmoo_app.protocol.message import Message
from fedmoo_app.records.checkpoint import State

if TYPE_CHECKING:  # Light sites import the stages, and have no torch.
    from fedmoo_app.server.ledger import Ledger
    from fedmoo_app.server.round import Round
    from fedmoo_app.server.round_result import RoundResult
    from fedmoo_app.server.server import Server
    from fedmoo_app.strategies.aggregators.base import Contribution
    from fedmoo_app.strategies.selectors.base import Selector
    from fedmoo_app.strategies.selectors.enrolment import Clients


class Duties(NamedTuple):
    """What is asked of a client that trains, that scores, and that scores the final model."""

    train: Work
    score: Work
    final: Work


class Stateful(Protocol):
    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...


class ServerStage:
    """Every hook does nothing by default. They are listed in the order in which a round calls them.

    Stages are nested. They act in the order of `STAGES`, except in the hooks that take in replies,
    which run in reverse: `close_final` and those named `on_*`. A round that does not count never
    reaches `on_total`, so a stage changes its lasting state only there or later.
    """

    # In a checkpoint, and as the reason for a stop that the stage causes.
    name: ClassVar[str]
    # The entries of `Reply.metrics` that its clients may send with an update.
    metrics: ClassVar[tuple[str, ...]] = ()
    # The most exchanges of keys that it adds for each client that trains.
    key_exchanges: ClassVar[int] = 0
    # No smaller cohort trains.
    least_cohort = 1
    # If True, nothing that the run stores may depend on who was selected.
    hides_cohort = False
    # A setting to lower if training diverges.
    suspect = ""
    # While it is True, the rounds are a trial: they are not evaluated, and they may diverge.
    is_trial = False

    def duties(self, duties: Duties) -> Duties:
        return duties

    def client_state(self) -> dict[str, int]:
        """The length of each vector that it keeps on a client, by name."""
        return {}

    def reveals(self) -> Iterator[str]:
        """What it lets out that a private run's guarantee does not cover."""
        return iter(())

    # A round

    def between_rounds(self, server: Server, transport: Transport, is_last: bool) -> None:
        """Before each round and before the final evaluation, it may call `server.validate` and
        `server.restart`. It may be called more than once between two rounds.
        """

    def validations_to_come(self, rounds: int) -> int:
        """The most calls of `server.validate` that the budget should still provide for."""
        return 0

    def eligible(self, clients: Clients) -> Clients:
        """Those that may still train. The run stops when too few of the pool are left."""
        return clients

    def prepare(self, server_round: int) -> None:
        """Called before the budget is checked, perhaps more than once for a round."""

    def broadcast(self) -> Sequence[Message]:
        """Goes with every model."""
        return ()

    def extra_bytes(self) -> int:
        """The most that it adds for each client that trains, which the budget must cover."""
        return sum(message.nbytes for message in self.broadcast())

    def open(self, current: Round) -> None:
        """The selector has chosen `current.cohort`, which this may reweight."""

    def send(self, current: Round) -> None:
        """`current.request` is about to leave."""

    def on_reply(self, current: Round, reply: Reply) -> None:
        """For each client that has trained. Raise `BadReplyError` to drop the reply."""

    def on_updates(self, current: Round, updates: Iterator[Contribution]) -> Iterator[Contribution]:
        """They arrive one at a time, in client order, on their way to the aggregator."""
        return updates

    def charge(self, current: Round, ledger: Ledger) -> bool:
        """Return True after charging the round in place of its metered traffic."""
        return False

    def on_total(self, current: Round, total: Vector) -> Vector:
        """The round's sum, before the algorithm applies it."""
        return total

    def on_model(self, current: Round, weights: Vector, previous: Vector) -> None:
        """The round has made the next global model."""

    def record(self, result: RoundResult) -> RoundResult:
        """What is kept of a round, whether it counted or not."""
        return result

    # Evaluation

    def accepts(self, result: RoundResult) -> bool:
        """Whether these scores may stop the run, or make their model the best one."""
        return True

    def may_keep(self, weights: Vector) -> bool:
        """Whether this model may be kept as the best one."""
        return True

    def to_save(self, weights: Vector) -> Vector:
        return weights

    @property
    def saved_round(self) -> int | None:
        """The round whose model `to_save` returns, if it may be an earlier one."""
        return None

    def published(self, scores: dict[str, float]) -> dict[str, float]:
        """Of the scores on the server's own test set."""
        return scores

    def describe(self, result: RoundResult) -> dict[str, Any]:
        """More fields for the round's line in `rounds.jsonl`."""
        return {}

    def summary_fields(self) -> dict[str, Any]:
        """More fields for the results of a run that has finished."""
        return {}

    def open_final(self, final: Round) -> None:
        """The clients are about to score the model that is saved."""

    def on_final_reply(self, reply: Reply) -> None:
        pass

    def close_final(self, final: Round, result: RoundResult) -> None:
        pass

    # Late sites and checkpoints

    def add_client(self, selector: Selector) -> None:
        """A site has joined as the last client of `selector`'s roster and pool."""

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        pass

    def checkpointed(self) -> dict[str, Stateful]:
        """Its entries in a checkpoint."""
        return {self.name: self}


Kind = TypeVar("Kind", bound=ServerStage)


class Stages(list[ServerStage]):
    """Those that a run uses, in the order of `STAGES`."""

    def get(self, kind: type[Kind]) -> Kind | None:
        return next((each for each in self if isinstance(each, kind)), None)
