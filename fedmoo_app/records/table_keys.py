"""The keys that say how a table is read. A saved model keeps them, to read new files alike."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import ConfigDict

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.keys import Keys, Topic, When, key

DecimalMark = Literal["auto", "point", "comma"]
Missing = Literal["fill", "drop", "refuse"]
_MOST_HEADER_ROWS = 20


class TableKeys(Keys):
    """Keep the order of the fields: a site's privacy file holds a digest of their repr."""

    # As in every stored record.
    model_config = ConfigDict(extra="ignore")
    topic = Topic.DATA

    columns: str = key(
        "", "These comma-separated names are the columns of a file that has no header."
    )
    encoding: str = key(
        "",
        "A text table has this encoding, such as `cp1251`. Empty means UTF-8, UTF-16 or "
        "Windows-1252.",
    )
    decimal_mark: DecimalMark = key(
        "auto",
        "Numbers have a decimal `point` or `comma`. With `auto`, the file decides.",
        needs=When.TABLE,
    )
    sheet: str = key(
        "", "This sheet of a workbook is read. Empty means the one that has the label column."
    )
    label_map: str = key("", "Labels are merged and renamed as in `1,2,3,4:ill/0:well`.")
    missing: Missing = key(
        "fill",
        "Missing values are imputed with `fill`, lose their rows with `drop`, or stop the run "
        "with `refuse`.",
        needs=When.TABLE,
    )
    missing_values: str = key("", "These comma-separated codes and words mark a missing value.")
    header_rows: int = key(
        0,
        "A table's header has this many rows. 0 means that the number is detected.",
        ge=0,
        le=_MOST_HEADER_ROWS,
    )
    image_column: str = key(
        "",
        "This column [names each sample's image file](data.md#images-listed-in-a-table). "
        "Empty means that the column is detected.",
    )
    accept_differences: str = key(
        "",
        "The sites really differ in these comma-separated columns, or in `all`, so a difference "
        "there is not refused as a mistake.",
        resume="free",
        inspected=True,
    )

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
        known, given = dict(self), dict(given)
        for field, value in given.items():
            spelt = field.replace("_", "-")
            if field not in known:
                names = ", ".join(known).replace("_", "-")
                raise FedmooError(f"{spelt!r} is no key for reading a table. Those are {names}.")
            choices = get_args(TableKeys.model_fields[field].annotation)
            if choices and value not in choices:
                problem = f"must be one of {', '.join(choices)}"
                raise SettingError(spelt, value, problem, known[field])
            if field == "header_rows":
                if str(value) not in map(str, range(_MOST_HEADER_ROWS + 1)):
                    problem = f"must be a whole number from 0 to {_MOST_HEADER_ROWS}"
                    raise SettingError(spelt, value, problem, 2)
                given[field] = int(value)
            elif not isinstance(value, str):
                raise SettingError(spelt, value, "must be text", known[field])
        if self.accept_differences.strip().casefold() == "all":
            # That was said of the run's sites, and not of every file to come.
            known["accept_differences"] = ""
        keys: dict[str, Any] = known | {"sheet": "", "encoding": "", "header_rows": 0} | given
        return _NewFileKeys(**keys, of_run=self.replaced(**given))


class _NewFileKeys(TableKeys):
    of_run: TableKeys

    @property
    def usual_encoding(self) -> str:
        return self.of_run.encoding

    @property
    def usual_header_rows(self) -> int:
        return self.of_run.header_rows


USUAL_KEYS = TableKeys()
