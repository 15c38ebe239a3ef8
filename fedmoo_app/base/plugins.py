"""Users' own code, named as `module:function`."""

import importlib
from collections.abc import Callable
from typing import Any

from fedmoo_app.base.errors import SettingError


def load_callable(key: str, reference: str, example: str) -> Callable[..., Any]:
    """Import what the run-config `key` refers to."""
    module_name, _, attribute = reference.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        problem = f"module {module_name!r} cannot be imported ({error})"
        raise SettingError(key, reference, problem, example) from error
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        problem = f"module {module_name!r} has no function {attribute!r}"
        raise SettingError(key, reference, problem, example)
    return function
