"""The corpus, cut down and compressed for Flower's bundle, which every site downloads.

After a change to the corpus, run: python -m fedmoo_app.surrogate.packed_points
"""

import base64
import json
import lzma
from pathlib import Path

from pydantic import TypeAdapter

from fedmoo_app.base.files import write_atomically
from fedmoo_app.records.design_point import Measurement
from fedmoo_app.surrogate.points import read_points

# Flower bundles no binary files, and compresses none.
_FILE = Path(__file__).with_name("packed-points.json")
_POINTS = TypeAdapter(list[Measurement])


def read_packed_points() -> list[Measurement]:
    packed = base64.b64decode(json.loads(_FILE.read_bytes())["xz"])
    return _POINTS.validate_json(lzma.decompress(packed))


if __name__ == "__main__":
    text = base64.b64encode(lzma.compress(_POINTS.dump_json(read_points()))).decode()
    write_atomically(_FILE, f"{json.dumps({'xz': text})}\n".encode())
