"""NumPy archives with x_train and y_train, and optionally x_test, y_test and class_names."""

import zipfile
from pathlib import Path

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.content import Content
from fedmoo_app.data.readers import Source, reading

_SPELLINGS: tuple[tuple[str, ...], ...] = (
    ("x_train", "y_train", "x_test", "y_test"),
    ("train_images", "train_labels", "test_images", "test_labels"),
    ("train_x", "train_y", "test_x", "test_y"),
    ("x", "y", "x_test", "y_test"),
    ("images", "labels", "test_images", "test_labels"),
)


def find(path: Path) -> Source | None:
    if path.suffix.lower() != ".npz" or not path.is_file():
        return None
    return Source(path.stem, path.resolve(), [path.resolve()], lambda: _read(path))


def _read(path: Path) -> Content:
    limits.check_file_size(path, limits.FILE_BYTES)
    with reading(path), zipfile.ZipFile(path) as archive:
        limits.check_decoded_size(path, sum(member.file_size for member in archive.infolist()))
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
        names = next((names for names in _SPELLINGS if names[0] in members), _SPELLINGS[0])
        # A test split under another name must not be replaced by a held-out one unnoticed.
        names = names[: 4 if any("test" in name for name in members) else 2]
        for required in names:
            if required not in members:
                found = ", ".join(members) or "nothing"
                raise FedmooError(f"{path} has no array {required}; it holds {found}")
        x_train, y_train, *test = (_array(archive, members[name]) for name in names)
        class_names = _array(archive, members["class_names"]) if "class_names" in members else None
    x_test, y_test = test or (None, None)
    content = Content.of_arrays(x_train, y_train, x_test, y_test, class_names)
    if class_names is not None and y_train.dtype.kind in "iuf" and y_train.size:
        lowest, highest = y_train.min(), y_train.max()
        if lowest < 0 or highest >= class_names.size:
            content.notes.append(
                f"the labels {lowest:g} to {highest:g} are matched to class_names in order. A file "
                "that lacks a class would be misread, so number the labels from 0"
            )
    return content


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
