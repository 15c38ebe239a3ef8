"""The keys that say how a table is read. A saved model keeps them, to read new files alike."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args, get_type_hints

from fedmoo_app.base.errors import FedmooError, SettingError

DecimalMark = Literal["auto", "point", "comma"]
Missing = Literal["fill", "drop", "refuse"]
_MOST_HEADER_ROWS = 20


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
    image_column: str = ""
    accept_differences: str = ""

    @property
    def usual_encoding(self) -> str:
        """Of a file that is not in Unicode, where `encoding` is not set."""
        return ""

    @property
    def usual_header_rows(self) -> int:
        """Of a file whose header is not plainly shorter, where `header_rows` is not set."""
        return 0

    def for_new_files(self, given: Mapping[str, Any]) -> "TableKeys":
        """A new file has its own sheets, and may have another encoding or a plainer header."""
        known, types, given = asdict(self), get_type_hints(TableKeys), dict(given)
        for key, value in given.items():
            spelt, choices = key.replace("_", "-"), get_args(types.get(key))
            if key not in known:
                names = ", ".join(known).replace("_", "-")
                raise FedmooError(f"{spelt!r} is no key for reading a table. Those are {names}.")
            if choices and value not in choices:
                raise SettingError(spelt, value, f"must be one of {', '.join(choices)}", known[key])
            if key == "header_rows":
                if str(value) not in map(str, range(_MOST_HEADER_ROWS + 1)):
                    problem = f"must be a whole number from 0 to {_MOST_HEADER_ROWS}"
                    raise SettingError(spelt, value, problem, 2)
                given[key] = int(value)
            elif not isinstance(value, str):
                raise SettingError(spelt, value, "must be text", known[key])
        if self.accept_differences.strip().casefold() == "all":
            # That was said of the run's sites, and not of every file to come.
            known["accept_differences"] = ""
        keys: dict[str, Any] = known | {"sheet": "", "encoding": "", "header_rows": 0} | given
        return _NewFileKeys(**keys, of_run=replace(self, **given))


@dataclass(frozen=True)
class _NewFileKeys(TableKeys):
    of_run: TableKeys = TableKeys()

    @property
    def usual_encoding(self) -> str:
        return self.of_run.encoding

    @property
    def usual_header_rows(self) -> int:
        return self.of_run.header_rows


USUAL_KEYS = TableKeys()
