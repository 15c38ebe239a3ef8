"""The server's side of differential privacy: the budget, the clip and, for clients, the noise."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmoo_app.data.federation import Federation, most_credible
from fedmoo_app.privacy.accounting import Accountant, noise_for_one_step
from fedmoo_app.privacy.clipping import deviations, next_clip, usual_weight
from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.protection import Noising, Terms
from fedmoo_app.records.checkpoint import State
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.server.model import ServerModel
from fedmoo_app.server.private_selection import Poisson
from fedmoo_app.server.score_release import ScoreRelease
from fedmoo_app.server.turns import Turns
from fedmoo_app.strategies.selectors.base import Cohort, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients

_FIRST_CLIP = {"client": 0.3, "sample": 1.0}


class Privacy:
    """Where the cohort `is_secret`, every round is a turn of every client."""

    def __init__(
        self,
        terms: Terms,
        clip: float | str,
        selector: Selector,
        model: ServerModel,
        federation: Federation,
        momentum: float,
    ) -> None:
        self.terms, enrolment, local = terms, selector.enrolment, model.local
        self.is_secret, self.is_of_clients = (
            isinstance(selector, Poisson),
            terms.privacy == "client",
        )
        # Where the unit is a subject.
        self.subject_columns = (
            [] if self.is_of_clients else sorted(federation.subject_columns - {""})
        )
        self.is_adaptive = clip == "adaptive" or (clip == "auto" and self.is_of_clients)
        self._clip = _FIRST_CLIP[terms.privacy] if isinstance(clip, str) else clip
        self._schema, self.turns = federation.noised, Turns(len(enrolment.roster))
        self.run = self._schema.run if self._schema else secrets.token_hex(12)
        self.has_exact_scores = has_exact_scores(terms.exact_scores, federation)
        self.scores: ScoreRelease | None = None
        self._n_sc, rounds = enrolment.n_sc, local.settings.num_server_rounds
        rate, steps = selector.highest_chance if isinstance(selector, Poisson) else 1.0, 1
        if not self.is_of_clients:
            # One rate for all, so that one multiplier serves them and one epsilon holds.
            pooled = enrolment.roster.sizes[selector.pool]
            # No claim of one client may set everyone's steps.
            usual = np.array([round(pooled.clip(max=most_credible(pooled)).mean())])
            rate, steps = 1 / float(local.batches(usual)[0]), int(local.steps_taken(usual)[0])
        self._training = Accountant(terms.epsilon, terms.delta, rate, steps)
        self._most_turns = rounds if self.is_secret else -(-rounds * self._n_sc // enrolment.n_ac)
        self._noise = 0.0
        # The clip at a multiplier of 1, at which the run's noise adds up to a usual weight.
        self._tolerance = (
            usual_weight(model.layout) * (1 - momentum) * self._n_sc / math.sqrt(rounds)
        )
        if not (self.is_adaptive and self.is_of_clients):
            self._tolerance = math.inf

    def set_aside_for_scores(self, cards: Sequence[SiteCard]) -> None:
        """Before the noise is calibrated, if any site sends none but noised ones."""
        if any(card.scores == "noised" for card in cards):
            sizes = [card.size for card in cards if card.scores != "none"]
            noise = noise_for_one_step(self.terms.epsilon, self.terms.delta)
            self.scores = ScoreRelease(noise, sizes, self.turns)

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
        self._noise = self._noise or self.accountant.noise_for(self._most_turns)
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
            self._most_turns,
        )

    @property
    def turns_taken(self) -> int:
        """By the client that has had most."""
        return self.turns.attempts if self.is_secret else int(self.turns.by_client.max())

    def with_turns_left(self, clients: Clients) -> Clients:
        if self.is_secret:
            return clients if self.turns.attempts < self._most_turns else clients[:0]
        return clients[self.turns.by_client[clients] < self._most_turns]

    def booked(self, cohort: Cohort) -> Cohort:
        """Under a client's privacy all count equally, and the divisor is fixed."""
        self.turns.take(() if self.is_secret else cohort)
        return dict.fromkeys(cohort, 1 / self._n_sc) if self.is_of_clients else cohort

    def released(
        self, reduced: Vector, reports: Sequence[float], answered: float, number: int
    ) -> Vector:
        """The update of round `number`; it also sets the next clip.

        `answered` is the weight of those who did. `reports` has each one's share of gradients or
        updates within the clip, or under masks their mean.
        """
        shares = np.clip(reports or [0.5], 0, 1)
        if self.is_of_clients:
            stream = secret_stream(self.terms.privacy_seed, "noise", number)
            total, count = (each / self._n_sc for each in deviations(self.noising))
            reduced = (reduced + total * stream.normal(len(reduced))).astype(np.float32)
            excess = answered * (float(shares.mean()) - 0.5)
            share = 0.5 + excess + count * float(stream.normal(1)[0])
        else:
            # No client can carry the median, whatever it reports or claims to weigh.
            share = float(np.median(shares))
        if self.is_adaptive:
            self._clip = next_clip(self.clip, share, number)
        return reduced

    def state(self) -> State:
        return {
            "run": self.run,
            "clip": self.clip,
            "noise_multiplier": self.noise_multiplier,
            "epsilon": self.terms.epsilon,
            "most_turns": self._most_turns,
            "turns": self.turns.state(),
            "tolerance": None if self._tolerance == math.inf else self._tolerance,
            "has_exact_scores": self.has_exact_scores,
            "scores": self.scores and [self.scores.noise_multiplier, self.scores.allowed],
        }

    def restore(self, state: State) -> None:
        """The noise stays as it was, so only a larger epsilon buys more rounds."""
        self.run, self._clip, self._noise = state["run"], state["clip"], state["noise_multiplier"]
        self._most_turns, self._tolerance = state["most_turns"], state.get("tolerance") or math.inf
        self.has_exact_scores |= state.get("has_exact_scores", True)
        self.turns.restore(state["turns"])
        if not state.get("scores"):
            self.scores = None
        else:
            self.scores = self.scores or ScoreRelease(1, [1], self.turns)
            self.scores.noise_multiplier, self.scores.allowed = state["scores"]
        if self.terms.epsilon != state["epsilon"]:
            if self.scores:
                # The longer run's model is scored too, if the larger budget can pay for that.
                self.scores.allowed += 1
                self.scores.allowed -= not self.accountant.allows(self._noise, self._most_turns)
            self._most_turns = self.accountant.most_turns(self._noise)


def has_exact_scores(are_asked_for: bool, federation: Federation) -> bool:
    """Whether any client of a private run sends scores without noise."""
    if federation.data:
        return are_asked_for
    return any(card.scores in ("all", "test") for card in federation.cards)
