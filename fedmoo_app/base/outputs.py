"""Files that a user names. A command replaces only what it wrote there, and nobody has changed.

A CSV file or a picture has no place for a mark, so the cache has a digest for each such path.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import reading, replacing, write_atomically


def check_replaceable(path: Path) -> None:
    if os.path.lexists(path) and not _is_empty_or_own(path):
        raise FedmooError(
            f"{path} exists, and fedmoo did not write it or it has changed since. Choose another "
            "name, or replace it with --overwrite."
        )


@contextlib.contextmanager
def replacing_own(path: Path, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Like `replacing`. With `overwrite`, whatever is there may be replaced."""
    if not overwrite:
        check_replaceable(path)
    with replacing(path) as file:
        yield file
        # Writing may have taken long enough for someone else to save a file there.
        if not overwrite:
            check_replaceable(path)
    # Without a cache, the next call needs --overwrite.
    with contextlib.suppress(FedmooError):
        write_atomically(_record_of(path), _digest(path))


def _is_empty_or_own(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        return not path.stat().st_size or _record_of(path).read_bytes() == _digest(path)
    except (OSError, FedmooError):
        return False


def _record_of(path: Path) -> Path:
    place = os.fsencode(path.parent.resolve() / path.name)
    return locations.cache() / "outputs" / hashlib.sha256(place).hexdigest()[:32]


def _digest(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
