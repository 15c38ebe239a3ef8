"""Where the lines for a person go."""

import sys
from collections.abc import Callable

from fedmoo_app.base.text import plain, plain_lines

Log = Callable[[str], None]


def print_now(line: str) -> None:
    """Letters that the terminal lacks are spelled out as in Python."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(plain_lines(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def one_plain_line(log: Log) -> Log:
    """So that no name in a line can steer the terminal or pose as a line of its own."""
    return lambda line: log(plain(line))


def silent(line: str) -> None:
    pass
