"""What clients keep between rounds: in memory, then on disk, or on a real site under a tag."""

import contextlib
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically, writing
from fedmoo_app.protocol.arrays import Vector
from fedmoo_app.protocol.exchange import ClientState, Reply
from fedmoo_app.records.checkpoint import State
from fedmoo_app.records.checksum import is_intact, with_checksum

MOST_BYTES_IN_MEMORY = 2**28


class StateFile(Mapping[str, Vector]):
    """Read only when a value is asked for. The file is never changed."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_checked = path, False
        with self._opened() as file:
            self._names = list(file.keys())
            self._has_checksum = (file.metadata() or {}).get("format") != "1"

    def check(self) -> None:
        if not (self._is_checked or is_intact(self.path, self._has_checksum)):
            raise self._damage()
        self._is_checked = True

    def __getitem__(self, name: str) -> Vector:
        if name not in self._names:
            raise KeyError(name)
        self.check()
        with self._opened() as file:
            return np.array(file.get_tensor(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with safe_open(self.path, "np") as file:
                yield file
        except (OSError, SafetensorError):
            raise self._damage() from None

    def _damage(self) -> FedmooError:
        return FedmooError(f"A client's state, {self.path}, is missing or damaged.")


class ClientStates:
    """Replies are staged, and count only once their round does."""

    def __init__(self) -> None:
        self.held: dict[int, ClientState] = {}
        self.tags: dict[int, str] = {}
        # The sites that have had to start afresh.
        self.losers: list[int] = []
        self.staged: dict[int, ClientState] = {}
        self.staged_tags: dict[int, str] = {}
        self._folder: Path | None = None
        self._in_memory = 0
        self._files: set[Path] = set()
        # Those that the two checkpoints on disk name, and the state before the latest.
        self._pinned: deque[set[Path]] = deque(maxlen=2)
        self._superseded: set[Path] = set()

    def spill_to(self, folder: Path) -> None:
        """Without one, files go to a temporary folder."""
        if folder != self._folder:
            self._folder, self._files = folder, set(folder.glob("*"))
            self._pinned.append(set(self._files))

    def open_round(self) -> None:
        self.staged, self.staged_tags = {}, {}
        self._in_memory = sum(map(_bytes_in_memory, self.held.values()))

    def stage(self, reply: Reply, label: object) -> None:
        if reply.state_tag:
            self.staged_tags[reply.client] = reply.state_tag
        if not (state := reply.client_state):
            return
        if self._in_memory + _bytes_in_memory(state) > MOST_BYTES_IN_MEMORY:
            path = self._spill_folder() / f"{reply.client}-{label}.safetensors"
            write_atomically(path, with_checksum(save(state, {"format": "2"})))
            self._files.add(path)
            state = cast(ClientState, StateFile(path))
        self._in_memory += _bytes_in_memory(state)
        self.staged[reply.client] = state

    def commit(self) -> None:
        self.losers = sorted({*self.losers, *self.newly_lost()})
        self._superseded = _paths(self.held)
        self.held, self.tags = self.held | self.staged, self.tags | self.staged_tags
        self.sweep()

    def newly_lost(self) -> list[int]:
        def folder(tag: str) -> str:
            return tag.partition("/")[0]

        staged = self.staged_tags.items()
        return [
            client for client, tag in staged if folder(self.tags.get(client, tag)) != folder(tag)
        ]

    def note_checkpoint(self, state: State) -> None:
        names = (each for each in state["client_state"].values() if isinstance(each, str))
        self._pinned.append({self._spill_folder() / name for name in names})

    def sweep(self) -> None:
        """Delete the files that nothing names any more."""
        if self._files:
            for path in self._files.difference(_paths(self.held), self._superseded, *self._pinned):
                self._files.remove(path)
                with writing(path):
                    path.unlink(missing_ok=True)

    def state(self) -> State:
        held = {
            str(client): each.path.name if isinstance(each, StateFile) else each
            for client, each in self.held.items()
        }
        tags = {str(client): tag for client, tag in self.tags.items()}
        return {"client_state": held, "state_tags": tags, "state_losers": self.losers}

    def restore(self, state: State) -> None:
        self.held = {
            int(client): self._file_named(each) if isinstance(each, str) else each
            for client, each in state["client_state"].items()
        }
        self.tags = {int(client): tag for client, tag in state.get("state_tags", {}).items()}
        self.losers = state.get("state_losers", [])

    def check_files(self) -> None:
        for each in self.held.values():
            if isinstance(each, StateFile):
                each.check()

    def _file_named(self, name: str) -> ClientState:
        return cast(ClientState, StateFile(self._spill_folder() / Path(name).name))

    def _spill_folder(self) -> Path:
        if self._folder is None:
            with writing(cache := locations.cache()):
                cache.mkdir(parents=True, exist_ok=True)
                # It is deleted with this object.
                self._temporary = tempfile.TemporaryDirectory(prefix="client-state-", dir=cache)
            self._folder = Path(self._temporary.name)
        return self._folder


def _bytes_in_memory(state: Mapping[str, Vector]) -> int:
    return 0 if isinstance(state, StateFile) else sum(each.nbytes for each in state.values())


def _paths(states: Mapping[int, Mapping[str, Vector]]) -> set[Path]:
    return {each.path for each in states.values() if isinstance(each, StateFile)}
