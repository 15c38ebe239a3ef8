"""The keys that say how a table is read. A saved model keeps them, to read new files alike."""

from dataclasses import dataclass
from typing import Literal

DecimalMark = Literal["auto", "point", "comma"]
Missing = Literal["fill", "drop", "refuse"]


@dataclass(frozen=True)
class TableKeys:
    columns: str = ""
    encoding: str = ""
    decimal_mark: DecimalMark = "auto"
    sheet: str = ""
    label_map: str = ""
    missing: Missing = "fill"


USUAL_KEYS = TableKeys()
