"""Every decision of a run. Transports only carry a round's request and bring the replies."""

import heapq
import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fedmoo_app.base.notes import tell_once
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import Attentive, Reply, Request, Transport, Work
from fedmoo_app.records.checkpoint import State
from fedmoo_app.records.run_folder import RoundLine
from fedmoo_app.server.aggregation import Aggregation, Method
from fedmoo_app.server.best import BestModel
from fedmoo_app.server.budget import Budget, Progress, RoundLimits
from fedmoo_app.server.client_states import ClientStates
from fedmoo_app.server.constraints import Constraints
from fedmoo_app.server.downloads import Downlink, Download
from fedmoo_app.server.frozen import FrozenDownloads
from fedmoo_app.server.ledger import Ledger, Limits
from fedmoo_app.server.memories import Memories
from fedmoo_app.server.model import ServerModel
from fedmoo_app.server.pacing import Pace
from fedmoo_app.server.probe import MeteredProbe
from fedmoo_app.server.protection import Protection, may_act_on_scores
from fedmoo_app.server.replies import ReplyChecker, all_finite
from fedmoo_app.server.resupply import Resupply
from fedmoo_app.server.round import Observer, Round
from fedmoo_app.server.round_result import RoundResult
from fedmoo_app.server.schedule import Schedule
from fedmoo_app.server.stops import EarlyStop, Health, StopSettings, validated
from fedmoo_app.server.traffic import RoundTraffic
from fedmoo_app.server.weight_average import WeightAverage
from fedmoo_app.strategies.aggregators import Aggregator
from fedmoo_app.strategies.selectors.base import Cohort, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients
from fedmoo_app.tasks.base import Task
from fedmoo_app.tasks.decision import Decision
from fedmoo_app.tasks.threshold import ThresholdRule


