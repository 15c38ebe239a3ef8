"""The server's side of differential privacy: the budget, the clip and, for clients, the noise."""

import secrets

import numpy as np

from fedmoo_app.data.federation import most_credible
from fedmoo_app.privacy.accounting import Accountant
from fedmoo_app.privacy.clipping import deviations, next_clip
from fedmoo_app.privacy.randomness import secret_stream
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.protection import Noising, Terms
from fedmoo_app.records.checkpoint import State
from fedmoo_app.server.private_selection import Poisson
from fedmoo_app.server.turns import Turns
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.strategies.selectors.base import Cohort, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients

_FIRST_CLIP = {"client": 0.3, "sample": 1.0}


class Privacy:
    """Where the cohort `is_secret`, every round is a turn of every client."""

    def __init__(
        self, terms: Terms, clip: float | str, selector: Selector, local: LocalTraining
    ) -> None:
        self.terms, enrolment = terms, selector.enrolment
        self.is_secret, self.is_of_clients = (
            isinstance(selector, Poisson),
            terms.privacy == "client",
        )
        self.is_adaptive = clip == "adaptive" or (clip == "auto" and self.is_of_clients)
        self.clip = _FIRST_CLIP[terms.privacy] if isinstance(clip, str) else clip
        self.turns, self.run = Turns(len(enrolment.roster)), secrets.token_hex(12)
        self._n_sc, rounds = enrolment.n_sc, local.settings.num_server_rounds
        rate, steps = selector.highest_chance if isinstance(selector, Poisson) else 1.0, 1
        if not self.is_of_clients:
            # One rate for all, so that one multiplier serves them and one epsilon holds.
            sizes = enrolment.roster.sizes[selector.pool]
            # No claim of one client may set everyone's steps.
            usual = np.array([round(sizes.clip(max=most_credible(sizes)).mean())])
            rate, steps = 1 / float(local.batches(usual)[0]), int(local.steps_taken(usual)[0])
        self.accountant = Accountant(terms.epsilon, terms.delta, rate, steps)
        self._most_turns = rounds if self.is_secret else -(-rounds * self._n_sc // enrolment.n_ac)
        self._noise = 0.0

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

    def released(self, reduced: Vector, within: float, answered: float, number: int) -> Vector:
        """The update of round `number`; it also sets the next clip.

        `answered` is the weight of those who did, and `within` the weighted sum of their reports.
        """
        if self.is_of_clients:
            stream = secret_stream(self.terms.privacy_seed, "noise", number)
            total, count = (each / self._n_sc for each in deviations(self.noising))
            reduced = (reduced + total * stream.normal(len(reduced))).astype(np.float32)
            share = 0.5 + within - answered / 2 + count * float(stream.normal(1)[0])
        else:
            share = within / answered
        if self.is_adaptive:
            self.clip = next_clip(self.clip, share, number)
        return reduced

    def state(self) -> State:
        return {
            "run": self.run,
            "clip": self.clip,
            "noise_multiplier": self.noise_multiplier,
            "epsilon": self.terms.epsilon,
            "most_turns": self._most_turns,
            "turns": self.turns.state(),
        }

    def restore(self, state: State) -> None:
        """The noise stays as it was, so only a larger epsilon buys more rounds."""
        self.run, self.clip, self._noise = state["run"], state["clip"], state["noise_multiplier"]
        self._most_turns = state["most_turns"]
        if self.terms.epsilon != state["epsilon"]:
            self._most_turns = self.accountant.most_turns(self._noise)
        self.turns.restore(state["turns"])
