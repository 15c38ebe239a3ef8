"""How often each client has been asked for a private update, on disk before it is asked."""

import contextlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import writing
from fedmoo_app.records.checkpoint import State


class Turns:
    """The counts never fall, so that a round which is done again after a kill counts twice."""

    def __init__(self, clients: int) -> None:
        self.attempts, self.by_client = 0, np.zeros(clients, np.int64)
        self._journal: Path | None = None
        # Of other releases than updates.
        self.notes: list[dict[str, Any]] = []

    def keep_in(self, journal: Path) -> None:
        """A line for each attempt, with its clients unless who they were is secret."""
        if self.attempts and not journal.exists():
            raise FedmooError(
                f"Cannot resume: {journal} is missing, so the privacy that was spent is unknown."
            )
        attempts, by_client, notes = 0, np.zeros_like(self.by_client), []
        with writing(journal):
            if not journal.exists():
                _append(journal, {"format": 1})
            for line in journal.read_bytes().splitlines()[2:]:
                is_note = line.startswith(b"{")
                attempts += not is_note
                # A torn line's round was never sent.
                with contextlib.suppress(ValueError, IndexError):
                    if is_note:
                        notes.append(json.loads(line))
                    else:
                        by_client[json.loads(line)] += 1
        self._journal, self.notes = journal, notes
        self.restore({"attempts": attempts, "by_client": by_client})

    def take(self, clients: Collection[int]) -> None:
        self._write(list(clients))
        self.attempts, self.by_client = self.attempts + 1, self.by_client.copy()
        self.by_client[list(clients)] += 1

    def note(self, entry: dict[str, Any]) -> None:
        self._write(entry)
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


def _append(journal: Path, entry: object) -> None:
    with journal.open("a", encoding="ascii") as file:
        # The break comes first, so that a torn line does not swallow the next.
        file.write("\n" + json.dumps(entry, separators=(",", ":")))
        file.flush()
        os.fsync(file.fileno())
