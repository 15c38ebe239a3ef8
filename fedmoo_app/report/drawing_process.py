"""A process that draws a run's report, on every core.

Importing matplotlib and drawing take seconds, and hold the interpreter lock. This process does
the import while the run's own imports torch, and later forks to draw the charts side by side.
"""

import contextlib
import gc
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

from fedmoo_app.base.machine import usable_cores

_Item = TypeVar("_Item")
_DRAWER: ContextVar["Connection | None"] = ContextVar("drawer", default=None)


@contextlib.contextmanager
def drawing_process() -> Iterator[None]:
    """Within it, `run_report` uses the process. None is started where a fork would be unsafe."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and "torch" not in sys.modules and threading.active_count() == 1:
            with contextlib.suppress(OSError):
                stack.callback(_DRAWER.reset, _DRAWER.set(stack.enter_context(_forked(_serve))))
        yield


def run_report(folder: Path) -> str:
    """The report of a run's folder, as HTML."""
    if drawer := _DRAWER.get():
        # After an interruption, an answer to this request might be taken for the next one's.
        _DRAWER.set(None)
        # If that process has failed, the cause will be met again in this one.
        with contextlib.suppress(OSError, EOFError):
            drawer.send(folder.absolute())
            return str(drawer.recv())
    return _html(folder, map)


def _html(folder: Path, mapper: "Callable[..., Iterator[bytes]]") -> str:
    # Imported only here, since sweeps and plans have no use for matplotlib.
    from fedmoo_app.report.compose import compose
    from fedmoo_app.report.render.html import as_html
    from fedmoo_app.report.stored import read_run

    return as_html(compose([read_run(folder)]).abridged(), mapper)


def _serve(connection: Connection) -> None:
    # The process is short-lived, and a collection would copy the pages that it shares.
    gc.disable()
    from fedmoo_app.report import compose  # noqa: F401
    from fedmoo_app.report.page import Chart, Page, Section
    from fedmoo_app.report.render.html import as_html

    # A first page loads the template, the fonts and the SVG backend.
    as_html(Page("", [Section("", [Chart("", "", lambda figure: figure.subplots().grid())])]))
    connection.send(_html(connection.recv(), _forked_map))


def _forked_map(draw: Callable[[_Item], bytes], items: Sequence[_Item]) -> Iterator[bytes]:
    """Charts hold closures, which a fork inherits and a pool could not be sent."""
    count = max(1, min(usable_cores(), len(items)))

    def share(number: int) -> list[bytes]:
        return [draw(item) for item in items[number::count]]

    def sending(number: int) -> Callable[[Connection], None]:
        return lambda connection: connection.send(share(number))

    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(_forked(sending(number))) for number in range(1, count)]
        shares = [share(0), *(connection.recv() for connection in others)]
    return (shares[place % count][place // count] for place in range(len(items)))


@contextlib.contextmanager
def _forked(work: Callable[[Connection], None]) -> Iterator[Connection]:
    """A child that fails just closes its connection, as does a parent that is killed."""
    ours, theirs = multiprocessing.Pipe()

    def child() -> None:
        # A run that Ctrl-C interrupts still writes a report.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ours.close()
        with contextlib.suppress(Exception):
            work(theirs)

    process: BaseProcess = multiprocessing.get_context("fork").Process(target=child)
    with ours, theirs:
        process.start()
        theirs.close()
        try:
            yield ours
        finally:
            ours.close()
            process.terminate()
            process.join()
