"""Where the lines for a person go."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from fedmoo_app.base.text import plain, plain_lines

Log = Callable[[str], None]


def print_now(line: str) -> None:
    print(printable(line, getattr(sys.stdout, "encoding", None) or "utf-8"), flush=True)


def printable(text: str, encoding: str) -> str:
    """Letters that the terminal lacks are spelled out as in Python."""
    return plain_lines(text).encode(encoding, "backslashreplace").decode(encoding)


def one_plain_line(log: Log) -> Log:
    """So that no name in a line can steer the terminal or pose as a line of its own."""
    return lambda line: log(plain(line))


def silent(line: str) -> None:
    pass


@dataclass(frozen=True)
class Progress:
    """How far training has come. `share` runs from 0 to 1, and the rest is text to show."""

    share: float
    rounds: str
    figures: str
    time_left: str

    def __str__(self) -> str:
        return " | ".join(filter(None, [self.rounds, self.figures, self.time_left]))


class LiveLog(ABC):
    """A log that shows progress in place, and so is sent no lines about it."""

    @abstractmethod
    def __call__(self, line: str) -> None: ...

    @abstractmethod
    def show(self, progress: Progress) -> None:
        """Is called after every round."""
