"""The one model of a run's traffic, for the budget's forecasts and for every plan.

    bytes = n_ac * enrolment + downloads * download + uploads * (upload + extra)
            + scorers * (1 + validations) * final

On the wire, a run also pays

    opening + exchanges * exchange + scorers * (evaluations * scores + closing)

Any size or count may be a NumPy array, so that a search can price many designs at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# A number, or an array of numbers with one entry for each design.
Amount = Any
# Of learning rates, in a pilot.
MOST_TRIALS = 6
# What an exchange takes beside its transfers and training. A SuperNode starts a process for it.
EXCHANGE_SECONDS = 4.0


class Connection(NamedTuple):
    """What a site's connection costs, as a counting proxy measures it over TLS."""

    # What Flower, HTTP and TLS add to a message and its reply.
    envelope: int
    # The requests for the run and for its app, without the bundle.
    app_requests: int
    # An empty poll or a heartbeat. A waiting site sends the first, and a working site the second.
    poll_bytes: int
    poll_seconds: float
    heartbeat_seconds: float

    def idle_bytes(self, seconds: Sequence[float], sites: int, cohort: int) -> int:
        """An estimate for rounds of these lengths, if the sites take part in rotation."""
        resting = max(0, sites - cohort)
        rounds_at_rest = max(1, resting / cohort)
        polls = sum(each * rounds_at_rest // self.poll_seconds for each in seconds)
        heartbeats = sum(each // self.heartbeat_seconds for each in seconds)
        return round(self.poll_bytes * (resting / rounds_at_rest * polls + cohort * heartbeats))


# fedmoo's SuperNode with fedmoo's SuperLink, the same with Flower's, and Flower's SuperNode.
LONG_POLL = Connection(1450, 2900, 750, 20, 50)
SHORT_POLL = Connection(9300, 2000, 750, 3, 50)
STOCK = Connection(15_300, 2400, 1000, 3, 20)


@dataclass
class Link:
    """What the server knows of its real sites' connections."""

    # The most expensive of them, which the ledger charges for all.
    connection: Connection = LONG_POLL
    # The bytes of the app and the greetings, for all sites together.
    opening: int = 0


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The bytes of each kind of transfer, for one client."""

    # The model, sent to a client that trains, evaluates or receives a broadcast.
    download: Amount = 0
    upload: Amount = 0
    # What a client that trains adds in both directions, such as a correction's mean or mask keys.
    extra: Amount = 0
    # The saved model, sent to each scorer for the final evaluation. On the wire, it includes that
    # exchange and the scores of a validation.
    final: Amount = 0
    # Sent once to each enrolled client: frozen tensors, reference samples and initial weights.
    enrolment: Amount = 0

    # Only the wire has the rest. An exchange in a round has envelopes and headers, and takes time.
    exchange: Amount = 0
    exchange_seconds: float = 0.0
    # What a scorer sends in an evaluation before the final one.
    scores: Amount = 0
    # What each scorer adds at the end: the final evaluation's further scores, and its baseline's.
    closing: Amount = 0
    # For all sites together, enrolled or not: the app and the greetings.
    opening: Amount = 0


@dataclass(frozen=True, kw_only=True)
class Participation:
    """The part of a run's design that decides how many transfers it makes."""

    n_ac: Amount
    n_sc: Amount
    rounds: Amount
    # Whether all n_ac clients download every model, or only those that need it.
    broadcasts: bool = False
    # The most clients that evaluate a model, and the evaluations before the final one.
    scorers: Amount = 0
    evaluations: Amount = 0
    # The times that they are sent a model which might be saved, in an exchange of its own.
    validations: Amount = 0
    # The clients of a round that download the model for the selector, and do not train.
    probed: Amount = 0
    # The clients of a round that are contacted again after the selector's query.
    revisited: Amount = 0

    @property
    def receivers(self) -> Amount:
        """The clients that download the model in a round without an evaluation."""
        return self.n_ac if self.broadcasts else self.n_sc + self.probed

    @property
    def idle_scorers(self) -> Amount:
        """The most clients that download a model only to evaluate it."""
        return np.minimum(self.scorers, self.n_ac - self.receivers)

    @property
    def downloads(self) -> Amount:
        return self.rounds * self.receivers + self.evaluations * self.idle_scorers

    @property
    def uploads(self) -> Amount:
        return self.rounds * self.n_sc

    @property
    def exchanges(self) -> Amount:
        return self.downloads + self.rounds * self.revisited


class Parts(NamedTuple):
    """A run's bytes: those outside its rounds, and those within them."""

    once: Amount
    downloads: Amount
    # These include the extra bytes of the clients that train.
    uploads: Amount
    # The envelopes and scores of the rounds.
    overheads: Amount


def bytes_by_part(traffic: Traffic, run: Participation) -> Parts:
    scorers = np.minimum(run.scorers, run.n_ac)
    finals, on_the_wire = scorers * (1 + run.validations), scorers * traffic.closing
    return Parts(
        run.n_ac * traffic.enrolment + finals * traffic.final + (traffic.opening + on_the_wire),
        run.downloads * traffic.download,
        run.uploads * (traffic.upload + traffic.extra),
        run.exchanges * traffic.exchange + run.evaluations * scorers * traffic.scores,
    )


def total_bytes(traffic: Traffic, run: Participation) -> Amount:
    """What the ledger charges for the run.

    It is an upper bound where only some clients evaluate and the model is not broadcast, because
    a scorer that happens to train in the same round downloads the model once.
    """
    once, downloads, uploads, overheads = bytes_by_part(traffic, run)
    return once + (downloads + uploads) + overheads


def evaluations_in(rounds: Amount, eval_every: Amount) -> Amount:
    """The evaluations before the final one. An `eval_every` of 0 means that there are none."""
    return (eval_every > 0) * ((rounds - 1) // np.maximum(eval_every, 1))


def validations_in(evaluations: Amount, keeps_best: Amount, is_warm: bool, races: Amount) -> Amount:
    """The most. `keep-best` validates at each evaluation, at the end, and before a warm start's
    first round. A pilot validates each of its trials.
    """
    return keeps_best * (evaluations + 1 + is_warm) + races * MOST_TRIALS
