"""Whether the budget pays for the next round, and what that round may use.

The limits are on bytes, money and modelled time. `pacing.py` spreads the bytes over the rounds.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.traffic import Participation, Traffic, total_bytes
from fedmoo_app.codecs.lattice import least_cap
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.downloads import Downlink, Download, FrozenDownloads
from fedmoo_app.server.ledger import Ledger, Outlay, Room
from fedmoo_app.server.overheads import KEY_MARGIN, Overheads
from fedmoo_app.server.pacing import Lengths, Pace
from fedmoo_app.server.schedule import Schedule
from fedmoo_app.server.stage import Duties
from fedmoo_app.strategies.selectors.base import Demand, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment
from fedmoo_app.strategies.update_path import UpdatePath

# If the budget cannot cover a paced round's worst case, its targets shrink by this factor.
_BACKOFF = 0.8
# This share of a round stays in reserve, so that the last round seldom has to shrink.
_RESERVED_ROUNDS = 0.3
# Uploads seldom grow faster than this between rounds, so the cap seldom makes one coarser.
_HEADROOM = 1.25


class Progress(NamedTuple):
    """Where the run stands. `trained` does not count skipped rounds."""

    weights: Vector
    to_save: Vector
    rounds: int
    trained: int
    # The bytes that each client adds by training, beside its download and its upload.
    beside: int = 0
    # The most validations that are still to come.
    validations: int = 0
    # The most exchanges of keys that each client adds by training.
    key_exchanges: int = 0


class RoundLimits(NamedTuple):
    """What one round may use. `spare_bytes` remain after all that the run is forecast to need."""

    upload_cap: int
    spare_bytes: float
    # The most downloads and uploads. Without a budget there is no such limit.
    demand: Demand | None = None
    upload_coarseness: float = 0.0
    # The clients that the round can afford, if money or time is limited.
    clients: Clients | None = None
    # The most bytes of its exchanges, as far as they are forecast.
    nbytes: int = 0
    # The clients that may be contacted a second time before `spare_bytes` pay for that.
    revisits: int = 0


class ChargedRound(Protocol):
    @property
    def sound_uploads(self) -> list[int]:
        """The length of each upload that the server accepted."""

    @property
    def upload_bytes(self) -> int:
        """The bytes of all uploads, accepted or not."""


class UploadSizes:
    """Forecasts the length of the next uploads. A codec that obeys no cap may take its maximum."""

    def __init__(self, path: UpdatePath) -> None:
        self._path = path
        self.expected = path.usual_nbytes if path.codec.coarsens else path.nbytes

    def follow_path(self) -> None:
        """The length of sums changes from round to round."""
        if not self._path.codec.coarsens:
            self.expected = self._path.nbytes

    def limits(self, demand: Demand, surplus: float) -> RoundLimits:
        """Up to half of the budget's surplus raises the cap above the expected length."""
        room = self._path.nbytes - self.expected
        more = int(min(room, surplus / 2 / max(1, demand.uploads)))
        return RoundLimits(self.expected + more, surplus - more * demand.uploads, demand)

    def note(self, lengths: Iterable[int]) -> None:
        if self._path.codec.coarsens and (longest := max(lengths, default=0)):
            self.expect(_HEADROOM * (longest - 4 * self._path.upload_buffers))

    def expect(self, nbytes: float) -> None:
        """`nbytes` does not include the buffers."""
        expected = 4 * self._path.upload_buffers + math.ceil(nbytes)
        self.expected = min(max(expected, self._path.least_cap), self._path.nbytes)

    def state(self) -> State:
        return {"expected": self.expected}

    def restore(self, state: State) -> None:
        self.expected = state.get("expected", self.expected)


class _PacedRound(NamedTuple):
    """The open round's targets, and the bytes that its downloads and uploads are added to."""

    targets: Lengths
    downloads: int
    bytes_before: int


