"""What the ServerApp and a node write to each other: a greeting first, then rounds."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from fedmoo_app.data.sites import Agreement, SiteCard
from fedmoo_app.protocol.exchange import Reply, Request
from fedmoo_app.records.settings import Settings

PACKAGE = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Greeting:
    code: str
    settings: Settings
    wants_complexity: bool


@dataclass(frozen=True)
class Introduction:
    """`site` is empty on a node that simulates clients; `problem` says why it cannot take part."""

    code: str
    location: str = ""
    site: str = ""
    card: SiteCard | None = None
    problem: str = ""


@dataclass(frozen=True)
class Order:
    """Complete in itself, since a SuperNode starts a new process for every message."""

    code: str
    settings: Settings
    request: Request
    agreement: Agreement | None = None


@dataclass(frozen=True)
class Answer:
    server_round: int
    replies: list[Reply]


@functools.cache
def code_fingerprint(package: Path = PACKAGE) -> str:
    """A hash of the package's source, the same in a checkout, a wheel and Flower's bundle."""
    digest = hashlib.sha256()
    sources = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
    for name, path in sorted(sources.items()):
        # Flower leaves files that are named like tests out of its bundle.
        if path.is_file() and not (path.match("test_*.py") or path.match("*_test.py")):
            digest.update(f"\0{name}\0".encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]
