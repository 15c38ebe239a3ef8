"""What a real site keeps of a run on its own disk: its state, and at the end its own model."""

import contextlib
import logging
import secrets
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


class KeptState:
    """Each round leaves a version, and the server's `tag` names the last that counted.

    Without that version it starts afresh, in another folder, which tells the server of the loss.
    A private run names itself as the `owner`, and opens no other run's state, which has no noise.
    """

    def __init__(self, tag: str, owner: str = "") -> None:
        self.state: ClientState = {}
        self._owner = owner
        self._run, self._round = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(6)}", ""
        if named := STATE_TAG.fullmatch(tag):
            with (
                contextlib.suppress(OSError, SafetensorError),
                safe_open(_state_file(*named.groups()), "np") as file,
            ):
                if (file.metadata() or {}).get("owner", "") == owner:
                    names = file.keys()
                    self.state = {name: np.array(file.get_tensor(name)) for name in names}
                    self._run, self._round = named.groups()

    def keep(self, state: ClientState, server_round: int) -> str:
        """Returns its tag."""
        file = _state_file(self._run, str(server_round))
        self._write(file, save(state, {"format": "1", "owner": self._owner}))
        with contextlib.suppress(OSError):
            by_age = sorted(file.parent.glob("state-*"), key=lambda path: path.stat().st_mtime_ns)
            for path in {*by_age[:-_VERSIONS_KEPT]} - {file, _state_file(self._run, self._round)}:
                path.unlink()
        return f"{self._run}/{server_round}"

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


def _state_file(run: str, server_round: str) -> Path:
    return locations.site_runs() / run / f"state-{server_round}.safetensors"
