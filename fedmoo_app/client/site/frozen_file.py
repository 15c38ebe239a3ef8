"""Frozen tensors that a site was sent. Each message starts a process, so they go to disk."""

import contextlib
import hashlib

import numpy as np

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.protocol.arrays import Payload


class FrozenFile:
    """The latest for one site and model. Its reader checks the digest, so it may be stale."""

    def __init__(self, site: str, model: str) -> None:
        key = hashlib.sha256(ascii((site, model)).encode()).hexdigest()[:24]
        self._path = locations.cache() / "frozen" / key

    def read(self) -> Payload | None:
        try:
            return np.frombuffer(self._path.read_bytes(), np.uint8)
        except OSError:
            return None

    def write(self, values: Payload) -> None:
        # Without a cache they are sent again, and the run pays.
        with contextlib.suppress(FedmooError):
            write_atomically(self._path, values.tobytes())
