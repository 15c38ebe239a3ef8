"""Tells the user what a load left out or changed, once for all processes of a run."""

import functools
import hashlib
import logging
import os
from collections.abc import Iterable

from fedmoo_app.base.text import plain

# Flower's server and Ray's workers load the data again; they inherit what was already told.
_VARIABLE = "FEDMOO_NOTES_TOLD"
_REMEMBERED = 200


@functools.cache
def tell_once(message: str) -> None:
    told = os.environ.get(_VARIABLE, "").split()
    digest = hashlib.sha256(ascii(message).encode()).hexdigest()[:16]
    if digest not in told:
        os.environ[_VARIABLE] = " ".join([*told, digest][-_REMEMBERED:])
        logging.getLogger("fedmoo").warning(plain(message))


def case_clash(values: Iterable[str], where: str) -> list[str]:
    """A note on the first two values that differ in case alone, if there are any."""
    first: dict[str, str] = {}
    for value in values:
        if (other := first.setdefault(value.casefold(), value)) != value:
            return [f'"{other}" and "{value}" {where} count as different values']
    return []
