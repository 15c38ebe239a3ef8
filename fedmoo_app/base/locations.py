"""Per-user folders."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

# An isolated daemon has a HOME of its own, which is not what a tilde means.
REAL_HOME = "FEDMOO_REAL_HOME"
_CACHE = "FEDMOO_SCRATCH_CACHE"


def home() -> Path:
    """Holds run folders and downloads, unless a setting names another place."""
    return Path(os.environ.get("FEDMOO_HOME") or Path.home() / ".fedmoo").absolute()


def site_runs() -> Path:
    """Holds a folder for each run in which a real site has kept a state or a model."""
    return home() / "sites"


def cache() -> Path:
    """Holds what can be computed again; safe to delete."""
    return Path(os.environ.get(_CACHE) or user_cache() / "fedmoo")


def user_cache() -> Path:
    """Other programs keep theirs here too, such as downloaded models."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


@contextlib.contextmanager
def cache_in(folder: Path | None) -> Iterator[None]:
    """Decoded copies of temporary files must not pile up in the user's cache."""
    before = os.environ.get(_CACHE)
    if folder:
        os.environ[_CACHE] = str(folder)
    try:
        yield
    finally:
        os.environ.pop(_CACHE, None)
        if before is not None:
            os.environ[_CACHE] = before


def expanded(text: str) -> Path:
    if text.startswith("~/") and REAL_HOME in os.environ:
        return Path(os.environ[REAL_HOME], text[2:])
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises on "~draft.npz"
