"""Turns the bytes that reach a client into weights, and caches those of a site on its disk."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.codecs.deltas import LatticePoint, Origin
from fedmoo_app.codecs.downlink import CACHED_POINTS, DeltaDecoder, MissingReferenceError
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import Reply
from fedmoo_app.strategies.update_path import UpdatePath


def downloaded(download: NDArray[Any], path: UpdatePath, decoder: DeltaDecoder | None) -> Vector:
    """Raises MissingReferenceError or ValueError, which `unreadable` turns into a reply."""
    if decoder and download.dtype == np.uint8:
        return decoder.decode(download, path.buffers)
    return path.downloaded(download)


def unreadable(client: int, error: MissingReferenceError | ValueError) -> Reply:
    if isinstance(error, MissingReferenceError):
        return Reply(client, lacks=error.missing)
    return Reply(client, failure=f"it cannot decode the model: {error}")


def failed_reply(client: int, error: Exception) -> Reply:
    kind = "" if isinstance(error, FedmooError) else f"{type(error).__name__}: "
    return Reply(client, failure=f"{kind}{error}")


class ModelFiles:
    """The `ModelCache` of one site and model. It is on disk, since each message starts a process.

    Whatever is read is checked against its hash, so a damaged file counts as missing.
    """

    def __init__(self, site: str, model: str) -> None:
        key = hashlib.sha256(ascii((site, model)).encode()).hexdigest()[:24]
        # The scratch cache of a local federation would be empty when the run is resumed.
        self._folder = locations.user_cache() / "fedmoo" / "held" / key

    def origin(self, digest: bytes) -> Origin | None:
        arrays = self._read(self._folder / "start")
        origin = Origin(arrays["parameters"]) if _is_vector(arrays, "parameters", "f") else None
        return origin if origin and origin.digest == digest else None

    def point(self, origin: Origin, digest: bytes) -> LatticePoint | None:
        arrays = self._read(self._folder / f"{digest.hex()}.point")
        if not (_is_vector(arrays, "numbers", "i") and _is_vector(arrays, "step", "f")):
            return None
        if arrays["step"].size != 1 or len(arrays["numbers"]) != len(origin.parameters):
            return None
        point = LatticePoint(origin, arrays["step"].item(), arrays["numbers"])
        return point if point.digest == digest else None

    def keep_origin(self, origin: Origin) -> None:
        self._write(self._folder / "start", parameters=origin.parameters)

    def keep_point(self, point: LatticePoint) -> None:
        file = self._folder / f"{point.digest.hex()}.point"
        self._write(file, step=np.array([point.step], np.float32), numbers=point.coordinates)
        with contextlib.suppress(OSError):
            by_use = sorted(self._folder.glob("*.point"), key=lambda path: path.stat().st_mtime_ns)
            for path in by_use[:-CACHED_POINTS]:
                path.unlink()

    def history(self) -> bytes:
        """Of a table's model. A download has the checksum of the part that it builds on."""
        return self._read(self._folder / "history").get("bytes", np.empty(0)).tobytes()

    def keep_history(self, history: bytes) -> None:
        self._write(self._folder / "history", bytes=np.frombuffer(history, np.uint8))

    def _read(self, path: Path) -> dict[str, NDArray[Any]]:
        try:
            # The server uses a reference until a newer one is acknowledged, so a read renews it.
            os.utime(path)
            return load(path.read_bytes())
        except (OSError, SafetensorError, KeyError, ValueError):
            return {}

    def _write(self, path: Path, **arrays: NDArray[Any]) -> None:
        # A site that cannot write its cache still works, but is sent whole models.
        with contextlib.suppress(FedmooError):
            write_atomically(path, save(arrays))


class FrozenFile:
    """The frozen tensors that a site was last sent. They may be stale, so check their digest."""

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


def _is_vector(arrays: dict[str, NDArray[Any]], name: str, kind: str) -> bool:
    """The hash covers an array's bytes, but not the type that the file's header gives them."""
    return name in arrays and arrays[name].ndim == 1 and arrays[name].dtype.kind == kind
