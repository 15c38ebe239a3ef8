"""Which rounds there are, which of them are evaluated, and who gets each model."""

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.cost import Downlink
from fedmoo_app.base.seeds import generator
from fedmoo_app.base.traffic import evaluations_in
from fedmoo_app.server.keys import EvaluationKeys
from fedmoo_app.strategies.selectors.enrolment import Clients


class Schedule(EvaluationKeys):
    num_server_rounds: int
    downlink: Downlink
    # Whether the clients have anything to score that the server cannot.
    clients_score: bool
    # If so, they score the model that would be saved, and not the one that a round sends.
    keep_best: bool

    def scorer_count(self, n_ac: int) -> int:
        return n_ac if self.eval_clients == "all" else min(n_ac, self.eval_clients)

    def scorers(self, pool: Clients, seed: int, prices: NDArray[np.float64] | None) -> Clients:
        """The same at every evaluation, so that its scores can be compared with the last's.

        With `prices`, they are the cheapest.
        """
        order = generator(seed, "scorers").permutation(pool)
        order = order if prices is None else order[np.argsort(prices[order], stable=True)]
        return np.sort(order[: self.scorer_count(len(pool))])

    @property
    def broadcasts(self) -> bool:
        return self.downlink == "broadcast"

    def scoring_rounds_from(self, first: int) -> int:
        """How many rounds from that one on, and before the last, are scored."""
        return self.evaluations_from(first) if self.clients_score and not self.keep_best else 0

    def evaluations_from(self, first: int) -> int:
        earlier = evaluations_in(max(1, first), self.eval_every)
        return max(0, int(evaluations_in(self.num_server_rounds, self.eval_every) - earlier))

    def is_evaluated(self, server_round: int) -> bool:
        return self.eval_every > 0 and server_round > 0 and server_round % self.eval_every == 0

    def is_scored(self, server_round: int) -> bool:
        """Whether clients score that round's model, on receiving it for the next."""
        return self.clients_score and not self.keep_best and self.is_evaluated(server_round)
