"""A run's folder: `summary.json`, `rounds.jsonl`, `clients.json`, the model and checkpoints."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout
from safetensors.torch import save

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.files import PARTIAL, write_atomically, writing
from fedmoo_app.records.checkpoint import FROZEN, LATEST, PREVIOUS, Checkpoint
from fedmoo_app.records.checksum import with_checksum
from fedmoo_app.records.run_folder import (
    BEST_MODEL,
    CLIENTS,
    DESCRIPTION,
    EARLIER_BEST_MODEL,
    EARLIER_MODEL,
    FINISHED_REPORT,
    FINISHED_SUMMARY,
    MODEL,
    OWN_MODELS,
    PRIVACY_LOG,
    REPORT,
    ROUNDS,
    SUMMARY,
    XGBOOST_MODEL,
    ClientList,
    ModelDescription,
    RoundLine,
    Summary,
    finished_summary,
    summary_in,
)

_LOCK, _DRAFT = ".lock", f".results{PARTIAL}"


@contextlib.contextmanager
def using(output_dir: object) -> Iterator[None]:
    """The system may refuse even a look at a folder, or its very name."""
    try:
        yield
    except OSError as error:
        problem = f"cannot be used ({error.strerror})"
        raise SettingError("output-dir", str(output_dir), problem, "results/first") from None


def check_output_dir(output_dir: str) -> None:
    path = locations.expanded(output_dir)
    with using(output_dir):
        if output_dir and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise _occupied(output_dir)


def _occupied(output_dir: str) -> SettingError:
    problem = "already exists and is not an empty folder; a run is never overwritten"
    if (locations.expanded(output_dir) / LATEST).exists():
        problem += " (resume=true continues it)"
    return SettingError("output-dir", output_dir, problem, f"{output_dir.rstrip('/')}-2")


def holds_no_rounds(path: Path) -> bool:
    """True also for what a run leaves that dies before its first checkpoint."""
    if not path.is_dir():
        return not path.exists()
    if (summary := summary_in(path)) and summary.config.get("num-server-rounds") == 0:
        return True
    return all(
        entry.name == _LOCK
        or entry.name.endswith(PARTIAL)
        or entry.name == PRIVACY_LOG
        or entry.match(FROZEN.format("*"))
        or (entry.name == ROUNDS and not entry.stat().st_size)
        for entry in path.iterdir()
    )


def check_unlocked(path: Path) -> None:
    if (path / _LOCK).exists():
        _lock(path).release()


def _lock(path: Path) -> BaseFileLock:
    """The system releases it when its process dies, so it is never stale."""
    lock = FileLock(path / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        problem = "another run is writing to it"
        raise SettingError("output-dir", str(path), problem, f"{path}-2") from None
    return lock


class RunFolder:
    """Holds the folder's lock until `close`."""

    def __init__(self, output_dir: str, resume: bool = False) -> None:
        if not resume:
            check_output_dir(output_dir)
        name = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        default = locations.home() / "runs" / name
        self.path = (locations.expanded(output_dir) if output_dir else default).absolute()
        with using(self.path):
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                # Exclusive creation settles a race between two runs for one empty folder.
                (self.path / ROUNDS).touch(exist_ok=resume)
            except FileExistsError:
                raise _occupied(str(self.path)) from None
            self._lock = _lock(self.path)
            shutil.rmtree(self.path / _DRAFT, ignore_errors=True)
            for left_by_a_kill in self.path.glob(f".*{PARTIAL}"):
                left_by_a_kill.unlink()

    def close(self) -> None:
        self._lock.release()

    def cut_rounds(self, count: int) -> list[RoundLine]:
        """Keep the first `count` lines, and return them."""
        path = self.path / ROUNDS
        with writing(path), path.open("r+b") as file:
            lines = [_line(path, number + 1, file.readline()) for number in range(count)]
            file.truncate(file.tell())
        return lines

    def append_round(self, line: RoundLine) -> None:
        path = self.path / ROUNDS
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line.plain()) + "\n")

    def write_summary(self, summary: Summary, draft: Path | None = None) -> None:
        text = f"{json.dumps(summary.plain(), indent=2)}\n"
        write_atomically((draft or self.path) / SUMMARY, text.encode())

    def write_clients(self, clients: ClientList) -> None:
        text = json.dumps(clients.plain(), separators=(",", ":"))
        write_atomically(self.path / CLIENTS, f"{text}\n".encode())

    @contextlib.contextmanager
    def replacing_results(self) -> Iterator[Path]:
        """A folder for models and their summary. The earlier ones stay until all are written."""
        draft = self.path / _DRAFT
        try:
            yield draft
            absent = [name for name in (MODEL, BEST_MODEL) if not (draft / name).exists()]
            try:
                self._move_in(draft, absent)
            except KeyboardInterrupt:
                self._move_in(draft, absent)
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _move_in(self, draft: Path, absent: list[str]) -> None:
        """Only renames, and a second call goes on where the first one stopped."""
        for name in absent:
            self.set_aside(name)
        with writing(self.path):
            if (draft / OWN_MODELS).exists() and (self.path / OWN_MODELS).exists():
                (self.path / OWN_MODELS).replace(draft / "replaced")
            if (draft / MODEL).exists():
                (self.path / XGBOOST_MODEL).unlink(missing_ok=True)
            for name in (OWN_MODELS, BEST_MODEL, MODEL, XGBOOST_MODEL, SUMMARY):
                if (draft / name).exists():
                    (draft / name).replace(self.path / name)
            for name in (FINISHED_SUMMARY, FINISHED_REPORT):
                (self.path / name).unlink(missing_ok=True)

    def keep_finished(self) -> Summary | None:
        """For a run that stops early. If it had finished before, its records outlast the new ones.

        Returns the summary of that time.
        """
        finished, latest = finished_summary(self.path), summary_in(self.path)
        if not (finished and (self.path / MODEL).exists()):
            if not latest:
                # Nothing tells whether these are finished.
                self.set_aside(MODEL)
                self.set_aside(BEST_MODEL)
            return None
        if finished == latest:
            for name, kept in ((SUMMARY, FINISHED_SUMMARY), (REPORT, FINISHED_REPORT)):
                with writing(self.path / kept), contextlib.suppress(FileNotFoundError):
                    write_atomically(self.path / kept, (self.path / name).read_bytes())
        return finished

    def set_aside(self, name: str) -> None:
        """For a model that is no longer the summary's, and that no newer one replaces."""
        model = self.path / name
        with writing(model):
            if model.exists():
                model.replace(self.path / (EARLIER_MODEL if name == MODEL else EARLIER_BEST_MODEL))

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        # The lines that a checkpoint builds on must reach the disk before it does.
        with writing(self.path / ROUNDS), (self.path / ROUNDS).open("ab") as file:
            os.fsync(file.fileno())
        write_atomically(self.path / LATEST, checkpoint.encoded(), older_as=self.path / PREVIOUS)


def write_model(path: Path, state: dict[str, torch.Tensor], description: ModelDescription) -> None:
    metadata = {DESCRIPTION: json.dumps(description.plain())}
    write_atomically(path, with_checksum(save(state, metadata)))


def _line(path: Path, number: int, text: bytes) -> RoundLine:
    with contextlib.suppress(FedmooError):
        line = RoundLine.loads(text, path)
        if line.round == number and text.endswith(b"\n"):
            return line
    raise FedmooError(f"Cannot resume: line {number} of {path} is missing or damaged.")


def weights_sha256(state: Mapping[str, torch.Tensor]) -> str:
    """SHA-256 over each tensor's name and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(name.encode())
        # Torch cannot view an empty array of NumPy, such as the nodes of trees without a split.
        if state[name].numel():
            digest.update(state[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
