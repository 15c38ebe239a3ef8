"""Files between a ServerApp and the command that started its SuperLink.

`flwr run` exits 0 whatever became of the run, and `flwr stop` gives a ServerApp no time to save.
"""

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedmoo_app.base.errors import DivergenceError, FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.log import LiveLog, Log, Progress, print_now
from fedmoo_app.records.base import Record
from fedmoo_app.records.plan import Counts

VARIABLE = "FEDMOO_HANDOVER"
_PREPARING, _COUNTS, _STATUS, _STOP = "preparing", "counts.json", "status.json", "stop"
_BAR, _PROGRESS = "bar", "progress.json"
_PROGRESS_SECONDS = 0.2


class Status(Record):
    """How far the run has come. It lives no longer than the SuperLink, so it has no format."""

    folder: str = ""
    summary: dict[str, Any] | None = None
    error: str = ""
    diverged: bool = False

    @property
    def has_ended(self) -> bool:
        return self.summary is not None or bool(self.error)


@dataclass(frozen=True)
class Handover:
    folder: Path

    @classmethod
    def inherited(cls) -> "Handover | None":
        return cls(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def begin(self, prepares: bool, draws_bar: bool = False) -> None:
        """If the launcher `prepares` the job, the ServerApp waits to take it over."""
        for name in (_PREPARING, _COUNTS, _STATUS, _STOP, _BAR, _PROGRESS):
            (self.folder / name).unlink(missing_ok=True)
        if prepares:
            (self.folder / _PREPARING).touch()
        if draws_bar:
            (self.folder / _BAR).touch()

    def log(self) -> Log:
        """The ServerApp's. Its progress goes to the launcher's bar, if there is one."""
        return _ToBar(self.folder / _PROGRESS) if (self.folder / _BAR).exists() else print_now

    def progress(self) -> Progress | None:
        try:
            return Progress(**json.loads((self.folder / _PROGRESS).read_bytes()))
        except OSError:
            return None

    def hand_over(self, counts: Counts) -> None:
        self._write(_COUNTS, counts)

    def counts(self) -> Counts | None:
        if not (self.folder / _PREPARING).exists():
            return None
        while not (self.folder / _COUNTS).exists():
            if self.should_stop():
                raise KeyboardInterrupt
            time.sleep(0.02)
        return Counts.model_validate(json.loads((self.folder / _COUNTS).read_bytes()))

    def ask_to_stop(self) -> None:
        (self.folder / _STOP).touch()

    def should_stop(self) -> bool:
        return (self.folder / _STOP).exists()

    def report_folder(self, folder: Path) -> None:
        self._update(folder=str(folder))

    def report_summary(self, summary: dict[str, Any]) -> None:
        self._update(summary=summary, error="")

    def report_error(self, error: BaseException) -> None:
        self._update(
            error=str(error) or "Interrupted.", diverged=isinstance(error, DivergenceError)
        )

    def status(self) -> Status:
        path = self.folder / _STATUS
        return Status.model_validate(json.loads(path.read_bytes())) if path.exists() else Status()

    def summary(self) -> dict[str, Any]:
        """The run's summary; raises what the run raised."""
        status = self.status()
        if status.error:
            raise (DivergenceError if status.diverged else FedmooError)(status.error)
        if status.summary is None:
            raise FedmooError("Flower ended before the run did; its messages above say why.")
        return status.summary

    def _update(self, **fields: object) -> None:
        self._write(_STATUS, self.status().model_copy(update=fields))

    def _write(self, name: str, record: Record) -> None:
        write_atomically(self.folder / name, json.dumps(record.plain()).encode())


class _ToBar(LiveLog):
    def __init__(self, path: Path) -> None:
        self._path, self._due = path, 0.0

    def __call__(self, line: str) -> None:
        print_now(line)

    def show(self, progress: Progress) -> None:
        if progress.share == 1 or time.monotonic() >= self._due:
            # A run must not fail for the sake of its bar.
            with contextlib.suppress(FedmooError):
                write_atomically(self._path, json.dumps(asdict(progress)).encode())
            self._due = time.monotonic() + _PROGRESS_SECONDS
