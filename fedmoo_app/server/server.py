"""The server's side of a round, from top to bottom.

Every decision of a run is made here, in its algorithm or in another stage. Transports only carry
requests and replies.
"""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import Attentive, BadReplyError, Reply, Request, Transport, Work
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.records.checkpoint import State
from fedmoo_app.records.run_folder import RoundLine
from fedmoo_app.server.algorithm import ServerAlgorithm
from fedmoo_app.server.budget import Budget, Progress, RoundLimits
from fedmoo_app.server.client_states import ClientStates
from fedmoo_app.server.downloads import Downlink, Download, FrozenDownloads
from fedmoo_app.server.keys import Limits, StopSettings
from fedmoo_app.server.ledger import Ledger, Room
from fedmoo_app.server.meter import Charge, Meter
from fedmoo_app.server.model import ServerModel
from fedmoo_app.server.overheads import OverheadCount, Overheads
from fedmoo_app.server.pacing import Pace
from fedmoo_app.server.probe import MeteredProbe
from fedmoo_app.server.replies import ReplyChecker, all_finite, in_client_order
from fedmoo_app.server.retransmission import Retransmission
from fedmoo_app.server.round import Observer, Round
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.server.schedule import Schedule
from fedmoo_app.server.stage import Duties, Stages, Stateful
from fedmoo_app.server.stops import BestModel, EarlyStop, Health, validated
from fedmoo_app.server.study import Study
from fedmoo_app.server.traffic import RoundTraffic
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.selectors.base import Selector
from fedmoo_app.strategies.selectors.enrolment import Clients
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.metrics.tally import Tally
from fedmoo_app.tasks.metrics.threshold import ThresholdRule


@dataclass(frozen=True)
class Rules:
    """When a run evaluates and stops, what it may spend, and what it promises."""

    schedule: Schedule
    stops: StopSettings
    limits: Limits
    pace: Pace | None
    threshold: ThresholdRule
    terms: Terms
    # Whether a checkpoint must hold the initial weights.
    keeps_start: bool
    overheads: Overheads


