"""The JSONL file that a sweep appends to and resumes from."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import reading, write_atomically
from fedmoo_app.records.base import format_number
from fedmoo_app.records.design_point import DesignPoint

_LINE_START = b'{"format":'


def read_log(path: Path) -> list[dict[str, Any]]:
    """The file's points, without a last line that a kill tore."""
    return _scan(path)[0]


def resume_log(path: Path) -> list[dict[str, Any]]:
    """The points already there. A torn last line is cut off, and its point runs again."""
    if not path.exists():
        return []
    points, torn, ends_a_line = _scan(path)
    if torn:
        os.truncate(path, path.stat().st_size - torn)
    elif not ends_a_line:
        with path.open("ab") as file:
            file.write(b"\n")
    return points


def append_point(path: Path, point: DesignPoint) -> None:
    _append(path, [point.plain()])


def set_aside(path: Path, stale: list[dict[str, Any]], kept: list[dict[str, Any]]) -> Path:
    """Moves points to a file beside `path`, which it returns. A kill in between loses none."""
    other = path.with_name(f"{path.name}.stale")
    resume_log(other)
    _append(other, stale)
    rewrite_log(path, kept)
    return other


def rewrite_log(path: Path, points: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path.resolve(), _lines(points))


def _append(path: Path, points: Iterable[Mapping[str, Any]]) -> None:
    with path.open("ab") as file:
        file.write(_lines(points))
        file.flush()
        os.fsync(file.fileno())


def _lines(points: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(point, separators=(",", ":")) + "\n" for point in points).encode()


def _scan(path: Path) -> tuple[list[dict[str, Any]], int, bool]:
    """The points, the length of a torn last line, and whether the file ends with a line end."""
    with reading(path):
        lines = re.split(rb"\r\n?|\n", path.read_bytes())
    points: list[dict[str, Any]] = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            point = json.loads(line)
        except ValueError:
            point = None
            if number == len(lines) and _LINE_START.startswith(line[: len(_LINE_START)]):
                return points, len(line), False
        if not (isinstance(point, dict) and {"format", "id", "settings"} <= point.keys()):
            raise FedmooError(f"{path}, line {number}: not a design point.")
        format_number(point["format"], 2, f"{path}, line {number},")
        points.append(point)
    return points, 0, not lines[-1]
