"""What exchanges with sites cost beside models and updates: its forecast, and its count.

Both follow from the requests and the replies, and not from the lengths of the messages, which vary
by a few bytes with their ids and times. A run that a budget paces therefore repeats exactly.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedmoo_app.base.limits import GROUPS
from fedmoo_app.base.traffic import EXCHANGE_SECONDS, LONG_POLL, Connection, Link
from fedmoo_app.data.clients.federation import Federation
from fedmoo_app.protocol.exchange import (
    STATISTICS_BY_SPLIT,
    Penalties,
    Reply,
    Request,
    Work,
    fineness_for,
    scores_nbytes,
)
from fedmoo_app.protocol.statistics import ScoreQuery
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.meter import Charge, Part
from fedmoo_app.server.model import ServerModel
from fedmoo_app.tasks.metrics.ranking import metric_for, most_entries

# The deflated JSON of a request and its reply, without scores and keys.
HEADERS = 260
# In base64 and JSON, keys and shares grow by at most this share.
KEY_MARGIN = 0.2
# TLS adds the first share to every byte. A larger message takes further requests, in chunks.
_SURCHARGES, _LARGE_BYTES = (0.002, 0.02), 2**19
# For what the server cannot see, such as TLS handshakes. A proxy has counted up to half as much.
_MARGIN = 0.02
# Before any site has answered: a minimal app, and a greeting with its answer and the briefing.
_USUAL_APP, _USUAL_GREETING = 8000, 1300
# Deflated: a tally's names and loss, a count, a float, an entry of the ranks, and a group's sums.
_TALLY, _COUNT, _FLOAT, _ENTRY, _GROUP = 110, 3, 11, 4.5, 24
_NOISED_SCORES = 300
# The lists behind the AUC are thinned if they would take more than the first share of a budget,
# and dropped if they would still take more than the second and the run can do without them.
_FINE_SHARE, _COARSE_SHARE = 0.03, 0.06


@dataclass(frozen=True)
class Overheads:
    """Of a run under `ledger=wire`. Under `ledger=payload` it is off, and all its sizes are 0."""

    model: ServerModel
    federation: Federation
    is_on: bool
    # The user's limit on bytes; 0 is none.
    limit: float
    needs_exact_ranks: bool
    is_private: bool
    has_baselines: bool
    # Of real sites that have been greeted.
    link: Link | None = None

    @property
    def connection(self) -> Connection:
        return self.link.connection if self.link else LONG_POLL

    @property
    def exchange(self) -> int:
        """The bytes of an exchange that carries no model, update, key or score."""
        return self.is_on * (HEADERS + self.connection.envelope)

    @property
    def seconds(self) -> float:
        return self.is_on * EXCHANGE_SECONDS

    @property
    def surcharge(self) -> float:
        is_large = self.model.initial_weights.nbytes > _LARGE_BYTES
        return self.is_on * (_SURCHARGES[is_large] + _MARGIN)

    @property
    def opening(self) -> int:
        """The bytes of the app and the greetings, for all sites together."""
        usual = sum(charge.down + charge.up for charge in self.usual_opening())
        return self.link.opening if self.link else usual

    def usual_opening(self) -> list[Charge]:
        """Those of sites that are simulated, or not yet greeted."""
        if self.link or not self.is_on:
            return []
        schema = self.federation.schema.model_dump_json()
        greeting, half = _USUAL_GREETING + len(schema) // 2, LONG_POLL.envelope // 2
        sizes: dict[Part, tuple[int, int]] = {
            "app": (_USUAL_APP, 0),
            "greetings": (greeting, len(schema) // 2),
            "envelopes": (half, half),
        }
        names = self.federation.roster.names
        return [Charge(part, name, *size) for name in names for part, size in sizes.items()]

    @cached_property
    def ranking(self) -> tuple[Work, Work]:
        """How finely clients list their outputs for the AUC: before the end, and at the end."""
        if self.needs_exact_ranks:
            return Work.EXACT_RANKS, Work.EXACT_RANKS
        if not (self.is_on and self.limit and self.model.task.is_ranked):
            return Work(0), Work(0)

        def share(fineness: Work) -> float:
            ranks = sum(self._ranks(samples, fineness) for samples in self._held_out.T)
            return float(np.sum(ranks)) / self.limit

        counts = self.federation.roster.label_counts.sum(axis=0)
        is_needed = self._columns == 1 or (len(counts) > 1 and metric_for(counts) == "auc")
        final = Work(0)
        if share(final) > _FINE_SHARE:
            is_paid = is_needed or share(Work.COARSE_RANKS) <= _COARSE_SHARE
            final = Work.COARSE_RANKS if is_paid else Work.NO_RANKS
        return Work.COARSE_RANKS if is_needed else Work.NO_RANKS, final

    @property
    def scoring(self) -> tuple[Work, Work]:
        """What scorers are asked before the end, and at the end, unless a stage changes that."""
        work, (earlier, final) = Work.OBJECTIVE | Work.VALIDATE, self.ranking
        if not (self.model.has_data or self.model.layout.local):
            work |= Work.TEST
        return work | earlier, work | Work.TEST | final

    def frugal(self) -> "Overheads":
        """With the `ranking` of the smallest budget, if there is a budget."""
        return replace(self, limit=min(self.limit, 1))

    def scores(self, work: Work, clients: np.ndarray | None = None, groups: int = GROUPS) -> int:
        """The most bytes of scores and constraints for this work, as a mean over the clients."""
        if not self.is_on or (clients is not None and not len(clients)):
            return 0
        return self.scores_of(work, self._held_out[... if clients is None else clients], groups)

    def scores_of(self, work: Work, held_out: np.ndarray, groups: int = GROUPS) -> int:
        """Likewise, for clients with these numbers of validation and test samples."""
        total = np.zeros(len(held_out))
        for flag, samples in zip((Work.VALIDATE, Work.TEST), held_out.T, strict=True):
            count = (flag in work) + (Work.PERSONALISE in work)
            total += count * (self._sums(samples) + self._ranks(samples, work))
        criteria = self.model.local.group_criteria.values()
        each = sum(_TALLY + _GROUP * (groups if one.column else 1) for one in criteria)
        # The multipliers travel with every request.
        splits = 1 + sum(bool(flags & work) for flags in STATISTICS_BY_SPLIT.values())
        return int(np.ceil(total.mean())) + splits * each

    def final_scores(self, work: Work, clients: np.ndarray | None = None) -> int:
        return self.scores(work, clients) + self.is_on * self.is_private * _NOISED_SCORES

    def baselines(self, clients: np.ndarray | None = None) -> int:
        """The mean bytes of the exchange in which a client trains alone, if there is one."""
        work = Work.VALIDATE | Work.TEST | self.ranking[1]
        return self.exchange + self.scores(work, clients) if self.has_baselines else 0

    @property
    def _columns(self) -> int:
        schema = self.federation.schema
        classes = len(schema.class_names)
        return 1 if classes == 2 else classes or schema.target_size

    @cached_property
    def _held_out(self) -> np.ndarray:
        """By client: its validation and test samples. A site may keep their numbers to itself."""
        federation = self.federation
        if federation.data:
            shards = [federation.data.clients[n].shard for n in range(len(federation.roster))]
            return np.array([(len(shard.validation), len(shard.test)) for shard in shards])
        return np.array([card.held_out or (card.size, card.size) for card in federation.cards])

    def _sums(self, samples: np.ndarray) -> np.ndarray:
        task, classes = self.model.task, len(self.federation.schema.class_names)
        sums = _FLOAT * task.sum_count or 3 * _COUNT * classes
        mistakes = task.is_ranked * np.minimum(samples, classes * (classes - 1))
        return np.asarray(_TALLY + sums + (1 + _COUNT) * mistakes)

    def _ranks(self, samples: np.ndarray, work: Work) -> np.ndarray:
        columns = self._columns * self.model.task.is_ranked
        return _ENTRY * columns * most_entries(samples, fineness_for(work))


@dataclass
class OverheadCount:
    """The overheads of one round's exchanges, by part and client."""

    overheads: Overheads
    _down: Counter[tuple[Part, int]] = field(default_factory=Counter)
    _up: Counter[tuple[Part, int]] = field(default_factory=Counter)
    _exchanges: Counter[int] = field(default_factory=Counter)

    def note(self, request: Request, reply: Reply) -> None:
        if not self.overheads.is_on:
            return
        client, half = reply.client, self.overheads.exchange // 2
        self._exchanges[client] += 1
        self.add("envelopes", client, half, self.overheads.exchange - half)
        asked = [each for kind in (Penalties, ScoreQuery) if (each := request.get(kind))]
        self.add("scores", client, sum(each.text_bytes for each in asked), scores_nbytes(reply))

    def add(self, part: Part, client: int, down: int, up: int) -> None:
        if self.overheads.is_on:
            self._down[part, client] += down
            self._up[part, client] += up

    def settle(self, ledger: Ledger) -> None:
        for part in sorted({part for part, _ in self._down}):
            keys = sorted(key for key in self._down if key[0] == part)
            down, up = (np.array([way[key] for key in keys]) for way in (self._down, self._up))
            ledger.charge(np.array([client for _, client in keys]), down, up, part=part)
        ledger.modelled_seconds += self.overheads.seconds * max(self._exchanges.values(), default=0)
