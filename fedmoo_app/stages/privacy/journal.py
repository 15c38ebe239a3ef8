"""How often each client has been asked for a private update, on disk before it is asked."""

import json
import os
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import writing
from fedmoo_app.records.checkpoint import State


class Journal:
    """The counts never fall, so that a round which is done again after a kill counts twice."""

    def __init__(self, clients: int) -> None:
        self.attempts, self.by_client = 0, np.zeros(clients, np.int64)
        self._journal: Path | None = None
        # Of other releases than updates.
        self.notes: list[dict[str, Any]] = []

    def keep_in(self, journal: Path) -> None:
        """A line for each attempt, with its clients unless who they were is secret."""
        if self.attempts and not journal.exists():
            raise _unknown_spending(journal, "missing")
        attempts, by_client, notes = 0, np.zeros_like(self.by_client), []
        with writing(journal):
            if not journal.exists():
                _append(journal, {"format": 1})
            for line in journal.read_bytes().splitlines()[2:]:
                attempts += not line.startswith(b"{")
                try:
                    entry = _entry(line)
                    if isinstance(entry, dict):
                        notes.append(entry)
                    else:
                        # A site that joined late may be unknown to the checkpoint.
                        by_client[[each for each in entry if each < len(by_client)]] += 1
                except (ValueError, IndexError, TypeError):
                    raise _unknown_spending(journal, "damaged") from None
        # Each line reached the disk before the checkpoint that counts it.
        if attempts < self.attempts or (by_client < self.by_client).any():
            raise _unknown_spending(journal, "damaged")
        self._journal, self.notes = journal, notes
        self.restore({"attempts": attempts, "by_client": by_client})

    def take(self, clients: Collection[int]) -> None:
        self._write(list(clients))
        self.attempts, self.by_client = self.attempts + 1, self.by_client.copy()
        self.by_client[list(clients)] += 1

    def note(self, entry: dict[str, Any]) -> None:
        self._write(entry | {"crc32": _checksum(entry)})
        self.notes.append(entry)

    def _write(self, entry: object) -> None:
        if self._journal:
            with writing(self._journal):
                _append(self._journal, entry)

    def state(self) -> State:
        return {"attempts": self.attempts, "by_client": self.by_client}

    def restore(self, state: State) -> None:
        self.attempts = max(self.attempts, state["attempts"])
        self.by_client = np.maximum(self.by_client, state["by_client"])


def _unknown_spending(journal: Path, fault: str) -> FedmooError:
    return FedmooError(
        f"Cannot resume: {journal} is {fault}, so the privacy that was spent is unknown."
    )


def _entry(line: bytes) -> list[int] | dict[str, Any]:
    """A line that a kill tore names nobody, since its round was never sent."""
    if not line.endswith(b"}" if line.startswith(b"{") else b"]"):
        return []
    entry: list[int] | dict[str, Any] = json.loads(line)
    # Earlier releases wrote no checksum.
    if isinstance(entry, dict) and entry.pop("crc32", None) not in (None, _checksum(entry)):
        raise ValueError("its checksum is wrong")
    return entry


def _checksum(note: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(note).encode()):08x}"


def _append(journal: Path, entry: object) -> None:
    with journal.open("a", encoding="ascii") as file:
        # The break comes first, so that a torn line does not swallow the next.
        file.write("\n" + json.dumps(entry, separators=(",", ":")))
        file.flush()
        os.fsync(file.fileno())
