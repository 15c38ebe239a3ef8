"""What the server and the clients say to each other, whatever carries it."""

import enum
import hashlib
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

from pydantic import TypeAdapter

from fedmoo_app.data.sites.description import Description
from fedmoo_app.protocol.arrays import SentEither, SentPayload, SentVector, Vector
from fedmoo_app.protocol.descent import Descent
from fedmoo_app.protocol.message import WIRE_CONFIG, Message, Messages
from fedmoo_app.protocol.protection import Keyed, Keying, Keyings
from fedmoo_app.protocol.tallies import SentTally
from fedmoo_app.tasks.metrics.ranking import FINENESS

Value = TypeVar("Value")
Kind = TypeVar("Kind", bound=Message)
# A folder of the site's, and the round.
STATE_TAG = re.compile(r"(\d{8}-\d{6}-[0-9a-f]{12})/(\d{1,12})", re.ASCII)
# What a client's steps keep from one of its rounds to the next: a value for each parameter, by
# name. Checkpoints share the arrays, so a step replaces them and never writes into them.
ClientState = dict[str, SentVector]
# Its entries for a correction's memory, for a client's local tensors, and for a whole own model.
MEMORY, LOCAL, PERSONAL = "memory", "local", "personal"
# What a difference builds on: the model that the client held, or the run's initial weights.
Lack = Literal["", "base", "start"]
# By group: its samples, and the sum of a value over them.
GroupSums = dict[int, tuple[int, float]]
# Those of one split, by criterion.
GroupStatistics = dict[str, GroupSums]
# The names in `Reply.tallies` of the scores of a client's own model, by split.
PERSONAL_SPLITS = {"validation": "personal validation", "test": "personal test"}

# A baseline's failure, upon which the server sends the weights.
LACKS_START = "it builds other initial weights than the run's"
NOT_FINITE = "its update or loss is not finite, or absurdly large"
# Of `Reply.metrics` in a private round: the share of updates or gradients within the clip.
WITHIN = "within"
# Of a client's own `Reply.metrics`: it is set once the noise is added, and the upload demands it.
NOISED = "noised"
# Of `Reply.metrics` in a timed round: by the site's own clock, and by the server's.
WORK_SECONDS, ROUND_TRIP_SECONDS = "work_seconds", "round_trip_seconds"
LATE = "the round closed before it answered (round-deadline, over-select)"
# How the failure of a client begins whose reply may yet arrive, after the server has given it up.
NO_REPLY = "no reply within"


class Work(enum.IntFlag):
    """What a client is asked to do. Scores are of the model as received, so they ride along."""

    TRAIN = enum.auto()
    OBJECTIVE = enum.auto()
    VALIDATE = enum.auto()
    TEST = enum.auto()
    # Numbers that only some selectors ask for; both come back in `Reply.metrics`.
    RMS_LOSS = enum.auto()
    GRADIENT_NORM = enum.auto()
    # The tallies' ranks are not thinned, so that the server can count them at any threshold.
    EXACT_RANKS = enum.auto()
    # The sums by which the server weighs criteria. VALIDATE and TEST bring their splits' too.
    GROUP_STATISTICS = enum.auto()
    # It finishes its own model, and scores that as well.
    PERSONALISE = enum.auto()
    # Its `Keying` alone. Such a request has no model.
    KEYS = enum.auto()
    # To save bytes, the tallies' ranks are thinned further, or left out.
    COARSE_RANKS = enum.auto()
    NO_RANKS = enum.auto()
    # The test tally brings exact sums for calibration, and the validation tally the importances.
    CALIBRATE = enum.auto()
    IMPORTANCE = enum.auto()
    # Its part of the table of the data, and nothing else. Such a request has no model.
    DESCRIBE = enum.auto()


_FINENESS = {Work.EXACT_RANKS: math.inf, Work.COARSE_RANKS: 8, Work.NO_RANKS: 0}
OF_RANKS = Work.EXACT_RANKS | Work.COARSE_RANKS | Work.NO_RANKS
# They tell of the training samples without noise.
OF_TRAINING = Work.OBJECTIVE | Work.RMS_LOSS | Work.GRADIENT_NORM | Work.GROUP_STATISTICS
# By split: any of these brings its group statistics.
STATISTICS_BY_SPLIT = {
    "train": Work.GROUP_STATISTICS,
    "validation": Work.GROUP_STATISTICS | Work.VALIDATE,
    "test": Work.TEST,
}


def fineness_for(work: Work) -> float:
    return next((fineness for flag, fineness in _FINENESS.items() if flag in work), FINENESS)


