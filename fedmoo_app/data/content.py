"""What a reader found, before images get one size and tables become numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.lazy import LazySamples, NamedArrays
from fedmoo_app.records.schema import Schema


@dataclass(frozen=True, slots=True)
class Picture:
    """An image file, the bytes of one that is embedded in a table, or an open image."""

    place: str
    data: Path | bytes | Image.Image
    # Not turned, flattened or shrunk.
    is_as_stored: bool = False


class Table(Protocol):
    """Columns by their normalised names."""

    @property
    def path(self) -> Path | str: ...

    @property
    def header(self) -> tuple[str, ...]: ...

    @property
    def spellings(self) -> Mapping[str, str]:
        """Each name as the file has it."""

    @property
    def notes(self) -> tuple[str, ...]: ...

    @property
    def positions(self) -> NDArray[np.int64]:
        """Each row's number in its file, whichever keys read it. A header is row 0."""

    def __len__(self) -> int: ...

    def only(self, rows: NDArray[np.bool_]) -> "Table": ...

    def column(self, name: str) -> np.ndarray:
        """Stripped text, empty where a value is absent."""

    def numbers_or_nan(self, name: str) -> NDArray[np.float64]: ...

    def place(self, row: int) -> str: ...


Inputs = np.ndarray | list[Picture] | Table | LazySamples | NamedArrays


@dataclass(frozen=True, eq=False)
class Piece:
    """Labelled samples of one file or folder. `sites` names each sample's site, if known."""

    inputs: Inputs
    labels: np.ndarray
    is_test: bool = False
    sites: np.ndarray | None = None
    # Set where the whole piece is one site's own file.
    owner: str = ""
    # As `data.groups` keys them.
    groups: NDArray[np.int64] | None = None
    # A table's. Other samples count from 1.
    positions: NDArray[np.int64] | None = None
    # Under privacy, the rows without a usable target. Their `labels` mean nothing.
    unlabelled: NDArray[np.bool_] | None = None
    # The table whose rows the samples are, even if they are texts or images.
    table: Table | None = None

    @property
    def whose(self) -> str:
        return f"site {self.owner}'s " if self.owner else ""

    def only(self, rows: NDArray[np.bool_]) -> "Piece":
        """Of a table's."""
        sites = None if self.sites is None else self.sites[rows]
        table = cast(Table, self.inputs).only(rows)
        groups = None if self.groups is None else self.groups[rows]
        part = replace(self, inputs=table, labels=self.labels[rows], sites=sites, groups=groups)
        return replace(part, positions=table.positions, table=table)


@dataclass(frozen=True, eq=False)
class Content:
    """`notes` tell the user what was left out or changed."""

    pieces: list[Piece]
    class_names: Sequence[str] | np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    # The label and site columns, which must not become features.
    non_features: frozenset[str] = frozenset()
    target_names: tuple[str, ...] = ()
    text_column: str = ""
    guess: str = ""
    # Set where the arrays are stored samples of a dataset with this schema.
    prepared: Schema | None = None
    # Whether `label-map` has been applied.
    is_mapped: bool = False
    # Whether `label-column` chose the labels among the keys or parts of a Dataset's items.
    has_label_key: bool = False

    @classmethod
    def of_arrays(
        cls,
        x_train: np.ndarray,
        y_train: np.ndarray,
        x_test: np.ndarray | None = None,
        y_test: np.ndarray | None = None,
        class_names: Sequence[str] | np.ndarray | None = None,
    ) -> "Content":
        pieces = [Piece(x_train, np.asarray(y_train))]
        if x_test is not None:
            pieces.append(Piece(x_test, np.asarray(y_test), is_test=True))
        return cls(pieces, class_names)

    def with_sites(self, arrays: Mapping[str, np.ndarray]) -> "Content":
        """`arrays` has the clients of each piece's samples, by the name that its user knows."""
        pieces = []
        for piece, (role, sites) in zip(self.pieces, arrays.items(), strict=True):
            if sites.shape not in ((len(piece.labels),), (len(piece.labels), 1)):
                raise FedmooError(
                    f"{role} has shape {sites.shape}, but must name a client for each of the "
                    f"{len(piece.labels)} samples"
                )
            names = [_site_name(role, each) for each in sites.ravel().tolist()]
            pieces.append(replace(piece, sites=np.array(names)))
        return replace(self, pieces=pieces)


def _site_name(role: str, value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    name = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    if value is None or value != value or not name:
        raise FedmooError(f"{role} has a sample without a client")
    return name
