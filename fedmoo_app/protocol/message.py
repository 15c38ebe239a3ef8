"""What a stage on the server tells the same stage on the clients."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import GenericAlias
from typing import Annotated, Any, Self

import numpy as np
from pydantic import ConfigDict, GetPydanticSchema, TypeAdapter
from pydantic_core import core_schema

# A loss that is not finite must arrive as such, for the server to judge.
WIRE_CONFIG = ConfigDict(
    extra="forbid", ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
)

_KINDS: dict[str, type["Message"]] = {}


@dataclass(frozen=True)
class Message:
    """Subclass it as a frozen dataclass. Its receiver validates each field by its type.

    A message that has arrays goes only to the clients that train, and each is charged for them.
    """

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = cls

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, np.ndarray))

    @property
    def text_bytes(self) -> int:
        """What a message without arrays adds to a request."""
        return len(zlib.compress(_adapter(type(self).__name__).dump_json((self,))))

    def only(self, clients: Mapping[int, object]) -> Self:
        """The part that these clients may see."""
        return self


@cache
def _adapter(name: str) -> TypeAdapter[tuple[Message]]:
    # Pydantic takes a configuration for a tuple, but not for a bare dataclass.
    wrapped: Any = GenericAlias(tuple, _KINDS[name])
    return TypeAdapter(wrapped, config=WIRE_CONFIG)


def _written(messages: dict[str, Message], info: Any) -> dict[str, str]:
    return {
        name: _adapter(name).dump_json((message,), context=info.context).decode()
        for name, message in messages.items()
    }


def _read(texts: dict[str, str], info: Any) -> dict[str, Message]:
    if unknown := texts.keys() - _KINDS.keys():
        raise ValueError(f"no stage sends {min(unknown)}")
    return {
        name: _adapter(name).validate_json(text, strict=True, context=info.context)[0]
        for name, text in texts.items()
    }


# By the name of their class.
Messages = Annotated[
    dict[str, Message],
    GetPydanticSchema(
        lambda _, handler: core_schema.with_info_after_validator_function(
            _read,
            handler.generate_schema(dict[str, str]),
            serialization=core_schema.plain_serializer_function_ser_schema(_written, info_arg=True),
        )
    ),
]


def inflate(packed: bytes, most: int, what: str, **options: Any) -> tuple[bytes, bytes]:
    """Return at most `most` bytes of text, and whatever follows the deflated stream.

    The options are those of `zlib.decompressobj`. Raises ValueError, which names `what`.
    """
    inflater = zlib.decompressobj(**options)
    try:
        text = inflater.decompress(packed, most)
    except zlib.error as error:
        raise ValueError(f"{what} cannot be inflated: {error}") from None
    if not inflater.eof:
        raise ValueError(f"{what} is cut short, or inflates too far")
    return text, inflater.unused_data
