"""The design points that a surrogate learns from.

Every site downloads Flower's bundle, which therefore has a compressed copy of the corpus. After a
change to the corpus, run: python -m fedmoo_app.surrogate.paper.points
"""

import base64
import json
import logging
import lzma
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import TypeAdapter

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.records.design_point import Measurement

CORPUS = Path(__file__).parents[1] / "corpus"
# Flower's bundle holds no binary files and compresses nothing, so this is xz in JSON.
_PACKED = Path(__file__).with_name("packed-points.json")
_POINTS = TypeAdapter(list[Measurement])

log = logging.getLogger(__name__)


def read_points(paths: Path | Iterable[Path] = CORPUS) -> list[Measurement]:
    """The points in files, or in the `*.jsonl` files of folders; a repeated id counts once."""
    points: dict[str, Measurement] = {}
    for path in [paths] if isinstance(paths, Path) else paths:
        for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
            points.update((point.id, point) for point in _read_file(file))
    return list(points.values())


def read_packed_points() -> list[Measurement]:
    packed = base64.b64decode(json.loads(_PACKED.read_bytes())["xz"])
    return _POINTS.validate_json(lzma.decompress(packed))


def _read_file(file: Path) -> Iterator[Measurement]:
    try:
        lines = file.read_bytes().rstrip().splitlines()
    except OSError as error:
        raise FedmooError(f"Cannot read design points from {file}: {error.strerror}.") from error
    for number, line in enumerate(lines, start=1):
        where = f"{file}, line {number}"
        if not line.strip():
            continue
        try:
            stored = json.loads(line)
        except ValueError as error:
            if number < len(lines) or not line.lstrip().startswith(b"{"):
                raise FedmooError(f"{where}: not valid JSON.") from error
            log.warning("%s: skipped a torn last line.", where)
            continue
        if isinstance(stored, dict) and stored.get("format") == 2:
            log.warning("%s: skipped a kind of job that the surrogate does not model.", where)
            continue
        if _diverged(stored):
            log.warning("%s: skipped a run whose loss is not finite.", where)
            continue
        yield Measurement.parse(stored, f"{where},", "is not a design point")


def _diverged(stored: object) -> bool:
    loss = stored.get("loss", 0) if isinstance(stored, dict) else 0
    return loss is None or (isinstance(loss, float) and not math.isfinite(loss))


if __name__ == "__main__":
    text = base64.b64encode(lzma.compress(_POINTS.dump_json(read_points()))).decode()
    write_atomically(_PACKED, f"{json.dumps({'xz': text})}\n".encode())
