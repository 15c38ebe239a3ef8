"""What the server and the clients say to each other about privacy and masks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fedmoo_app.protocol.message import Message

# In the ledger, for each client's number that stands beside a key or a share.
_NUMBER_BYTES = 4
UNNOISED_REFUSAL = "it was asked for something that has no noise, in a private run"


@dataclass(frozen=True)
class Terms:
    """What a run promises."""

    privacy: Literal["", "client", "sample"]
    epsilon: float
    delta: float
    privacy_seed: str
    secure_aggregation: bool
    exact_scores: bool = False

    @property
    def withholds_scores(self) -> bool:
        """The run did not ask for exact scores, so none may steer it or reveal class counts."""
        return bool(self.privacy) and not self.exact_scores


@dataclass(frozen=True)
class Noising(Message):
    """A private round. `run` stays the same when the run is resumed.

    A client trains in at most `max_participations` rounds, each of `steps` steps that sample at
    `sampling_rate`. `noise_multiplier` is the one that is accounted; an adaptive clip takes a part
    of it.
    """

    run: str
    clip: float
    is_adaptive: bool
    noise_multiplier: float
    sampling_rate: float
    steps: int
    max_participations: int


@dataclass(frozen=True)
class Offering:
    """Asks for fresh secrets, shared among these holders. Each has its channel's key.

    `others` counts the rest of the cohort, so that the client can tell if the holders are enough.
    """

    holders: dict[int, bytes]
    others: int = 0


@dataclass(frozen=True)
class Masking:
    """How to send an update. `peers` are the holders that made an offer, each with its key.

    The client limits each value to `reach`, multiplies it by `weight` and rounds it to `step`.
    """

    peers: dict[int, bytes]
    weight: float
    reach: float
    step: float
    bits: int


@dataclass(frozen=True)
class Unmasking:
    """Asks for a share of one secret of each peer. `sealed` has what each sent to this client."""

    survivors: list[int]
    sealed: dict[int, bytes]


@dataclass(frozen=True)
class Keying:
    """One client's part in secure aggregation. With none of these, it opens its channel."""

    offering: Offering | None = None
    masking: Masking | None = None
    unmasking: Unmasking | None = None

    @property
    def nbytes(self) -> int:
        offering, masking, unmasking = self.offering, self.masking, self.unmasking
        return (
            (_nbytes(offering.holders) + _NUMBER_BYTES * bool(offering.others) if offering else 0)
            + (_nbytes(masking.peers) + 32 if masking else 0)
            + (_nbytes(unmasking.sealed) + len(unmasking.survivors) if unmasking else 0)
        )


@dataclass(frozen=True)
class Keyings(Message):
    by_client: dict[int, Keying] = field(default_factory=dict)

    def only(self, clients: Mapping[int, object]) -> "Keyings":
        return Keyings({each: self.by_client[each] for each in clients if each in self.by_client})


@dataclass(frozen=True)
class Keyed:
    """Its answer: a channel's key or an offer's, shares sealed for holders, and opened ones."""

    key: bytes = b""
    sealed: dict[int, bytes] = field(default_factory=dict)
    opened: dict[int, bytes] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return len(self.key) + _nbytes(self.sealed) + _nbytes(self.opened)


def _nbytes(by_client: dict[int, bytes]) -> int:
    return sum(_NUMBER_BYTES + len(each) for each in by_client.values())
