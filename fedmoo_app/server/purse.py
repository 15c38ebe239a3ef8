"""Whether a run can pay for its next round, and what that round may take."""

import math
from typing import NamedTuple

from fedmoo_app.codecs.lattice import least_cap
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.server.allowance import Allowance, UploadSizes
from fedmoo_app.server.cost_limits import CostLimits, Longest
from fedmoo_app.server.downloads import Downlink, Download
from fedmoo_app.server.frozen import FrozenDownloads
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.pace import Lengths, Pace
from fedmoo_app.server.schedule import Schedule
from fedmoo_app.server.traffic import RoundTraffic
from fedmoo_app.strategies.selectors.base import Demand, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients

# A paced round that cannot be paid for at its worst is tried again with this much of its bytes.
_THRIFT = 0.8
# Held back, so that the last round seldom has to be. The saved model gets what is left.
_ROUNDS_IN_HAND = 0.3


class Progress(NamedTuple):
    """Where the run stands. `trained` leaves out the rounds that were skipped."""

    weights: Vector
    to_save: Vector
    rounds: int
    trained: int
    # What each client that trains moves beside the model and its update: a mean, or keys.
    beside: int = 0


class _Aim(NamedTuple):
    """Of the paced round that is open: what it should send, and what stood before it."""

    targets: Lengths
    downloads: int
    bytes_before: int


