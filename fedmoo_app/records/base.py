"""What all stored records share: a format number, JSON without NaN, errors that name a place."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import reading

Scalar = bool | int | float | str
Config = dict[str, Scalar]


class Record(BaseModel):
    """Tolerant of keys that it does not know. A key that older files lack needs a default."""

    model_config = ConfigDict(frozen=True)

    def plain(self) -> dict[str, Any]:
        """As it is stored: the keys that were given, with null for what is not finite."""
        stored: dict[str, Any] = finite_only(self.model_dump(exclude_unset=True))
        return stored


class Versioned(Record):
    """A whole file or line. One whose format changes widens `format`, and migrates the older."""

    format: Literal[1]

    @classmethod
    def parse(cls, stored: object, where: object, verdict: str = "is damaged") -> Self:
        if isinstance(stored, dict) and "format" in stored:
            newest = max(get_args(cls.model_fields["format"].annotation))
            stored = stored | {"format": format_number(stored["format"], newest, where)}
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"])) or "content"
            raise FedmooError(f"{where} {verdict} ({field}: {first['msg']}).") from None

    @classmethod
    def loads(cls, text: bytes | str, where: object) -> Self:
        try:
            stored = json.loads(text)
        except ValueError:
            raise FedmooError(f"{where} is damaged (not valid JSON).") from None
        return cls.parse(stored, where)

    @classmethod
    def load(cls, path: Path) -> Self:
        with reading(path):
            return cls.loads(path.read_bytes(), path)


def format_number(given: object, newest: int, where: object) -> int:
    """A person may have typed it as text, or with a point."""
    text = str(given).strip().removesuffix(".0")
    if text in map(str, range(1, newest + 1)):
        return int(text)
    if text.isdecimal() and text.strip("0"):
        raise FedmooError(
            f"{where} has format {text}, and this fedmoo reads up to {newest}; upgrade it."
        )
    raise FedmooError(f"{where} has format {given!r}, which is no format number such as {newest}.")


def finite_only(value: Any) -> Any:
    """Plain JSON values. JSON has no NaN or infinity; they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [finite_only(item) for item in value]
    if isinstance(value, Mapping):
        return {key: finite_only(item) for key, item in value.items()}
    return value
