"""A checksum inside a safetensors file, so that damage is noticed wherever the file is copied.

It is a CRC-32 of the header's content and of all tensors, under `checksum` in the metadata. Any
program that reads safetensors still reads the file.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from fedmoo_app.base.files import reading

_METADATA, _KEY = "__metadata__", "checksum"
# A file begins with the length of its header, which is padded to a multiple of the same size.
_WORD = 8
_LONGEST_HEADER, _CHUNK = 10**8, 2**22


def with_checksum(content: bytes) -> bytes:
    """`content` is what safetensors' `save` returned."""
    start = _WORD + int.from_bytes(content[:_WORD], "little")
    header, data = json.loads(content[_WORD:start]), memoryview(content)[start:]
    metadata = header.setdefault(_METADATA, {})
    metadata.pop(_KEY, None)
    metadata[_KEY] = f"{zlib.crc32(data, zlib.crc32(_encoded(header))):08x}"
    text = _encoded(header)
    text += b" " * (-len(text) % _WORD)
    return b"".join((len(text).to_bytes(_WORD, "little"), text, data))


def is_intact(path: Path, needs_checksum: bool = True) -> bool:
    """Files of earlier releases, and of other programs, have no checksum."""
    with reading(path), path.open("rb") as file:
        length = int.from_bytes(file.read(_WORD), "little")
        try:
            header = json.loads(file.read(length if length <= _LONGEST_HEADER else 0))
            stored = (header.get(_METADATA) or {}).pop(_KEY, None)
        except (ValueError, AttributeError, TypeError):
            return False
        if stored is None:
            return not needs_checksum
        crc = zlib.crc32(_encoded(header))
        while chunk := file.read(_CHUNK):
            crc = zlib.crc32(chunk, crc)
    return bool(stored == f"{crc:08x}")


def _encoded(header: dict[str, Any]) -> bytes:
    return json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