class Budget:
    def __init__(
        self,
        ledger: Ledger,
        selector: Selector,
        schedule: Schedule,
        scorers: Clients,
        downlink: Downlink,
        frozen: FrozenDownloads,
        pace: Pace | None,
        overheads: Overheads,
        duties: Duties,
        hides_cohort: bool,
    ) -> None:
        self._overheads, self._hides_cohort = overheads, hides_cohort
        self._training_sums = overheads.scores(duties.train)
        self._scores = overheads.scores(duties.score, scorers)
        self._final_scores = overheads.final_scores(duties.final, scorers)
        self._ledger, self._selector, self._schedule = ledger, selector, schedule
        self._scorers, self._downlink, self._frozen = scorers, downlink, frozen
        self._path = selector.enrolment.update_path
        self.uploads, self.pace = UploadSizes(self._path), pace
        self._costs = _CostLimits(ledger, selector.enrolment, selector.pool, scorers)
        self._paced_round: _PacedRound | None = None

    @property
    def stateful(self) -> dict[str, UploadSizes | Pace]:
        """The parts that have state, by their names in a checkpoint."""
        return {"uploads": self.uploads, **({"pace": self.pace} if self.pace else {})}

    @property
    def broadcasts(self) -> bool:
        """On the wire, a site without work is sent a model only if later deltas build on it."""
        is_sent = not self._overheads.is_on or self._path.sends_differences or self._hides_cohort
        return self._schedule.broadcasts and is_sent

    def open(self, progress: Progress) -> tuple[Download, RoundLimits] | None:
        """Return None if the budget cannot pay for one more round and the final evaluation."""
        self.uploads.follow_path()
        if not self.pace:
            return self._afforded(progress)
        targets = self.pace.bounded(self._targets(self.pace, progress))
        while not (opened := self._paced(self.pace, targets, progress)):
            fewer = self.pace.bounded(Lengths(*(_BACKOFF * each for each in targets)))
            if fewer == targets:
                return None
            targets = fewer
        return opened

    def note(self, traffic: ChargedRound, is_trained: bool) -> None:
        """Learn from a round that the ledger has charged. Its model was trained, or the initial."""
        upload_lengths = traffic.sound_uploads
        self.uploads.note(upload_lengths)
        if self.pace and (paced := self._paced_round):
            buffers = 4 * self._path.buffers
            down = self._bytes_charged_or_owed() - paced.bytes_before - traffic.upload_bytes
            up = sum(upload_lengths) / max(1, len(upload_lengths))
            # The initial model's delta is empty at any step, so it says nothing of the step.
            download = is_trained * (down / max(1, paced.downloads) - buffers)
            self.pace.note(paced.targets, Lengths(download, up - buffers))

    def final_room(self, scorers: Clients) -> Room:
        """For the model of the final evaluation."""
        return self._ledger.room(scorers, self._closing())

    def room_to_validate(self, progress: Progress, scorers: Clients) -> tuple[Room, float] | None:
        """A validation may take as much as the final evaluation, and must leave that much.

        Return the room for its model, and the further bytes that repeated messages may take.
        """
        forecast = self._downlink.final_reserve(progress.to_save, progress.trained, scorers, True)
        final = self._final_bytes(progress, True, 0) - self._downlink.starts_owed(scorers)
        total, each = self._ledger.room(self._scorers, self._closing(validations=1))
        if total - self._frozen.bytes_in_advance() < forecast + final:
            return None
        each -= final / len(self._scorers)
        spare = min(total - self._frozen.bytes_in_advance() - final, each * len(scorers)) - forecast
        return (Room(forecast, each), spare * self._overheads.is_on) if spare >= 0 else None

    def check_end(self, progress: Progress) -> None:
        """Refuse to resume on sites that the budget cannot greet and send the saved model."""
        closing, final = self._closing(), self._final_bytes(progress, True, 0)
        needed = closing._replace(nbytes=closing.nbytes + final)
        self._ledger.require(needed, "the traffic so far, the greetings and the final evaluation")

    def check_first_round(self, progress: Progress, is_greeted: bool = False) -> None:
        """Once `is_greeted`, the ledger has the greetings of real sites."""
        self.uploads.follow_path()
        if self.pace:
            self._steer(self.pace, self.pace.bounded(Lengths(0, 0)), progress)
        if self._ledger.is_limited:
            download = self._downlink.download(progress.weights, 1)
            # A warm start is validated before the first round.
            longest = self._longest(download, progress, validations=2)
            needed = self._costs.least(self._demand(0), longest, self._beside(progress, 2))
            nbytes = self._bytes_to_finish(download, progress, True, validations=2)
            overheads, purpose = self._overheads, "one round and the final evaluation"
            opening = overheads.opening if overheads.link and not is_greeted else 0
            spend = opening * float(self._ledger.costs.price.mean()) / MEGABYTE
            needed = Outlay(nbytes + opening, needed.spend + spend, needed.seconds)
            self._ledger.require(needed, "the app, the greetings, " * overheads.is_on + purpose)

    def _participation(self, done: int, rounds: int, evaluations: int) -> Participation:
        """The `rounds` that follow `done`, if each asks what the selector asks for the first."""
        downloads, uploads = self._selector.demand(done + 1)
        again = min(downloads, uploads + len(self._scorers) * bool(evaluations))
        return Participation(
            n_ac=self._selector.enrolment.n_ac,
            n_sc=uploads,
            probed=downloads - uploads,
            rounds=float(rounds),
            revisited=again * (downloads > uploads),
            broadcasts=self.broadcasts,
            scorers=len(self._scorers),
            evaluations=float(evaluations),
        )

    def _next_round(self, done: int) -> Participation:
        return self._participation(done, 1, int(self._schedule.is_scored(done)))

    def _demand(self, done: int) -> Demand:
        return _transfers(self._next_round(done))

    def _outside_the_rounds(self, progress: Progress, final_bytes: int) -> Traffic:
        """The traffic that no step changes. Clients' sizes may differ, so these are means."""
        overheads, keys = self._overheads, progress.key_exchanges
        margin = math.ceil(KEY_MARGIN * progress.beside) if overheads.is_on and keys else 0
        return Traffic(
            extra=progress.beside + margin + keys * overheads.exchange + self._training_sums,
            final=final_bytes / max(1, len(self._scorers)),
            enrolment=self._frozen.bytes_in_advance() // len(self._selector.pool),
            exchange=overheads.exchange,
            scores=self._scores,
        )

    def _closing(self, validations: int = 0) -> Outlay:
        """The overheads of the final evaluation, the baselines and so many validations."""
        overheads, costs = self._overheads, self._ledger.costs
        each = (1 + validations) * overheads.exchange + validations * self._scores
        pool = self._selector.pool
        stages = (self._scorers, each + self._final_scores), (pool, overheads.baselines(pool))
        exchanges = 1 + validations + overheads.has_baselines
        return Outlay(
            sum(len(who) * nbytes for who, nbytes in stages),
            sum(float(costs.price[who].sum()) * nbytes for who, nbytes in stages) / MEGABYTE,
            sum(float(costs.transfer_seconds(*stage).max(initial=0)) for stage in stages)
            + exchanges * overheads.seconds,
        )

    def _beside(self, progress: Progress, validations: int = 1) -> Outlay:
        """`_closing`, and the time that the next round's exchanges take whatever they carry."""
        closing = self._closing(min(validations, progress.validations))
        revisits = bool(self._next_round(progress.rounds).revisited)
        waiting = (1 + progress.key_exchanges + revisits) * self._overheads.seconds
        return closing._replace(seconds=closing.seconds + waiting)

    def _bytes_to_finish(
        self, download: Download, progress: Progress, is_tight: bool, validations: int = 1
    ) -> int:
        """The bytes within which one more round and the final evaluation can be kept."""
        final = self._final_bytes(progress, is_tight, validations)
        closing = self._closing(min(validations, progress.validations))
        return self._round_bytes(download, progress, is_tight, final) + int(closing.nbytes)

    def _round_bytes(
        self, download: Download, progress: Progress, is_tight: bool, final_bytes: int = 0
    ) -> int:
        run = self._next_round(progress.rounds)
        if self._hides_cohort and self._overheads.is_on:
            # The ledger charges the scorers as if none of them were in the secret cohort.
            run = replace(run, n_ac=run.n_ac + run.scorers * (not run.broadcasts))
        downloads = _transfers(run).downloads
        traffic = replace(
            self._outside_the_rounds(progress, final_bytes),
            download=download.most_bytes(self._selector.pool, downloads, is_tight)
            / max(1, downloads),
            upload=self.uploads.expected,
        )
        return round(float(total_bytes(traffic, run)))

    def _final_bytes(self, progress: Progress, is_tight: bool, validations: int = 1) -> int:
        """For the final evaluation, and for at most so many of the validations to come."""
        to_save, trained = progress.to_save, progress.trained
        final = self._downlink.final_reserve(to_save, trained, self._scorers, is_tight)
        if not (count := min(validations, progress.validations)):
            return final
        return final + count * (final - self._downlink.starts_owed(self._scorers))

    def _longest(self, download: Download, progress: Progress, validations: int = 1) -> Traffic:
        """The most bytes that any one client moves."""
        owed = self._downlink.starts_owed(self._scorers)
        final = self._final_bytes(progress, False, validations)
        mean, run = (
            self._outside_the_rounds(progress, final - owed),
            self._next_round(progress.rounds),
        )
        overhead = (1 + bool(run.revisited)) * mean.exchange + run.evaluations * mean.scores
        return replace(
            mean,
            download=download.most_bytes(self._selector.pool, 1, False) + int(overhead),
            upload=self.uploads.expected,
            final=math.ceil(mean.final) + 4 * self._path.parameters * bool(owed),
        )

    def _afforded(self, progress: Progress) -> tuple[Download, RoundLimits] | None:
        download = self._downlink.download(progress.weights, progress.rounds + 1)
        if not self._ledger.is_limited:
            return download, RoundLimits(self._path.nbytes, math.inf)
        demand = self._demand(progress.rounds)
        # The loose bound is quicker, and is enough while it leaves room for uploads to double.
        for is_tight, room in ((False, 2 * demand.uploads * self.uploads.expected), (True, 0)):
            surplus = self._ledger.left - self._bytes_to_finish(download, progress, is_tight)
            if surplus >= room:
                break
        else:
            return None
        clients = None
        if self._ledger.limits_costs:
            longest, beside = self._longest(download, progress), self._beside(progress)
            if not (found := self._costs.affordable(demand, longest, beside)):
                return None
            clients, surplus = found[0], min(surplus, found[1])
        return download, self.uploads.limits(demand, surplus)._replace(
            clients=clients,
            nbytes=self._round_bytes(download, progress, is_tight) if self._overheads.link else 0,
            revisits=self._next_round(progress.rounds).revisited,
        )

    def _targets(self, pace: Pace, progress: Progress) -> Lengths:
        """Share the bytes that the steps control among the remaining transfers."""
        done, schedule, buffers = progress.rounds, self._schedule, 4 * self._path.buffers
        rounds = schedule.num_server_rounds - done
        rest = self._participation(done, rounds, schedule.scoring_rounds_from(done))
        final_bytes = self._final_bytes(progress, False, progress.validations)
        fixed = self._outside_the_rounds(progress, final_bytes)
        reserved = round(float(total_bytes(replace(fixed, download=buffers, upload=buffers), rest)))
        reserved += int(self._closing(progress.validations).nbytes)
        # Even the shortest last round must be able to send zeros.
        last_round = _transfers(self._participation(done, 1, 0))
        reserved += sum(last_round) * least_cap(self._path.parameters)
        # The final evaluation's bytes already include the scorers' initial weights.
        owed, to_come = self._downlink.starts_owed, _transfers(rest)
        reserved += min(
            owed(self._selector.pool) - owed(self._scorers),
            to_come.downloads * 4 * self._path.parameters,
        )
        left = min(self._ledger.left, self._costs.bytes_left(final_bytes))
        return pace.targets((left - reserved) * rounds / (rounds + _RESERVED_ROUNDS), to_come)

    def _paced(
        self, pace: Pace, targets: Lengths, progress: Progress
    ) -> tuple[Download, RoundLimits] | None:
        self._steer(pace, targets, progress)
        if not (opened := self._afforded(progress)):
            return None
        download, limits = opened
        downloads, uploads = self._demand(progress.rounds)
        before = self._bytes_charged_or_owed() + uploads * progress.beside
        self._paced_round = _PacedRound(targets, downloads, before)
        return download, limits._replace(upload_coarseness=pace.upload_coarseness(targets))

    def _steer(self, pace: Pace, targets: Lengths, progress: Progress) -> None:
        if pace.steers_downloads:
            bits = pace.download_bits(targets)
            self._downlink.steer(progress.weights, self._selector.pool, bits)
        if pace.steers_uploads:
            self.uploads.expect(targets.upload)

    def _bytes_charged_or_owed(self) -> int:
        owed = self._downlink.starts_owed(self._selector.pool) + self._frozen.bytes_in_advance()
        return self._ledger.payload_bytes + owed


