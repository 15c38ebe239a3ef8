"""An exchange between a server and a Ray worker on its machine, without Flower's copies.

Flower's messages then only start and end it. The server reads each reply as soon as it is written.
The memory is an anonymous file of the server's, so nothing is left behind however the run ends.
"""

import contextlib
import functools
import hashlib
import mmap
import os
import re
import secrets
import struct
import weakref
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.flower.wire import Kind, WireModel, malformed
from fedmoo_app.protocol.arrays import ArrayReader, ArrayWriter, Payload

IS_POSSIBLE = hasattr(os, "memfd_create")
OUT_OF_REACH = "the server's memory is out of its reach"
_FASTER_MAPPED = 2**16
_RECORD = "fedmoo-shared"
_ADDRESS = re.compile(r"(/proc/\d+/fd/\d+) (fedmoo-[0-9a-f]{32})", re.ASCII)
# The bytes of an entry's arrays and of its JSON, and a seal. It fills a cache line.
_HEADER = struct.Struct("<QQ48s")


class SharedFile:
    def __init__(self, descriptor: int, address: str) -> None:
        self.descriptor, self.address = descriptor, address
        self._mapping: mmap.mmap | bytes = b""
        self._lent: list[weakref.ref[Payload]] = []
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def new(cls) -> "SharedFile":
        descriptor = os.memfd_create(name := f"fedmoo-{secrets.token_hex(16)}")
        return cls(descriptor, f"/proc/{os.getpid()}/fd/{descriptor} {name}")

    @staticmethod
    @functools.lru_cache(maxsize=2)
    def at(address: str) -> "SharedFile":
        """On another machine the path may be anything, so its name is checked first."""
        if parts := _ADDRESS.fullmatch(address):
            with contextlib.suppress(OSError):
                if str(Path(parts[1]).readlink()) == f"/memfd:{parts[2]} (deleted)":
                    return SharedFile(os.open(parts[1], os.O_RDWR), address)
        raise FedmooError(OUT_OF_REACH)

    def is_lent(self) -> bool:
        """Whether anything that `read` gave is still in use."""
        self._lent = [each for each in self._lent if each() is not None]
        return bool(self._lent)

    def read(self, start: int, size: int) -> memoryview:
        if len(self._mapping) < start + size:
            self._mapping = mmap.mmap(self.descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        part = np.frombuffer(self._mapping, np.uint8, size, start)
        self._lent.append(weakref.ref(part))
        return part.data

    def write(self, start: int, data: memoryview) -> int:
        """Returns where it ends."""
        if _FASTER_MAPPED <= len(data) <= len(self._mapping) - start:
            np.frombuffer(self._mapping, np.uint8, len(data), start)[:] = np.asarray(data)
            return start + len(data)
        while len(data):
            written = os.pwrite(self.descriptor, data, start)
            start, data = start + written, data[written:]
        return start


class SharedExchange:
    """One side's place among a file's entries: the request, and then a reply for each client."""

    def __init__(self, file: SharedFile, token: str) -> None:
        self.file, self._token, self._place = file, token, 0
        # Of the arrays that it has written and read.
        self.nbytes = 0

    @classmethod
    def named_in(cls, content: RecordDict) -> "SharedExchange | None":
        record = content.config_records.get(_RECORD)
        return cls(SharedFile.at(str(record["file"])), str(record["token"])) if record else None

    def name(self) -> RecordDict:
        return RecordDict(
            {_RECORD: ConfigRecord({"file": self.file.address, "token": self._token})}
        )

    def write(self, value: WireModel) -> None:
        writer = ArrayWriter()
        text, end = value.model_dump_json(context=writer).encode(), self._place + _HEADER.size
        try:
            for data in (*(array.data for array in writer.arrays), memoryview(text)):
                end = self.file.write(end, data)
            # Last, as it tells the reader that the rest is there.
            self.file.write(self._place, memoryview(self._header(writer.nbytes, len(text))))
        except OSError as error:
            raise FedmooError(f"{OUT_OF_REACH} ({error.strerror})") from None
        self._advance(writer.nbytes, len(text))

    def read(self, kind: type[Kind], lends: bool = False) -> Kind | None:
        """None until the next entry is whole. What it `lends` keeps the file from a second use."""
        header = os.pread(self.file.descriptor, _HEADER.size, self._place)
        arrays, text, _ = _HEADER.unpack(header.ljust(_HEADER.size))
        if header != self._header(arrays, text):
            return None
        with malformed():
            data = self.file.read(self._place + _HEADER.size, arrays + text)
            self._advance(arrays, text)
            reader = ArrayReader(data[:arrays], lends=lends)
            return kind.model_validate_json(bytes(data[arrays:]), strict=True, context=reader)

    def _header(self, arrays: int, text: int) -> bytes:
        """No leftover of an earlier exchange has this seal."""
        seal = hashlib.sha384(f"{self._token} {self._place} {arrays} {text}".encode())
        return _HEADER.pack(arrays, text, seal.digest())

    def _advance(self, arrays: int, text: int) -> None:
        self._place += _HEADER.size * (1 + -(-(arrays + text) // _HEADER.size))
        self.nbytes += arrays


class SharedFiles:
    """Files are used again, since fresh memory costs more than a copy does."""

    def __init__(self, first_bytes: int = 0) -> None:
        """`first_bytes` are set aside now, by a server that is waiting for Ray anyway."""
        self._returned: list[SharedFile] = []
        with contextlib.suppress(OSError):
            os.posix_fallocate((file := SharedFile.new()).descriptor, 0, first_bytes)
            self._returned.append(file)

    def open_exchange(self) -> SharedExchange:
        file = next((each for each in self._returned if not each.is_lent()), None)
        if file:
            self._returned.remove(file)
        return SharedExchange(file or SharedFile.new(), secrets.token_hex(16))

    def close_exchange(self, exchange: SharedExchange) -> None:
        """Only once its node has finished, as it might otherwise still write there."""
        self._returned.append(exchange.file)
