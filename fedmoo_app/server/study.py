"""The bytes of the study that follows training, and which of its parts the budget pays for.

The outside test was asked for, so its bytes are always held back. The table of the data, exact
calibration and the columns' importance come unasked. Their bytes are held back only if they are a
small share of `budget-mb`, and otherwise they get what training happens to leave.
"""

import math
import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pydantic import TypeAdapter

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.seeds import generator
from fedmoo_app.data.sites.description import Describer, Description
from fedmoo_app.data.tables.features import table_columns
from fedmoo_app.protocol.exchange import NO_REPLY, Reply, Request, Work, scores_nbytes
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.server.downloads import Download
from fedmoo_app.server.ledger import Ledger, Outlay, too_small
from fedmoo_app.server.meter import Charge, Part
from fedmoo_app.server.overheads import Overheads
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.metrics.calibration import CALIBRATION_BYTES
from fedmoo_app.tasks.metrics.importance import MOST_ASKED, MOST_BLOCKS, importance_bytes

_RESERVED_SHARE = 0.02
# A test client's coarse lists are priced for this many rows, so that its size steers no training.
_MANY_ROWS = 10**6
_SCORED = Work.VALIDATE | Work.TEST | Work.CALIBRATE
_DESCRIPTION = TypeAdapter(Description)