def _transfers(run: Participation) -> Demand:
    return Demand(int(run.downloads), int(run.uploads))


class _CostLimits:
    """Finds the clients that a round can afford, in money and in modelled time."""

    def __init__(
        self, ledger: Ledger, enrolment: Enrolment, pool: Clients, scorers: Clients
    ) -> None:
        self._ledger, self._enrolment, self._costs = ledger, enrolment, ledger.costs
        self._pool, self._scorers = pool[np.argsort(ledger.costs.price[pool], stable=True)], scorers

    def affordable(
        self, demand: Demand, longest: Traffic, overheads: Outlay
    ) -> tuple[Clients, float] | None:
        """Return the clients that cannot exceed a limit, and the further bytes that any one of
        them could move. Return None if they are too few for a cohort.
        """
        left = self._ledger.left_after(self._outside_the_round(longest, overheads))
        spare_seconds = left.seconds - self._seconds(self._pool, longest)
        clients, spare_seconds = self._pool[spare_seconds >= 0], spare_seconds[spare_seconds >= 0]
        spare_spend = left.spend - self._spend_of_cheapest(clients, demand, longest)
        if (count := int((spare_spend >= 0).sum())) < self._enrolment.n_sc:
            return None
        clients, price = clients[:count], max(self._costs.price[clients[count - 1]], 1e-300)
        in_time = spare_seconds[:count] / self._costs.transfer_seconds(clients, 1)
        return np.sort(clients), min(
            float(spare_spend[count - 1]) * MEGABYTE / float(price), in_time.min()
        )

    def least(self, demand: Demand, longest: Traffic, overheads: Outlay) -> Outlay:
        """The time of the fastest cohort, and the spend of the cheapest that is fast enough."""
        seconds = self._seconds(self._pool, longest)
        beside = self._outside_the_round(longest, overheads)
        enough = np.sort(seconds)[self._enrolment.n_sc - 1]
        in_time = self._ledger.left_after(beside).seconds >= seconds
        clients = self._pool[in_time | (seconds <= enough)]
        spend = self._spend_of_cheapest(clients, demand, longest)[self._enrolment.n_sc - 1]
        return Outlay(0, beside.spend + float(spend), beside.seconds + float(enough))

    def bytes_left(self, final_bytes: int) -> float:
        """The bytes that the remaining money buys, including the final evaluation's.

        The price is the pool's mean, or the mean paid so far if that is lower: a selector that
        prefers cheap clients will go on doing so, while an expensive draw is only bad luck.
        """
        ledger, prices = self._ledger, self._costs.price / MEGABYTE
        final = final_bytes * float(prices[self._scorers].mean()) if len(self._scorers) else 0.0
        paid = ledger.spend / ledger.total_bytes if ledger.spend else math.inf
        price = min(paid, max(float(prices[self._pool].mean()), 1e-300))
        return final_bytes + ledger.left_after(Outlay(spend=final)).spend / price

    def _outside_the_round(self, longest: Traffic, overheads: Outlay) -> Outlay:
        stages = ((self._scorers, longest.final), (self._pool, longest.enrolment))
        spend = sum(float(self._costs.price[who].sum()) * nbytes for who, nbytes in stages)
        seconds = sum(self._costs.transfer_seconds(*stage).max(initial=0) for stage in stages)
        return Outlay(0, spend / MEGABYTE + overheads.spend, float(seconds) + overheads.seconds)

    def _seconds(self, clients: Clients, longest: Traffic) -> np.ndarray:
        nbytes = longest.download + longest.upload + longest.extra
        transfers = self._costs.transfer_seconds(clients, nbytes)
        return np.asarray(transfers + self._enrolment.training_seconds[clients])

    def _spend_of_cheapest(self, clients: Clients, demand: Demand, longest: Traffic) -> np.ndarray:
        """The most that a round could cost among the first client, the first two, and so on."""
        sums, counts = np.cumsum([0, *self._costs.price[clients]]), np.arange(1, len(clients) + 1)
        downloads, uploads = (sums[counts] - sums[(counts - most).clip(min=0)] for most in demand)
        upload = longest.upload + longest.extra
        return np.asarray((longest.download * downloads + upload * uploads) / MEGABYTE)
