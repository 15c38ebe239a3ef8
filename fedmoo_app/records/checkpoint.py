"""Checkpoint files: arrays as safetensors, all else as JSON in the file's metadata."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.records.base import Config, Scalar, format_number
from fedmoo_app.records.conventions import USUAL_CONVENTIONS, Conventions, migrated_checkpoint
from fedmoo_app.records.plan import Counts
from fedmoo_app.records.schema import NoisedSchema

FORMAT = 7
FROZEN = "frozen-{}.safetensors"
LATEST, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"

Arrays = dict[str, NDArray[Any]]
# What a checkpoint holds of one part: JSON values, arrays and further states. The arrays are
# shared, not copied, so a part replaces them and never writes into them.
State = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """`data` and `costs` are digests, and `server` is `Server.state()`.

    In format 1 the weights were the model's whole state, frozen tensors too. Only a model can
    tell them apart, so such a checkpoint has `weights_hold_frozen` and `runs.resume` does the rest.
    Format 2 held them apart. Format 3 only names them: see `runs.frozen_tensors`.
    Format 4 may name a client's state too: see `server.client_states`.
    Format 5 may have sites that joined late.
    Format 6 may have a noised schema among its `counts`, and counts what that cost.
    The checksum of format 7 also covers the arrays' types and shapes.
    """

    config: Config
    counts: Counts
    clients: list[str]
    data: str
    costs: str
    pool: NDArray[np.int64]
    server: State
    weights_hold_frozen: bool = False
    # Of a table. Format 1 lacks them.
    feature_names: list[str] | None = None
    conventions: Conventions = USUAL_CONVENTIONS
    # Keys that did not exist when the run began, with the values that reproduce its behaviour.
    implied_keys: Config = field(default_factory=dict)
    # How many of the last `clients` joined after the run began.
    late: int = 0
    # The commit on the hub that a pretrained model was loaded from.
    base_revision: str = ""

    @property
    def late_sites(self) -> list[str]:
        return self.clients[len(self.clients) - self.late :]

    @property
    def privacy_run(self) -> str:
        """The name under which sites have granted a private run its epsilon."""
        return str(self.server.get("privacy", {}).get("run", ""))

    def encoded(self) -> bytes:
        counts, conventions = json.dumps(self.counts.plain()), self.conventions.plain()
        return encode(vars(self) | {"counts": counts, "conventions": conventions})

    @classmethod
    def decoded(cls, state: State, version: int) -> "Checkpoint":
        fields = migrated_checkpoint(_from_format_1(state) if version == 1 else state)
        fields["counts"] = Counts.model_validate_json(fields["counts"])
        fields["conventions"] = Conventions.model_validate(fields.get("conventions", {}))
        return cls(**fields)


def _from_format_1(state: State) -> State:
    server = state["coordinator"]
    residuals = {client: {"residual": each} for client, each in server["client_state"].items()}
    counts = {"n_ac": state["n_ac"], "n_sc": state["n_sc"], "plan": json.loads(state["plan"])}
    return {
        **{key: state[key] for key in ("config", "clients", "data", "costs", "pool")},
        "counts": json.dumps(counts),
        "server": server | {"client_state": residuals},
        "weights_hold_frozen": True,
    }


def encode(state: State) -> bytes:
    arrays: Arrays = {}
    text = json.dumps(_without_arrays(state, "", arrays), default=_plain_number)
    crc = _checksum(text, arrays, FORMAT)
    return save(arrays, {"format": str(FORMAT), "state": text, "crc32": crc})


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest one. A run that died between two renames has left only the previous."""
    paths = [path for path in (folder / LATEST, folder / PREVIOUS) if path.exists()]
    if not paths:
        return None
    try:
        return Checkpoint.decoded(*read_state(paths[0]))
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        remedy = f"Delete it to resume from {PREVIOUS}." if paths[1:] else "There is no other."
        raise FedmooError(f"The checkpoint {paths[0]} is damaged ({error}). {remedy}") from None


class Origin(NamedTuple):
    """What a resumed run takes from its checkpoint before it reads any data."""

    conventions: Conventions = USUAL_CONVENTIONS
    implied_keys: Mapping[str, Scalar] = {}
    noised: NoisedSchema | None = None


def origin_of(folder: Path) -> Origin:
    """It reads no array, and leaves it to `read_checkpoint` to report a damaged file."""
    for path in (folder / LATEST, folder / PREVIOUS):
        with (
            suppress(OSError, SafetensorError, ValueError, KeyError),
            safe_open(path, "np") as file,
        ):
            state = migrated_checkpoint(json.loads((file.metadata() or {})["state"]))
            noised = json.loads(state.get("counts", "{}")).get("noised")
            return Origin(
                Conventions.model_validate(state.get("conventions", {})),
                state.get("implied_keys", {}),
                noised and NoisedSchema.model_validate(noised),
            )
    return Origin()


def read_state(path: Path) -> tuple[State, int]:
    """What `encode` was given, and the file's format."""
    with safe_open(path, "np") as file:
        metadata, names = file.metadata() or {}, file.keys()
        arrays = {name: np.array(file.get_tensor(name)) for name in names}
    version = format_number(metadata["format"], FORMAT, f"The checkpoint {path}")
    if metadata["crc32"] != _checksum(metadata["state"], arrays, version):
        raise ValueError("its checksum is wrong")
    state: State = json.loads(metadata["state"])
    for name, array in arrays.items():
        *parents, key = name.split("/")
        place = state
        for parent in parents:
            place = place[parent]
        place[key] = array
    return state, version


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
            if value.dtype.kind not in "buif":
                raise FedmooError(
                    f"A checkpoint cannot hold {prefix}{key}, an array of {value.dtype}."
                )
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


def _checksum(text: str, arrays: Mapping[str, NDArray[Any]], version: int) -> str:
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        label = f"{name} {array.dtype.name} {array.shape}" if version >= 7 else name
        crc = zlib.crc32(array.data, zlib.crc32(label.encode(), crc))
    return f"{crc:08x}"
