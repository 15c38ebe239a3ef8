"""The one way in which a whole file is written, and the system's refusals as messages."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fedmoo_app.base.errors import FedmooError

PARTIAL = ".partial"
COMPRESSED = (".gz", ".bz2", ".xz", ".zip")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FedmooError(f"Cannot read {path}: {error.strerror}.") from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FedmooError(f"Cannot write {path}: {error.strerror}.") from error


def write_atomically(path: Path, content: bytes, older_as: Path | None = None) -> None:
    with replacing(path, older_as) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, older_as: Path | None = None) -> Iterator[BinaryIO]:
    """Readers, and a crash, see the old file or the new one. The old one may be kept."""
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if older_as and path.exists():
                path.replace(older_as)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def bare_name(path: Path) -> str:
    """Without its ending, nor that of its compression."""
    return Path(path.stem).stem if path.suffix.lower() in COMPRESSED else path.stem
