"""Runs a command, and ends all that it started once it exits or this process's parent does.

    python supervisor.py FOLDER_TO_REMOVE COMMAND...

Flower's and Ray's processes detach themselves, and a parent that is killed can clean up nothing.
Standard input is a pipe from the parent, which the system closes however the parent ends.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(folder: str, *command: str) -> int:
    if sys.platform == "linux":
        # Orphans become this process's children instead of init's.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    done = threading.Event()

    def watch_parent() -> None:
        os.read(0, 1)
        done.set()

    def watch_command() -> None:
        child.wait()
        done.set()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # Other systems cannot trace orphans, so descendants are noted while they still have parents.
    seen: set[psutil.Process] = set()
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        for watch in (watch_parent, watch_command):
            threading.Thread(target=watch, daemon=True).start()
        while not done.wait(1):
            seen = {each for each in seen if each.is_running()} | _descendants()
        return 1 if child.returncode is None else child.returncode
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end(seen)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _end(seen: set[psutil.Process]) -> None:
    # This repeats, since a process may start another just before it dies.
    for _ in range(20):
        processes = {each for each in seen if each.is_running()} | _descendants()
        if not processes:
            return
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.5)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
