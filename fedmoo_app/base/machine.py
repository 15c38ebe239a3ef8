"""What this machine offers."""

import contextlib
import gc
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

# NVIDIA's, AMD's, and that of Windows' Linux subsystem.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvhost-ctrl")
_SPARE_CORES: ContextVar[Callable[[], int]] = ContextVar("spare cores", default=lambda: 0)


def usable_cores() -> int:
    """The cores that this process may run on, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores or 1, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores or 1


def spare_cores() -> int:
    """The further cores that this thread's client may use now. No result may depend on it.

    There are some while fewer clients remain to be served than the host has workers.
    """
    return _SPARE_CORES.get()()


@contextlib.contextmanager
def with_spare_cores(count: Callable[[], int]) -> Iterator[None]:
    token = _SPARE_CORES.set(count)
    try:
        yield
    finally:
        _SPARE_CORES.reset(token)


def has_gpu_driver() -> bool:
    """Without the seconds that asking torch takes."""
    return sys.platform == "win32" or any(Path(each).exists() for each in _GPU_DRIVERS)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Around code that makes many lasting objects, which the collector would visit in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def importing_torch() -> Iterator[None]:
    """Keep the garbage collector off torch's many objects, both during the import and at exit.

    A SuperNode starts a process for every message, and most of its time goes into imports.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
