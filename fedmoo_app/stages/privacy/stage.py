"""The server's side of differential privacy: the budget, the clip and, for clients, the noise."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.keys import Keys, Topic, declared_keys, key
from fedmoo_app.base.notes import tell_once
from fedmoo_app.data.clients.federation import Federation, most_credible
from fedmoo_app.privacy.accounting import Accountant, noise_for_one_step
from fedmoo_app.privacy.clipping import deviations, next_clip, shortened, usual_weight
from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import (
    WITHIN,
    Reply,
    Work,
)
from fedmoo_app.protocol.message import Message
from fedmoo_app.protocol.protection import Noising
from fedmoo_app.protocol.statistics import ScoreQuery
from fedmoo_app.records.checkpoint import State
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.server.stage import Duties, Stateful
from fedmoo_app.stages.base import Ban, Need, Run, Stage
from fedmoo_app.stages.privacy.client import PrivateClient
from fedmoo_app.stages.privacy.journal import Journal
from fedmoo_app.stages.privacy.sampling import Poisson, SecretCosts
from fedmoo_app.stages.privacy.scores import ScoreRelease
from fedmoo_app.strategies.aggregators.base import Contribution
from fedmoo_app.strategies.aggregators.optimizers import Momentum
from fedmoo_app.strategies.update_path import SumsPath

if TYPE_CHECKING:
    from fedmoo_app.server.ledger import Ledger
    from fedmoo_app.server.round import Round
    from fedmoo_app.server.round_result import RoundResult
    from fedmoo_app.strategies.selectors.enrolment import Clients
    from fedmoo_app.tasks.base import Task
    from fedmoo_app.tasks.metrics.decision import Decision


_FIRST_CLIP = {"client": 0.3, "sample": 1.0}
_BY_CLASS = ("sensitivity", "specificity", "balanced_accuracy")
_RATIOS_OF_COUNTS = {"auc", "average_precision", "f1", "micro_f1"}

_UNNOISED_SCORES = "it acts on the clients' validation scores, which have no noise"
_BANS = {
    Need.FEEDBACK: "it goes by single clients' updates or losses",
    Need.CLIENT_TIMES: "a client's time depends on its data, and has no noise",
    Need.TRAINING_FIGURES: "it needs losses or sums of the training samples, without noise",
    Need.HELD_OUT: "it hands out training samples",
    Need.EXACT_DATA: "it trains on the data or measures them, without noise",
    Need.SCORES_OF_LOCAL_STATISTICS: _UNNOISED_SCORES,
}
_BANS_BY_UNIT = {
    "client": {
        Need.STEERING_SCORES: _UNNOISED_SCORES,
        Need.SINGLE_UPDATES: "it needs single updates",
        Need.UNEQUAL_WEIGHTS: "all clients count equally",
        Need.UPDATE_LENGTHS: (
            "the updates' lengths, which have no noise, would steer training; take a codec of "
            "fixed length, such as dither:4, and budget-mb"
        ),
        Need.FIXED_SUM_STEP: "a masked sum's step follows the clip",
    },
    "sample": {
        Need.LABEL_COUNTS: "one sample would change the others' weights",
        Need.BATCH_LOSSES: "it goes by each batch's loss, which has no noise",
    },
}


class PrivacyKeys(Keys):
    topic = Topic.PRIVACY

    privacy: Literal["", "client", "sample"] = key(
        "", "Differential privacy protects each `client` or each `sample`. Empty turns it off."
    )
    epsilon: float = key(
        0.0,
        "This is the privacy budget of the whole run. A private run needs at least 0.01.",
        ge=0,
        le=1000,
        resume="grows",
        needs="privacy",
        inspected=True,
    )
    delta: float = key(
        1e-5,
        "This is the delta of the guarantee. Keep it well below one over the number of clients, "
        "or of samples.",
        ge=1e-12,
        le=0.1,
        needs="privacy",
    )
    clip: Annotated[float, Field(ge=1e-9, le=1e6)] | Literal["auto", "adaptive"] = key(
        "auto",
        "Each client's update, or each sample's gradient, is clipped to this L2 norm, which may "
        "be `adaptive`. Unless a plan sets it, it is adaptive for clients and 1 for samples.",
        problem='must be "auto", "adaptive" or a number from 1e-9 to 1e6',
        planned=True,
        needs="privacy",
    )
    exact_scores: bool = key(
        False,
        "In a private run, clients send [scores without noise](../how-to/privacy.md#scores), "
        "which the guarantee does not cover.",
        needs="privacy",
        inspected=True,
    )
    privacy_seed: str = key(
        "",
        "This seed fixes the noise and the sampling. It is for tests, since the run is then not "
        "private.",
        needs="privacy",
        secret=True,
    )


class Privacy(Stage):
    """A client participates in each round in which it is asked to train. Where the cohort is
    secret, every round counts for every client.
    """

    name, Config, Client = "privacy", PrivacyKeys, PrivateClient
    metrics = (WITHIN,)
    suspect = "clip, to which the noise is proportional"

    def __init__(self, clip: float | str, run: Run) -> None:
        model, selector, federation, terms = run.model, run.selector, run.federation, run.terms
        self.terms, enrolment, local = terms, selector.enrolment, model.local
        momentum = run.aggregator.beta if isinstance(run.aggregator, Momentum) else 0.0
        self.hides_cohort = isinstance(selector, Poisson)
        self.is_of_clients = terms.privacy == "client"
        # Where the unit is a subject.
        self.subject_columns = (
            [] if self.is_of_clients else sorted(federation.subject_columns - {""})
        )
        self.is_adaptive = clip == "adaptive" or (clip == "auto" and self.is_of_clients)
        self._clip = _FIRST_CLIP[terms.privacy] if isinstance(clip, str) else clip
        self._schema, self.journal = federation.noised, Journal(len(enrolment.roster))
        self.run = self._schema.run if self._schema else secrets.token_hex(12)
        self.has_exact_scores = has_exact_scores(terms.exact_scores, federation)
        self.scores: ScoreRelease | None = None
        self._n_sc, rounds = enrolment.n_sc, local.settings.num_server_rounds
        rate, steps = selector.highest_chance if isinstance(selector, Poisson) else 1.0, 1
        # A round of sums is one step over all of a client's rows.
        if not (self.is_of_clients or isinstance(enrolment.update_path, SumsPath)):
            # One rate for all, so that one multiplier serves them and one epsilon holds.
            pooled = enrolment.roster.sizes[selector.pool]
            # No claim of one client may set everyone's steps.
            usual = np.array([round(pooled.clip(max=most_credible(pooled)).mean())])
            rate, steps = 1 / float(local.batches(usual)[0]), int(local.steps_taken(usual)[0])
        self._training = Accountant(terms.epsilon, terms.delta, rate, steps)
        self._max_participations = (
            rounds if self.hides_cohort else -(-rounds * self._n_sc // enrolment.n_ac)
        )
        self._noise = 0.0
        # The clip at a multiplier of 1, at which the run's noise adds up to a usual weight.
        self._tolerance = (
            usual_weight(model.layout) * (1 - momentum) * self._n_sc / math.sqrt(rounds)
        )
        if not (self.is_adaptive and self.is_of_clients):
            self._tolerance = math.inf
        self._run, self._costs = (
            run,
            SecretCosts(selector) if isinstance(selector, Poisson) else None,
        )
        # Each client's share of gradients or updates within the clip, or under masks their mean.
        self.within: list[float] = []
        self._noised_counts: list[list[float]] = []
        if run.schedule.eval_clients != 0 and _classifies(model.task):
            self._set_aside_for_scores(federation.cards)

    @classmethod
    def build(cls, config: PrivacyKeys, run: Run) -> Self | None:
        return cls(config.clip, run) if config.privacy else None

    @classmethod
    def check(cls, config: PrivacyKeys) -> None:
        if config.privacy and not config.epsilon >= 0.01:
            problem = f"must be from 0.01 on for privacy={config.privacy}"
            raise SettingError("epsilon", config.epsilon, problem, 4)
        for own in declared_keys(PrivacyKeys).values():
            if not config.privacy and (value := getattr(config, own.field)) != own.default:
                problem = "needs privacy=client or privacy=sample"
                problem += "; without privacy, norm-bound clips updates" * (own.name == "clip")
                raise SettingError(own.name, value, problem, own.default)

    @classmethod
    def needs(cls, config: PrivacyKeys) -> dict[str, Need]:
        needs = (
            Need.TORCH | Need.NOISED_SAMPLES if config.privacy == "sample" else Need.MODEL_UPDATES
        )
        return {"privacy": Need.FIXED_CLIENTS | needs} if config.privacy else {}

    @classmethod
    def bans(cls, config: PrivacyKeys) -> Iterator[Ban]:
        if not config.privacy:
            return
        by = f"privacy={config.privacy}"
        for need, reason in (_BANS | _BANS_BY_UNIT[config.privacy]).items():
            yield Ban(need, by, reason)
        if not config.exact_scores:
            yield Ban(Need.STEERING_SCORES, f"{by} unless exact-scores=true", _UNNOISED_SCORES)

    # The budget

    def _set_aside_for_scores(self, cards: Sequence[SiteCard]) -> None:
        """Before the noise is calibrated, if any site sends none but noised ones."""
        if any(card.scores == "noised" for card in cards):
            sizes = [card.size for card in cards if card.scores != "none"]
            noise = noise_for_one_step(self.terms.epsilon, self.terms.delta)
            self.scores = ScoreRelease(noise, sizes, self.journal)

    @property
    def accountant(self) -> Accountant:
        """With the noised schema, and the scores that are set aside for the run's end."""
        schema, scores = self._schema, self.scores
        statistics = schema.precision if schema else 0.0
        statistics += scores.allowed / scores.noise_multiplier**2 if scores else 0.0
        delta = schema.delta if schema else 0.0
        return replace(self._training, statistics=statistics, statistics_delta=delta)

    @property
    def statistics_share(self) -> float:
        """Of the budget in 1 / multiplier^2."""
        terms = self.terms
        return self.accountant.statistics * noise_for_one_step(terms.epsilon, terms.delta) ** 2

    @property
    def clip(self) -> float:
        """Noise lengthens the updates, so a clip that only followed them would grow for ever."""
        return max(1e-9, min(self._clip, self._tolerance / self.noise_multiplier))

    @property
    def noise_multiplier(self) -> float:
        """Calibrated on first use, unless a checkpoint has brought it."""
        self._noise = self._noise or self.accountant.noise_for(self._max_participations)
        return self._noise

    @property
    def update_clip(self) -> float:
        """The bound on a client's whole update; 0 where its samples' gradients are clipped."""
        return self.clip if self.is_of_clients else 0.0

    @property
    def noising(self) -> Noising:
        accountant = self.accountant
        return Noising(
            self.run,
            self.clip,
            self.is_adaptive,
            self.noise_multiplier,
            accountant.sampling_rate,
            accountant.steps,
            self._max_participations,
        )

    @property
    def participations(self) -> int:
        """By the client that has had most."""
        return self.journal.attempts if self.hides_cohort else int(self.journal.by_client.max())

    # A round

    def duties(self, duties: Duties) -> Duties:
        # The objective is of the training samples.
        allowed = ~Work.OBJECTIVE if self.has_exact_scores else Work.PERSONALISE
        return Duties(duties.train, duties.score & allowed, duties.final & allowed)

    def eligible(self, clients: Clients) -> Clients:
        if self.hides_cohort:
            return clients if self.journal.attempts < self._max_participations else clients[:0]
        return clients[self.journal.by_client[clients] < self._max_participations]

    def broadcast(self) -> Sequence[Message]:
        return [self.noising]

    def extra_bytes(self) -> int:
        # Without making the message, which would calibrate the noise before a resume brings it.
        return 0

    def open(self, current: Round) -> None:
        self.within = []
        if current.cohort or self.hides_cohort:
            self.journal.take(() if self.hides_cohort else current.cohort)
        if self.is_of_clients:
            # All count equally, and the divisor is fixed.
            current.cohort, current.rescales = dict.fromkeys(current.cohort, 1 / self._n_sc), False

    def on_reply(self, current: Round, reply: Reply) -> None:
        self.within.append(reply.metrics.get(WITHIN, 0.5))

    def on_updates(self, current: Round, updates: Iterator[Contribution]) -> Iterator[Contribution]:
        if self.is_of_clients:
            # The noise covers no more than the clip, whatever the client and the codec have done.
            return (replace(each, delta=shortened(each.delta, self.clip)) for each in updates)
        steps = float(self._run.model.local.counted(np.array(self.accountant.steps)))
        return (replace(each, steps=steps) for each in updates)

    def charge(self, current: Round, ledger: Ledger) -> bool:
        if not self._costs:
            return False
        traffic, pool, listeners = current.traffic, self._run.selector.pool, current.listeners
        down, is_broadcast = traffic.download.nbytes(listeners), self._run.schedule.broadcasts
        ledger.charge(listeners, down, 0, int(down.sum()) * is_broadcast)
        model_bytes = 0 if is_broadcast else traffic.download.most_bytes(pool, 1, False)
        each = traffic.limits.upload_cap + traffic.template.message_bytes + model_bytes
        each += 0 if is_broadcast else traffic.overhead.overheads.exchange
        self._costs.charge(ledger, each)
        if is_broadcast:
            traffic.download.note_received(listeners)
        traffic.retransmission.settle(ledger, int(pool[ledger.costs.price[pool].argmax()]))
        return True

    def on_total(self, current: Round, total: Vector) -> Vector:
        """For clients it adds the noise. It also sets the next clip."""
        shares = np.clip(self.within or [0.5], 0, 1)
        if self.is_of_clients:
            stream = secret_stream(self.terms.privacy_seed, "noise", current.number)
            of_total, of_count = (each / self._n_sc for each in deviations(self.noising))
            total = (total + of_total * stream.normal(len(total))).astype(np.float32)
            excess = current.aggregation.weight * (float(shares.mean()) - 0.5)
            share = 0.5 + excess + of_count * float(stream.normal(1)[0])
        else:
            # No client can carry the median, whatever it reports or claims to weigh.
            share = float(np.median(shares))
        if self.is_adaptive:
            self._clip = next_clip(self.clip, share, current.number)
        return total

    def record(self, result: RoundResult) -> RoundResult:
        if not self.hides_cohort:
            return result
        for client, reason in result.failures.items():
            tell_once(f"Client {self._run.federation.roster.names[client]} failed: {reason}")
        return result.anonymous()

    # Evaluation

    def may_keep(self, weights: Vector) -> bool:
        """Not even by exact scores, where they describe a whole protected client."""
        return not (self.terms.withholds_scores or self.is_of_clients)

    def published(self, scores: dict[str, float]) -> dict[str, float]:
        """The class counts of a simulation's test set would follow from some exact scores."""
        if not self.terms.withholds_scores:
            return scores
        kept = {name: value for name, value in scores.items() if name not in _BY_CLASS}
        return kept | {name: round(kept[name], 4) for name in kept.keys() & _RATIOS_OF_COUNTS}

    def open_final(self, final: Round) -> None:
        self._noised_counts = []
        # Noised scores are of the shared model, which is not worth any epsilon if it is incomplete.
        if not (self.scores and len(final.scorers)) or self._run.model.layout.local:
            return
        if query := self.scores.query(final.traffic.download.kept, self._decision):
            final.request = final.request.including(query)

    def on_final_reply(self, reply: Reply) -> None:
        self._noised_counts.append(reply.noised_counts)

    def close_final(self, final: Round, result: RoundResult) -> None:
        if self.scores:
            weights, decision = final.traffic.download.kept, self._decision
            if query := final.request.get(ScoreQuery):
                self.scores.receive(query, weights, decision, self._noised_counts)
            result.noised_test = self.scores.scores(weights, decision)

    @property
    def _decision(self) -> Decision | None:
        """At a threshold that needs no validation samples."""
        own = self._run.model.task.decision
        return own and (self._run.threshold.decision(own.positive, b"") or own)

    # Between rounds

    def checkpointed(self) -> dict[str, Stateful]:
        return super().checkpointed() | ({"secret_costs": self._costs} if self._costs else {})

    def state(self) -> State:
        return {
            "run": self.run,
            "clip": self.clip,
            "noise_multiplier": self.noise_multiplier,
            "epsilon": self.terms.epsilon,
            "most_turns": self._max_participations,
            "turns": self.journal.state(),
            "tolerance": None if self._tolerance == math.inf else self._tolerance,
            "has_exact_scores": self.has_exact_scores,
            "scores": self.scores and [self.scores.noise_multiplier, self.scores.allowed],
        }

    def restore(self, state: State) -> None:
        """The noise stays as it was, so only a larger epsilon buys more rounds."""
        self.run, self._clip, self._noise = state["run"], state["clip"], state["noise_multiplier"]
        self._max_participations, self._tolerance = (
            state["most_turns"],
            state.get("tolerance") or math.inf,
        )
        self.has_exact_scores |= state.get("has_exact_scores", True)
        self.journal.restore(state["turns"])
        if not state.get("scores"):
            self.scores = None
        else:
            self.scores = self.scores or ScoreRelease(1, [1], self.journal)
            self.scores.noise_multiplier, self.scores.allowed = state["scores"]
        if self.terms.epsilon != state["epsilon"]:
            if self.scores:
                # The longer run's model is scored too, if the larger budget can pay for that.
                self.scores.allowed += 1
                self.scores.allowed -= not self.accountant.allows(
                    self._noise, self._max_participations
                )
            self._max_participations = self.accountant.most_turns(self._noise)


def has_exact_scores(are_asked_for: bool, federation: Federation) -> bool:
    """Whether any client of a private run sends scores without noise."""
    if federation.data:
        return are_asked_for
    return any(card.scores in ("all", "test") for card in federation.cards)


def _classifies(task: Task) -> bool:
    # Late, as it needs torch.
    from fedmoo_app.tasks.classification import Classification

    return isinstance(task, Classification)
