"""NumPy archives with x_train and y_train, and optionally a test split, names and clients."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content, Piece
from fedmoo_app.data.groups import group_keys, refused
from fedmoo_app.data.labels import label_vector
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers import Source, reading
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.records.schema import Schema

_SPELLINGS: tuple[tuple[str, ...], ...] = (
    ("x_train", "y_train", "x_test", "y_test"),
    ("train_images", "train_labels", "test_images", "test_labels"),
    ("train_x", "train_y", "test_x", "test_y"),
    ("x", "y", "x_test", "y_test"),
    ("images", "labels", "test_images", "test_labels"),
)
_PART_BYTES = 1 << 23
_SCHEMA = "fedmoo_schema"
_CLIENTS = ("client_train", "clients_train", "train_clients", "clients", "client")
_TEST_CLIENTS = ("client_test", "clients_test", "test_clients")


def find(path: Path, by_client: bool, options: ReadOptions) -> Source | None:
    if path.suffix.lower() != ".npz" or not path.is_file():
        return None
    root = path.resolve()
    return Source(path.stem, root, [root], lambda: _read(path, by_client, options))


def write_prepared(
    path: Path,
    schema: Schema,
    splits: Mapping[str, tuple[np.ndarray, np.ndarray]],
    groups: Mapping[str, np.ndarray] = {},
) -> None:
    """Stored samples, with what their arrays cannot say: their kind and their columns' names."""
    arrays: dict[str, Any] = {_SCHEMA: np.array(schema.model_dump_json())}
    for split, (x, y) in splits.items():
        arrays |= {f"x_{split}": x, f"y_{split}": y}
    for name, keys in groups.items():
        arrays[name] = np.where(keys == 0, "", keys.astype(str))
    if schema.class_names:
        arrays["class_names"] = np.array(schema.class_names)
    np.savez(path, **arrays)


def _read(path: Path, by_client: bool, options: ReadOptions) -> Content:
    limits.check_file_size(path, limits.FILE_BYTES)
    with reading(path), zipfile.ZipFile(path) as archive:
        limits.check_decoded_size(path, sum(member.file_size for member in archive.infolist()))
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
        names = next((names for names in _SPELLINGS if names[0] in members), _SPELLINGS[0])
        # A test split under another name must not be replaced by a held-out one unnoticed.
        names = names[: 4 if any("test" in name for name in members) else 2]
        if absent := [name for name in names if name not in members]:
            raise FedmooError(
                f"{path} has no array {absent[0]}; it holds {listed(members) or 'nothing'}"
            )
        for name in names[::2]:
            with archive.open(members[name]) as file:
                shape = _header(file)[0]
            limits.check_sample_size(f"{name} in {path}", math.prod(shape[1:]))
            if name == names[0] and shape[:1] == (0,):
                raise NoSamplesError(f"{name} in {path} is empty")
        x_train, y_train, *test = (_array(archive, members[name]) for name in names)

        def optional(*spellings: str) -> np.ndarray | None:
            found = [members[name] for name in spellings if name in members]
            return _array(archive, found[0]) if found else None

        class_names, target_names = optional("class_names"), optional("target_names")
        schema = optional(_SCHEMA)
        clients = [optional(*each) if by_client else None for each in (_CLIENTS, _TEST_CLIENTS)]
        members |= {normalise_name(name): member for name, member in members.items()}
        columns = options.group_columns
        for column in columns:
            if members.get(f"{column}_train", members.get(column)) == members[names[1]]:
                raise refused(column, "is the label itself")
        groups = [[optional(f"{name}_train", name) for name in columns]]
        groups.append([optional(f"{name}_test") for name in columns])
    x_test, y_test = test or (None, None)
    content = Content.of_arrays(x_train, y_train, x_test, y_test, class_names)
    pairs = zip(content.pieces, groups, strict=False)
    content = replace(content, pieces=[_with_groups(*pair, options) for pair in pairs])
    is_exempt = options.conventions.lenient or options.is_private or options.target_kind != "class"
    if class_names is not None and not is_exempt:
        _check_numbering(content.pieces, class_names.astype(str).ravel().tolist())
    if schema is not None:
        with reading(path):
            known = Schema.model_validate_json(str(schema))
        content = replace(content, target_names=known.target_names, text_column=known.text_column)
        return replace(content, prepared=known)
    labels = class_names if target_names is None else target_names
    if labels is not None and labels.shape == y_train.shape[1:]:
        content = replace(content, target_names=tuple(map(str, labels.ravel().tolist())))
    if by_client:
        return _with_clients(path, content, *clients)
    if "client_train" in members:
        content.notes.append('its client_train is not used; partition="site" would use it')
    return content


