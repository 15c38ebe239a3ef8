"""Checkpoint files: arrays as safetensors, all else as JSON in the file's metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.exchange import State

FORMAT = 1
LATEST, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"

Arrays = dict[str, NDArray[Any]]


def encode(state: State) -> bytes:
    arrays: Arrays = {}
    text = json.dumps(_without_arrays(state, "", arrays), default=_plain_number)
    return save(arrays, {"format": str(FORMAT), "state": text, "crc32": _checksum(text, arrays)})


def read_checkpoint(folder: Path) -> State | None:
    """The newest one. A run that died between two renames has left only the previous."""
    paths = [path for path in (folder / LATEST, folder / PREVIOUS) if path.exists()]
    if not paths:
        return None
    try:
        return _read(paths[0])
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        remedy = f"Delete it to resume from {PREVIOUS}." if paths[1:] else "There is no other."
        raise FedmooError(f"The checkpoint {paths[0]} is damaged ({error}). {remedy}") from None


def _read(path: Path) -> State:
    with safe_open(path, "np") as file:
        metadata, names = file.metadata() or {}, file.keys()
        arrays = {name: np.array(file.get_tensor(name)) for name in names}
    if metadata["format"] != str(FORMAT):
        raise FedmooError(
            f"The checkpoint {path} has format {metadata['format']}, and this release of fedmoo "
            f"reads format {FORMAT}. Resume with the release that wrote it."
        )
    if metadata["crc32"] != _checksum(metadata["state"], arrays):
        raise ValueError("its checksum is wrong")
    state: State = json.loads(metadata["state"])
    for name, array in arrays.items():
        *parents, key = name.split("/")
        place = state
        for parent in parents:
            place = place[parent]
        place[key] = array
    return state


def _without_arrays(state: State, prefix: str, arrays: Arrays) -> State:
    rest = {}
    for key, value in state.items():
        # JSON would hand a number back as text, and an array's name is split at slashes.
        if not isinstance(key, str) or ("/" in key and isinstance(value, np.ndarray | dict)):
            raise FedmooError(
                f"A checkpoint cannot hold the key {key!r} in {prefix}: the keys of a state are "
                "strings without a slash."
            )
        if isinstance(value, np.ndarray):
            arrays[prefix + key] = np.require(value, requirements=["C", "A"])
        else:
            is_state = isinstance(value, dict)
            rest[key] = _without_arrays(value, f"{prefix}{key}/", arrays) if is_state else value
    return rest


def _plain_number(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise FedmooError(
        f"A checkpoint cannot hold this {type(value).__name__}: a state is a dict of JSON values, "
        "arrays and further such dicts."
    )


def _checksum(text: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"
