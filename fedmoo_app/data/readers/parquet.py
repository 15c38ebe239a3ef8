"""Parquet and Arrow tables, with plain columns or with images as Hugging Face embeds them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Picture, Table
from fedmoo_app.data.readers import reading
from fedmoo_app.data.readers.cells import TEXT, normalise_name
from fedmoo_app.data.readers.numerals import parse_numeral
from fedmoo_app.data.readers.tables import Columns

# Pyarrow is slow to import, and not needed once a dataset is cached.
if TYPE_CHECKING:
    import pyarrow as pa

_UNLABELLED = -1


class ArrowTable:
    """A `Table` whose rows are counted from 0. Only `trust_paths` lets it name image files."""

    def __init__(self, path: Path | str, table: "pa.Table", trust_paths: bool = False) -> None:
        self.path, self._table, self._trust_paths = path, table, trust_paths
        self._names = {
            normalise_name(name) or f"unnamed_{number}": name
            for number, name in enumerate(table.schema.names, 1)
        }
        if len(self._names) < table.num_columns:
            raise FedmooError(f"{path} has two columns of one name: {listed(table.schema.names)}")
        self.header: tuple[str, ...] = tuple(self._names)

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def place(self, row: int) -> str:
        return f"row {row} of {self.path}"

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
        distinct, codes = np.unique(self.column(name), return_inverse=True)
        numbers = [np.nan if "," in text else parse_numeral(text)[0] for text in distinct]
        return np.array(numbers, dtype=np.float64)[codes]

    def labels(self, name: str) -> np.ndarray:
        values = self._values(name).to_pylist()
        if None in values:
            raise FedmooError(f"{self.place(values.index(None))} has no label")
        if self.class_names(name) and _UNLABELLED in values:
            raise FedmooError(f"in {self.path}, row {values.index(_UNLABELLED)} is unlabelled (-1)")
        return np.array(values)

    def class_names(self, name: str) -> list[str] | None:
        with reading(self.path):
            metadata = json.loads((self._table.schema.metadata or {}).get(b"huggingface", b"{}"))
            features = metadata.get("info", {}).get("features", {})
            names = features.get(self._names[name], {}).get("names")
        return [str(each) for each in names] if names else None

    def pictures(self) -> list[Picture] | None:
        """The images of the table's {bytes, path} column, if it has one."""
        import pyarrow as pa

        types = dict(zip(self.header, self._table.schema.types, strict=True))
        found = [
            name
            for name, kind in types.items()
            if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
        ]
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
        return self._table.column(self._names[name])


def read_table(path: Path) -> ArrowTable:
    import pyarrow.parquet as pq

    limits.check_file_size(path, limits.FILE_BYTES)
    with reading(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        metadata = file.metadata
        limits.check_table_size(path, metadata.num_rows, metadata.num_columns)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        limits.check_decoded_size(path, sum(group.total_byte_size for group in groups))
        return ArrowTable(path, file.read(use_threads=False))


def is_unlabelled(test: Table, columns: Columns, train: Table) -> bool:
    """No label column, an empty one, or Hugging Face's -1 throughout."""
    label = columns.label_in(test)
    if label is None:
        return set(test.header) <= set(train.header)
    with suppress(FedmooError):
        values = set(test.column(label).tolist())
        if isinstance(test, ArrowTable) and values == {str(_UNLABELLED)}:
            return _UNLABELLED not in train.numbers_or_nan(columns.labels_in(train)[0])
        return values == {""}
    return False
