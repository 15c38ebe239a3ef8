"""The start and the latest lattice points that a site was sent, from which it builds the next.

Each message starts a process, so they go to disk. There they also outlast a restart and a resume.
"""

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
from fedmoo_app.protocol.arrays import Payload, Vector
from fedmoo_app.protocol.exchange import Lack
from fedmoo_app.strategies.codecs.points import Difference, LatticePoint, Origin

# A resumed run may be a few rounds behind its sites.
_MOST_POINTS = 4


class LacksError(Exception):
    def __init__(self, what: Lack) -> None:
        self.what = what


class ModelFiles:
    """For one site and model. Whatever is read is checked against its tag, so it may be damaged."""

    def __init__(self, site: str, model: str) -> None:
        key = hashlib.sha256(ascii((site, model)).encode()).hexdigest()[:24]
        # Not the scratch cache of a local federation, which a resume would find empty.
        self._folder = locations.user_cache() / "fedmoo" / "held" / key

    def start(self, tag: bytes) -> Origin | None:
        arrays = self._read(self._folder / "start")
        start = Origin(arrays["parameters"]) if _is_vector(arrays, "parameters", "f") else None
        return start if start and start.tag == tag else None

    def point(self, start: Origin, tag: bytes) -> LatticePoint | None:
        arrays = self._read(self._folder / f"{tag.hex()}.point")
        if not (_is_vector(arrays, "numbers", "i") and _is_vector(arrays, "step", "f")):
            return None
        if arrays["step"].size != 1 or len(arrays["numbers"]) != len(start.parameters):
            return None
        point = LatticePoint(start, arrays["step"].item(), arrays["numbers"])
        return point if point.tag == tag else None

    def keep_start(self, start: Origin) -> None:
        self._write(self._folder / "start", parameters=start.parameters)

    def keep_point(self, point: LatticePoint) -> None:
        step = np.array([point.step], np.float32)
        self._write(self._folder / f"{point.tag.hex()}.point", step=step, numbers=point.numbers)
        with contextlib.suppress(OSError):
            by_use = sorted(self._folder.glob("*.point"), key=lambda path: path.stat().st_mtime_ns)
            for path in by_use[:-_MOST_POINTS]:
                path.unlink()

    def _read(self, path: Path) -> dict[str, NDArray[Any]]:
        try:
            # The server builds on a point until it hears of a newer one, so use keeps it here.
            os.utime(path)
            return load(path.read_bytes())
        except (OSError, SafetensorError, KeyError, ValueError):
            return {}

    def _write(self, path: Path, **arrays: NDArray[Any]) -> None:
        # Without a cache the site gets whole models, and the run pays.
        with contextlib.suppress(FedmooError):
            write_atomically(path, save(arrays))


def _is_vector(arrays: dict[str, NDArray[Any]], name: str, kind: str) -> bool:
    """A tag covers the bytes, but not the type that the file's header gives them."""
    return name in arrays and arrays[name].ndim == 1 and arrays[name].dtype.kind == kind


class HeldModels:
    """Without `files` it holds only the start, as a host of simulated clients does."""

    def __init__(self, built: Vector, files: ModelFiles | None) -> None:
        self._start, self._files = Origin(built), files

    def rebuilt(self, payload: Payload, buffers: int) -> Vector:
        """Raises LacksError for a difference from what is not here, ValueError for a bad one."""
        code, floats = np.split(payload, [max(0, len(payload) - 4 * buffers)])
        difference = Difference.read(code, len(self._start.parameters))
        start, base = self._start_of(difference), None
        if difference.base_tag != start.tag:
            base = self._files.point(start, difference.base_tag) if self._files else None
            if base is None:
                raise LacksError("base")
        point = difference.added_to(start, base)
        if self._files:
            self._files.keep_point(point)
        return np.concatenate([point.parameters(), floats.view(np.float32)])

    def _start_of(self, difference: Difference) -> Origin:
        if difference.start:
            self._start = difference.start
            if self._files:
                self._files.keep_start(difference.start)
        elif self._start.tag != difference.start_tag:
            if not (stored := self._files and self._files.start(difference.start_tag)):
                raise LacksError("start")
            self._start = stored
        return self._start
