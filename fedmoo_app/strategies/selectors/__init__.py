"""Selectors by name."""

from fedmoo_app.base.registry import Method, Number, look_up, names_user_code
from fedmoo_app.strategies.selectors.base import Selector
from fedmoo_app.strategies.selectors.cost_aware import CostAware
from fedmoo_app.strategies.selectors.criticalfl import CriticalFL
from fedmoo_app.strategies.selectors.custom import Custom, load_selector
from fedmoo_app.strategies.selectors.divfl import DivFL
from fedmoo_app.strategies.selectors.enrolment import Enrolment
from fedmoo_app.strategies.selectors.filfl import FilFL
from fedmoo_app.strategies.selectors.oort import Oort
from fedmoo_app.strategies.selectors.power_of_choice import PowerOfChoice
from fedmoo_app.strategies.selectors.uniform import Cyclic, Uniform

# Each is built from the enrolment and its own number.
SELECTORS: dict[str, Method[type[Selector]]] = {
    "cost-aware": Method(CostAware),
    "uniform": Method(Uniform),
    "cyclic": Method(Cyclic),
    "divfl": Method(DivFL),
    "filfl": Method(
        FilFL, Number("the rounds between filters, from 1", 5, lambda n: n >= 1 and n == int(n))
    ),
    "criticalfl": Method(
        CriticalFL, Number("a threshold of 0 or more", 0.01, lambda threshold: threshold >= 0)
    ),
    "power-of-choice": Method(
        PowerOfChoice, Number("the candidates for each place, from 1", 2, lambda d: 1 <= d <= 1e9)
    ),
    "oort": Method(
        Oort, Number("a slowness penalty from 0 to 10", 2, lambda penalty: 0 <= penalty <= 10)
    ),
}


def selector_class(spec: str) -> type[Selector]:
    """For what it declares, which decides how the data are split and how a run is planned."""
    return load_selector(spec) if names_user_code(spec, SELECTORS) else _built_in(spec)[0]


def enrols_by_own_rule(spec: str) -> bool:
    """True for a user's selector that chooses its pool itself, which may then lack any class."""
    return selector_class(spec).enrol not in (Selector.enrol, CostAware.enrol)


def build_selector(spec: str, enrolment: Enrolment) -> Selector:
    if names_user_code(spec, SELECTORS):
        return Custom(spec, enrolment)
    kind, numbers = _built_in(spec)
    return kind(enrolment, *numbers)


def _built_in(spec: str) -> tuple[type[Selector], tuple[float, ...]]:
    return look_up("selector", spec, SELECTORS, " or module:Class")
