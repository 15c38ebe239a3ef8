"""Tallies as fields of messages. Their ranks are packed without loss, to about 3 bytes an entry."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, WrapSerializer

from fedmoo_app.protocol.message import inflate
from fedmoo_app.tasks.metrics.tally import Tally

# An entry has its count in its low bits, and is sorted by its high ones.
_WIDTH, _LOW_BITS = 8, 16
_LOW = np.uint64(2**_LOW_BITS - 1)
# Ranks inflate to at most this many times their size, beyond a first megabyte.
_MOST_INFLATION, _ALWAYS_INFLATED = 64, 2**20
_ONLY_AT_THE_END = ("calibration", "importance")


def packed(ranks: bytes) -> bytes:
    """Deflate the gaps between the entries, with the bytes of each significance together."""
    entries = np.frombuffer(ranks, "<u8", len(ranks) // _WIDTH)
    gaps = np.diff(entries & ~_LOW, prepend=np.uint64(0)) | entries & _LOW
    planes = [*gaps.astype("<u8").view(np.uint8).reshape(-1, _WIDTH).T, ranks[entries.nbytes :]]
    # A long plane has its own Huffman code.
    flush = zlib.Z_BLOCK if len(entries) > 200 else zlib.Z_NO_FLUSH
    deflater = zlib.compressobj()
    text = b"".join(deflater.compress(bytes(each)) + deflater.flush(flush) for each in planes)
    text += deflater.flush()
    return text if len(ranks) < _longest(text) else zlib.compress(b"".join(map(bytes, planes)), 0)


def unpacked(text: bytes) -> bytes:
    planes, _ = inflate(text, _longest(text), "its list of ranks")
    whole = np.frombuffer(planes, np.uint8, len(planes) // _WIDTH * _WIDTH)
    gaps = np.frombuffer(whole.reshape(_WIDTH, -1).T.tobytes(), "<u8")
    entries = np.cumsum(gaps & ~_LOW, dtype=np.uint64) | gaps & _LOW
    return bytes(entries.astype("<u8")) + planes[len(whole) :]


def _longest(text: bytes) -> int:
    return _ALWAYS_INFLATED + _MOST_INFLATION * len(text)


def _written(tally: Tally, write: Callable[[Tally], dict[str, Any]]) -> dict[str, Any]:
    fields = write(replace(tally, ranks=tally.ranks and packed(tally.ranks)))
    return {name: each for name, each in fields.items() if each or name not in _ONLY_AT_THE_END}


SentTally = Annotated[
    Tally,
    WrapSerializer(_written),
    AfterValidator(lambda t: replace(t, ranks=t.ranks and unpacked(t.ranks))),
]
