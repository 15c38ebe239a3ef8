"""Keeps `status.json` current while a run trains, for `fedmoo status`."""

import contextlib
import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import psutil

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically, writing
from fedmoo_app.records.run_folder import STATUS, LiveStatus, SiteState, Writer

_SECONDS = 2.0


@runtime_checkable
class HasSites(Protocol):
    """A transport to real sites."""

    # By name. Another thread reads it, so it is replaced and never changed.
    site_states: Mapping[str, SiteState]

    def training_seconds(self, server_round: int) -> dict[str, float]:
        """How long each site took to answer in that round. It then forgets the round."""


class StatusFile:
    """A thread writes it, so that it shows what the sites are doing during a long round.

    If the cohort `is_secret`, it has nothing that depends on who is in one, such as times.
    """

    def __init__(self, folder: Path, sites: HasSites | None, is_secret: bool) -> None:
        self._path, self._sites, self._is_secret = folder / STATUS, sites, is_secret
        process = psutil.Process()
        self._writer = Writer(
            host=socket.gethostname(), pid=process.pid, began=process.create_time()
        )
        self._fields: dict[str, Any] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)

    def update(
        self, rounds: int, most_rounds: int, total_bytes: int, budget_mb: float, left: float | None
    ) -> None:
        is_first = not self._fields
        self._fields = {
            **{"rounds": rounds, "most_rounds": most_rounds},
            **{"total_bytes": total_bytes, "budget_mb": budget_mb},
            "seconds_left": None if self._is_secret else left,
        }
        if is_first:
            self._write(self._writer)
            self._thread.start()

    def close(self) -> None:
        """The summary takes its place, except for the sites' last states."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._sites and self._fields:
            self._write(None)
        else:
            with contextlib.suppress(FedmooError), writing(self._path):
                self._path.unlink(missing_ok=True)

    def _keep_writing(self) -> None:
        while not self._closing.wait(_SECONDS):
            self._write(self._writer)

    def _write(self, writer: Writer | None) -> None:
        sites = dict(self._sites.site_states) if self._sites else {}
        if self._is_secret:
            sites = {
                name: SiteState(state="offline" if each.state == "offline" else "online")
                for name, each in sites.items()
            }
        status = LiveStatus(
            format=1, written_at=time.time(), writer=writer, sites=sites, **self._fields
        )
        # A run must not fail for the sake of its status.
        with contextlib.suppress(FedmooError):
            write_atomically(self._path, status.model_dump_json().encode())
