"""Each architecture's machine code: compiled once on a machine, and loaded once in a process."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

import llvmlite

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.locations import user_cache
from fedmoo_app.base.machine import collector_paused
from fedmoo_app.kernels.architecture import Architecture
from fedmoo_app.kernels.builder import Module
from fedmoo_app.kernels.jit import MachineCode, Processor, this_processor
from fedmoo_app.kernels.program import ENTRY_POINTS, Program

_MOST_FILES = 200
_DIGEST_BYTES = 32


class Kernels:
    """A network's. All their state is in the memory that callers pass."""

    def __init__(self, architecture: Architecture) -> None:
        program = Program(architecture)
        self.memory, code = program.memory, machine_code(architecture, program.emit)
        self.run, self.assist, self.take_step = (
            code.function(*entry) for entry in ENTRY_POINTS.items()
        )


_loaded: dict[tuple[Hashable, Processor], MachineCode] = {}
_loading = threading.Lock()


def machine_code(identity: Hashable, emit: Callable[[Module], None]) -> MachineCode:
    """The `repr` of `identity` must tell all that `emit` depends on."""
    with _loading:
        key = _, processor = identity, this_processor()
        if key not in _loaded:
            if (code := _kept(path := _path_of(key))) is None:
                with collector_paused():
                    emit(module := processor.new_module())
                    _keep(path, code := processor.compiled(module))
            _loaded[key] = MachineCode(code)
        return _loaded[key]


def _path_of(key: object) -> Path:
    digest = hashlib.sha256(repr((key, llvmlite.__version__)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return user_cache() / "fedmoo" / "kernels" / f"{digest.hexdigest()[:32]}.o"


def _kept(path: Path) -> bytes | None:
    """A damaged file would crash the process, so each begins with its checksum."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return content[_DIGEST_BYTES:]
    return None


def _keep(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError, FedmooError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(code).digest() + code)
        files = sorted(path.parent.glob("*.o"), key=lambda each: each.stat().st_mtime)
        for old in files[:-_MOST_FILES]:
            old.unlink()
