"""JSON Lines: one object a line, whose keys are the columns. An array of objects works too."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.base.text import listed
from fedmoo_app.data.readers import reading
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.data.readers.header import Header, Sought
from fedmoo_app.data.readers.text_files import TextFile
from fedmoo_app.data.readers.text_table import Body, cell_text

ENDINGS = (".jsonl", ".ndjson", ".json")


def starts_with_object(file: TextFile) -> bool:
    return bool(re.match(r'\s*\{\s*"[^"]*"\s*:', _first_line(file)))


def body(file: TextFile, sought: Sought) -> Body:
    """Arrow's reader refuses a key that has both numbers and text, such as 0.5 and "<0.3"."""
    names: dict[str, None] = {}
    pointed = set()
    for line, record in _records(file, sought):
        # The names leave a site, so no single row may add one.
        if sought.is_private and names and record.keys() != names.keys():
            raise FedmooError(
                f"line {line} of {file.path} has other keys than the first line; under privacy, "
                "every line must have the same keys, with null for a gap"
            )
        names |= dict.fromkeys(record)
        limits.check_table_size(file.path, 1, len(names))
        for name, value in record.items():
            if isinstance(value, float) and not value.is_integer():
                pointed.add(name)
            elif isinstance(value, list) and not (sought.is_private or sought.takes_lists):
                _refuse_listed_labels(file, line, name, sought)
    if not names:
        raise NoSamplesError(f"{file.path} is empty")
    notes: tuple[str, ...] = file.notes
    if omitted := _omitted(names, sought):
        names |= dict.fromkeys(omitted)
        notes += (f"no record of {file.path} has {listed(omitted)}, which is read as a gap",)
    records = _records(file, sought)
    rows = ((line, [_text(record.get(name)) for name in names]) for line, record in records)
    header = Header(list(names), 1, notes, rows_above=1)
    positions = {position for position, name in enumerate(names) if name in pointed}
    return Body(file.path, "", header, rows, sought, positions, has_only_samples=True)


def _omitted(names: Iterable[str], sought: Sought) -> list[str]:
    """A file with none of the expected keys is another kind of file."""
    own = set(map(normalise_name, names))
    if sought.is_private or not own & sought.names:
        return []
    return [name for name in sought.sparse if name not in own]


def _first_line(file: TextFile) -> str:
    return next(filter(str.strip, file.lines()), "")


def _records(file: TextFile, sought: Sought) -> Iterator[tuple[int, dict[str, Any]]]:
    # A language model's prompt or answer may be an object.
    whole = sought.names if sought.takes_lists else set()
    for line, value in _values(file):
        if not isinstance(value, dict):
            raise FedmooError(
                f'line {line} of {file.path} is no JSON object such as {{"age": 51, "label": 1}}'
            )
        yield line, dict(_flattened(value, whole))


def _values(file: TextFile) -> Iterator[tuple[int, Any]]:
    if _first_line(file).lstrip().startswith("["):
        limits.check_file_size(file.path, limits.TEXT_FILE_BYTES)
        with reading(f"the JSON array in {file.path}"):
            yield from enumerate(json.loads("".join(file.lines())), 1)
        return
    for line, text in enumerate(file.lines(), 1):
        try:
            if text.strip():
                yield line, json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            raise FedmooError(
                f"line {line} of {file.path} is not a whole JSON object "
                f"({getattr(error, 'msg', error)}); JSON Lines has one on each line"
            ) from None


def _flattened(
    record: dict[str, Any], whole: set[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """The key "age" of the object "patient" becomes "patient.age", unless it stays `whole`."""
    for key, value in record.items():
        if isinstance(value, dict) and normalise_name(prefix + key) not in whole:
            yield from _flattened(value, whole, f"{prefix}{key}.")
        else:
            yield _text(prefix + key), value


def _text(value: Any) -> str:
    is_nested = isinstance(value, list | dict)
    text = json.dumps(value, ensure_ascii=False) if is_nested else cell_text(value)
    # An escape can spell half of a surrogate pair, which is no text.
    return (
        text
        if text.isascii()
        else unicodedata.normalize("NFC", text.encode(errors="replace").decode())
    )


def _refuse_listed_labels(file: TextFile, line: int, name: str, sought: Sought) -> None:
    if normalise_name(name) in sought.names.intersection(sought.optional):
        raise FedmooError(
            f'"{name}" in line {line} of {file.path} is a list, but a label is one value. For '
            "several labels, give each a key of its own, with 0 or 1, and set task=multilabel. "
            "For the tags of words, set task=token-classification"
        )
