"""Selectors that differ from the built-in ones in one respect, for `selector-variants.toml`."""

from fedmoo_app.strategies.selectors.cost_aware import CostAware
from fedmoo_app.strategies.selectors.oort import Oort


class Normalised(CostAware):
    """The cohort's weights add up to 1, which gives up being unbiased."""

    def select(self, server_round, present, probe):
        cohort = super().select(server_round, present, probe)
        return {client: weight / sum(cohort.values()) for client, weight in cohort.items()}


class OortsDefaults(Oort):
    """Those of `training/argParser.py` in its authors' code."""

    cut_off, first_percentile, pacer_step = 0.7, 100, 10

    def __init__(self, enrolment):
        super().__init__(enrolment, 2)


class OortsDefaultsWithPenalty(OortsDefaults):
    first_percentile = 30
