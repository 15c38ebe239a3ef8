"""Selectors by name."""

from collections.abc import Callable

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.registry import Method, Number, look_up, names_user_code
from fedmoo_app.strategies.selectors.base import Selector
from fedmoo_app.strategies.selectors.cost_aware import CostAware
from fedmoo_app.strategies.selectors.criticalfl import CriticalFL
from fedmoo_app.strategies.selectors.custom import Custom
from fedmoo_app.strategies.selectors.divfl import DivFL
from fedmoo_app.strategies.selectors.enrolment import Enrolment
from fedmoo_app.strategies.selectors.filfl import FilFL
from fedmoo_app.strategies.selectors.oort import Oort
from fedmoo_app.strategies.selectors.power_of_choice import PowerOfChoice
from fedmoo_app.strategies.selectors.uniform import Uniform

SELECTORS: dict[str, Method[Callable[[Enrolment, float], Selector]]] = {
    "cost-aware": Method(lambda enrolment, _: CostAware(enrolment)),
    "uniform": Method(lambda enrolment, _: Uniform(enrolment)),
    "divfl": Method(lambda enrolment, _: DivFL(enrolment)),
    "filfl": Method(
        lambda enrolment, period: FilFL(enrolment, int(period)),
        Number("the rounds between filters, from 1", 5, lambda n: n >= 1 and n == int(n)),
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


def build_selector(spec: str, enrolment: Enrolment, has_held_out: bool = False) -> Selector:
    if names_user_code(spec, SELECTORS):
        return Custom(spec.strip(), enrolment)
    factory, number = look_up("selector", spec, SELECTORS, " or module:Class")
    selector = factory(enrolment, number)
    if selector.needs_held_out and not has_held_out:
        problem = "needs samples of the coordinator's own, and with sites it has none"
        raise SettingError("selector", spec, problem, "cost-aware")
    return selector
