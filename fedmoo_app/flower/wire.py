"""Dataclasses as message content: all their arrays in one flat array, the rest as JSON.

Flower pays for every array in a message, hence the single one. Decoding follows the fields' type
hints, so a sender cannot put anything else in their place.
"""

import dataclasses
import enum
import functools
import io
import json
import math
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray
from pydantic import BaseModel

from fedmoo_app.base.errors import FedmooError

FORMAT = 1

T = TypeVar("T")


class MalformedError(FedmooError):
    """Content that is not what its receiver expects."""


def pack(value: object) -> RecordDict:
    arrays: list[NDArray[Any]] = []
    text = json.dumps(_plain(value, arrays), separators=(",", ":"))
    content = RecordDict({"fedmoo": ConfigRecord({"format": FORMAT, "json": text})})
    if size := sum(array.nbytes for array in arrays):
        # The .npy layout that Flower's own arrays have, written with one copy instead of two.
        header = io.BytesIO()
        description = {"descr": "|u1", "fortran_order": False, "shape": (size,)}
        np.lib.format.write_array_header_1_0(header, description)
        data = b"".join([header.getvalue(), *(array.data for array in arrays)])
        content["arrays"] = ArrayRecord({"flat": Array("uint8", (size,), "numpy.ndarray", data)})
    return content


def unpack(kind: type[T], content: RecordDict) -> T:
    """Each array is its own writable copy, so keeping one does not keep the whole message."""
    try:
        record = content.config_records["fedmoo"]
        if record["format"] != FORMAT:
            raise ValueError(f"format {record['format']!r} instead of {FORMAT}")
        reader = _ArrayReader(content)
        value: T = _typed(kind, json.loads(str(record["json"]), object_hook=reader.resolve))
        if reader.left:
            raise ValueError(f"{len(reader.left)} bytes too many")
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        detail = f"no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise MalformedError(f"malformed message ({detail[:200]})") from error
    return value


def payload_bytes(content: RecordDict) -> int:
    return sum(
        min(math.prod(array.shape), len(array.data))
        for record in content.array_records.values()
        for array in record.values()
    )


def _plain(value: Any, arrays: list[NDArray[Any]]) -> Any:
    if isinstance(value, np.ndarray):
        arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return {"$array": value.dtype.str, "shape": value.shape}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, enum.Enum):
        return value.value
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, BaseModel):
        return value.model_dump_json(by_alias=True)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: _plain(getattr(value, name), arrays) for name in names}
    # Pairs, because the keys of a JSON object cannot be numbers.
    items = value.items() if isinstance(value, Mapping) else value
    return [_plain(item, arrays) for item in items]


class _ArrayReader:
    """Cuts arrays off the flat one, in the order in which the JSON names them."""

    def __init__(self, content: RecordDict) -> None:
        self.left = memoryview(b"")
        if size := payload_bytes(content):
            self.left = memoryview(content.array_records["arrays"]["flat"].data)[-size:]

    def resolve(self, entry: dict[str, Any]) -> Any:
        if "$array" not in entry:
            return entry
        dtype, shape = np.dtype(_typed(str, entry["$array"])), _typed(list[int], entry["shape"])
        size = math.prod(shape) * dtype.itemsize
        if dtype.kind not in "buif" or not 0 <= size <= len(self.left):
            raise ValueError(f"no array of {dtype} and shape {shape}")
        data, self.left = self.left[:size], self.left[size:]
        return np.frombuffer(data, dtype).reshape(shape).copy()


_field_hints = functools.cache(typing.get_type_hints)


def _typed(hint: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any or (type(value) is hint and hint in (int, float, str, bool, types.NoneType)):
        return value
    if hint is float and type(value) is int:
        return float(value)
    if origin in (typing.Union, types.UnionType):
        *others, last = sorted(arguments, key=lambda option: option is not types.NoneType)
        for option in others:
            try:
                return _typed(option, value)
            except TypeError:
                continue
        return _typed(last, value)
    if isinstance(value, np.ndarray) and origin in (np.ndarray, NDArray):
        (scalar,) = (typing.get_args(arguments[-1]) or arguments[-1:]) if arguments else (Any,)
        if scalar is Any or np.issubdtype(value.dtype, scalar):
            return value
    elif isinstance(value, dict) and dataclasses.is_dataclass(origin):
        hints = _field_hints(hint)
        return hint(**{name: _typed(hints[name], item) for name, item in value.items()})
    elif isinstance(origin, type):
        if issubclass(origin, enum.Enum):
            return origin(value)
        if isinstance(value, str) and issubclass(origin, BaseModel):
            return origin.model_validate_json(value)
        if isinstance(value, list) and arguments and issubclass(origin, Collection):
            return _collection(origin, arguments, value)
    raise TypeError(f"{type(value).__name__} where {getattr(origin, '__name__', hint)} belongs")


def _collection(origin: type, arguments: tuple[Any, ...], items: list[Any]) -> Any:
    if origin is np.ndarray:
        raise TypeError("a list where an array belongs")
    if issubclass(origin, Mapping):
        return {_typed(arguments[0], key): _typed(arguments[1], item) for key, item in items}
    if origin is tuple and arguments[-1] is not Ellipsis:
        return tuple(_typed(*pair) for pair in zip(arguments, items, strict=True))
    typed = [_typed(arguments[0], item) for item in items]
    return origin(typed) if origin in (tuple, set, frozenset) else typed
