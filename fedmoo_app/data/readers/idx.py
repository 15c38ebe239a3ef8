"""Folders with the four IDX files of MNIST and its relatives, gzipped or not."""

import itertools
import math
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.content import Content
from fedmoo_app.data.readers import Source, reading
from fedmoo_app.data.readers.text_files import unpacked

FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
# Unpacking on Windows restores the names inside the archives, which have ".idx". The last counts.
SPELLINGS = {
    name.replace("-idx", mark) + ending: name
    for name, mark, ending in itertools.product(FILE_NAMES, (".idx", "-idx"), (".gz", ""))
}
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find(path: Path) -> Source | None:
    folder = path.resolve()
    found = list(files_in(folder).values()) if path.is_dir() else []
    return Source(path.name, folder, found, lambda: read(folder)) if found else None


def files_in(folder: Path) -> dict[str, Path]:
    return {name: folder / each for each, name in SPELLINGS.items() if (folder / each).is_file()}


def read(folder: Path, class_names: Sequence[str] | None = None) -> Content:
    files = files_in(folder)
    if absent := [name for name in FILE_NAMES if name not in files]:
        raise FedmooError(f"{folder} has no {absent[0]} or {absent[0]}.gz")
    x_train, y_train, x_test, y_test = map(_array, files.values())
    return Content.of_arrays(x_train, y_train, x_test, y_test, class_names)


def _array(path: Path) -> np.ndarray:
    with reading(path), unpacked(path) as file:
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
