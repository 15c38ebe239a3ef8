"""Flower's records as the codec's tensors, and a payload in the place of a message's records."""

import io
import json
import math
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fedmoo_app.codecs.arrays.tensors import SMALLEST_MODEL, STORAGE, Form, Record, Tensor

# The name of the packed array, of its record if it replaces none, and of a node's state.
KEY = "fedmoo"
# Flower quotes an array's serialisation type in the error that it raises on reading an unknown one.
PACKED = "put compression_mod first in mods"
# A node replies with this reason if it needs the whole model.
RESEND = "fedmoo could not decode the model."

# A smaller record is left as it is.
_SMALLEST_BYTES = 2048
_NUMPY, _MAGIC = "numpy.ndarray", b"\x93NUMPY\x01\x00"
_MODEL_NAMES = re.compile("arrays|model|param|weight", re.IGNORECASE)


def tensors_of(record: ArrayRecord) -> dict[str, Tensor]:
    return {name: _tensor(array) for name, array in record.items()}


def record_of(tensors: Record) -> ArrayRecord:
    record = ArrayRecord()
    for name, tensor in tensors.items():
        dtype, shape, stype, header = json.loads(tensor.form.label)
        data = b"".join([header.encode("latin-1"), tensor.data.data])
        record[name] = Array(dtype, tuple(shape), stype, data)
    return record


def large_records(content: RecordDict) -> dict[str, ArrayRecord]:
    return {
        name: record
        for name, record in content.items()
        if isinstance(record, ArrayRecord) and record.count_bytes() >= _SMALLEST_BYTES
    }


def models_among(records: Mapping[str, Record]) -> set[str]:
    """Return the records that hold a model, or something of a model's shapes.

    Where a message has several, a model is told by its name or by its mix of matrices and vectors.
    """
    shapes = {
        name: [each.form.shape for each in record.values() if each.size]
        for name, record in records.items()
        if sum(each.size for each in record.values()) >= SMALLEST_MODEL
    }
    models = [
        own
        for name, own in shapes.items()
        if len(shapes) == 1
        or _MODEL_NAMES.search(name)
        or (len(own) > 2 and len({len(shape) for shape in own}) > 1)
    ]
    return {name for name, own in shapes.items() if any({*own} <= {*each} for each in models)}


def packed(content: RecordDict, names: Collection[str], payload: bytes) -> RecordDict:
    """Put the payload in the first of the named records, and empty the others.

    The records keep their places, so that a handler that reads one without the mod fails at once.
    """
    records = dict(content)
    for name in names or [_unused_name(content)]:
        records[name] = ArrayRecord({KEY: Array("", (), PACKED, payload)})
        payload = b""
    return RecordDict(records)


def payload_in(content: RecordDict) -> bytes | None:
    arrays = (each for each in content.values() if isinstance(each, ArrayRecord))
    found = [record[KEY].data for record in arrays if _is_packed(record)]
    return max(found, key=len) if found else None


def unpacked(content: RecordDict, records: Mapping[str, Record]) -> RecordDict:
    """Raises ValueError unless `records` are those that the payload replaced."""
    names = {name for name, record in content.items() if _is_packed(record)}
    if names != (records.keys() or {_unused_name(content.keys() - names)}):
        raise ValueError("its records are not those of the message")
    return RecordDict(
        {
            name: record_of(records[name]) if name in records else record
            for name, record in content.items()
            if name in records or name not in names
        }
    )


def count_bytes(content: RecordDict) -> int:
    """Count names and values as Flower's records do, whose own method fails on empty values."""
    return sum(
        len(key) + _nbytes(value) for each in content.values() for key, value in each.items()
    )


def setting(content: RecordDict, key: str) -> Any:
    return next((each[key] for each in content.config_records.values() if key in each), None)


def _unused_name(taken: Collection[str]) -> str:
    """For a payload that replaces no record."""
    name = KEY
    while name in taken:
        name += "_"
    return name


def _is_packed(record: object) -> bool:
    return isinstance(record, ArrayRecord) and KEY in record and record[KEY].stype == PACKED


def _nbytes(value: object) -> int:
    if isinstance(value, Array):
        return len(value.data)
    if isinstance(value, list):
        return sum(map(_nbytes, value))
    return len(value) if isinstance(value, str | bytes) else 1 if isinstance(value, bool) else 8


def _tensor(array: Array) -> Tensor:
    """Legacy arrays have no dtype or shape, so those come from the header of the .npy data."""
    data, is_bfloat = array.data, array.dtype.endswith("bfloat16")
    header, kind, shape, is_fortran = b"", "bfloat16" * is_bfloat, tuple(array.shape), False
    if array.stype == _NUMPY and data.startswith(_MAGIC):
        header = bytes(data[: 10 + int.from_bytes(data[8:10], "little")])
        descr, shape, is_fortran = _parsed(header)
        kinds = {"<f2": "float16", "<f4": "float32", "<f8": "float64"}
        kind = kinds.get(descr, kind if descr in ("|V2", "<u2", "<i2") else "")
    values = np.frombuffer(data, np.uint8)[len(header) :]
    if not kind or len(values) != math.prod(shape) * np.dtype(STORAGE[kind]).itemsize:
        kind, shape = "", ()
    elif is_fortran:
        # A model and its reply may differ in their order in memory.
        values = values.view(STORAGE[kind]).reshape(shape, order="F").ravel().view(np.uint8)
        header = header.replace(b"True, ", b"False,")
    label = json.dumps([array.dtype, array.shape, array.stype, header.decode("latin-1")])
    return Tensor(Form(kind, shape, label), values)


@lru_cache(4096)
def _parsed(header: bytes) -> tuple[str, tuple[int, ...], bool]:
    try:
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header[8:]))
    except ValueError:
        return "", (), False
    return dtype.str, shape, is_fortran