class Server:
    def __init__(
        self,
        model: ServerModel,
        selector: Selector,
        downlink: Downlink,
        stages: Stages,
        rules: Rules,
    ) -> None:
        self.model, self.stages, self._rules = model, stages, rules
        (self._algorithm,) = (each for each in stages if isinstance(each, ServerAlgorithm))
        self.schedule, self.threshold, self.terms = rules.schedule, rules.threshold, rules.terms
        self.hides_cohort = any(stage.hides_cohort for stage in stages)
        self._least_cohort = max((stage.least_cohort for stage in stages), default=1)
        suspects = ", or ".join(stage.suspect for stage in reversed(stages) if stage.suspect)
        self.health = Health(rules.stops.quorum, suspects, self._algorithm.least_outvoting)
        self._early_stop, self.states = EarlyStop(rules.stops, model.task), ClientStates()
        self.overheads, self._meter = rules.overheads, Meter()
        self._duties = self._duties_with(selector)
        self._budget: Budget
        self.study: Study
        # Set by whoever reports the calibration and the columns' importance.
        self.is_studied = False
        self._enrol(selector, downlink)

        self.rounds, self.stop_reason = 0, ""
        # The latest round that was a trial.
        self._tried = 0
        self.weights = self._previous_weights = model.initial_weights
        self.best: BestModel | None = None
        self._latest: RoundResult | None = None
        self._unreported: deque[RoundResult] = deque(maxlen=2)
        # The download of the model to save, and the weights that it was made of.
        self._final: tuple[Download, Vector] | None = None
        # Once the clients have scored that download, no further charge may change it.
        self._is_scored = False
        self._centrally_scored: Vector | None = None
        if model.reference_bytes:
            self.ledger.charge(selector.pool, model.reference_bytes)
        self.ledger.charge_sites(self.overheads.usual_opening(), self.enrolment.roster.names)
        # By client: the tag of a site's state, if the site is to be told that the run has ended.
        self.farewells: dict[int, str] = {}

    def run(self, transport: Transport, observer: Observer) -> RoundResult:
        """Train until a stop; return the last result, with the clients' final scores."""
        try:
            while current := self.open_round(transport):
                self._report(observer, keep=bool(current.scored))
                result = self.close_round(current, current.exchanged())
                if not self.stop_reason:
                    self._report(observer, keep=True)
                    observer.on_model(result)
            final = self.open_final(transport)
            return self.close_final(final, final.exchanged())
        finally:
            self._report(observer, keep=False)

    # A round

    def open_round(self, transport: Transport) -> Round | None:
        """The next round, or None with `stop_reason` set.

        Its request has no work where a probe has brought every update, or nobody is present.
        """
        if not self.schedule.num_server_rounds:
            problem = "trains nothing, and only a whole run gives the table of the data"
            raise SettingError("num-server-rounds", 0, problem, 100)
        opened_at, number = time.perf_counter(), self.rounds + 1
        self.stop_reason = self.stop_reason or self._reason_to_stop()
        if not self.stop_reason:
            self._between_rounds(transport, is_last=False)
        if self.stop_reason:
            return None
        self._read_meter()
        if not (opened := self._budget.open(self._before_round())):
            self.stop_reason = "budget"
            return None
        download, limits = opened
        self._meter.spare = limits.spare_bytes
        if self.hides_cohort and self.overheads.link:
            self._meter.hide_repeats()
        self._frozen_downloads.pay_in_advance(self.ledger)

        reachable = self.enrolment.present(self.selector.pool, number)
        present = self._without_absentees(reachable, transport, or_busy=True)
        is_short = len(present) < len(reachable)
        if limits.clients is not None:
            present = np.intersect1d(present, limits.clients)
        is_scored = self.schedule.is_scored(self.rounds) and self.is_evaluated(self.rounds)
        scored = self._latest if is_scored else None
        scorers = np.intersect1d(present, self.scorers) if scored else present[:0]
        traffic = self.traffic(transport, download, limits)
        current = Round(traffic, present, scorers, scored, opened_at)
        current.listeners = present if self.schedule.broadcasts else scorers
        current.reachable = len(reachable) if is_short else len(present)

        self._select(current, is_short)
        for stage in self.stages:
            stage.open(current)
        current.request = traffic.request(self._work(current))
        for stage in self.stages:
            stage.send(current)
        return current

    def _reason_to_stop(self) -> str:
        if self.rounds >= self.schedule.num_server_rounds:
            return "rounds"
        needed = max(self._least_cohort, math.ceil(self._rules.stops.quorum * self.enrolment.n_sc))
        pool = self.selector.pool
        return next((each.name for each in self.stages if len(each.eligible(pool)) < needed), "")

    def _select(self, current: Round, is_short: bool) -> None:
        model, eligible = self.model, current.present
        for stage in self.stages:
            eligible = stage.eligible(eligible)
        probe = MeteredProbe(
            current.traffic,
            current.present,
            self._duties.train,
            self.weights,
            model.held_out_loss if model.has_held_out else None,
            self._budget.uploads.expected,
            current.listeners,
        )
        cohort = self.selector.select(current.number, eligible, probe) if len(eligible) else {}
        if is_short or self.enrolment.closing or self.enrolment.measured:
            # Weights that are unbiased for the whole pool would make too short or too long a step.
            whole = math.fsum(cohort.values())
            cohort = {client: weight / whole for client, weight in cohort.items()}
        if len(cohort) >= self._least_cohort:
            current.cohort, current.due = cohort, len(cohort)
            current.probed = [
                probe.trained[each] for each in sorted(cohort) if each in probe.trained
            ]

    def _work(self, current: Round) -> dict[int, Work]:
        idle = current.excused.union(each.reply.client for each in current.probed)
        work = {client: self._duties.train for client in current.cohort if client not in idle}
        for client in current.scorers.tolist():
            work[client] = work.get(client, Work(0)) | self._duties.score
        if self._downlink.needs_delivery:
            return (
                dict.fromkeys(current.traffic.unserved(current.listeners).tolist(), Work(0)) | work
            )
        return work

    def close_round(self, current: Round, replies: Iterable[Reply]) -> RoundResult:
        """Make the next global model, and return the latest model's result.

        If the clients' scores show that the model they received ends the run, that model stays.
        """
        current.aggregation = aggregation = self._algorithm.aggregation(current)
        updates = self._updates(current, replies)
        for stage in reversed(self.stages):
            updates = stage.on_updates(current, updates)
        for update in updates:
            aggregation.add(update)

        self.stop_reason = ""
        if current.scored and all(stage.accepts(current.scored) for stage in self.stages):
            self.stop_reason = self._early_stop.verdict(current.scored, current.scorers_due)
            scored, download = current.scored, current.traffic.download
            self._keep_if_best(scored, current.scorers_due, download, scored.server_round)
        self._charge(current)
        self._final = None
        if current.scored and self.stop_reason:
            return self._stopped_at(current.scored, current.traffic.download)

        number, failures = current.number, current.traffic.failures
        result = RoundResult(number, sorted(current.cohort), failures, aggregation.train_losses)
        self.selector.conclude(number, [client for client in result.cohort if client in failures])
        if not self.enrolment.roster.withholding:
            result.masked_loss = aggregation.masked_loss
        # Whether a secret cohort's round was skipped would reveal something of the cohort.
        result.skipped = not self.health.admit(result, self.hides_cohort, current.due)
        if not result.skipped:
            self._advance(current)
        for stage in self.stages:
            result = stage.record(result)

        self.rounds, self._latest = number, result
        self._unreported.append(result)
        self._note_costs(result)
        self._tried = number if self.health.is_trial else self._tried
        if self.is_evaluated(number):
            self._score_centrally(result)
        if not self.hides_cohort:
            result.seconds = time.perf_counter() - current.opened_at
        return result

    def _updates(self, current: Round, replies: Iterable[Reply]) -> Iterator[Contribution]:
        """Takes in the replies one at a time, so that few updates are in memory at once."""
        work, scorers = current.request.work, {*current.scorers.tolist()}
        self.states.open_round()
        fresh = current.traffic.checked(current.request, replies)
        for each in heapq.merge(current.probed, fresh, key=lambda each: each.reply.client):
            reply, update, client = each.reply, each.update, each.reply.client
            # An algorithm may ask the other clients for their objectives too.
            if current.scored and client in scorers:
                current.scored.add_scores(reply)
            if not (update or Work.TRAIN in work[client]):
                continue
            try:
                for stage in reversed(self.stages):
                    stage.on_reply(current, reply)
            except BadReplyError as reason:
                current.traffic.failures[client] = str(reason)
                continue
            self.states.stage(reply, current.number)
            if update:
                yield current.aggregation.count(reply, update)
                self.selector.observe(client, update.parameters, reply.metrics)

    def _charge(self, current: Round) -> None:
        if not any(stage.charge(current, self.ledger) for stage in self.stages):
            audience = current.present if self._budget.broadcasts else None
            current.traffic.settle(
                self.ledger, {} if self.stop_reason else current.cohort, audience
            )
        elif self.overheads.is_on:
            # The stage has charged the cohort's exchanges. These do not depend on who was in it.
            scores = self.overheads.scores(self._duties.score, current.scorers)
            self.ledger.charge(current.listeners, self.overheads.exchange, part="envelopes")
            self.ledger.charge(current.scorers, 0, scores, part="scores")
            self.ledger.modelled_seconds += self.overheads.seconds
        self._read_meter()
        self._budget.note(current.traffic, is_trained=self._progress().trained > 0)

    def _advance(self, current: Round) -> None:
        with np.errstate(all="ignore"):
            total = current.aggregation.total(current.rescales)
            for stage in reversed(self.stages):
                total = stage.on_total(current, total)
            weights = self._algorithm.apply(current, self.weights, total)
        if not all_finite(weights):
            raise self.health.divergence(current.number, "the averaged model is not finite")
        self._downlink.note_step(self.weights, weights)
        self._previous_weights, self.weights = self.weights, weights
        self.states.commit()
        for stage in reversed(self.stages):
            stage.on_model(current, weights, self._previous_weights)

    # Between rounds

    def _between_rounds(self, transport: Transport, is_last: bool) -> None:
        for stage in self.stages:
            stage.between_rounds(self, transport, is_last)
        self.health.is_trial = any(stage.is_trial for stage in self.stages)

    def validate(
        self,
        transport: Transport,
        is_recorded: bool,
        scorers: Clients | None = None,
        weights: Vector | None = None,
    ) -> tuple[Vector, Tally | None]:
        """Have the scorers validate `weights`, or else the model that would be saved now, and
        return it with their tally. There is none if too few answer, or if the budget cannot pay.

        If it `is_recorded`, the scores go to the latest round's line, and may stop the run.
        """
        progress = self._progress()
        self._hold_back()
        weights = progress.to_save if weights is None else weights
        scorers = self.scorers if scorers is None else scorers
        scorers = self._without_absentees(scorers, transport, or_busy=True)
        self._read_meter()
        if not (len(scorers) and (found := self._budget.room_to_validate(progress, scorers))):
            return weights, None
        room, surplus = found
        self._frozen_downloads.pay_in_advance(self.ledger)
        download = self._downlink.final(weights, scorers, room)
        spare = surplus + room.beyond(download.nbytes(scorers))
        traffic = self.traffic(transport, download, self._to_score(download, scorers, spare))
        request = traffic.request(dict.fromkeys(scorers.tolist(), self._duties.score))
        result = (is_recorded and self._latest) or RoundResult(self.rounds, [])
        for each in traffic.checked(request, transport.exchange(request)):
            result.add_scores(each.reply)
        self.settle(traffic)
        self._final = None
        if is_recorded:
            self._keep_if_best(result, len(scorers), download, self.rounds)
        if is_recorded and self.rounds and not self.stop_reason:
            self.stop_reason = self._early_stop.verdict(result, len(scorers))
            if self.stop_reason == "target":
                self._stopped_at(result, download)
        return weights, validated(result, len(scorers), self._rules.stops.quorum)

    def restart(self, weights: Vector) -> None:
        """Go on from these weights, with clients that remember nothing."""
        self.weights = self._previous_weights = weights
        self.states.restore(ClientStates().state())
        self._downlink.restart(weights)
        self._final = None

    def is_evaluated(self, server_round: int) -> bool:
        return server_round > self._tried and self.schedule.is_evaluated(server_round)

    # The end of a run

    @property
    def model_to_save(self) -> Vector:
        """Were the run to end now: `weights`, or their average, rounded as it would travel."""
        return self.final_download().kept

    def _stopped_at(self, scored: RoundResult, download: Download) -> RoundResult:
        if self.stop_reason == "target":
            # That very model met the target; the exact one, or an average, might just miss it.
            final = self._fitting(partial(self._downlink.final_as_scored, download))
            self.weights = final.kept
            self._final = final, self.weights
        if self.model_to_save is not self._centrally_scored:
            self._score_centrally(scored)
        return scored

    def conclude(self, transport: Transport) -> None:
        """Settle `model_to_save` after the last round. A second call changes nothing."""
        if self.stop_reason == "budget" and not self.rounds:
            raise FedmooError(
                f"After {self.ledger.total_bytes / MEGABYTE:.3g} MB for setting up the clients, "
                "the budget cannot pay for a first round. Raise budget-mb or pace-mb."
            )
        self.health.check_trained(self.rounds)
        self.stop_reason, to_save = self.stop_reason or "rounds", self._to_save()
        self._between_rounds(transport, is_last=True)
        if self._to_save() is not to_save:
            self._final = None

    def open_final(self, transport: Transport) -> Round:
        """The clients score the very model that is saved."""
        self.conclude(transport)
        scorers = self._without_absentees(self.scorers, transport, or_busy=False)
        self._read_meter()
        download = self.final_download()
        self.ledger.held_back = self.study.outside_bytes(download)
        room = self._budget.final_room(scorers)
        spare, more = room.beyond(download.nbytes(scorers)), dict[int, Work]()
        if self.is_studied:
            due = self._closing_bytes(room) + int(download.nbytes(scorers).sum())
            more, rest = self.study.final_work(scorers, due)
            spare = min(spare, rest)
        traffic = self.traffic(transport, download, self._to_score(download, scorers, spare))
        final = Round(traffic, scorers, scorers, self._latest)
        duty = self._duties.final
        final.request = traffic.request({c: duty | more.get(c, 0) for c in scorers.tolist()})
        for stage in self.stages:
            stage.open_final(final)
        return final

    def close_final(self, final: Round, replies: Iterable[Reply]) -> RoundResult:
        result, traffic = final.scored, final.traffic
        assert result is not None, "the budget check guarantees one round"
        is_scored = result.criteria is not None and (result.central_test or not self.model.has_data)
        if not is_scored or self.model_to_save is not self._centrally_scored:
            self._score_centrally(result)
        result.objectives, result.tallies, result.group_statistics = {}, {}, {}
        # The clients' own models stay staged: a run that goes on must not build on them.
        self.states.open_round()
        for each in traffic.checked(final.request, replies):
            result.add_scores(each.reply)
            self.states.stage(each.reply, "own")
            for stage in reversed(self.stages):
                stage.on_final_reply(each.reply)
        for stage in reversed(self.stages):
            stage.close_final(final, result)
        if all(stage.accepts(result) for stage in self.stages):
            saved = (each.saved_round for each in self.stages if each.saved_round is not None)
            self._keep_if_best(
                result, final.scorers_due, traffic.download, next(saved, self.rounds)
            )
        self._is_scored = True
        self._pay_for_farewells(final)
        self.settle(traffic)
        result.failures = traffic.failures | result.failures
        if not result.scorers and not self.model.has_data:
            self.health.check_final_failures(self.rounds, traffic.failures)
        self._note_costs(result)
        return result

    def _pay_for_farewells(self, final: Round) -> None:
        """A site that did not score needs a message of its own. Without one it keeps its state."""
        self.farewells, nbytes = self.states.staged_tags | self.states.tags, self.overheads.exchange
        for client in sorted(self.farewells.keys() - final.request.work.keys()) if nbytes else ():
            if self._meter.allows(nbytes):
                self._meter.add("greetings", self.enrolment.roster.names[client], nbytes)
            else:
                del self.farewells[client]

    def final_download(self) -> Download:
        if not self._final or self._final[1] is not self.weights:
            self._final = (
                self._fitting(partial(self._downlink.final, self._to_save())),
                self.weights,
            )
        return self._final[0]

    def _fitting(self, encode: Callable[[Clients, Room], Download]) -> Download:
        """The final download, which the test clients make coarser only where `budget-mb` binds."""
        study, ledger = self.study, self.ledger
        ledger.held_back = study.outside_bytes(None)
        if study.reserved_bytes:
            # The optional parts take nothing of what the saved model is forecast to need.
            everyone, progress = np.concatenate([self.scorers, study.outside]), self._progress()
            needed = self._downlink.final_reserve(
                progress.to_save, progress.trained, everyone, True
            )
            closing = self._closing_bytes(self._budget.final_room(self.scorers))
            beyond = study.left - ledger.held_back - needed - closing
            ledger.held_back += int(np.clip(beyond, 0, study.reserved_bytes))
        room = self._budget.final_room(self.scorers)
        download = encode(self.scorers, room)
        if len(study.outside):
            everyone = np.concatenate([self.scorers, study.outside])
            left = study.left - ledger.held_back - self._closing_bytes(room)
            if download.nbytes(everyone).sum() > left:
                download = encode(everyone, room._replace(total=left))
        return download

    def _closing_bytes(self, room: Room) -> float:
        """Those that the budget keeps beside the final download, which has this room."""
        return self.ledger.left - room.total if room.total < math.inf else 0

    def _hold_back(self, is_frugal: bool = False) -> None:
        """No run is refused, or denied its first round, for the study's optional parts."""
        study, progress = self.study, self._progress()
        nbytes = study.outside_bytes(None) + study.reserved_bytes * bool(
            self.rounds and not is_frugal
        )
        if len(study.outside) and self._rules.limits.budget_mb:
            weights, trained = progress.to_save, progress.trained
            nbytes += self._downlink.final_reserve(weights, trained, study.outside, False)
        self.ledger.held_back = nbytes

    def ask_for_study(
        self, transport: Transport, request: Request, nbytes: int, download: Download | None = None
    ) -> list[Reply]:
        """An exchange outside the rounds, for which `nbytes` have been found in the budget."""
        if not request.work:
            return []
        self._meter.spare = self.study.spare - self._meter.pending - nbytes
        self._meter.reply_bytes = nbytes // len(request.work)
        self._meter.promise(self.ledger.total_bytes + nbytes)
        replies = list(in_client_order(request, transport.exchange(request)))
        self.study.charge(request, replies, download)
        self._read_meter()
        return replies

    def _to_save(self) -> Vector:
        weights = self.weights
        for stage in self.stages:
            weights = stage.to_save(weights)
        return weights

    # Scores

    def _duties_with(self, selector: Selector) -> Duties:
        duties = Duties(Work.TRAIN | selector.signals, *self.overheads.scoring)
        for stage in self.stages:
            duties = stage.duties(duties)
        return duties

    def _keep_if_best(
        self, scored: RoundResult, asked: int, download: Download, server_round: int
    ) -> None:
        tally = validated(scored, asked, self._rules.stops.quorum)
        if not tally or (self.best and self.best.loss < tally.loss):
            return
        kept = download.kept
        if all(stage.may_keep(kept) for stage in self.stages):
            ranks = tally.ranks if self.model.task.decision else b""
            self.best = BestModel(server_round, tally.loss, kept, ranks)

    def _score_centrally(self, result: RoundResult) -> None:
        weights = self._centrally_scored = self.model_to_save
        previous = self._previous_weights
        if weights is not self.weights and self._algorithm.trains_networks:
            # A moving criterion is about the round's step, whatever model is saved.
            previous = previous + (weights - self.weights)
        result.criteria = self.model.criteria(weights, previous)
        result.central_values = self.model.central_values(weights, previous)
        # Without the layers that clients keep local, the model has no scores worth the name.
        if self.model.has_data and not self.model.layout.local:
            result.central_test = self.model.test_tally(weights)
            result.test = self._published(self.model.task.scores(result.central_test))
            # No single test row may decide whether a private model is saved.
            is_private, limit = self.terms.privacy, self.model.task.diverged_loss
            loss = self.model.trial_loss(weights) if is_private else result.test["loss"]
            self.health.check_test_loss(result.server_round, loss, limit)

    def _published(self, scores: dict[str, float]) -> dict[str, float]:
        for stage in self.stages:
            scores = stage.published(scores)
        return scores

    def line(self, result: RoundResult, task: Task | None = None) -> RoundLine:
        others: dict[str, Any] = {}
        for stage in self.stages:
            others |= stage.describe(result)
        if result.test:
            result = replace(result, test=self._published(result.test))
        return result.line(self.enrolment.roster, task or self.model.task, **others)

    def _report(self, observer: Observer, keep: bool) -> None:
        """Pass on the results, except for the latest if `keep`."""
        while len(self._unreported) > keep:
            observer.on_result(self._unreported.popleft())

    # Traffic

    def connect(self, meter: Meter, sent_before: int) -> None:
        """Count what a transport to real sites meters, and what the run has sent since the
        checkpoint that it resumes from. Refuse a budget that cannot pay for that.
        """
        self._meter, before = meter, self.ledger.total_bytes
        self._charge_lost(sent_before)
        self._read_meter()
        if sent_before:
            self.ledger.unpaced_bytes += self.ledger.total_bytes - before
        if self.rounds:
            self._hold_back(is_frugal=True)
            self._budget.check_end(self._progress())
        elif self.schedule.num_server_rounds:
            self._budget.check_first_round(self._before_round(), is_greeted=True)
        else:
            self.study.require_table()
        meter.spare = 0 if self.ledger.is_limited else math.inf

    def settle(self, traffic: RoundTraffic) -> None:
        """Charge an exchange in which no client trained for the global model."""
        traffic.settle(self.ledger, {}, None)
        self._read_meter()

    def _read_meter(self) -> None:
        if (charges := self._meter.taken()) and not (
            self.stop_reason == "target" or self._is_scored
        ):
            # Less is left for the final download.
            self._final = None
        # A site's price would tell that it was in a secret cohort.
        names = self.enrolment.roster.names if charges and not self.hides_cohort else ()
        self.ledger.charge_sites(charges, names)
        self._meter.promise(self.ledger.total_bytes)

    def _charge_lost(self, sent: int) -> None:
        if (lost := sent - self.ledger.total_bytes) > 0:
            self.ledger.charge_sites([Charge("repeats", "", lost - lost // 2, lost // 2)], ())

    def _to_score(self, download: Download, scorers: Clients, spare: float) -> RoundLimits:
        each = self.overheads.exchange + self.overheads.scores(self._duties.final, scorers)
        return RoundLimits(0, spare, nbytes=int((download.nbytes(scorers) + each).sum()))

    def traffic(
        self, transport: Transport, download: Download, limits: RoundLimits
    ) -> RoundTraffic:
        """For exchanges of one model."""
        model, path, cap = self.model, self.enrolment.update_path, limits.upload_cap
        template = Request(
            self.rounds + 1,
            download.payload,
            {},
            self.states.held,
            model.frozen_digest,
            upload_cap=cap if cap < path.nbytes else 0,
            upload_coarseness=limits.upload_coarseness,
            state_tags=self.states.tags,
            is_timed=self.enrolment.measured is not None,
        ).including(*(message for stage in self.stages for message in stage.broadcast()))
        roster, meter, overheads = self.enrolment.roster, self._meter, self.overheads
        meter.spare = limits.spare_bytes - meter.pending
        duty = self._duties.train if cap else self._duties.final
        meter.reply_bytes = min(cap, self._budget.uploads.expected) + overheads.scores(duty)
        meter.promise(self.ledger.total_bytes + limits.nbytes)
        return RoundTraffic(
            template,
            download,
            transport,
            self.enrolment,
            ReplyChecker(model, path, roster, self.weights, cap, self.terms, self.stages),
            Retransmission(transport, download, self._frozen_downloads, meter, overheads.exchange),
            limits,
            bool(model.layout.local),
            self._budget.uploads.expected,
            OverheadCount(overheads),
            not model.has_data,
            self.hides_cohort,
        )

    def check_budget(self) -> None:
        """Refuse one that cannot pay for a first round, even with the shortest scores."""
        if not self.schedule.num_server_rounds:
            self.study.require_table()
            return
        try:
            self._budget.check_first_round(self._before_round())
        except SettingError:
            if self.overheads.ranking == self.overheads.frugal().ranking:
                raise
            self.overheads = self.overheads.frugal()
            self._duties = self._duties_with(self.selector)
            self._budget = self._new_budget()
            self._budget.check_first_round(self._before_round())

    def _before_round(self) -> Progress:
        for stage in self.stages:
            stage.prepare(self.rounds + 1)
        self._hold_back()
        return self._progress()._replace(
            beside=sum(stage.extra_bytes() for stage in self.stages),
            key_exchanges=sum(stage.key_exchanges for stage in self.stages),
        )

    def _progress(self) -> Progress:
        trained = self.rounds - self.health.skipped_rounds
        validations = sum(stage.validations_to_come(self.rounds) for stage in self.stages)
        return Progress(self.weights, self._to_save(), self.rounds, trained, 0, validations)

    def _note_costs(self, result: RoundResult) -> None:
        ledger = self.ledger
        result.traffic = {"train": ledger.train_bytes, "total": ledger.total_bytes}
        result.spend, result.modelled_seconds = ledger.spend, ledger.modelled_seconds

    def _without_absentees(self, clients: Clients, transport: Transport, or_busy: bool) -> Clients:
        if not isinstance(transport, Attentive):
            return clients
        away = transport.away(set(self.selector.pool.tolist()), or_busy)
        return np.setdiff1d(clients, list(away)) if away else clients

    # Late sites and checkpoints

    def add_client(self, selector: Selector, downlink: Downlink, overheads: Overheads) -> bool:
        """Go on with these, which have one client more. If the budget cannot pay for that, return
        False and change nothing.
        """
        self._read_meter()
        before, scorers = (self.selector, self._downlink, self.overheads), self.scorers
        state = {name: part.state() for name, part in self._by_client().items()}

        def enrol(selector: Selector, downlink: Downlink, overheads: Overheads) -> None:
            self.overheads = overheads
            self._enrol(selector, downlink)
            for name, part in self._by_client().items():
                part.restore(state[name])

        enrol(selector, downlink, overheads)
        opened = self._budget.open(self._before_round())
        # Every site is then sent the new list of sites.
        briefings = len(selector.enrolment.roster) * self._meter.briefing_bytes
        is_affordable = opened is not None and opened[1].spare_bytes >= briefings
        # Once more, as opening a round steers the steps.
        enrol(*(selector, downlink, overheads) if is_affordable else before)
        if not (opened and is_affordable):
            return False
        self._meter.spare = opened[1].spare_bytes
        if not np.array_equal(scorers, self.scorers):
            # The losses so far are of other validation samples.
            self._early_stop, self.best = EarlyStop(self._rules.stops, self.model.task), None
        self._final = None
        for stage in self.stages:
            stage.add_client(selector)
        return True

    def _enrol(self, selector: Selector, downlink: Downlink) -> None:
        """Builds all that depends on who the clients are."""
        enrolment, pool, rules = selector.enrolment, selector.pool, self._rules
        self.selector, self.enrolment, self._downlink = selector, enrolment, downlink
        prices = enrolment.costs.price if rules.limits.budget_spend else None
        self.scorers = self.schedule.scorers(pool, enrolment.seed, prices)
        self.ledger = Ledger(rules.limits, enrolment.costs, self.overheads.surcharge)
        self.health.pool_size = len(pool)
        self._frozen_downloads = FrozenDownloads(self.model, pool)
        self._budget = self._new_budget()
        self.study = Study(self.overheads, self.ledger, enrolment, self.scorers, self.terms)

    def _new_budget(self) -> Budget:
        return Budget(
            self.ledger,
            self.selector,
            self.schedule,
            self.scorers,
            self._downlink,
            self._frozen_downloads,
            self._rules.pace,
            self.overheads,
            self._duties,
            self.hides_cohort,
        )

    def state(self) -> State:
        """All that a later run needs to go on from here. It copies no array."""
        models = {"weights": self.weights, "previous_weights": self._previous_weights}
        return {
            "rounds": self.rounds,
            "tried": self._tried,
            **models,
            # A resumed run may build other initial weights than it began with.
            "start": self.model.initial_weights if self._rules.keeps_start else None,
            "best": self.best and self.best.state(models),
            **self.states.state(),
            "record": self._latest and self._latest.state(),
            **{name: part.state() for name, part in self._stateful().items()},
        }

    def restore(self, state: State) -> None:
        self.rounds, self.stop_reason, self._tried = state["rounds"], "", state.get("tried", 0)
        self.weights, self._previous_weights = state["weights"], state["previous_weights"]
        if state.get("start") is not None:
            self.model.initial_weights = state["start"]
        has_best = state.get("best") and not self.model.layout.local
        self.best = BestModel.restored(state["best"], state) if has_best else None
        self.states.restore(state)
        self._latest = state["record"] and RoundResult.restored(state["record"])
        self._unreported = deque([self._latest] if self._latest else [], maxlen=2)
        sent = self._meter.promised
        for name, part in self._stateful().items():
            # Earlier checkpoints lack the parts that their runs had no use for.
            part.restore(state.get(name, {}))
        if self.overheads.link:
            self._charge_lost(sent)
        self._final, self._is_scored = None, False

    def _stateful(self) -> dict[str, Stateful]:
        own: dict[str, Stateful] = {"health": self.health, "early_stop": self._early_stop}
        stages = {name: part for each in self.stages for name, part in each.checkpointed().items()}
        return own | self._by_client() | stages

    def _by_client(self) -> dict[str, Stateful]:
        """The parts that `_enrol` builds. Each can restore the state of one client fewer."""
        return {
            "selector": self.selector,
            "ledger": self.ledger,
            "frozen": self._frozen_downloads,
            "downlink": self._downlink,
            **self._budget.stateful,
            **({"measured": self.enrolment.measured} if self.enrolment.measured else {}),
        }
