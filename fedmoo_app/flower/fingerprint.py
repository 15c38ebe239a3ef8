"""Which fedmoo code a process runs. The server and its nodes must run the same."""

import functools
import hashlib
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
# Nothing that Flower runs imports these, so the bundle leaves them out.
_UNBUNDLED = ("cli/", "launch/", "__main__.py", "contracts.py")


@functools.cache
def code_fingerprint(package: Path = PACKAGE) -> str:
    """A hash of the package's source, the same in a checkout, a wheel and Flower's bundle."""
    digest = hashlib.sha256()
    sources = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
    for name, path in sorted(sources.items()):
        # Flower leaves files that are named like tests out of its bundle.
        is_test = path.match("test_*.py") or path.match("*_test.py")
        if path.is_file() and not (is_test or name.startswith(_UNBUNDLED)):
            digest.update(f"\0{name}\0".encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]
