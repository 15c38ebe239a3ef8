"""What a client is told to train a model of its own."""

import hashlib
from dataclasses import dataclass

from fedmoo_app.protocol.arrays import Vector

# A client's failure, upon which the server sends the weights.
LACKS_START = "it builds other initial weights than the run's"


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


def digest_of(weights: Vector) -> str:
    return hashlib.sha256(weights.data).hexdigest()
