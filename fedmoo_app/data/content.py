"""What a reader found, before images get one size and tables become numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image


@dataclass(frozen=True, slots=True)
class Picture:
    """An image file, the bytes of one that is embedded in a table, or an open image."""

    place: str
    data: Path | bytes | Image.Image


class Table(Protocol):
    """Columns by their normalised names."""

    @property
    def path(self) -> Path | str: ...

    @property
    def header(self) -> tuple[str, ...]: ...

    def __len__(self) -> int: ...

    def column(self, name: str) -> np.ndarray:
        """Stripped text, empty where a value is absent."""

    def numbers_or_nan(self, name: str) -> NDArray[np.float64]: ...

    def place(self, row: int) -> str: ...


Inputs = np.ndarray | list[Picture] | Table


@dataclass(frozen=True, eq=False)
class Piece:
    """Labelled samples of one file or folder. `sites` names each sample's site, if known."""

    inputs: Inputs
    labels: np.ndarray
    is_test: bool = False
    sites: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Content:
    """`notes` tell the user what was left out or changed."""

    pieces: list[Piece]
    class_names: Sequence[str] | np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    # The label and site columns, which must not become features.
    non_features: frozenset[str] = frozenset()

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
