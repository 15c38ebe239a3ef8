"""A run's folder: `summary.json`, `rounds.jsonl`, `clients.json`, the model and checkpoints."""

import contextlib
import hashlib
import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout
from safetensors.torch import save

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.protocol.exchange import State
from fedmoo_app.records.checkpoint import LATEST, PREVIOUS, encode

FORMAT = 1
_ROUNDS, _LOCK = "rounds.jsonl", ".lock"


def check_output_dir(output_dir: str) -> None:
    path = Path(output_dir).expanduser()
    if output_dir and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise _occupied(output_dir)


def _occupied(output_dir: str) -> SettingError:
    problem = "already exists and is not an empty folder; a run is never overwritten"
    if Path(output_dir, LATEST).expanduser().exists():
        problem += " (resume=true continues it)"
    return SettingError("output-dir", output_dir, problem, f"{output_dir.rstrip('/')}-2")


def holds_no_rounds(path: Path) -> bool:
    """True also for what a run leaves that dies before its first checkpoint."""
    if not path.is_dir():
        return not path.exists()
    return all(
        entry.name in (_LOCK, f"{LATEST}.partial")
        or (entry.name == _ROUNDS and not entry.stat().st_size)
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
    except OSError as error:
        raise _unwritable(path, error) from None
    return lock


def _unwritable(path: Path, error: OSError) -> SettingError:
    problem = f"cannot be written ({error.strerror})"
    return SettingError("output-dir", str(path), problem, "results/first")


class RunFolder:
    """Holds the folder's lock until `close`."""

    def __init__(self, output_dir: str, resume: bool = False) -> None:
        if not resume:
            check_output_dir(output_dir)
        name = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        self.path = Path(output_dir or locations.home() / "runs" / name).expanduser().absolute()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Exclusive creation settles a race between two runs for one empty folder.
            (self.path / _ROUNDS).touch(exist_ok=resume)
        except FileExistsError:
            raise _occupied(str(self.path)) from None
        except OSError as error:
            raise _unwritable(self.path, error) from None
        self._lock = _lock(self.path)

    def close(self) -> None:
        self._lock.release()

    def cut_rounds(self, count: int) -> list[dict[str, Any]]:
        """Keep the first `count` records, and return them."""
        path = self.path / _ROUNDS
        with _writing(path), path.open("r+b") as lines:
            records = [_record(path, number + 1, lines.readline()) for number in range(count)]
            lines.truncate(lines.tell())
        return records

    def append_round(self, record: Mapping[str, Any]) -> None:
        path = self.path / _ROUNDS
        with _writing(path), path.open("a", encoding="utf-8") as lines:
            lines.write(json.dumps(finite_only({"format": FORMAT, **record})) + "\n")

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        text = json.dumps(finite_only(summary), indent=2) + "\n"
        self._write_whole("summary.json", text.encode())

    def write_clients(self, clients: Mapping[str, Any]) -> None:
        text = json.dumps({"format": FORMAT, **clients}, separators=(",", ":")) + "\n"
        self._write_whole("clients.json", text.encode())

    def write_model(self, state: dict[str, torch.Tensor], description: Mapping[str, Any]) -> None:
        metadata = {"fedmoo": json.dumps({"format": FORMAT, **description})}
        self._write_whole("model.safetensors", save(state, metadata))

    def set_model_aside(self) -> None:
        """The model of a run that was continued and then diverged is no longer the summary's."""
        model = self.path / "model.safetensors"
        if model.exists():
            with _writing(model):
                model.replace(self.path / "model.earlier.safetensors")

    def write_checkpoint(self, state: State) -> None:
        # The records that a checkpoint builds on must reach the disk before it does.
        with _writing(self.path / _ROUNDS), (self.path / _ROUNDS).open("ab") as lines:
            os.fsync(lines.fileno())
        self._write_whole(LATEST, encode(state), older_as=PREVIOUS)

    def _write_whole(self, name: str, content: bytes, older_as: str = "") -> None:
        path, partial = self.path / name, self.path / f"{name}.partial"
        with _writing(path):
            try:
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                if older_as and path.exists():
                    path.replace(self.path / older_as)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def _record(path: Path, number: int, line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        record: dict[str, Any] = json.loads(line)
        if record["round"] == number and line.endswith(b"\n"):
            return record
    raise FedmooError(f"Cannot resume: line {number} of {path} is missing or damaged.")


def weights_sha256(state: Mapping[str, torch.Tensor]) -> str:
    """SHA-256 over each tensor's name and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(name.encode())
        digest.update(state[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def finite_only(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {key: finite_only(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite_only(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FedmooError(f"Cannot write {path}: {error.strerror}") from error
