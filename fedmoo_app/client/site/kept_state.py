"""What a real site keeps of a run on its own disk: its state, and at the end its own model."""

import contextlib
import hashlib
import logging
import secrets
import zlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.protocol.exchange import STATE_TAG, ClientState, Reply
from fedmoo_app.records.run_folder import MODEL

# Beside the one that the server names: it may resume from the checkpoint before its latest.
_VERSIONS_KEPT = 3
# An empty file that stands for a deleted state.
_PRUNED = "pruned"


class KeptState:
    """Each round leaves a version, and the server's `tag` names the last that counted.

    Without that version it starts afresh, in another folder, which tells the server of the loss.
    A private run names itself as the `owner`, and opens no other run's state, which has no noise.
    """

    def __init__(self, tag: str, owner: str = "") -> None:
        self.state: ClientState = {}
        self._owner = owner
        self._run, self._round = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(6)}", ""
        named = STATE_TAG.fullmatch(tag)
        if named and (state := _read(_state_file(*named.groups()), tag, owner)) is not None:
            self.state, (self._run, self._round) = state, named.groups()

    def keep(self, state: ClientState, server_round: int) -> str:
        """Returns its tag."""
        file, tag = _state_file(self._run, str(server_round)), f"{self._run}/{server_round}"
        metadata = {"format": "2", "owner": self._owner, "crc32": _checksum(tag, state)}
        self._write(file, save(state, metadata))
        with contextlib.suppress(OSError):
            by_age = sorted(file.parent.glob("state-*"), key=lambda path: path.stat().st_mtime_ns)
            for path in {*by_age[:-_VERSIONS_KEPT]} - {file, _state_file(self._run, self._round)}:
                path.unlink()
        return tag

    def keep_if_possible(self, reply: Reply, server_round: int) -> Reply:
        """For a state whose loss does little harm. Without a disk it stays in the reply."""
        with contextlib.suppress(FedmooError):
            if reply.client_state:
                tag = self.keep(reply.client_state, server_round)
                return replace(reply, client_state={}, state_tag=tag)
        return reply

    def keep_model(self, content: bytes, server_round: int) -> str:
        self._write(file := locations.site_runs() / self._run / MODEL, content)
        logging.getLogger("fedmoo").warning("This site's own model is %s", file)
        return f"{self._run}/{server_round}"

    def _write(self, file: Path, content: bytes) -> None:
        try:
            write_atomically(file, content)
        except FedmooError as error:
            logging.getLogger("fedmoo").error("%s", error)
            raise FedmooError("it cannot keep its state; give it a writable FEDMOO_HOME") from None


def finish_run(tag: str, site: str, sites: Sequence[str], most: int) -> None:
    """Of the runs that these `sites` finished together, only the last `most` keep their state.

    So one federation's runs never cost another its state. A site's own models all stay.
    """
    # Sites on one machine may share the folder.
    mark = f"finished-{hashlib.sha256(ascii((site, sorted(sites))).encode()).hexdigest()[:12]}"
    with contextlib.suppress(OSError):
        if not ((folder := _folder_of(tag)) and any(folder.glob("state-*"))):
            return
        (folder / mark).touch()
        others = {*locations.site_runs().glob(f"*/{mark}")} - {folder / mark}
        for old in sorted(others, key=lambda path: -path.stat().st_mtime_ns)[most - 1 :]:
            (old.parent / _PRUNED).touch()
            for file in old.parent.glob("state-*"):
                file.unlink()
            old.unlink()


def reopen_run(tag: str) -> bool:
    """A run that goes on is no longer finished. False if its state has been pruned."""
    if not (folder := _folder_of(tag)):
        return True
    with contextlib.suppress(OSError):
        for mark in folder.glob("finished-*"):
            mark.unlink()
    return not (folder / _PRUNED).exists()


def _folder_of(tag: str) -> Path | None:
    named = STATE_TAG.fullmatch(tag)
    return locations.site_runs() / named[1] if named else None


def _read(path: Path, tag: str, owner: str) -> ClientState | None:
    try:
        with safe_open(path, "np") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("owner", "") != owner:
                return None
            state = {name: np.array(file.get_tensor(name)) for name in names}
        # Format 1 has no checksum.
        is_unchecked = metadata.get("format") == "1" and "crc32" not in metadata
        if is_unchecked or metadata.get("crc32") == _checksum(tag, state):
            return state
    except FileNotFoundError:
        return None
    except (OSError, SafetensorError, TypeError, ValueError):
        pass
    logging.getLogger("fedmoo").error("%s is damaged, so this site starts its state afresh.", path)
    return None


def _checksum(tag: str, state: ClientState) -> str:
    crc = zlib.crc32(tag.encode())
    for name, values in sorted(state.items()):
        crc = zlib.crc32(ascii((name, values.dtype.name, values.shape)).encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(values).data, crc)
    return f"{crc:08x}"


def _state_file(run: str, server_round: str) -> Path:
    return locations.site_runs() / run / f"state-{server_round}.safetensors"
