"""The keys that say how a table is read. A saved model keeps them, to read new files alike."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args, get_type_hints

from fedmoo_app.base.errors import FedmooError, SettingError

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
    missing_values: str = ""
    header_rows: int = 0

    def for_new_files(self, given: Mapping[str, Any]) -> "TableKeys":
        """A new workbook has its own sheets, and a new file may well be in Unicode."""
        known, types = asdict(self), get_type_hints(TableKeys)
        for key, value in given.items():
            spelt, choices = key.replace("_", "-"), get_args(types.get(key))
            if key not in known:
                names = ", ".join(known).replace("_", "-")
                raise FedmooError(f"{spelt!r} is no key for reading a table. Those are {names}.")
            if choices and value not in choices:
                raise SettingError(spelt, value, f"must be one of {', '.join(choices)}", known[key])
            if not isinstance(value, str):
                raise SettingError(spelt, value, "must be text", known[key])
        encoding = self.encoding and f"utf-8,utf-16,{self.encoding}"
        return replace(replace(self, sheet="", encoding=encoding), **given)


USUAL_KEYS = TableKeys()
