"""`criteria` and `constraints`, as they are written."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.plugins import load_callable
from fedmoo_app.base.registry import Method, Number, is_none, look_up, names_user_code
from fedmoo_app.base.text import finite_number
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.protocol.settings import USUAL_COEFFICIENTS
from fedmoo_app.strategies.criteria import (
    L1,
    L2,
    Criterion,
    Proximal,
    Rate,
    Reference,
    UserCriterion,
)
from fedmoo_app.strategies.fairness import GroupCriterion, Opportunity, Parity, WorstLoss

_EXAMPLE = "parity:sex<=0.05"


def _coefficient(default: float) -> Number:
    return Number("a coefficient from 0 to 1e15", default, lambda value: 0 <= value <= 1e15)


_BY_COLUMN: dict[str, Method[Callable[..., Criterion | GroupCriterion]]] = {
    "parity": Method(Parity, _coefficient(1)),
    "opportunity": Method(Opportunity, _coefficient(1)),
}
CRITERIA: dict[str, Method[Callable[..., Criterion | GroupCriterion]]] = {
    "l2": Method(L2, _coefficient(USUAL_COEFFICIENTS["l2"])),
    "l1": Method(L1, _coefficient(USUAL_COEFFICIENTS["l1"])),
    "proximal": Method(Proximal, _coefficient(0.05)),
    "rate": Method(Rate, _coefficient(0.005)),
    "reference": Method(Reference, _coefficient(1)),
    "worst-loss": Method(WorstLoss, _coefficient(1)),
    **_BY_COLUMN,
}


@dataclass(frozen=True)
class Term:
    """S_j = coefficient * criterion. A constraint holds it to `limit`."""

    spec: str
    coefficient: float
    criterion: Criterion | GroupCriterion
    limit: float | None = None

    @property
    def key(self) -> str:
        return "criteria" if self.limit is None else "constraints"


def parse_criteria(text: str) -> list[Term]:
    """Read `name:coefficient` and `module:function:coefficient` entries between commas."""
    specs = _entries(text)
    for spec in specs:
        if ("<" in spec and not spec.startswith(tuple(_BY_COLUMN))) or "<=" in spec:
            raise SettingError("criteria", text, "takes no limits; constraints does", "l2:0.01")
    return _distinct("criteria", text, [_term("criteria", spec) for spec in specs])


def parse_constraints(text: str) -> list[Term]:
    """Read `criterion<=limit` entries between commas."""
    entries = [] if is_none(text) else _entries(text)
    return _distinct("constraints", text, [_constraint(entry) for entry in entries])


def group_columns(terms: list[Term]) -> tuple[str, ...]:
    columns = (term.criterion.column for term in terms if isinstance(term.criterion, Parity))
    return tuple(dict.fromkeys(columns))


def _entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def _distinct(key: str, text: str, terms: list[Term]) -> list[Term]:
    specs = [term.spec for term in terms]
    for spec in specs:
        if specs.count(spec) > 1:
            example = "l2:0.01,proximal:0.05" if key == "criteria" else _EXAMPLE
            raise SettingError(key, text, f"lists {spec} twice", example)
    return terms


def _constraint(entry: str) -> Term:
    parts = re.fullmatch(r"(.+?)\s*(?:<=?|\u2264)\s*([^<]+)", entry)
    limit = finite_number(parts[2]) if parts else None
    if not parts or "<" in parts[1] or limit is None or abs(limit) > 1e15:
        problem = "needs a criterion, <= and a number with a decimal point; commas part constraints"
        raise SettingError("constraints", entry, problem, _EXAMPLE)
    term = _term("constraints", parts[1])
    if isinstance(term.criterion, Parity) and limit > term.coefficient > 0:
        raise SettingError("constraints", entry, "limits a share, so 5% is 0.05", _EXAMPLE)
    if term.coefficient == 0:
        raise SettingError("constraints", entry, "needs a coefficient above 0, or none", _EXAMPLE)
    # The limit is on the criterion itself, and not on its usual coefficient times that.
    return replace(term, limit=limit, coefficient=term.coefficient if ":" in term.spec else 1.0)


def _term(key: str, spec: str) -> Term:
    name, _, rest = (part.strip() for part in spec.partition(":"))
    ending = "<=0.05" * (key == "constraints")
    if name.lower() in _BY_COLUMN:
        column, colon, number = rest.rpartition(":")
        if not colon or finite_number(number) is None:
            column, number = rest, "1"
        if not normalise_name(column):
            raise SettingError(key, spec, "needs the groups' column", f"{name}:sex{ending}")
        factory, (coefficient,) = look_up(key, f"{name.lower()}:{number}", _BY_COLUMN)
        return Term(spec, coefficient, factory(normalise_name(column)))
    if not names_user_code(spec, CRITERIA):
        try:
            factory, (coefficient,) = look_up(key, spec, CRITERIA, " or module:function")
        except SettingError as error:
            _, _, problem, example = error.args
            raise SettingError(key, spec, problem, _EXAMPLE if ending else example) from None
        return Term(spec, coefficient, factory())
    example = f"my_criteria:smoothness{ending or ':0.1'}"
    module, function, *numbers = spec.split(":", 2)
    given, allowed = finite_number(numbers[0]) if numbers else 1.0, _coefficient(1)
    if given is None or not allowed.is_valid(given):
        raise SettingError(key, spec, f"{function} takes {allowed.meaning}", example)
    return Term(spec, given, UserCriterion(load_callable(key, f"{module}:{function}", example)))
