"""A user's own selector, named as `module:Class`."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real

import numpy as np

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.plugins import load_subclass
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.records.checkpoint import State
from fedmoo_app.strategies.selectors.base import Cohort, Demand, Probe, Selector
from fedmoo_app.strategies.selectors.enrolment import Clients, Enrolment

_EXAMPLE = "my_selectors:RoundRobin"


def load_selector(spec: str) -> type[Selector]:
    found = load_subclass("selector", spec.strip(), Selector, _EXAMPLE)
    if found.select is Selector.select:
        raise SettingError("selector", spec, "has no select method of its own", _EXAMPLE)
    return found


class Custom(Selector):
    """Passes every call on, and checks the answers that the ledger and the average rely on."""

    def __init__(self, spec: str, enrolment: Enrolment) -> None:
        self._spec, self._own = spec, load_selector(spec)(enrolment)
        if not hasattr(self._own, "pool"):
            problem = "its __init__ must call super().__init__(enrolment)"
            raise SettingError("selector", spec, problem, _EXAMPLE)
        self.signals = self._own.signals
        super().__init__(enrolment)

    def enrol(self) -> Clients:
        pool, admission = np.asarray(self._own.pool), self.enrolment.admission
        n_ac, members = self.enrolment.n_ac, set(pool.ravel().tolist())
        if pool.dtype.kind not in "iu" or pool.shape != (n_ac,) or len(members) != n_ac:
            problem = f"enrol must return {n_ac} different client numbers (n-ac)"
        elif not members.issubset(np.flatnonzero(admission.eligible).tolist()):
            problem = "enrol returned a client that is excluded or does not exist"
        elif not members.issuperset(np.flatnonzero(admission.required).tolist()):
            problem = "enrol left out one of required-clients"
        else:
            return pool.astype(np.int64)
        raise SettingError("selector", self._spec, problem, _EXAMPLE)

    def select(self, server_round: int, present: Clients, probe: Probe) -> Cohort:
        cohort = self._own.select(server_round, present.copy(), probe)
        if problem := _fault(cohort, set(present.tolist()), self.demand(server_round).uploads):
            raise FedmooError(f"selector={self._spec}, round {server_round}: select {problem}.")
        return {int(client): float(weight) for client, weight in cohort.items()}

    def demand(self, server_round: int) -> Demand:
        demand = self._own.demand(server_round)
        is_pair = isinstance(demand, Sequence) and len(demand) == 2
        if not (is_pair and all(isinstance(count, Real) and count >= 0 for count in demand)):
            raise FedmooError(
                f"selector={self._spec}, round {server_round}: demand returned {demand!r}, not "
                "Demand(downloads, uploads) with two counts of 0 or more."
            )
        return Demand(*demand)

    def observe(self, client: int, delta: Vector, metrics: Mapping[str, float]) -> None:
        self._own.observe(client, delta, metrics)

    def conclude(self, server_round: int, failed: Sequence[int]) -> None:
        self._own.conclude(server_round, failed)

    def state(self) -> State:
        return self._own.state()

    def restore(self, state: State) -> None:
        self._own.restore(state)


def _fault(cohort: object, present: set[int], most: int) -> str:
    if not isinstance(cohort, Mapping):
        return "must return a dict of client numbers and weights, such as self.averaged(clients)"
    for client, weight in cohort.items():
        if not isinstance(client, Integral) or int(client) not in present:
            return f"returned client {client!r}, which is not among those present"
        if not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
            return f"gave client {client} the weight {weight}; weights are finite and above 0"
    if len(cohort) > most:
        return f"returned {len(cohort)} clients, but n-sc, or its own demand, allows {most}"
    return ""
