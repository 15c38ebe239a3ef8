"""A frozen backbone's features on disk, which all processes of a machine share."""

import contextlib
import sqlite3
from collections.abc import Mapping, Sequence

from fedmoo_app.base import locations

_WAIT_SECONDS = 60


class FeatureStore:
    """By a digest of the sample itself. Without a disk it uses memory."""

    def __init__(self, backbone: str) -> None:
        path = locations.cache() / "features" / f"{backbone}.sqlite"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = _opened(str(path))
        except (OSError, sqlite3.Error):
            self._database = _opened(":memory:")

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        # A store that fails costs time, not the answer.
        with contextlib.suppress(sqlite3.Error):
            for key in keys:
                found.update(self._database.execute("SELECT * FROM kept WHERE key = ?", (key,)))
        return found

    def put(self, values: Mapping[bytes, bytes]) -> None:
        with contextlib.suppress(sqlite3.Error), self._database:
            self._database.executemany("INSERT OR IGNORE INTO kept VALUES (?, ?)", values.items())


def _opened(name: str) -> sqlite3.Connection:
    database = sqlite3.connect(name, timeout=_WAIT_SECONDS, check_same_thread=False)
    database.execute("PRAGMA synchronous = NORMAL")
    # Changing the mode does not wait for a lock. Whoever holds that is changing it too.
    with contextlib.suppress(sqlite3.OperationalError):
        database.execute("PRAGMA journal_mode = WAL")
    database.execute("CREATE TABLE IF NOT EXISTS kept (key BLOB PRIMARY KEY, value BLOB)")
    return database