@dataclass(frozen=True)
class Penalties(Message):
    """This round's weights of the constraints, and of the criteria that the server weighs."""

    # By criterion.
    weights: dict[str, float] = field(default_factory=dict)
    # By criterion and group: what a sample's positive probability adds to the loss.
    tilts: dict[str, dict[int, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class PlainDescent(Message):
    """For sites: their local training, if the kernels alone can do it."""

    descent: Descent


@dataclass(frozen=True)
class SumWeights(Message):
    """What clients multiply their sums by, where that is not 1."""

    by_client: dict[int, float] = field(default_factory=dict)

    def only(self, clients: Mapping[int, object]) -> "SumWeights":
        return SumWeights(among(self.by_client, clients))


@dataclass(frozen=True)
class BaselinePlan:
    """`steps` is each client's batches a round. The work is that of `span` federated rounds.

    A client builds the initial weights from the seed, so they travel only if they come out
    otherwise than `start_digest` says.
    """

    rounds: int
    steps: dict[int, int]
    span: int
    aggregator: str
    start_digest: str
    # What a pilot has multiplied the learning rate by.
    rate_factor: float = 1.0


def digest_of(weights: Vector) -> str:
    return hashlib.sha256(weights.data).hexdigest()


class Closing(NamedTuple):
    """A round ends once so many have trained, or after so many seconds; 0 is no such limit."""

    needed: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Request:
    """A model, and what each client is to do with it."""

    server_round: int
    # Float32, or bytes where a downlink codec packed it.
    weights: SentEither
    work: dict[int, Work]
    # What each simulated client's last reply left. A site keeps its own, which never travels.
    client_state: dict[int, ClientState] = field(default_factory=dict)
    frozen_digest: str = ""
    # Sent only to clients that answered that they lack the tensors of `frozen_digest`.
    frozen: SentPayload | None = None
    # With it, each client trains and scores a model of its own, from `weights` if there are any.
    baseline: BaselinePlan | None = None
    # The most bytes of an update; 0 leaves that to the codec.
    upload_cap: int = 0
    # An automatic step, in root mean squares of the update; 0 leaves that to the codec.
    upload_coarseness: float = 0.0
    # For sites that get other bytes than `weights`, until `only` makes each its own request.
    own_weights: dict[int, SentPayload] = field(default_factory=dict)
    # Which version of a site's state counts.
    state_tags: dict[int, str] = field(default_factory=dict)
    # Those of secure aggregation, which are kept as the state is.
    secrets: dict[int, bytes] = field(default_factory=dict)
    # From the stages.
    messages: Messages = field(default_factory=dict)
    # For the transport: when to stop waiting, and whether to measure each site's time.
    closing: Closing | None = None
    is_timed: bool = False
    # A site sets it by its own terms, whatever the server sent.
    withholds_loss: bool = False
    # A site keeps the model of such a request. The round's later ones then come without `weights`.
    keeps_model: bool = False

    @property
    def span(self) -> int:
        """How many times `round-timeout` it may take."""
        return self.baseline.span if self.baseline else 1

    @property
    def is_keying(self) -> bool:
        return Work.KEYS in next(iter(self.work.values()), Work(0))

    @property
    def message_bytes(self) -> int:
        """What each client that trains receives beside the model."""
        return sum(message.nbytes for message in self.messages.values())

    def get(self, kind: type[Kind]) -> Kind | None:
        return cast(Kind | None, self.messages.get(kind.__name__))

    def keying_for(self, client: int) -> Keying | None:
        keyings = self.get(Keyings)
        return keyings.by_client.get(client) if keyings else None

    def including(self, *messages: Message) -> "Request":
        named = {type(message).__name__: message for message in messages}
        return replace(self, messages=self.messages | named)

    def without(self, kind: type[Message]) -> "Request":
        return replace(
            self, messages={n: m for n, m in self.messages.items() if type(m) is not kind}
        )

    def messages_for(self, work: Mapping[int, Work]) -> dict[str, Message]:
        trains = any(Work.TRAIN in each for each in work.values())
        return {n: m.only(work) for n, m in self.messages.items() if trains or not m.nbytes}

    def only(self, clients: Iterable[int]) -> "Request":
        work = {client: self.work[client] for client in clients}
        # A state that is on disk is read here.
        state = {client: dict(each) for client, each in among(self.client_state, work).items()}
        plan = self.baseline
        plan = plan and replace(plan, steps={client: plan.steps[client] for client in work})
        own = among(self.own_weights, work)
        weights = own.popitem()[1] if len(own) == len(work) == 1 else self.weights
        return replace(
            self,
            weights=weights,
            work=work,
            client_state=state,
            baseline=plan,
            own_weights=own,
            state_tags=among(self.state_tags, work),
            secrets=among(self.secrets, work),
            messages=self.messages_for(work),
        )


def is_quorum(answered: int, asked: int, quorum: float) -> bool:
    return answered > 0 and answered / asked >= quorum


def among(values: Mapping[int, Value], clients: Iterable[int]) -> dict[int, Value]:
    return {client: values[client] for client in clients if client in values}


@dataclass
class Reply:
    client: int
    update: SentPayload | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    tallies: dict[str, SentTally] = field(default_factory=dict)
    failure: str = ""
    client_state: ClientState = field(default_factory=dict)
    lacks_frozen: bool = False
    lacks: Lack = ""
    # By split.
    group_statistics: dict[str, GroupStatistics] = field(default_factory=dict)
    # Under which a site has kept its state.
    state_tag: str = ""
    keyed: Keyed | None = None
    secrets: bytes = b""
    # The answer to a `ScoreQuery`.
    noised_counts: list[float] = field(default_factory=list)
    description: Description | None = None


_SCORES = TypeAdapter(
    tuple[dict[str, SentTally], dict[str, GroupStatistics], list[float]], config=WIRE_CONFIG
)


def scores_nbytes(reply: Reply) -> int:
    """What its scores and its constraints' sums add to a message."""
    scores = reply.tallies, reply.group_statistics, reply.noised_counts
    return len(zlib.compress(_SCORES.dump_json(scores))) if any(scores) else 0


class BadReplyError(Exception):
    """Says why the server drops a reply."""


class Transport(Protocol):
    """Carries requests to clients. It holds no arithmetic."""

    message_bytes: int

    def exchange(self, request: Request) -> Iterator[Reply]:
        """Yield one reply a client, in client order, holding a bounded number at a time."""


@runtime_checkable
class Attentive(Protocol):
    """A transport to real devices."""

    def away(self, pool: set[int], or_busy: bool) -> set[int]:
        """Those that it knows not to be there, or still at work on a round that has closed."""
