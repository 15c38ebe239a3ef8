"""`missing=drop` and `missing=refuse`: the alternatives to imputing missing values."""

from collections.abc import Sequence
from functools import reduce
from typing import cast

import numpy as np

from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Piece
from fedmoo_app.data.readers.tables import reject_cells
from fedmoo_app.data.tables.features import Encoder
from fedmoo_app.data.tables.typed_table import TypedTable

REFUSED = "and missing=refuse is set"
UNSCALED = "and inputs that are not scaled have no mean to fill in; missing=drop drops its row"


def refuse_gaps(table: TypedTable, features: Sequence[str], why: str = REFUSED) -> None:
    """Names every column with gaps, so that the user can fix them all at once."""
    found = Encoder(features).gaps(table)
    for column, gaps in found.items():
        try:
            reject_cells(table, column, gaps, f"is a missing value, {why}")
        except FedmooError as error:
            others = listed([name for name in found if name != column])
            raise FedmooError(
                f"{error}. Values are also missing in {others}" if others else str(error)
            ) from None


def complete_rows(piece: Piece, features: Sequence[str], notes: list[str]) -> np.ndarray:
    """Which rows of a table's piece have no gap."""
    table = cast(TypedTable, piece.inputs)
    found = Encoder(features).gaps(table)
    lacking = reduce(np.logical_or, found.values(), np.zeros(len(table), bool))
    counts = listed([f"{gaps.sum():,} in {column}" for column, gaps in found.items()])
    if lacking.all():
        raise NoSamplesError(
            f"missing=drop leaves no row of {table.path}, for its gaps: {counts}. List such "
            "columns in drop-columns, or set missing=fill"
        )
    if found:
        notes.append(
            f"dropped {lacking.sum():,} of {len(table):,} rows of {table.path} for their gaps: "
            + counts
        )
    return np.asarray(~lacking)
