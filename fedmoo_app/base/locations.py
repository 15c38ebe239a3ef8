"""Per-user folders."""

import os
from pathlib import Path

# An isolated daemon has a HOME of its own, which is not what a tilde means.
REAL_HOME = "FEDMOO_REAL_HOME"


def home() -> Path:
    """Holds run folders and downloads, unless a setting names another place."""
    return Path(os.environ.get("FEDMOO_HOME") or Path.home() / ".fedmoo").absolute()


def cache() -> Path:
    """Holds what can be computed again; safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fedmoo"


def expanded(text: str) -> Path:
    if text.startswith("~/") and REAL_HOME in os.environ:
        return Path(os.environ[REAL_HOME], text[2:])
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises on "~draft.npz"
