"""Users' own code, named as `module:function` or `module:Class`."""

import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.text import finite_number

Base = TypeVar("Base")
# Where it is set, a run may name only these modules, between commas.
TRUSTED_MODULES = "FEDMOO_TRUSTED_MODULES"


def load_callable(key: str, reference: str, example: str) -> Callable[..., Any]:
    """Import what the run-config `key` refers to."""
    module_name, _, attribute = reference.partition(":")
    trusted = os.environ.get(TRUSTED_MODULES)
    if trusted is not None and module_name not in map(str.strip, trusted.split(",")):
        problem = f"module {module_name!r} is not among this machine's {TRUSTED_MODULES}"
        raise SettingError(key, reference, problem, example)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        problem = f"module {module_name!r} cannot be imported ({error})"
        raise SettingError(key, reference, problem, example) from error
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        kind = "class" if attribute[:1].isupper() else "function"
        problem = f"module {module_name!r} has no {kind} {attribute!r}"
        raise SettingError(key, reference, problem, example)
    if trusted is not None and not _offers(module, attribute):
        problem = f"module {module_name!r} only imports {attribute!r}, and its __all__ lacks it"
        raise SettingError(key, reference, problem, example)
    return function


def _offers(module: ModuleType, name: str) -> bool:
    """Trust in a module is none in all that it has imported, such as `shutil.rmtree`."""
    origin = getattr(getattr(module, name), "__module__", "")
    return f"{origin}.".startswith(f"{module.__name__}.") or name in getattr(module, "__all__", ())


def load_subclass(key: str, reference: str, base: type[Base], example: str) -> type[Base]:
    found = load_callable(key, reference, example)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SettingError(key, reference, f"is no subclass of fedmoo_app.{base.__name__}", example)
    return found


def build_plugin(key: str, spec: str, base: type[Base], *arguments: object) -> Base:
    """From `module:Class` or `module:Class:NUMBER`. The number is its last argument."""
    example = f"my_methods:My{base.__name__}"
    module, name, *rest = (part.strip() for part in spec.split(":", 2))
    numbers = list(map(finite_number, rest))
    if None in numbers:
        raise SettingError(key, spec, "only a number may follow the class", f"{example}:0.1")
    kind = load_subclass(key, f"{module}:{name}", base, example)
    try:
        return kind(
            *arguments, *(int(n) if rest[0].isdecimal() else n for n in numbers if n is not None)
        )
    except FedmooError:
        raise
    except Exception as error:
        raise SettingError(key, spec, f"cannot be built: {error!r}", example) from error


def require_override(
    key: str, spec: str, built: object, base: type, names: tuple[str, ...]
) -> None:
    """A misspelt method would silently leave the base class's in place."""
    if all(getattr(type(built), name) is getattr(base, name) for name in names):
        problem = f"overrides none of {', '.join(names)}, so it would change nothing"
        raise SettingError(key, spec, problem, f"my_methods:My{base.__name__}")