def _check_numbering(pieces: list[Piece], names: list[str]) -> None:
    """In a file that lacks the last class, labels from 1 would pass for positions from 0."""
    labels = {n for each in pieces for n in label_vector("the labels", each.labels).tolist()}
    labels = set() if labels <= set(names) else labels
    numbers = sorted(int(n) for n in labels if str(n).removeprefix("-").isdecimal())
    is_shifted = any(0 <= n < len(names) and n != rank for rank, n in enumerate(numbers))
    if is_shifted and (numbers[0] < 0 or numbers[-1] >= len(names)):
        raise FedmooError(
            f"its labels {numbers[0]} to {numbers[-1]} are not positions in class_names. In every "
            f"file, number them from 0 to {len(names) - 1}, or store the names as the labels"
        )


def _with_groups(piece: Piece, arrays: list[np.ndarray | None], options: ReadOptions) -> Piece:
    for column, values in zip(options.group_columns, arrays, strict=True):
        if values is None or values.size != len(piece.labels):
            name = f"{column}_{'test' if piece.is_test else 'train'}"
            raise refused(column, f"needs an array {name}, of {len(piece.labels):,} groups")
    return replace(piece, groups=group_keys([each for each in arrays if each is not None], options))


def _with_clients(
    path: Path, content: Content, train: np.ndarray | None, test: np.ndarray | None
) -> Content:
    if train is None:
        raise FedmooError(
            f'partition="site" needs an array client_train in {path}, with each sample\'s client'
        )
    if len(content.pieces) == 1:
        return content.with_sites({"client_train": train})
    if test is None:
        content.notes.append(
            "it has no client_test, so the test samples are split evenly among the clients"
        )
        test = np.resize(np.unique(train), len(content.pieces[1].labels))
    return content.with_sites({"client_train": train, "client_test": test})


def sample_parts(path: Path, notes: list[str]) -> Iterator[np.ndarray]:
    """The samples of an .npy or .npz file, a few at a time; its test split, if it has one."""
    with reading(path), ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if path.suffix.lower() == ".npz":
            archive = stack.enter_context(zipfile.ZipFile(file))
            file = stack.enter_context(archive.open(_samples_in(archive, path, notes)))
        shape, is_fortran, dtype = _header(file)
        if dtype.hasobject or not shape or not math.prod(shape):
            raise FedmooError(f"{path} holds no samples, but {dtype} of shape {shape}")
        limits.check_sample_size(path, math.prod(shape[1:]))
        size = math.prod(shape[1:]) * dtype.itemsize
        step = shape[0] if is_fortran else max(1, _PART_BYTES // size)
        limits.check_decoded_size(path, step * size)
        for start in range(0, shape[0], step):
            count = min(step, shape[0] - start)
            values = np.frombuffer(file.read(count * size), dtype)
            yield values.reshape((count, *shape[1:]), order="F" if is_fortran else "C")


def _samples_in(archive: zipfile.ZipFile, path: Path, notes: list[str]) -> str:
    members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
    wanted = [names[position] for position in (2, 0) for names in _SPELLINGS]
    found = [name for name in dict.fromkeys(wanted) if name in members] or list(members)
    if len(found) != 1 and not set(found) & set(wanted):
        raise FedmooError(f"{path} has no array x; it holds {', '.join(members) or 'nothing'}")
    notes += [f"of the samples in {path}, those of {found[0]} are taken"] * (len(found) > 1)
    return members[found[0]]


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _array(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    with archive.open(member) as file:
        try:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False))
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise FedmooError(
                f"{member.removesuffix('.npy')} in {archive.filename} holds Python objects, which "
                "are never unpickled; save it with .astype(str) or .astype(float)"
            ) from error
