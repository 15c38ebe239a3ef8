"""Messages as Flower content: all their arrays in one flat array, the rest as JSON.

Flower pays for every array in a message, hence the single one. Pydantic decodes by the fields'
types, so a sender cannot put anything else in their place.
"""

import io
import math
from typing import TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, ValidationError

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.protocol.arrays import ArrayReader, ArrayWriter

FORMAT = 2


class WireModel(BaseModel):
    """A loss that is not finite must arrive as such, for the server to judge."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        ser_json_inf_nan="constants",
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


Kind = TypeVar("Kind", bound=WireModel)


class MalformedError(FedmooError):
    """Content that is not what its receiver expects."""


def pack(value: WireModel) -> RecordDict:
    writer = ArrayWriter()
    text = value.model_dump_json(context=writer)
    content = RecordDict({"fedmoo": ConfigRecord({"format": FORMAT, "json": text})})
    if size := writer.nbytes:
        # The .npy layout that Flower's own arrays have, written with one copy instead of two.
        header = io.BytesIO()
        description = {"descr": "|u1", "fortran_order": False, "shape": (size,)}
        np.lib.format.write_array_header_1_0(header, description)
        data = b"".join([header.getvalue(), *(array.data for array in writer.arrays)])
        content["arrays"] = ArrayRecord({"flat": Array("uint8", (size,), "numpy.ndarray", data)})
    return content


def unpack(kind: type[Kind], content: RecordDict) -> Kind:
    try:
        record = content.config_records["fedmoo"]
        if record["format"] != FORMAT:
            raise ValueError(f"format {record['format']!r} instead of {FORMAT}")
        size = payload_bytes(content)
        flat = content.array_records["arrays"]["flat"].data if size else b""
        reader = ArrayReader(memoryview(flat)[len(flat) - size :])
        value = kind.model_validate_json(str(record["json"]), strict=True, context=reader)
        if reader.used != size:
            raise ValueError(f"{size - reader.used} bytes too many")
    except (KeyError, ValueError) as error:
        raise MalformedError(f"malformed message ({_cause(error)[:200]})") from error
    return value


def payload_bytes(content: RecordDict) -> int:
    return sum(
        min(math.prod(array.shape), len(array.data))
        for record in content.array_records.values()
        for array in record.values()
    )


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"no {error}" if isinstance(error, KeyError) else str(error)
