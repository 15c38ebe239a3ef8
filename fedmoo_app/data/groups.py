"""Each sample's group, for the fairness criteria. A group is known by a key, not by its name."""

import hashlib
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import finite_number
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import TEXT, is_missing, listed_names, ranked
from fedmoo_app.data.tables.identifiers import classes_identify
from fedmoo_app.data.tables.spellings import spelling_key


class GroupError(SettingError):
    """Its message quotes no data, so a site may send it to the server."""

    def __init__(self, key: str, column: str, problem: str, example: str = "") -> None:
        super().__init__(key, column, problem, example)

    def __str__(self) -> str:
        return f'The column "{self.args[1]}" of a fairness criterion {self.args[2]}.'


def refused(column: str, problem: str) -> GroupError:
    return GroupError("groups", column, problem)


def group_keys(values: Sequence[np.ndarray], options: ReadOptions) -> NDArray[np.int64] | None:
    """Samples x `group_columns`, from each one's values. 0 stands for a gap."""
    columns = zip(options.group_columns, values, strict=True)
    keys = [_keys(column, own.ravel().astype(TEXT), options) for column, own in columns]
    return np.column_stack(keys) if keys else None


def check_group_count(column: str, count: int) -> None:
    if count > limits.GROUPS:
        problem = (
            f"has more than {limits.GROUPS} groups, the limit; bin its values into a new column"
        )
        raise refused(column, problem)


def _keys(column: str, values: np.ndarray, options: ReadOptions) -> NDArray[np.int64]:
    distinct, codes = ranked(np.strings.strip(values))
    is_gap = is_missing(distinct, has_codes=True)
    names = distinct[~is_gap].tolist()
    keyed = names if options.conventions.literal_values else map(spelling_key, names)
    spellings = [_one_spelling(name) for name in keyed]
    check_group_count(column, len(set(spellings)))
    is_cleared = column in listed_names(options.cleared_columns)
    if names and not is_cleared and classes_identify(column, names):
        problem = (
            "looks like names, identifiers or dates; if it is not, list it in category-columns"
        )
        raise refused(column, problem)
    keys = np.zeros(len(distinct), np.int64)
    keys[~is_gap] = [_key(spelling) for spelling in spellings]
    return keys[codes]


def _one_spelling(name: str) -> str:
    """Sites must agree on a group, whether they write Male or male, 1 or 1.0."""
    name = unicodedata.normalize("NFKC", name)
    number = None if "_" in name else finite_number(name.replace(",", "."))
    return " ".join(name.casefold().split()) if number is None else repr(number)


def _key(spelling: str) -> int:
    return 1 + int.from_bytes(hashlib.sha256(spelling.encode(errors="replace")).digest()[:6])
