"""Keeps decoded datasets as memory-mapped files that all processes of a machine share."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from pydantic import TypeAdapter

from fedmoo_app.base import locations
from fedmoo_app.data.assembly import assemble
from fedmoo_app.data.dataset import Column, Dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers import Source
from fedmoo_app.records.schema import Schema

# Raise it whenever a reader or `assemble` would give another result for the same files.
_VERSION = 16
_ARRAYS: tuple[str, ...] = ("x_train", "y_train", "x_test", "y_test", "site_train", "site_test")
_ARRAYS += ("group_train", "group_test", "unused_train", "unused_test")
_ARRAYS += ("subject_train", "subject_test")
_VALUES = ("fingerprint", "guess", "subject_column", "has_label_column")
_NAMES = ("site_names", "notes", "group_columns")
# A source this small is hashed at every load, as some file systems keep no true times.
_HASHED_BYTES, _HASHED_FILES = 1 << 24, 256
_MANIFEST = "manifest.json"
_COLUMNS = TypeAdapter(tuple[Column, ...])


def load_cached(source: Source, columns: tuple[object, ...], options: ReadOptions) -> Dataset:
    """Decode the source only if its files changed; work without the cache if it is unwritable."""
    identity = ascii((source.name, str(source.location), columns, options))
    key = hashlib.sha256(identity.encode()).hexdigest()[:24]
    entry = locations.cache() / f"datasets-v{_VERSION}" / key
    if dataset := _open(entry, source):
        return dataset
    with ExitStack() as stack:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
            locked = True
        except (OSError, NotImplementedError):
            locked = False
        if dataset := _open(entry, source):  # built by another process while this one waited
            return dataset
        source.fetch()
        state = _state(source.files)
        dataset = assemble(source.name, source.read(), options)
        if locked and dataset.cells is None:
            with suppress(OSError):
                _store(entry, dataset, {"source": state, "more": _state(source.more_files())})
        return _open(entry, source) or dataset


def _stamps(files: Iterable[Path]) -> dict[str, list[int]]:
    """A copy can keep a file's size and modification time, but not its change time."""
    stamps = {}
    for file in files:
        with suppress(OSError):
            status = file.stat()
            stamps[str(file)] = [
                status.st_size,
                status.st_mtime_ns,
                status.st_ctime_ns,
                status.st_ino,
            ]
    return stamps


def _state(files: Iterable[Path]) -> dict[str, Any]:
    """A signature of the files, which changes whenever their content does."""
    state: dict[str, Any] = _stamps(files)
    if len(state) <= _HASHED_FILES and sum(stamp[0] for stamp in state.values()) <= _HASHED_BYTES:
        for file in filter(Path.is_file, map(Path, list(state))):
            with suppress(OSError):  # its reader will say so, if it needs the file
                state[str(file)] = hashlib.sha256(file.read_bytes()).hexdigest()
    return state


def _array_stamps(folder: Path) -> list[list[int]]:
    return list(_stamps(folder / f"{name}.npy" for name in _ARRAYS).values())


def _open(entry: Path, source: Source) -> Dataset | None:
    """None for an entry that is absent, stale or damaged."""
    try:
        manifest = json.loads((entry / _MANIFEST).read_bytes())
        stamps = manifest["arrays"]
        if manifest["source"] != _state(source.files) or stamps != _array_stamps(entry):
            return None
        if manifest["more"] != _state(map(Path, manifest["more"])):
            return None
        arrays = {
            name: np.asarray(np.load(entry / f"{name}.npy", mmap_mode="r", allow_pickle=False))
            for name in _ARRAYS
        }
        if stamps != _array_stamps(entry):  # replaced while it was being opened
            return None
        fields: dict[str, Any] = {name: tuple(manifest[name]) for name in _NAMES} | arrays
        fields |= {name: manifest[name] for name in _VALUES}
        fields["columns"] = _COLUMNS.validate_python(manifest["columns"])
        return Dataset(source.name, Schema.model_validate(manifest["schema"]), **fields)
    except (OSError, EOFError, ValueError, KeyError, TypeError):
        return None


def _store(entry: Path, dataset: Dataset, sources: dict[str, Any]) -> None:
    """Files are replaced, never rewritten, so processes that have them mapped are unharmed."""
    draft = entry.with_suffix(".draft")
    try:
        draft.mkdir(exist_ok=True)
        for name in _ARRAYS:
            with (draft / f"{name}.npy").open("wb") as file:
                np.save(file, getattr(dataset, name), allow_pickle=False)
                file.flush()
                os.fsync(file.fileno())
        manifest = {
            **sources,
            "arrays": _array_stamps(draft),
            **{name: getattr(dataset, name) for name in (*_NAMES, *_VALUES)},
            "columns": _COLUMNS.dump_python(dataset.columns, mode="json"),
            "schema": dataset.schema.schema_fields(),
        }
        (draft / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
