"""Every decision of a run. Transports only carry what `open_round` asks and bring the replies."""

import heapq
import math
import time
from collections.abc import Callable, Iterable

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.errors import SettingError
from fedmoo_app.data.federation import Roster
from fedmoo_app.protocol.exchange import Reply, Request, State, Task, Transport, Vector
from fedmoo_app.records.settings import Settings
from fedmoo_app.server.aggregation import Fold
from fedmoo_app.server.held_out import HeldOutLoss
from fedmoo_app.server.ledger import Ledger
from fedmoo_app.server.model import Judge
from fedmoo_app.server.probe import MeteredProbe
from fedmoo_app.server.replies import Answer, all_finite
from fedmoo_app.server.round import Round
from fedmoo_app.server.round_result import RoundRecord
from fedmoo_app.server.stops import EarlyStop, Health
from fedmoo_app.strategies.aggregators import build_aggregator
from fedmoo_app.strategies.criteria import needs_reference
from fedmoo_app.strategies.selectors import build_selector
from fedmoo_app.strategies.selectors.base import Cohort, Demand
from fedmoo_app.strategies.selectors.enrolment import Enrolment

_PARTS = ("selector", "aggregator", "ledger", "early_stop", "health")


class Coordinator:
    """The clients score round r's model when they receive it for round r + 1, so a record is
    passed to `on_record` only once that exchange is over.
    """

    def __init__(
        self,
        settings: Settings,
        roster: Roster,
        judge: Judge,
        n_ac: int,
        n_sc: int,
        held_out_loss: HeldOutLoss | None = None,
    ) -> None:
        self.settings, self.roster, self.judge = settings, roster, judge
        self.n_ac, self.n_sc = n_ac, n_sc
        self._format, self._held_out_loss = judge.update_format, held_out_loss
        self.enrolment = Enrolment.of(settings, roster, self._format, (n_ac, n_sc), judge.has_data)
        self.selector = build_selector(settings.selector, self.enrolment, bool(held_out_loss))
        self.aggregator = build_aggregator(settings, self._format.parameters)
        self.ledger = Ledger(settings.budget_mb, self.enrolment.costs)
        self.early_stop, self.health = EarlyStop(settings), Health(settings, judge.alpha)
        self.weights = self._previous_weights = judge.initial_weights
        self.rounds = 0
        self.stop_reason = ""
        self.on_record: Callable[[RoundRecord], None] = lambda record: None
        self.on_model: Callable[[RoundRecord], None] = lambda record: None
        # Called between two rounds: the only time at which `state` is consistent.
        self.on_boundary: Callable[[], None] = lambda: None
        self._client_state: dict[int, Vector] = {}
        self._unreported: RoundRecord | None = None
        self._train = Task.TRAIN | self.selector.signals
        if self.aggregator.needs_objective:
            self._train |= Task.OBJECTIVE
        self._score = Task.OBJECTIVE | Task.VALIDATE
        if not judge.has_data:
            self._score |= Task.TEST
        self._present = self.selector.pool
        self._cohort: Cohort = {}
        self._reused: list[Answer] = []
        self._opened_at = 0.0
        if needs_reference(settings.criteria):
            self.ledger.charge(self.selector.pool, judge.reference_bytes)
        self._check_budget()

    def run(self, transport: Transport) -> RoundRecord:
        """Train until a stop; return the last record, with the clients' final scores."""
        try:
            while request := self.open_round(transport):
                self.close_round(transport.exchange(request) if request.tasks else ())
            return self.finish(transport.exchange(self.final_request()))
        finally:
            self._report()

    def open_round(self, transport: Transport | None = None) -> Request | None:
        """The next round's request, or None with `stop_reason` set.

        Selectors that probe need `transport`. The request has no tasks where the probe has
        already brought every update, or where nobody is present.
        """
        self._opened_at = time.perf_counter()
        number = self.rounds + 1
        self.stop_reason = self.stop_reason or self._limit_reached()
        if self.stop_reason:
            return None
        if not self._is_scored(self.rounds):
            self._report()
        self._present = self.enrolment.present(self.selector.pool, number)
        download = self._format.download(self.weights, self.settings.seed, number)
        template = Request(number, download, {}, self._client_state)
        allowance = self._demand() if self.settings.budget_mb else None
        self._round = Round(template, self.enrolment, allowance)
        probe = MeteredProbe(
            self._round, transport, self._present, self._train, self.weights, self._held_out_loss
        )
        self._cohort = (
            self.selector.select(number, self._present, probe) if len(self._present) else {}
        )
        self._reused = [
            probe.trained[each] for each in sorted(self._cohort) if each in probe.trained
        ]
        tasks = {client: self._train for client in self._cohort if client not in probe.trained}
        if self._unreported:
            for client in self._present.tolist():
                tasks[client] = tasks[client] | self._score if client in tasks else self._score
        return self._round.request(tasks)

    def close_round(self, replies: Iterable[Reply]) -> RoundRecord:
        """Fold the replies into the next global model, and return the latest model's record.

        If their scores show that the model they received ends the run, that model stays.
        """
        fold = self._fold(replies)
        scored = self._unreported
        self.stop_reason = self.early_stop.verdict(scored, len(self._present)) if scored else ""
        audience = self._present if self.settings.downlink == "broadcast" else None
        self._round.settle(self.ledger, {} if self.stop_reason else self._cohort, audience)
        if scored and self.stop_reason:
            self._keep_scored_model(scored)
            return scored
        self._report()
        number, failures = self.rounds + 1, self._round.failures
        record = RoundRecord(number, sorted(self._cohort), failures, fold.train_losses)
        self.selector.conclude(number, [each for each in record.cohort if each in failures])
        record.skipped = not self.health.admit(record)
        if record.skipped:
            self.aggregator.discard()
        else:
            self._advance(fold)
        self.rounds = number
        self._note_costs(record)
        self._unreported = record
        if self._is_evaluated(number):
            self._score_centrally(record)
        record.seconds = time.perf_counter() - self._opened_at
        self.on_model(record)
        self.on_boundary()
        return record

    def final_request(self) -> Request:
        """The whole pool scores the very model that is saved, so it travels in float32."""
        self.health.check_trained(self.rounds)
        self._round = Round(Request(self.rounds + 1, self.weights, {}), self.enrolment)
        tasks = dict.fromkeys(self.selector.pool.tolist(), self._score | Task.TEST)
        return self._round.request(tasks)

    def finish(self, replies: Iterable[Reply]) -> RoundRecord:
        record = self._unreported
        assert record is not None, "the budget check guarantees one round"
        if record.criteria is None:
            self._score_centrally(record)
        record.objectives, record.tallies = {}, {}
        for answer in self._round.answers(replies):
            record.add_scores(answer.reply)
        self._round.settle(self.ledger, {}, None)
        record.failures = self._round.failures | record.failures
        if not record.objectives and not self.judge.has_data:
            self.health.check_reasons(self.rounds, self._round.failures.values(), "loss")
        self._note_costs(record)
        self._report()
        return record

    def state(self) -> State:
        """All that a later run needs to go on from here. It copies no array."""
        return {
            "rounds": self.rounds,
            "weights": self.weights,
            "previous_weights": self._previous_weights,
            "client_state": {str(client): each for client, each in self._client_state.items()},
            "record": self._unreported and self._unreported.state(),
            **{name: getattr(self, name).state() for name in _PARTS},
        }

    def restore(self, state: State) -> None:
        self.rounds, self.stop_reason = state["rounds"], ""
        self.weights, self._previous_weights = state["weights"], state["previous_weights"]
        self._client_state = {int(client): each for client, each in state["client_state"].items()}
        self._unreported = state["record"] and RoundRecord.restored(state["record"])
        for name in _PARTS:
            getattr(self, name).restore(state[name])

    def _fold(self, replies: Iterable[Reply]) -> Fold:
        fold = Fold(self.aggregator, self._format, self._cohort)
        fresh = self._round.answers(replies)
        for answer in heapq.merge(self._reused, fresh, key=lambda answer: answer.reply.client):
            reply = answer.reply
            if self._unreported:
                self._unreported.add_scores(reply)
            if answer.update:
                fold.add(reply, answer.update)
                self.selector.observe(reply.client, answer.update.parameters, reply.metrics)
        self._reused = []
        return fold

    def _advance(self, fold: Fold) -> None:
        weights = fold.applied_to(self.weights)
        if not all_finite(weights):
            raise self.health.divergence(self.rounds + 1, "the averaged model is not finite")
        self._previous_weights, self.weights = self.weights, weights
        self._client_state |= fold.client_state

    def _keep_scored_model(self, scored: RoundRecord) -> None:
        self.aggregator.discard()
        download = self._round.template.weights
        if self.stop_reason == "target" and download is not self.weights:
            # It was the quantised model that met the target; the exact one might just miss it.
            self.weights = self._format.received(download)
            self._score_centrally(scored)

    def _is_evaluated(self, server_round: int) -> bool:
        every = self.settings.eval_every
        return every > 0 and server_round > 0 and server_round % every == 0

    def _is_scored(self, server_round: int) -> bool:
        """Whether the clients score that round's model."""
        have_samples = self.settings.validation_fraction > 0 or not self.judge.has_data
        return have_samples and self._is_evaluated(server_round)

    def _report(self) -> None:
        record, self._unreported = self._unreported, None
        if record:
            self.on_record(record)

    def _note_costs(self, record: RoundRecord) -> None:
        ledger = self.ledger
        record.traffic = {"train": ledger.train_bytes, "total": ledger.total_bytes}
        record.spend, record.modelled_seconds = ledger.spend, ledger.modelled_seconds

    def _score_centrally(self, record: RoundRecord) -> None:
        record.criteria = self.judge.criteria(self.weights, self._previous_weights)
        if self.judge.has_data:
            record.test = self.judge.test_scores(self.weights)
            self.health.check_loss(record)

    def _limit_reached(self) -> str:
        if self.rounds >= self.settings.num_server_rounds:
            return "rounds"
        return "" if self.ledger.affords(self._bytes_to_finish()) else "budget"

    def _demand(self) -> Demand:
        """The selector's for the next round, with the downloads of a broadcast or an evaluation."""
        downloads, uploads = self.selector.demand(self.rounds + 1)
        if self.settings.downlink == "broadcast" or self._is_scored(self.rounds):
            downloads = self.n_ac
        return Demand(downloads, uploads)

    def _bytes_to_finish(self) -> int:
        """The most that one more round and the final evaluation can take."""
        downloads, uploads = self._demand()
        one_round = downloads * self._format.download_nbytes + uploads * self._format.nbytes
        return one_round + self.n_ac * self._format.exact_nbytes

    def _check_budget(self) -> None:
        needed = self._bytes_to_finish()
        if not self.ledger.affords(needed):
            smallest = math.floor((self.ledger.total_bytes + needed) / MEGABYTE * 100 + 1) / 100
            problem = f"one round and the final evaluation need {smallest:g} MB"
            raise SettingError("budget-mb", self.settings.budget_mb, problem, smallest)
