"""Imports the packages of the optional extra `hub`."""

import importlib
from types import ModuleType

from fedmoo_app.base.errors import FedmooError


def import_hub_extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FedmooError(
            f'needs the extra "hub" ({error}); in the checkout: pip install ".[hub]"'
        ) from error