class Server:
    def __init__(
        self,
        model: ServerModel,
        selector: Selector,
        aggregator: Aggregator,
        schedule: Schedule,
        stops: StopSettings,
        limits: Limits,
        pace: Pace | None,
        threshold: ThresholdRule,
        downlink: Downlink,
        average: WeightAverage,
        protection: Protection,
        keeps_start: bool,
    ) -> None:
        self.protection, privacy = protection, protection.privacy
        self._downlink, self._average, self._keeps_start = downlink, average, keeps_start
        self.threshold, self._quorum = threshold, stops.quorum
        self.best: BestModel | None = None
        self.model, self.selector, self.schedule = model, selector, schedule
        self.enrolment = enrolment = selector.enrolment
        prices = enrolment.costs.price if limits.budget_spend else None
        self.scorers = schedule.scorers(selector.pool, enrolment.seed, prices)
        self.ledger = Ledger(limits, enrolment.costs)
        suspects = "clip, to which the noise is proportional, or " * bool(privacy)
        suspects += model.local.suspects()
        self.health = Health(stops.quorum, enrolment.n_ac, suspects, aggregator.least_cohort)
        self.weights = self._previous_weights = model.initial_weights
        self.rounds = 0
        self.stop_reason = ""
        self._aggregator, self._path = aggregator, enrolment.update_path
        self._early_stop = EarlyStop(stops, model.task)
        self._frozen_downloads = FrozenDownloads(model, selector.pool)
        self._purse = Budget(
            self.ledger, selector, schedule, self.scorers, downlink, self._frozen_downloads, pace
        )
        # The download of the model to save, and the weights that it was made of.
        self._final: tuple[Download, Vector] | None = None
        self.states, self.constraints = ClientStates(), Constraints(model, selector)
        correction = model.local.correction
        is_reweighted = self.constraints.weighs_clients
        self._memories = Memories(correction, selector, is_reweighted) if correction else None
        self._method = Method(aggregator, self._memories, privacy, protection.norm_bound)
        self._steps = model.local.steps_counted(enrolment.roster.sizes)
        if privacy and not privacy.is_of_clients:
            self._steps = model.local.counted(np.full(len(self._steps), privacy.accountant.steps))
        self._centrally_scored: Vector | None = None
        self._latest: RoundResult | None = None
        self._unreported: deque[RoundResult] = deque(maxlen=2)
        self._train = Work.TRAIN | selector.signals
        if aggregator.needs_objective:
            self._train |= Work.OBJECTIVE
        if model.local.surveyed:
            self._train |= Work.SURVEY
        # The objective is of the training samples.
        self._score = Work.VALIDATE if privacy else Work.OBJECTIVE | Work.VALIDATE
        if not threshold.is_argmax:
            self._score |= Work.EXACT_RANKS
        if not (model.has_data or model.layout.local):
            self._score |= Work.TEST
        self._final_score = self._score | Work.TEST
        if privacy and not privacy.has_exact_scores:
            self._score = self._final_score = Work(0)
        if model.reference_bytes:
            self.ledger.charge(selector.pool, model.reference_bytes)

    @property
    def model_to_save(self) -> Vector:
        """Were the run to end now: `weights`, or their average, rounded as it would travel."""
        return self._final_download().kept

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

    def open_round(self, transport: Transport) -> Round | None:
        """The next round, or None with `stop_reason` set.

        Its request has no work where a probe has brought every update, or nobody is present.
        """
        opened_at, number = time.perf_counter(), self.rounds + 1
        if not self.stop_reason and self.rounds >= self.schedule.num_server_rounds:
            self.stop_reason = "rounds"
        if not self.stop_reason and self.protection.is_spent:
            self.stop_reason = "privacy"
        if self.stop_reason:
            return None
        if not (opened := self._purse.open(self._before_round())):
            self.stop_reason = "budget"
            return None
        download, allowance = opened
        self._frozen_downloads.pay_in_advance(self.ledger)
        present = self.enrolment.present(self.selector.pool, number)
        reachable = len(present)
        present = self._without_absentees(present, transport, or_busy=True)
        is_short = len(present) < reachable
        if allowance.clients is not None:
            present = np.intersect1d(present, allowance.clients)
        scored = self._latest if self.schedule.is_scored(self.rounds) else None
        scorers = np.intersect1d(present, self.scorers) if scored else present[:0]
        listeners = present if self.schedule.broadcasts else scorers
        mean = self._memories.payload if self._memories else None
        traffic = self.traffic(transport, download, allowance, mean)
        held_out_loss = self.model.held_out_loss if self.model.has_held_out else None
        upload = self._purse.uploads.expected
        probe = MeteredProbe(
            traffic, present, self._train, self.weights, held_out_loss, upload, listeners
        )
        eligible = self.protection.eligible(present)
        cohort = self.selector.select(number, eligible, probe) if len(eligible) else {}
        closing = self.enrolment.closing
        if is_short or closing or self.enrolment.measured:
            # Weights that are unbiased for the whole pool would make too short or too long a step.
            whole = math.fsum(cohort.values())
            cohort = {client: weight / whole for client, weight in cohort.items()}
        cohort, trainers = self.protection.open_round(self.constraints.weighed(cohort), traffic)
        probed = [probe.trained[client] for client in sorted(cohort) if client in probe.trained]
        work = {client: self._train for client in trainers if client not in probe.trained}
        for client in scorers.tolist():
            work[client] = work.get(client, Work(0)) | self._score
        if self._downlink.needs_delivery:
            work = dict.fromkeys(traffic.unserved(listeners).tolist(), Work(0)) | work
        request = self.protection.onto(traffic.request(work))
        if closing and self.model.has_data:
            traffic.close_by_model(closing, cohort)
            probed = [each for each in probed if each.reply.client not in traffic.failures]
        elif closing:
            request = replace(request, closing=closing)
        due = len(cohort)
        if closing:
            # Sites that are still busy with an earlier round must not make this one's quorum less.
            if is_short and due == len(present):
                due = min(self.enrolment.n_sc, reachable)
            due = min(due, closing.needed or due)
        return Round(request, traffic, present, scorers, scored, cohort, probed, opened_at, due)

    def close_round(self, current: Round, replies: Iterable[Reply]) -> RoundResult:
        """Make the next global model, and return the latest model's result.

        If the clients' scores show that the model they received ends the run, that model stays.
        """
        aggregation, scored = self._aggregated(current, replies), current.scored
        self.stop_reason = ""
        if scored and self.constraints.are_met(scored):
            self.stop_reason = self._early_stop.verdict(scored, current.scorers_due)
        self._keep_if_best(current)
        self._settle(current)
        self._purse.note(current.traffic, is_trained=self._progress().trained > 0)
        self._final = None
        if scored and self.stop_reason:
            if self.stop_reason == "target":
                # That very model met the target; the exact one, or an average, might just miss it.
                room, download = self.ledger.room(self.scorers), current.traffic.download
                final = self._downlink.final_as_scored(download, self.scorers, room)
                self.weights = final.kept
                self._final = final, self.weights
            if self.model_to_save is not self._centrally_scored:
                self._score_centrally(scored)
            return scored
        number, failures = self.rounds + 1, current.traffic.failures
        result = RoundResult(number, sorted(current.cohort), failures, aggregation.train_losses)
        self.selector.conclude(number, [client for client in result.cohort if client in failures])
        if not self.enrolment.roster.withholding:
            result.masked_loss = aggregation.masked_loss
        # Whether a secret cohort's round was skipped would tell of the cohort.
        result.skipped = not self.health.admit(result, self.protection.hides_cohort, current.due)
        if not result.skipped:
            self._advance(aggregation, current.cohort)
        result.constraint_weights = self.constraints.weights()
        if self.protection.hides_cohort:
            for client, reason in failures.items():
                tell_once(f"Client {self.enrolment.roster.names[client]} failed: {reason}")
            result = result.anonymous()
        self.rounds, self._latest = number, result
        self._unreported.append(result)
        self._note_costs(result)
        if self.schedule.is_evaluated(number):
            self._score_centrally(result)
        if not self.protection.hides_cohort:
            result.seconds = time.perf_counter() - current.opened_at
        return result

    def open_final(self, transport: Transport) -> Round:
        """The clients score the very model that is saved."""
        self.health.check_trained(self.rounds)
        scorers = self._without_absentees(self.scorers, transport, or_busy=False)
        download = self._final_download()
        spare = self.ledger.room(scorers).beyond(download.nbytes(scorers))
        traffic = self.traffic(transport, download, RoundLimits(0, spare))
        personal = Work.PERSONALISE if self.model.local.personalisation else Work(0)
        request = traffic.request(dict.fromkeys(scorers.tolist(), self._final_score | personal))
        # Noised scores are of the shared model, which is not worth any epsilon if it is incomplete.
        is_scored = len(scorers) and not self.model.layout.local
        if (privacy := self.protection.privacy) and privacy.scores and is_scored:
            query = privacy.scores.query(download.kept, self._decision)
            request = replace(request, score_query=query)
        return Round(request, traffic, scorers, scorers, self._latest)

    def close_final(self, final: Round, replies: Iterable[Reply]) -> RoundResult:
        result, traffic = final.scored, final.traffic
        assert result is not None, "the budget check guarantees one round"
        is_scored = result.criteria is not None and (result.central_test or not self.model.has_data)
        if not is_scored or self.model_to_save is not self._centrally_scored:
            self._score_centrally(result)
        result.objectives, result.tallies, result.surveys = {}, {}, {}
        # The clients' own models stay staged: a run that goes on must not build on them.
        self.states.open_round()
        counts = []
        for each in traffic.checked(final.request, replies):
            result.add_scores(each.reply)
            counts.append(each.reply.noised_counts)
            self.states.stage(each.reply, "own")
        if (privacy := self.protection.privacy) and privacy.scores:
            if query := final.request.score_query:
                privacy.scores.receive(query, traffic.download.kept, self._decision, counts)
            result.noised_test = privacy.scores.scores(traffic.download.kept, self._decision)
        if self.model.layout.local:
            result.take_personal_scores(self.model.task)
        self._keep_if_best(final)
        traffic.settle(self.ledger, {}, None)
        result.failures = traffic.failures | result.failures
        if not result.scorers and not self.model.has_data:
            self.health.check_final_failures(self.rounds, traffic.failures)
        self._note_costs(result)
        return result

    def traffic(
        self,
        transport: Transport,
        download: Download,
        allowance: RoundLimits,
        mean: Payload | None = None,
    ) -> RoundTraffic:
        """For exchanges of one model."""
        model, path, cap = self.model, self._path, allowance.upload_cap
        template = Request(
            self.rounds + 1,
            download.payload,
            {},
            self.states.held,
            model.frozen_digest,
            upload_cap=cap if cap < path.nbytes else 0,
            upload_coarseness=allowance.upload_coarseness,
            state_tags=self.states.tags,
            mean=mean,
            pulls=self.constraints.pulls(),
            descent=None if model.has_data else model.local.plain_descent(self.rounds + 1),
            is_timed=self.enrolment.measured is not None,
            noising=privacy.noising if (privacy := self.protection.privacy) else None,
        )
        checker = ReplyChecker(
            model, path, self.enrolment.roster, self.weights, cap, self.protection.terms
        )
        resupply = Resupply(transport, download, self._frozen_downloads, allowance.spare_bytes)
        has_local = bool(model.layout.local)
        return RoundTraffic(
            template,
            download,
            transport,
            self.enrolment,
            checker,
            resupply,
            allowance,
            has_local,
            self._purse.uploads.expected,
            self.protection.hides_cohort,
        )

    def check_budget(self) -> None:
        """Refuse one that cannot pay for a first round."""
        self._purse.check_first_round(self._before_round())

    def can_pay_for_a_round(self) -> bool:
        """It may steer the steps, so `restore` the state afterwards."""
        return self._purse.open(self._before_round()) is not None

    def retire(self) -> None:
        """Another server goes on from its state, and reports its latest round."""
        self._unreported.clear()

    def line(self, result: RoundResult, task: Task | None = None) -> RoundLine:
        others: dict[str, Any] = {}
        if result.criteria is not None:
            others["criteria"] = result.criteria | self.constraints.surveyed_criteria(result)
            if standings := self.constraints.standings(result):
                others["constraints"] = standings
        if result.test:
            result = replace(result, test=self.protection.told(result.test))
        return result.line(self.enrolment.roster, task or self.model.task, **others)

    def state(self) -> State:
        """All that a later run needs to go on from here. It copies no array."""
        models = {"weights": self.weights, "previous_weights": self._previous_weights}
        return {
            "rounds": self.rounds,
            **models,
            # A resumed run may build other initial weights than it began with.
            "start": self.model.initial_weights if self._keeps_start else None,
            "best": self.best and self.best.state(models),
            **self.states.state(),
            "record": self._latest and self._latest.state(),
            **{name: part.state() for name, part in self._stateful().items()},
        }

    def restore(self, state: State) -> None:
        self.rounds, self.stop_reason = state["rounds"], ""
        self.weights, self._previous_weights = state["weights"], state["previous_weights"]
        if state.get("start") is not None:
            self.model.initial_weights = state["start"]
        has_best = state.get("best") and not self.model.layout.local
        self.best = BestModel.restored(state["best"], state) if has_best else None
        self.states.restore(state)
        self._latest = state["record"] and RoundResult.restored(state["record"])
        self._unreported = deque([self._latest] if self._latest else [], maxlen=2)
        for name, part in self._stateful().items():
            # Earlier checkpoints lack the parts that their runs had no use for.
            part.restore(state.get(name, {}))
        self._final = None

    def _stateful(self) -> dict[str, Any]:
        return {
            "selector": self.selector,
            "aggregator": self._aggregator,
            "constraints": self.constraints,
            **({"memories": self._memories} if self._memories else {}),
            "ledger": self.ledger,
            "early_stop": self._early_stop,
            "health": self.health,
            "frozen": self._frozen_downloads,
            "downlink": self._downlink,
            **self._purse.stateful,
            **self.protection.stateful,
            "average": self._average,
            **({"measured": self.enrolment.measured} if self.enrolment.measured else {}),
        }

    def _aggregated(self, current: Round, replies: Iterable[Reply]) -> Aggregation:
        layout, rate = self.model.layout, self.model.local.rate(self.rounds + 1)
        aggregation = Aggregation(self._method, layout, current.cohort)
        self.states.open_round()
        self.constraints.open_round()
        fresh = current.traffic.checked(current.request, replies)
        scorers, secure = set(current.scorers.tolist()), self.protection.secure
        for each in heapq.merge(current.probed, fresh, key=lambda each: each.reply.client):
            reply = each.reply
            # An aggregator may ask the others for their objectives too.
            if current.scored and reply.client in scorers:
                current.scored.add_scores(reply)
            if each.update:
                aggregation.add(reply, each.update, float(self._steps[reply.client]), rate)
                self.selector.observe(reply.client, each.update.parameters, reply.metrics)
            is_masked = reply.client in current.request.keying
            if each.update or (secure and is_masked and secure.add(reply, current.traffic)):
                self.states.stage(reply, self.rounds + 1)
                self.constraints.observe(reply)
        goes_on = self.rounds + 1 < self.schedule.num_server_rounds
        self.protection.unmask(aggregation, current.cohort, current.traffic, goes_on)
        return aggregation

    def _settle(self, current: Round) -> None:
        traffic, broadcasts = current.traffic, self.schedule.broadcasts
        if costs := self.protection.secret_costs:
            listeners = current.present if broadcasts else current.scorers
            traffic.settle_in_secret(self.ledger, costs, self.selector.pool, listeners, broadcasts)
        else:
            audience = current.present if broadcasts else None
            traffic.settle(self.ledger, {} if self.stop_reason else current.cohort, audience)

    @property
    def _decision(self) -> Decision | None:
        """At a threshold that needs no validation samples."""
        own = self.model.task.decision
        return own and (self.threshold.decision(own.positive, b"") or own)

    def _keep_if_best(self, current: Round) -> None:
        # Clients make their own layers only for the last model, so no other can be used.
        if self.protection.withholds_scores or self.model.layout.local:
            return
        if not may_act_on_scores(self.protection.terms.privacy, self.model.local.personalisation):
            return
        scored = current.scored
        tally = scored and validated(scored, current.scorers_due, self._quorum)
        if not (scored and tally and self.constraints.are_met(scored)):
            return
        kept = current.traffic.download.kept
        if not (self.best and self.best.loss < tally.loss) and self.constraints.allow(kept):
            ranks = tally.ranks if self.model.task.decision else b""
            self.best = BestModel(scored.server_round, tally.loss, kept, ranks)

    def _advance(self, aggregation: Aggregation, cohort: Cohort) -> None:
        number = self.rounds + 1
        weights = aggregation.applied_to(self.weights, self.model.local.decay(number), number)
        if not all_finite(weights):
            raise self.health.divergence(self.rounds + 1, "the averaged model is not finite")
        self._downlink.note_step(self.weights, weights)
        self._average.add(weights)
        self._previous_weights, self.weights = self.weights, weights
        self.states.commit()
        rate = self.model.local.rate(self.rounds + 1)
        self.constraints.close_round(cohort, weights, self._previous_weights, rate)

    def _report(self, observer: Observer, keep: bool) -> None:
        """Pass on the results, except for the latest if `keep`."""
        while len(self._unreported) > keep:
            observer.on_result(self._unreported.popleft())

    def _note_costs(self, result: RoundResult) -> None:
        ledger = self.ledger
        result.traffic = {"train": ledger.train_bytes, "total": ledger.total_bytes}
        result.spend, result.modelled_seconds = ledger.spend, ledger.modelled_seconds

    def _score_centrally(self, result: RoundResult) -> None:
        weights = self._centrally_scored = self.model_to_save
        previous = self._previous_weights
        if weights is not self.weights:
            # A moving criterion is about the round's step, whatever model is saved.
            previous = previous + (weights - self.weights)
        result.criteria = self.model.criteria(weights, previous)
        result.central_values = self.model.central_values(weights, previous)
        # Without the layers that clients keep local, the model has no scores worth the name.
        if self.model.has_data and not self.model.layout.local:
            result.central_test = self.model.test_tally(weights)
            result.test = self.protection.told(self.model.task.scores(result.central_test))
            # No single test row may decide whether a private model is saved.
            is_private, limit = self.protection.privacy, self.model.task.diverged_loss
            loss = self.model.trial_loss(weights) if is_private else result.test["loss"]
            self.health.check_test_loss(result.server_round, loss, limit)

    def _final_download(self) -> Download:
        if not self._final or self._final[1] is not self.weights:
            weights = self._average.or_else(self.weights)
            final = self._downlink.final(weights, self.scorers, self.ledger.room(self.scorers))
            self._final = final, self.weights
        return self._final[0]

    def _before_round(self) -> Progress:
        if self._memories:
            self._memories.open_round(self.rounds + 1, self.constraints.factors())
        mean = self._memories.payload if self._memories else None
        beside = self.protection.key_bytes + (0 if mean is None else mean.nbytes)
        return self._progress()._replace(beside=beside)

    def _progress(self) -> Progress:
        trained = self.rounds - self.health.skipped_rounds
        return Progress(self.weights, self._average.or_else(self.weights), self.rounds, trained)

    def _without_absentees(self, clients: Clients, transport: Transport, or_busy: bool) -> Clients:
        if not isinstance(transport, Attentive):
            return clients
        away = transport.away(set(self.selector.pool.tolist()), or_busy)
        return np.setdiff1d(clients, list(away)) if away else clients