class Purse:
    def __init__(
        self,
        ledger: Ledger,
        selector: Selector,
        schedule: Schedule,
        scorers: Clients,
        downlink: Downlink,
        frozen: FrozenDownloads,
        pace: Pace | None,
    ) -> None:
        self._ledger, self._selector, self._schedule = ledger, selector, schedule
        self._scorers, self._downlink, self._frozen = scorers, downlink, frozen
        self._path = selector.enrolment.update_path
        self.uploads, self.pace = UploadSizes(self._path), pace
        self._costs = CostLimits(ledger, selector.enrolment, selector.pool, scorers)
        self._aim: _Aim | None = None

    @property
    def stateful(self) -> dict[str, UploadSizes | Pace]:
        """Its parts, by their names in a checkpoint."""
        return {"uploads": self.uploads, **({"pace": self.pace} if self.pace else {})}

    def open(self, progress: Progress) -> tuple[Download, Allowance] | None:
        """None if the budget cannot pay for one more round and the final evaluation."""
        if not self.pace:
            return self._afforded(progress)
        targets = self.pace.bounded(self._targets(self.pace, progress))
        while not (opened := self._paced(self.pace, targets, progress)):
            fewer = self.pace.bounded(Lengths(*(_THRIFT * each for each in targets)))
            if fewer == targets:
                return None
            targets = fewer
        return opened

    def note(self, traffic: RoundTraffic, is_trained: bool) -> None:
        """After the round is charged. `is_trained` says whether the model that it sent was."""
        upload_lengths = traffic.sound_uploads
        self.uploads.note(upload_lengths)
        if self.pace and (aim := self._aim):
            buffers = 4 * self._path.buffers
            down = self._bytes_charged_or_owed() - aim.bytes_before - traffic.upload_bytes
            up = sum(upload_lengths) / max(1, len(upload_lengths))
            # The untrained model takes no bytes at any step.
            download = is_trained * (down / max(1, aim.downloads) - buffers)
            self.pace.note(aim.targets, Lengths(download, up - buffers))

    def check_first_round(self, progress: Progress) -> None:
        if self.pace:
            self._steer(self.pace, self.pace.bounded(Lengths(0, 0)), progress)
        if self._ledger.is_limited:
            download = self._downlink.download(progress.weights, 1)
            needed = self._costs.least(self._demand(0), self._longest(download, progress))
            needed = needed._replace(nbytes=self._bytes_to_finish(download, progress, True))
            self._ledger.require(needed, "one round and the final evaluation")

    def _targets(self, pace: Pace, progress: Progress) -> Lengths:
        schedule, scorers = self._schedule, self._scorers
        rounds = schedule.num_server_rounds - progress.rounds
        plain = self._demand(progress.rounds, is_scored=False)
        scoring = self._demand(progress.rounds, is_scored=True).downloads - plain.downloads
        downloads = (
            rounds * plain.downloads + schedule.scoring_rounds_from(progress.rounds) * scoring
        )
        to_come = Demand(downloads, rounds * plain.uploads)
        others = self._final_bytes(progress, is_tight=False)
        left = min(self._ledger.left, self._costs.bytes_left(others))
        others += self._frozen.bytes_in_advance() + 4 * self._path.buffers * sum(to_come)
        others += to_come.uploads * progress.beside
        # Even the shortest last round must be able to send zeros.
        others += sum(plain) * least_cap(self._path.parameters)
        # The final reserve has the scorers' own starts.
        owed = self._downlink.starts_owed(self._selector.pool) - self._downlink.starts_owed(scorers)
        others += min(owed, downloads * 4 * self._path.parameters)
        nbytes = (left - others) * rounds / (rounds + _ROUNDS_IN_HAND)
        return pace.targets(nbytes, to_come)

    def _paced(
        self, pace: Pace, targets: Lengths, progress: Progress
    ) -> tuple[Download, Allowance] | None:
        self._steer(pace, targets, progress)
        if not (opened := self._afforded(progress)):
            return None
        download, allowance = opened
        downloads, uploads = self._demand(progress.rounds)
        self._aim = _Aim(
            targets, downloads, self._bytes_charged_or_owed() + uploads * progress.beside
        )
        return download, allowance._replace(upload_coarseness=pace.upload_coarseness(targets))

    def _steer(self, pace: Pace, targets: Lengths, progress: Progress) -> None:
        if pace.steers_downloads:
            bits = pace.download_bits(targets)
            self._downlink.steer(progress.weights, self._selector.pool, bits)
        if pace.steers_uploads:
            self.uploads.expect(targets.upload)

    def _bytes_charged_or_owed(self) -> int:
        owed = self._downlink.starts_owed(self._selector.pool) + self._frozen.bytes_in_advance()
        return self._ledger.total_bytes + owed

    def _afforded(self, progress: Progress) -> tuple[Download, Allowance] | None:
        download = self._downlink.download(progress.weights, progress.rounds + 1)
        if not self._ledger.is_limited:
            return download, Allowance(self._path.nbytes, math.inf)
        demand = self._demand(progress.rounds)
        # A loose bound is quick, and serves while it leaves room for uploads to double.
        for is_tight, room in ((False, 2 * demand.uploads * self.uploads.expected), (True, 0)):
            surplus = self._ledger.left - self._bytes_to_finish(download, progress, is_tight)
            if surplus >= room:
                break
        else:
            return None
        if not self._ledger.limits_costs:
            return download, self.uploads.allowance(demand, surplus)
        if not (found := self._costs.affordable(demand, self._longest(download, progress))):
            return None
        allowance = self.uploads.allowance(demand, min(surplus, found[1]))
        return download, allowance._replace(clients=found[0])

    def _demand(self, rounds: int, is_scored: bool | None = None) -> Demand:
        """The selector's for the next round, with the downloads of a broadcast or an evaluation."""
        downloads, uploads = self._selector.demand(rounds + 1)
        n_ac = self._selector.enrolment.n_ac
        if self._schedule.broadcasts:
            downloads = n_ac
        elif self._schedule.is_scored(rounds) if is_scored is None else is_scored:
            downloads = min(n_ac, downloads + len(self._scorers))
        return Demand(downloads, uploads)

    def _bytes_to_finish(self, download: Download, progress: Progress, is_tight: bool) -> int:
        """What one more round and the final evaluation can be held to."""
        downloads, uploads = self._demand(progress.rounds)
        one_round = download.most_bytes(self._selector.pool, downloads, is_tight)
        one_round += uploads * (self.uploads.expected + progress.beside)
        return one_round + self._final_bytes(progress, is_tight) + self._frozen.bytes_in_advance()

    def _final_bytes(self, progress: Progress, is_tight: bool) -> int:
        to_save, trained = progress.to_save, progress.trained
        return self._downlink.final_reserve(to_save, trained, self._scorers, is_tight)

    def _longest(self, download: Download, progress: Progress) -> Longest:
        pool, owed = self._selector.pool, self._downlink.starts_owed(self._scorers)
        final = math.ceil((self._final_bytes(progress, False) - owed) / max(1, len(self._scorers)))
        return Longest(
            download.most_bytes(pool, 1, False),
            self.uploads.expected + progress.beside,
            final + 4 * self._path.parameters * bool(owed),
            self._frozen.bytes_in_advance() // len(pool),
        )
