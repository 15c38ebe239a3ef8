"""Power-of-Choice (Cho, Wang and Joshi, 2020)."""

from fedmoo_app.strategies.selectors.base import Cohort, Demand, Probe, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment


class PowerOfChoice(Selector):
    """Draws d candidates by their data and trains the n_sc with the highest loss. Their updates
    count equally, since the draw has already weighed their data.
    """

    def __init__(self, enrolment: Enrolment, candidates_per_place: float) -> None:
        super().__init__(enrolment)
        self._d = min(enrolment.n_ac, round(candidates_per_place * enrolment.n_sc))

    def demand(self, server_round: int) -> Demand:
        return Demand(self._d, self.enrolment.n_sc)

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        importance = self.enrolment.roster.importance[present]
        candidates = self.rng(server_round).choice(
            present, min(self._d, len(present)), replace=False, p=importance / importance.sum()
        )
        losses = probe.objectives(candidates)
        highest = sorted(losses, key=lambda client: -losses[client])[: self.enrolment.n_sc]
        return {client: 1 / len(highest) for client in highest}
