"""A file's text, whether or not it is compressed."""

import bz2
import gzip
import io
import lzma
import math
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.text import listed
from fedmoo_app.data.readers import is_visible, reading
from fedmoo_app.data.readers.header import Sought

_BLOCK = 1 << 18
_BINARY = (".xlsx", ".parquet", ".npz", ".dta", ".sav", ".sas7bdat", ".xpt")


def _only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        files = [each.filename for each in archive.infolist() if not each.is_dir()]
        names = [name for name in files if all(map(is_visible, name.split("/")))]
        if len(names) != 1 or names[0].lower().endswith(_BINARY):
            raise FedmooError(f"{path} is an archive of {listed(names, 4)}; unpack it first")
        return archive.open(names[0])


_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"PK\x03\x04": _only_member,
}


def unpacked(path: Path) -> Any:
    """Browsers unpack a download and keep its ending, so the content decides."""
    with path.open("rb") as file:
        start = re.sub(b"^BZh[1-9]", b"BZh9", file.read(7))
    unpackers = (each for magic, each in _UNPACKERS.items() if start.startswith(magic))
    return next(unpackers, lambda path: path.open("rb"))(path)


class TextFile:
    def __init__(self, path: Path, sought: Sought, limit: int) -> None:
        self.path, keys = path, sought.keys
        with reading(path), unpacked(path) as file:
            limits.check_file_size(path, limit)
            self.encoding = _known(keys.encoding) or _detected(file, sought)
            file.seek(limit)
            if file.read(1):
                raise FedmooError(f"{path} unpacks to more than {limit / 1e9:g} GB, the limit")
        is_guessed = self.encoding == "cp1252" and not (keys.encoding or keys.usual_encoding)
        note = f"{path} is read as Windows-1252; if its letters come out wrong, set encoding"
        self.notes = (note,) if is_guessed else ()

    def lines(self) -> Iterator[str]:
        with reading(self.path), io.TextIOWrapper(unpacked(self.path), self.encoding) as text:
            try:
                for line in text:
                    if "\0" in line:
                        raise UnicodeError("it holds NUL characters")
                    if not line.isascii():
                        line = line.replace("\ufeff", "").replace("\u200b", "")
                    yield unicodedata.normalize("NFC", line).rstrip("\x1a")
            except UnicodeError as error:
                raise FedmooError(
                    f"{self.path} is not text in {self.encoding}: {getattr(error, 'reason', error)}"
                    ". If it is a table, set its encoding, such as encoding=cp1251 or utf-16-le"
                ) from None


def _detected(file: Any, sought: Sought) -> str:
    """The first encoding that fits. The library's own ranking takes some UTF-8 for a code page."""
    # ASCII is alike in all of them, so the sample is the first block that is more than that.
    blocks = iter(lambda: file.read(_BLOCK), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    sample += b"" if b"\0" in sample else file.readline(_BLOCK)
    names = ["utf_8", "utf_16", "utf_32", _known(sought.keys.usual_encoding) or "cp1252"]
    if sought.is_private and not sought.keys.usual_encoding:
        # One row's bytes must not decide how the others are read.
        names.pop()
    if sought.plain_layout and b"\0" in sample:  # UTF-16 without a byte-order mark
        names = ["utf_16", "utf_32", "utf_16_le" if sample.index(0) % 2 else "utf_16_be"]
    matches = charset_normalizer.from_bytes(
        sample, threshold=math.inf, cp_isolation=names, preemptive_behaviour=False
    )
    fitting = {name for match in matches for name in match.could_be_from_charset}
    return next(filter(fitting.__contains__, names), "utf_8")


def _known(encoding: str) -> str:
    try:
        name = encoding.strip() and io.TextIOWrapper(io.BytesIO(), encoding.strip()).encoding
    except (LookupError, ValueError):
        raise SettingError("encoding", encoding, "is no known encoding", "cp1251") from None
    return charset_normalizer.utils.iana_name(name, strict=False)
