"""Arrays as fields of messages: the JSON has their dtype and place; their bytes go apart."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import GetPydanticSchema, NonNegativeInt
from pydantic_core import core_schema

Vector = NDArray[np.float32]
Payload = NDArray[np.uint8]


@dataclass
class ArrayWriter:
    """The serialisation context: it collects the arrays, in order."""

    arrays: list[Payload] = field(default_factory=list)
    nbytes: int = 0

    def put(self, array: NDArray[Any]) -> tuple[str, int, int]:
        self.arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        self.nbytes += array.nbytes
        return array.dtype.name, self.nbytes - array.nbytes, array.size


@dataclass
class ArrayReader:
    """The validation context. Arrays must follow one another, so none is handed out twice."""

    data: memoryview
    used: int = 0
    # True to hand out payloads where they lie, for a reader that is soon done with them.
    lends: bool = False

    def take(self, dtype: str, start: int, size: int) -> NDArray[Any]:
        """A writable copy, so that keeping one array does not keep the whole message."""
        end = start + size * np.dtype(dtype).itemsize
        if start != self.used or end > len(self.data):
            raise ValueError(f"no array of {size} {dtype} at byte {start}")
        self.used = end
        array = np.frombuffer(self.data[start:end], dtype)
        # A payload may be read as float32, which must be aligned.
        return array if self.lends and dtype == "uint8" and start % 4 == 0 else array.copy()


def _travelling(dtypes: Any) -> GetPydanticSchema:
    return GetPydanticSchema(
        lambda _, handler: core_schema.with_info_after_validator_function(
            lambda place, info: info.context.take(*place),
            handler.generate_schema(tuple[dtypes, NonNegativeInt, NonNegativeInt]),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda array, info: info.context.put(array), info_arg=True
            ),
        )
    )


SentVector = Annotated[Vector, _travelling(Literal["float32"])]
SentPayload = Annotated[Payload, _travelling(Literal["uint8"])]
SentEither = Annotated[NDArray[Any], _travelling(Literal["float32", "uint8"])]
