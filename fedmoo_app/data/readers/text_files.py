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

# In order of preference. Left to choose among all, the library mistakes one code page for another.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]
# What another script turns into in Windows-1252.
_GARBLED = re.compile(r"(?<![A-Za-z\xc0-\xff])[\xc0-\xff]{3,}(?![A-Za-z\xc0-\xff])")
_BLOCK = 1 << 18


def _only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        files = [each.filename for each in archive.infolist() if not each.is_dir()]
        names = [name for name in files if all(map(is_visible, name.split("/")))]
        if len(names) != 1 or names[0].lower().endswith((".xlsx", ".parquet", ".npz")):
            raise FedmooError(f"{path} is an archive of {listed(names, 4)}; unpack it first")
        return archive.open(names[0])


_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"PK\x03\x04": _only_member,
}


class TextFile:
    """`encoding` is one, or several between commas to choose from."""

    def __init__(self, path: Path, encoding: str, limit: int) -> None:
        self.path = path
        with reading(path):
            limits.check_file_size(path, limit)
            with self._opened() as file:
                sample = _telling_part(file)
                file.seek(limit)
                if file.read(1):
                    raise FedmooError(f"{path} unpacks to more than {limit / 1e9:g} GB, the limit")
        is_named = bool(encoding.strip()) and "," not in encoding
        self.encoding = _known(encoding) if is_named else self._encoding_of(sample, encoding)
        self.is_guessed = self.encoding == "cp1252" and not encoding

    def lines(self) -> Iterator[str]:
        with reading(self.path), io.TextIOWrapper(self._opened(), self.encoding) as text:
            try:
                for line in text:
                    if "\0" in line:
                        raise self._unreadable(has_nul=True)
                    if not line.isascii():
                        line = line.replace("\ufeff", "").replace("\u200b", "")
                    yield unicodedata.normalize("NFC", line).rstrip("\x1a")
            except UnicodeError:
                raise self._unreadable() from None

    def _opened(self) -> Any:
        """Browsers unpack a download and keep its ending, so the content decides."""
        with self.path.open("rb") as file:
            start = re.sub(b"^BZh[1-9]", b"BZh9", file.read(7))
        unpackers = (each for magic, each in _UNPACKERS.items() if start.startswith(magic))
        return next(unpackers, lambda path: path.open("rb"))(self.path)

    def _encoding_of(self, sample: bytes, choices: str) -> str:
        names = list(map(_known, choices.split(","))) if choices.strip() else _ENCODINGS
        matches = charset_normalizer.from_bytes(
            sample, threshold=math.inf, cp_isolation=names, preemptive_behaviour=False
        )
        texts = {name: str(match) for match in matches for name in match.could_be_from_charset}
        for name in filter(texts.__contains__, names):
            # Any bytes decode as UTF-16 without a mark, but seldom into lines. A stray NUL makes
            # one, but real UTF-16 has a NUL in each separator too.
            has_lines = "\n" in texts[name] or "\r" in texts[name]
            is_wide = has_lines and sample.count(b"\0") > sample.count(b"\n")
            if (is_wide or name[-3:] not in "_le_be") and "\0" not in texts[name]:
                if name == "cp1252" and not choices and _GARBLED.search(texts[name]):
                    break
                return name
        raise self._unreadable("UTF-8, UTF-16 or Windows-1252", b"\0" in sample)

    def _unreadable(self, tried: str = "", has_nul: bool = False) -> FedmooError:
        return FedmooError(
            f"{self.path} is not text in {tried or self.encoding}. If it is a table, set its "
            "encoding, such as encoding=cp1251, or save it as UTF-8"
            + " without the NUL characters that it holds"
            * has_nul
        )


def _known(encoding: str) -> str:
    try:
        name = io.TextIOWrapper(io.BytesIO(), encoding.strip()).encoding
    except (LookupError, ValueError):
        raise SettingError("encoding", encoding, "is no known encoding", "cp1251") from None
    return charset_normalizer.utils.iana_name(name, strict=False)


def _telling_part(file: Any) -> bytes:
    """The first block that is more than ASCII, and so not alike in every encoding."""
    while block := file.read(_BLOCK):
        if b"\0" in block:
            return bytes(block)
        if not block.isascii():
            return bytes(block + file.readline(_BLOCK))
    return b"\n"
