"""Runs `flwr run --stream` on a private SuperLink. `scripts/run` calls it as a program."""

import contextlib
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.log import Log, print_now
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.base.text import plain_lines
from fedmoo_app.flower.internals import BANNER
from fedmoo_app.launch.progress_bar import ProgressBar, with_bar
from fedmoo_app.launch.superlink import SuperLink, private_superlink, scratch_folder, supervised
from fedmoo_app.records.plan import Counts

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SAVE_SECONDS = 10.0


def stream_run(
    superlink: SuperLink,
    app: Path,
    arguments: Sequence[str],
    log: Log,
    prepare: Callable[[], Counts] | None = None,
) -> dict[str, Any]:
    """Pass on the run's lines without Flower's banners, and return its summary.

    `prepare` checks and plans the job in this process, while Flower starts.
    """
    command = ["flwr", "run", ".", "--stream", *arguments]
    handover = superlink.handover
    handover.begin(prepare is not None, draws_bar=isinstance(log, ProgressBar))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as beside:

        def start() -> "subprocess.Popen[str]":
            superlink.await_health()
            return stack.enter_context(
                supervised(command, superlink.environment, app, subprocess.PIPE)
            )

        starting = beside.submit(start)
        try:
            if prepare:
                handover.hand_over(prepare())
        except BaseException:
            handover.ask_to_stop()
            raise
        process = starting.result()
        assert process.stdout is not None
        if isinstance(log, ProgressBar):
            log.follow(handover.progress)
            stack.callback(log.close)
        try:
            for raw in process.stdout:
                line = _COLOUR.sub("", raw).rstrip()
                if not BANNER.match(line):
                    log(line)
        except BaseException:
            handover.ask_to_stop()
            if folder := handover.status().folder:
                _wait_until(lambda: handover.status().has_ended, _SAVE_SECONDS)
                log(f"Stopped. To go on, run again with resume=true output-dir={folder}")
            raise
    return handover.summary()


def exit_on_sigterm() -> None:
    """Make a terminated run save and clean up like an interrupted one."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    # A second Ctrl-C ends the wait.
    with contextlib.suppress(KeyboardInterrupt):
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.05)


def main(app: str, *arguments: str) -> int:
    exit_on_sigterm()
    if usable_cores() < 2 and not any("--federation-config" in each for each in arguments):
        # Flower's default of 2 CPUs per node would fit no worker.
        arguments = (*arguments, "--federation-config", "client-resources-num-cpus=1")
    try:
        with (
            scratch_folder() as scratch,
            private_superlink(scratch, Path.cwd()) as superlink,
            with_bar(print_now) as log,
        ):
            stream_run(superlink, Path(app), arguments, log)
    except FedmooError as error:
        print(plain_lines(f"Error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