class Study:
    def __init__(
        self,
        overheads: Overheads,
        ledger: Ledger,
        enrolment: Enrolment,
        scorers: Clients,
        terms: Terms,
    ) -> None:
        self._overheads, self._ledger, self._enrolment = overheads, ledger, enrolment
        self._scorers, self._roster, self._model = scorers, enrolment.roster, overheads.model
        self._schema, self._is_private = overheads.federation.schema, bool(terms.privacy)
        self.outside: Clients = np.arange(len(self._roster), len(self._roster.addresses))
        self.columns = len(table_columns(self._schema))
        # Columns without names are not worth an exchange, unless the table is asked for alone.
        self.has_table = bool(self.columns and self._schema.feature_names)
        # Whether the final evaluation went without the importance, for want of bytes.
        self.lacked_bytes = False

    # Who is asked

    @cached_property
    def described(self) -> Clients:
        """Those that may tell of their data, whether they are enrolled or not."""
        eligible = self._telling(np.flatnonzero(self._enrolment.admission.eligible))
        return eligible if self._is_private else np.concatenate([eligible, self.outside])

    @property
    def has_sample_losses(self) -> bool:
        """A task of the user's own gives each sample the loss of its batch."""
        return type(self._model.task).sample_losses is not Task.sample_losses

    @cached_property
    def explainers(self) -> Clients:
        """The scorers that measure the columns' importance."""
        fits = self.has_sample_losses or self.columns <= MOST_BLOCKS
        if not (self.columns and fits) or self._model.layout.local:
            return self._scorers[:0]
        order = generator(self._enrolment.seed, "importance").permutation(self._scorers)
        return np.sort(self._telling(order)[:MOST_ASKED])

    def _telling(self, clients: Clients) -> Clients:
        return clients[~(np.isin(clients, list(self._roster.withholding)) | self._is_private)]

    # The optional parts

    @cached_property
    def description_bytes(self) -> int:
        """For each client, with its exchange."""
        overheads = self._overheads
        return overheads.exchange + Describer(self._schema).most_bytes if overheads.is_on else 0

    @cached_property
    def _parts(self) -> list[tuple[Work, Clients, int]]:
        """In the order in which they are paid for: who does each, and its bytes for each one."""
        is_on, is_ranked = self._overheads.is_on, self._model.task.is_ranked
        return [
            (
                Work.DESCRIBE,
                self.described[: None if self.has_table else 0],
                self.description_bytes,
            ),
            (Work.IMPORTANCE, self.explainers, is_on * importance_bytes(self.columns)),
            (Work.CALIBRATE, self._scorers[: None if is_ranked else 0], is_on * CALIBRATION_BYTES),
        ]

    @cached_property
    def reserved_bytes(self) -> int:
        """Only a run on a table holds any back."""
        total, most = 0, _RESERVED_SHARE * self._ledger.limits.budget_mb * MEGABYTE
        for _, clients, each in self._parts if self.columns else ():
            total += len(clients) * each * (total + len(clients) * each <= most)
        return total

    @property
    def left(self) -> float:
        """Of `budget-mb`."""
        return self._ledger.left_of(self._ledger.limits.budget_mb * MEGABYTE)

    @property
    def spare(self) -> float:
        """Of the user's own limits, after the outside test and the baselines. A plan's pace is
        no such limit.
        """
        ledger, overheads = self._ledger, self._overheads
        baselines = overheads.baselines() * self._enrolment.n_ac
        return min(self.left - ledger.held_back, ledger.left_of(overheads.limit)) - baselines

    def affords(self, clients: Clients, each: int, due: float = 0) -> bool:
        """Whether so many bytes for each client fit, beside those that are `due`."""
        ledger, nbytes = self._ledger, len(clients) * each
        if not nbytes:
            return True
        if ledger.limits_costs:
            # As if the dearest and the slowest client moved all of them.
            costs, every = ledger.costs, np.arange(len(self._roster))
            most = nbytes + due + self._overheads.baselines() * self._enrolment.n_ac
            seconds = float(costs.transfer_seconds(every, math.ceil(most)).max())
            waiting = (1 + self._overheads.has_baselines) * self._overheads.seconds
            rest = ledger.left_after(
                Outlay(0, most * costs.price.max() / MEGABYTE, seconds + waiting)
            )
            if min(rest.spend, rest.seconds) < 0:
                return False
        return nbytes + due <= self.spare

    def require_table(self) -> None:
        """For a run without rounds, which has nothing else to give."""
        limits = self._ledger.limits
        if (lacking := len(self.described) * self.description_bytes - self.spare) > 0:
            key = "budget-mb" if limits.megabytes == limits.budget_mb else "pace-mb"
            needed = limits.megabytes * MEGABYTE + (1 + self._overheads.surcharge) * lacking
            raise too_small(
                key, limits.megabytes, needed, "the greetings and the table of the data"
            )

    def final_work(self, scorers: Clients, due: float) -> tuple[dict[int, Work], float]:
        """What each scorer adds to the final evaluation, which takes the bytes that are `due`,
        and the bytes that then remain for repeated messages.
        """
        work = dict.fromkeys(scorers.tolist(), Work(0))
        for part, clients, each in self._parts:
            clients = clients if part is Work.DESCRIBE else np.intersect1d(clients, scorers)
            if not self.affords(clients, each, due):
                self.lacked_bytes |= part is Work.IMPORTANCE
                continue
            due += len(clients) * each
            if part is not Work.DESCRIBE:
                work |= {client: work[client] | part for client in clients.tolist()}
                self._exempt(len(clients) * each)
        return work, self.spare - due

    def _exempt(self, nbytes: int) -> None:
        """From a plan's pace, so that the baselines keep what it left for them."""
        if self._overheads.limit != self._ledger.limits.pace_mb * MEGABYTE:
            self._ledger.unpaced_bytes += nbytes

    # The outside test

    def outside_work(self, is_fine: bool) -> Work:
        if self._overheads.needs_exact_ranks:
            return _SCORED | Work.EXACT_RANKS
        return _SCORED if is_fine else _SCORED | Work.COARSE_RANKS

    def outside_bytes(self, download: Download | None, is_fine: bool = False) -> int:
        """The most for all test clients, with that model if one is given."""
        overheads, count = self._overheads, len(self.outside)
        if not count:
            return 0
        each = overheads.exchange + self._model.frozen_download_bytes + self._opening_bytes
        if overheads.is_on:
            rows = overheads.federation.outside.rows
            rows = rows if is_fine or overheads.needs_exact_ranks else [_MANY_ROWS]
            held_out = np.array([rows, rows]).T
            each += overheads.scores_of(self.outside_work(is_fine), held_out)
            each += 2 * CALIBRATION_BYTES
        return count * each + (int(download.nbytes(self.outside).sum()) if download else 0)

    @cached_property
    def _opening_bytes(self) -> int:
        """Where a simulation counts as sites would. A real site has been charged its own."""
        charges = self._overheads.usual_opening()
        return sum(each.down + each.up for each in charges) // len(self._roster)

    # The count

    def charge(self, request: Request, replies: Sequence[Reply], download: Download | None) -> None:
        ledger, overheads, before = self._ledger, self._overheads, self._ledger.total_bytes
        half, frozen = (
            overheads.exchange // 2,
            0 if request.frozen is None else request.frozen.nbytes,
        )
        own = []
        for reply in replies:
            client = reply.client
            sizes: dict[Part, tuple[int, int]] = {}
            if download:
                sizes["models"] = int(download.nbytes(np.array([client]))[0]) + frozen, 0
                sizes["greetings"] = self._opening_bytes, 0
            if overheads.is_on:
                sizes["envelopes"] = half, overheads.exchange - half
                sizes["scores"] = 0, self._reply_bytes(reply, request.work[client])
            for part, (down, up) in sizes.items():
                if client in self.outside:
                    ledger.charge_outside(part, down, up)
                else:
                    own.append(Charge(part, self._roster.names[client], down, up))
        ledger.charge_sites(own, self._roster.names)
        self._exempt(ledger.total_bytes - before)

    def _reply_bytes(self, reply: Reply, work: Work) -> int:
        """A reply that may still arrive is charged at its bound."""
        if reply.failure.startswith(NO_REPLY):
            bound = self.outside_bytes(None, Work.COARSE_RANKS not in work) // max(
                1, len(self.outside)
            )
            return (
                self.description_bytes if Work.DESCRIBE in work else bound
            ) - self._overheads.exchange
        if reply.description:
            return len(zlib.compress(_DESCRIPTION.dump_json(reply.description)))
        return scores_nbytes(reply)
