"""The progress bar of a run whose output is a terminal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from rich import progress_bar
from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from fedmoo_app.base.log import LiveLog, Log, Progress, print_now, printable
from fedmoo_app.base.text import plain

_NARROWEST_BAR, _WIDEST_BAR = 8, 30


class ProgressBar(LiveLog):
    """It appears with the first progress and vanishes when closed. Lines scroll by above it."""

    def __init__(self) -> None:
        # Lines hold the user's names, and a path must stay in one piece to be copied.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._source: Callable[[], Progress | None] = lambda: None
        self._live = Live(
            console=self._console,
            get_renderable=self._drawn,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
        )

    def __call__(self, line: str) -> None:
        self._console.print(Text(printable(line, self._console.encoding)))

    def show(self, progress: Progress) -> None:
        self.follow(lambda: progress)

    def follow(self, source: Callable[[], Progress | None]) -> None:
        """Ask `source` for the progress whenever the bar is drawn."""
        self._source = source
        self._live.start(refresh=True)

    def close(self) -> None:
        self._live.stop()

    def _drawn(self) -> RenderableType:
        if not (progress := self._source()):
            return Text("Starting...")
        encoding = self._console.encoding
        rounds = Text(progress.rounds)
        rest = " | ".join(filter(None, [progress.figures, progress.time_left]))
        figures = Text(printable(plain(rest), encoding))
        room = self._console.width - rounds.cell_len - figures.cell_len - 2
        width = min(max(room, _NARROWEST_BAR), _WIDEST_BAR)
        columns = Column(no_wrap=True), Column(width=width), Column(overflow="fold")
        row = Table.grid(*columns, padding=(0, 1))
        row.add_row(rounds, progress_bar.ProgressBar(1, progress.share, width), figures)
        return row


@contextlib.contextmanager
def with_bar(log: Log) -> Iterator[Log]:
    """A bar stands in for `print_now` on a terminal that can redraw a line."""
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    if log is print_now and is_terminal and os.getenv("TERM") not in ("dumb", "unknown"):
        with contextlib.closing(ProgressBar()) as bar:
            yield bar
    else:
        yield log
