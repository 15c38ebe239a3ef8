"""The bytes that travel: a checksum, a deflated JSON header, and one body for each record.

A body holds the record's exact tensors, and then one entropy code for all of its rounded tensors.
"""

import contextlib
import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.codecs.arrays.tensors import Form
from fedmoo_app.codecs.base import Payload
from fedmoo_app.codecs.entropy import (
    CHUNK,
    Integers,
    decode_integers,
    encode_integers,
)

# These are the first byte. A new format needs new numbers.
DOWNLOAD, UPLOAD = 1, 2

# The direction, a checksum of all that follows it, and the length of the header.
_START = struct.Struct("<BII")
_RAW_DEFLATE = -15
_PROBES, _PROBE_BYTES = 8, 2048


class PayloadError(FedmooError):
    """A payload cannot be decoded. Nothing was changed, and nothing of it may be used."""


class Section(NamedTuple):
    """One record. `header` is any JSON value, and `lengths` are those of the exact tensors."""

    header: Any
    lengths: list[int]
    is_deflated: bool
    exact: bytes | memoryview
    code: bytes | memoryview

    @classmethod
    def of(cls, header: Any, exact: Sequence[Payload], integers: Iterable[Integers]) -> "Section":
        """`integers` are pieces of any length."""
        joined = b"".join(each.data for each in exact)
        if is_deflated := is_compressible(exact):
            joined = zlib.compress(joined, 6 if len(joined) < 2**20 else 1, _RAW_DEFLATE)
        code = encode_integers(_in_chunks(integers)).tobytes()
        return cls(header, [len(each) for each in exact], is_deflated, joined, code)

    def exact_tensors(self) -> Iterator[Payload]:
        data, total = self.exact, sum(self.lengths)
        if self.is_deflated:
            data = zlib.decompressobj(_RAW_DEFLATE).decompress(data, total + 1)
        if len(data) != total:
            raise ValueError("its exact arrays have the wrong length")
        return iter(
            np.split(np.frombuffer(data, np.uint8), np.cumsum(self.lengths[:-1], dtype=int))
        )


class IntegerReader:
    """Reads the `total` integers of a section, tensor by tensor and a piece at a time."""

    def __init__(self, section: Section, total: int) -> None:
        self._chunks = decode_integers(np.frombuffer(section.code, np.uint8), total)
        self._left = np.empty(0, np.int32)

    def read(self, size: int) -> Iterator[tuple[slice, Integers]]:
        start = 0
        while start < size:
            if not len(self._left):
                self._left = next(self._chunks)[1]
            piece, self._left = self._left[: size - start], self._left[size - start :]
            yield slice(start, start := start + len(piece)), piece


def pack(direction: int, header: Any, sections: Mapping[str, Section]) -> bytes:
    index = [[name, *s[:3], len(s.exact), len(s.code)] for name, s in sections.items()]
    text = json.dumps([header, index], separators=(",", ":")).encode()
    pieces: list[bytes | memoryview] = [zlib.compress(text, 9, _RAW_DEFLATE)]
    pieces += [piece for each in sections.values() for piece in (each.exact, each.code)]
    checksum = len(pieces[0])
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return b"".join([_START.pack(direction, checksum, len(pieces[0])), *pieces])


def unpack(direction: int, payload: bytes) -> tuple[Any, dict[str, Section]]:
    found, checksum, length = _START.unpack_from(payload)
    # Exact tensors are views of the payload, so a buffer that its owner may reuse is copied.
    rest = memoryview(bytes(payload))[_START.size :]
    if found != direction:
        raise ValueError("it was written for the other direction, or by another version of fedmoo")
    if checksum != zlib.crc32(rest, length):
        raise ValueError("its checksum is wrong")
    header, index = json.loads(zlib.decompress(rest[:length], _RAW_DEFLATE))
    sections, rest = {}, rest[length:]
    for name, own, lengths, is_deflated, exact, code in index:
        sections[name] = Section(own, lengths, is_deflated, rest[:exact], rest[exact:][:code])
        rest = rest[exact + code :]
    if len(rest):
        raise ValueError("it continues after its last record")
    return header, sections


@contextlib.contextmanager
def decoding(what: str) -> Iterator[None]:
    """Report any fault in the structure of a payload as a `PayloadError`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, StopIteration, struct.error, zlib.error) as error:
        raise PayloadError(f"The compressed {what} is corrupt: {error}.") from error


def write_forms(forms: Mapping[str, Form], known: Mapping[str, Form]) -> list[Any]:
    """List the names and forms, with 0 for each that `known` has at the same place."""
    pairs = zip(forms.items(), chain(known.items(), repeat(None)), strict=False)
    return [0 if entry == other else [entry[0], *entry[1]] for entry, other in pairs]


def read_forms(entries: list[Any], known: Mapping[str, Form]) -> dict[str, Form]:
    others = list(known.items())
    return dict(
        (entry[0], Form(entry[1], tuple(entry[2]), entry[3])) if entry else others[place]
        for place, entry in enumerate(entries)
    )


def is_compressible(arrays: Sequence[Payload]) -> bool:
    """Deflate is slow and gains little on floats, so it is tried on a few pieces first."""
    small = b"".join(each.data for each in arrays if len(each) <= _PROBE_BYTES)
    groups = [each for each in arrays if len(each) > _PROBE_BYTES]
    gain = 0.0
    for data in groups + [np.frombuffer(small, np.uint8)] * bool(small):
        starts = range(0, len(data), max(_PROBE_BYTES, len(data) // _PROBES))
        probe = b"".join(data[start : start + _PROBE_BYTES].data for start in starts)
        gain += len(data) * (1 - len(zlib.compress(probe, 1, _RAW_DEFLATE)) / len(probe))
    return gain > 0.15 * sum(map(len, arrays))


def _in_chunks(pieces: Iterable[Integers]) -> Iterator[Integers]:
    """The coder is done with each chunk before it asks for the next, so they share one buffer."""
    chunk, count = np.empty(CHUNK, np.int32), 0
    for piece in pieces:
        while len(piece):
            head, piece = piece[: CHUNK - count], piece[CHUNK - count :]
            chunk[count : count + len(head)] = head
            if not (count := (count + len(head)) % CHUNK):
                yield chunk
    if count:
        yield chunk[:count]
