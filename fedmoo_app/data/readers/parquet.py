"""Parquet and Arrow tables, with plain columns or with images as Hugging Face embeds them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Picture, Table
from fedmoo_app.data.readers import reading
from fedmoo_app.data.readers.cells import TEXT, is_gap, normalise_name, parse_numeral, ranked
from fedmoo_app.data.readers.tables import Columns

# Pyarrow is slow to import, and not needed once a dataset is cached.
if TYPE_CHECKING:
    import pyarrow as pa

_UNLABELLED = -1
_PART_BYTES, _PART_CELLS = 1 << 23, 1 << 16


class ArrowTable:
    """A `Table` whose rows are counted from 0. Only `trust_paths` lets it name image files."""

    def __init__(self, path: Path | str, table: "pa.Table", trust_paths: bool = False) -> None:
        self.path, self._table, self._trust_paths = path, table, trust_paths
        self.spellings = {
            normalise_name(name) or f"unnamed_{number}": name
            for number, name in enumerate(table.schema.names, 1)
        }
        if len(self.spellings) < table.num_columns:
            raise FedmooError(f"{path} has two columns of one name: {listed(table.schema.names)}")
        self.header: tuple[str, ...] = tuple(self.spellings)
        self.rows, self.notes = np.arange(table.num_rows), ()

    @property
    def positions(self) -> NDArray[np.int64]:
        return self.rows + 1

    def only(self, rows: NDArray[np.bool_]) -> "ArrowTable":
        part = ArrowTable(self.path, self._table.filter(rows), self._trust_paths)
        part.rows = self.rows[rows]
        return part

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def place(self, row: int) -> str:
        return f"row {self.rows[row]} of {self.path}"

    def column(self, name: str) -> np.ndarray:
        import pyarrow as pa

        values = self._values(name)
        try:
            text = values.cast(pa.large_string()).fill_null("")
        except pa.ArrowException as error:
            raise FedmooError(
                f'column "{name}" of {self.path} holds {values.type}, not numbers or text'
            ) from error
        return np.asarray(np.strings.strip(np.array(text.to_pylist(), dtype=TEXT)))

    def numbers_or_nan(self, name: str) -> NDArray[np.float64]:
        import pyarrow as pa

        values = self._values(name)
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
            numbers = values.cast(pa.float64(), safe=False).to_numpy()
            return np.where(np.isfinite(numbers), numbers, np.nan)
        distinct, codes = ranked(self.column(name))
        numbers = [np.nan if "," in text else parse_numeral(text)[0] for text in distinct]
        return np.array(numbers, dtype=np.float64)[codes]

    def values(self, name: str) -> list[Any]:
        """As Python objects, whatever their type."""
        values: list[Any] = self._values(name).to_pylist()
        return values

    def labels(self, name: str) -> np.ndarray:
        values = self.values(name)
        return np.array(values, dtype=TEXT if isinstance(values[0], str) else None)

    def is_marked_unlabelled(self, name: str) -> NDArray[np.bool_]:
        """As Hugging Face marks it, among classes that have names."""
        is_marked = self.column(name) == str(_UNLABELLED)
        return np.asarray(is_marked & bool(self.class_names(name)))

    def class_names(self, name: str) -> list[str] | None:
        with reading(self.path):
            metadata = json.loads((self._table.schema.metadata or {}).get(b"huggingface", b"{}"))
            features = metadata.get("info", {}).get("features", {})
            feature = features.get(self.spellings[name], {})
            # A list of tags has them in its items' feature.
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            names = feature.get("names")
        return [str(each) for each in names] if names else None

    def pictures(self) -> list[Picture] | None:
        """The images of the table's {bytes, path} column, if it has one."""
        import pyarrow as pa

        types = zip(self.header, self._table.schema.types, strict=True)
        structs = ((name, kind) for name, kind in types if pa.types.is_struct(kind))
        found = [name for name, kind in structs if kind.get_field_index("bytes") >= 0]
        if not found:
            return None
        chosen = found if len(found) == 1 else [name for name in found if name in ("image", "img")]
        if len(chosen) != 1:
            raise FedmooError(f"{self.path} needs one image column; it has {listed(found)}")
        pictures = []
        for row, cell in enumerate(self._values(chosen[0]).to_pylist()):
            if cell and cell["bytes"]:
                pictures.append(Picture(self.place(row), cell["bytes"]))
            elif cell and cell.get("path") and self._trust_paths:
                pictures.append(Picture(cell["path"], Path(cell["path"])))
            else:
                raise FedmooError(f"{self.place(row)} holds no image bytes")
        return pictures

    def _values(self, name: str) -> "pa.ChunkedArray":
        return self._table.column(self.spellings[name])


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, int, int, int]]:
    """The file, with its rows, its columns and the bytes that they decode to."""
    import pyarrow.parquet as pq

    with reading(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        about = file.metadata
        size = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
        yield file, about.num_rows, about.num_columns, size


def read_table(path: Path) -> ArrowTable:
    limits.check_file_size(path, limits.FILE_BYTES)
    with _opened(path) as (file, rows, columns, size):
        limits.check_table_size(path, rows, columns)
        limits.check_decoded_size(path, size)
        return ArrowTable(path, file.read(use_threads=False))


def read_parts(path: Path) -> Iterator[ArrowTable]:
    import pyarrow as pa

    with _opened(path) as (file, rows, columns, size):
        limits.check_table_size(path, 1, columns)
        if not rows:
            raise NoSamplesError(f"{path} has no rows")
        step, start = max(1, min(_PART_BYTES * rows // (size + 1), _PART_CELLS // columns)), 0
        for batch in file.iter_batches(step, use_threads=False):
            part = ArrowTable(path, pa.Table.from_batches([batch]))
            part.rows, start = part.rows + start, start + len(part)
            yield part


def is_unlabelled(test: Table, columns: Columns, train: Table) -> bool:
    """No label column, an empty one, or Hugging Face's -1 throughout."""
    label = columns.label_in(test)
    if label is None:
        return set(test.header) <= set(train.header)
    with suppress(FedmooError):
        values = set(test.column(label).tolist())
        if isinstance(test, ArrowTable) and values == {str(_UNLABELLED)}:
            return _UNLABELLED not in train.numbers_or_nan(columns.labels_in(train)[0])
        return all(map(is_gap, values))
    return False
