"""Methods by name, written `name` or `name:number` in run config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.plugins import build_plugin
from fedmoo_app.base.text import finite_number

Factory = TypeVar("Factory")
_Factory_co = TypeVar("_Factory_co", covariant=True)
Built = TypeVar("Built")


@dataclass(frozen=True)
class Number:
    """The number that may follow a method's name."""

    meaning: str
    default: float
    is_valid: Callable[[float], bool]
    # True if the method finds its own where none is given. `default` is then only an example.
    is_automatic: bool = False


@dataclass(frozen=True)
class Method(Generic[_Factory_co]):
    factory: _Factory_co
    number: Number | None = None


def look_up(
    key: str, spec: str, methods: Mapping[str, Method[Factory]], alternative: str = ""
) -> tuple[Factory, tuple[float, ...]]:
    """The method that `spec` names, and its number if it takes one: `factory(*numbers)`."""
    name, colon, text = (part.strip() for part in spec.partition(":"))
    if name not in methods:
        first = next(iter(methods))
        problem = f"is not one of {', '.join(methods)}{alternative}"
        raise SettingError(key, spec, problem, _example(first, methods[first].number))
    method = methods[name]
    if method.number is None:
        if colon:
            raise SettingError(key, spec, f"{name} takes no number", name)
        return method.factory, ()
    if method.number.is_automatic and not colon:
        return method.factory, ()
    number = finite_number(text) if colon else method.number.default
    if number is None or not method.number.is_valid(number):
        problem = f"{name} takes {method.number.meaning}"
        raise SettingError(key, spec, problem, _example(name, method.number))
    return method.factory, (number,)


def build_method(
    key: str,
    spec: str,
    methods: Mapping[str, Method[Callable[..., Built]]],
    base: type[Built],
    *arguments: object,
) -> Built:
    """One of `methods`, or the user's own subclass of `base`."""
    if names_user_code(spec, methods):
        return build_plugin(key, spec, base, *arguments)
    factory, numbers = look_up(key, spec, methods, " or module:Class")
    return factory(*arguments, *numbers)


def is_none(spec: str) -> bool:
    """For a key whose method is optional."""
    return spec.strip().lower() in ("", "none")


def names_user_code(spec: str, methods: Mapping[str, object]) -> bool:
    """Whether `spec` reads as `module:function` rather than as a method's name."""
    name, _, rest = spec.partition(":")
    return name.strip() not in methods and rest.partition(":")[0].isidentifier()


def _example(name: str, number: Number | None) -> str:
    return f"{name}:{number.default:g}" if number else name
