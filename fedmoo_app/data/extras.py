"""Imports the packages of the optional extras."""

import importlib
from types import ModuleType

from fedmoo_app.base.errors import FedmooError


def import_extra(extra: str, module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FedmooError(
            f'needs the extra "{extra}" ({error}); in the checkout: pip install ".[{extra}]"'
        ) from error
