"""Messages as Flower content: all their arrays in one flat array, the rest as deflated JSON.

Flower makes several requests for every array in a message, hence the single one, and none at all
for a few bytes. Pydantic decodes by the fields' types, so a sender cannot put anything else in
their place.
"""

import contextlib
import io
import math
import zlib
from collections.abc import Iterator
from typing import ClassVar, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, ValidationError

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.arrays import ArrayReader, ArrayWriter
from fedmoo_app.protocol.message import WIRE_CONFIG, inflate

FORMAT = 4

# Up to this many bytes of arrays stand beside the JSON. Flower sends larger ones in chunks.
_INLINE_BYTES = 2**19
# JSON inflates to at most this many times its size, beyond a first few megabytes.
_MOST_INFLATION, _ALWAYS_INFLATED = 100, 2**22


class WireModel(BaseModel):
    model_config = WIRE_CONFIG | ConfigDict(frozen=True)
    # Text that both sides know, and that most such messages repeat. Deflate refers to it.
    usual_text: ClassVar[bytes] = b""


Kind = TypeVar("Kind", bound=WireModel)


class MalformedError(FedmooError):
    """Content that is not what its receiver expects."""


def pack(value: WireModel) -> RecordDict:
    writer = ArrayWriter()
    text = value.model_dump_json(context=writer).encode()
    record = ConfigRecord({"format": FORMAT, "json": deflated(text, value.usual_text)})
    content, size = RecordDict({"fedmoo": record}), writer.nbytes
    if size <= _INLINE_BYTES:
        record["arrays"] = b"".join(array.data for array in writer.arrays)
    else:
        # The .npy layout that Flower's own arrays have, written with one copy instead of two.
        header = io.BytesIO()
        description = {"descr": "|u1", "fortran_order": False, "shape": (size,)}
        np.lib.format.write_array_header_1_0(header, description)
        data = b"".join([header.getvalue(), *(array.data for array in writer.arrays)])
        content["arrays"] = ArrayRecord({"flat": Array("uint8", (size,), "numpy.ndarray", data)})
    return content


def unpack(kind: type[Kind], content: RecordDict) -> Kind:
    with malformed():
        record = content.config_records["fedmoo"]
        if record["format"] != FORMAT:
            raise ValueError(f"format {record['format']!r} instead of {FORMAT}")
        reader = ArrayReader(_flat(content))
        text = inflated(record["json"], kind.usual_text)
        value = kind.model_validate_json(text, strict=True, context=reader)
        if unused := len(reader.data) - reader.used:
            raise ValueError(f"{unused} bytes too many")
    return value


@contextlib.contextmanager
def malformed() -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError) as error:
        raise MalformedError(f"malformed message ({_cause(error)[:200]})") from error


def payload_bytes(content: RecordDict) -> int:
    return len(_flat(content))


def content_bytes(content: RecordDict) -> int:
    """The arrays and the JSON."""
    text = content.config_records.get("fedmoo", ConfigRecord()).get("json")
    return payload_bytes(content) + (len(text) if isinstance(text, bytes) else 0)


def _flat(content: RecordDict) -> memoryview:
    if array := content.array_records.get("arrays", ArrayRecord()).get("flat"):
        return memoryview(array.data)[max(0, len(array.data) - math.prod(array.shape)) :]
    inline = content.config_records.get("fedmoo", ConfigRecord()).get("arrays")
    return memoryview(inline if isinstance(inline, bytes) else b"")


def deflated(text: bytes, known: bytes = b"") -> bytes:
    deflater = zlib.compressobj(1 if len(text) > 2**16 else 9, zdict=known)
    packed = deflater.compress(text) + deflater.flush()
    return packed if len(text) < _longest_text(packed) else zlib.compress(text, 0)


def inflated(packed: object, known: bytes = b"") -> bytes:
    if not isinstance(packed, bytes):
        raise ValueError("its JSON is not deflated")
    return inflate(packed, _longest_text(packed), "its JSON", zdict=known)[0]


def _longest_text(packed: bytes) -> int:
    return _ALWAYS_INFLATED + _MOST_INFLATION * len(packed)


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"no {error}" if isinstance(error, KeyError) else str(error)
