"""Folders with the four IDX files of MNIST and its relatives, gzipped or not."""

import gzip
import math
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.content import Content
from fedmoo_app.data.readers import Source, reading

FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def find(path: Path) -> Source | None:
    if not path.is_dir() or not any(_file(path, name) for name in FILE_NAMES):
        return None
    folder = path.resolve()
    return Source(path.name, folder, candidates(folder), lambda: read(folder))


def candidates(folder: Path) -> list[Path]:
    return [file for name in FILE_NAMES for file in _spellings(folder, name)]


def is_complete(folder: Path) -> bool:
    return all(_file(folder, name) for name in FILE_NAMES)


def read(folder: Path, class_names: Sequence[str] | None = None) -> Content:
    arrays = []
    for file_name in FILE_NAMES:
        file = _file(folder, file_name)
        if file is None:
            raise FedmooError(f"{folder} has no {file_name} or {file_name}.gz")
        arrays.append(_array(file))
    x_train, y_train, x_test, y_test = arrays
    return Content.of_arrays(x_train, y_train, x_test, y_test, class_names)


def _spellings(folder: Path, name: str) -> list[Path]:
    # Unpacking on Windows restores the names inside the archives, which have ".idx".
    stems = (name, name.replace("-idx", ".idx"))
    return [folder / (stem + ending) for stem in stems for ending in ("", ".gz")]


def _file(folder: Path, name: str) -> Path | None:
    return next((file for file in _spellings(folder, name) if file.is_file()), None)


def _array(path: Path) -> np.ndarray:
    with reading(path), path.open("rb") as raw:
        # Browsers unpack a download and keep its ending, so the content decides.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw
        zeros, dtype_code, dimensions = struct.unpack(">HBB", file.read(4))
        if zeros or dtype_code not in _DTYPES:
            raise FedmooError(f"{path} is not an IDX file")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        dtype = np.dtype(_DTYPES[dtype_code])
        expected = math.prod(shape) * dtype.itemsize
        limits.check_decoded_size(path, expected)
        data = bytearray()
        while len(data) <= expected and (block := file.read(1 << 20)):
            data += block
        if len(data) != expected:
            raise ValueError(f"{len(data)} bytes of data, where its header promises {expected}")
        return np.frombuffer(data, dtype).reshape(shape)
