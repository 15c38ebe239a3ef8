"""Tells the user what a load left out or changed, once for all processes of a run.

`tell_once` is for the terminal alone. A note that bears on a run's result goes through
`tell_and_keep`, which also brings it to the run's summary: see `runs.diagnostics.opening`.
"""

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from fedmoo_app.base.text import plain

# Flower's server and Ray's workers load the data again; they inherit what was already told.
_VARIABLE = "FEDMOO_NOTES_TOLD"
_REMEMBERED = 200
_KEPT: ContextVar[tuple[list[str], bool] | None] = ContextVar("kept notes", default=None)


@functools.cache
def tell_once(message: str) -> None:
    told = os.environ.get(_VARIABLE, "").split()
    digest = hashlib.sha256(ascii(message).encode()).hexdigest()[:16]
    if digest not in told:
        os.environ[_VARIABLE] = " ".join([*told, digest][-_REMEMBERED:])
        logging.getLogger("fedmoo").warning(plain(message))


def tell_and_keep(note: str, *, quotes_data: bool = True) -> None:
    """`note` has no closing full stop. A private run keeps it only if it tells nothing of data."""
    tell_once(f"Note: {note}.")
    if keeping := _KEPT.get():
        notes, is_private = keeping
        if not (is_private and quotes_data):
            notes.append(note)


@contextlib.contextmanager
def kept_notes(is_private: bool) -> Iterator[list[str]]:
    """Collects what `tell_and_keep` is given meanwhile, even if it was told before."""
    notes: list[str] = []
    token = _KEPT.set((notes, is_private))
    try:
        yield notes
    finally:
        _KEPT.reset(token)


def case_clash(values: Iterable[str], where: str) -> list[str]:
    """A note on the first two values that differ in case alone, if there are any."""
    first: dict[str, str] = {}
    for value in values:
        if (other := first.setdefault(value.casefold(), value)) != value:
            return [f'"{other}" and "{value}" {where} count as different values']
    return []
