"""Per-user folders."""

import os
from pathlib import Path


def home() -> Path:
    """Holds run folders and downloads, unless a setting names another place."""
    return Path(os.environ.get("FEDMOO_HOME") or Path.home() / ".fedmoo").absolute()


def cache() -> Path:
    """Holds what can be computed again; safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fedmoo"
