"""FedAvg's sampling (McMahan et al., 2017)."""

from fedmoo_app.strategies.selectors.base import Cohort, Probe, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients


class Uniform(Selector):
    draws_plainly = True

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        return self.drawn_uniformly(present, self.enrolment.n_sc, server_round)
