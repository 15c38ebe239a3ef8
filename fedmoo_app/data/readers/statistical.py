"""The files of Stata, SPSS and SAS, with their value labels and their codes for gaps."""

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.readers import reading, visible
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.data.readers.header import Header, Row, Sought
from fedmoo_app.data.readers.text_table import Body, cell_text
from fedmoo_app.data.tables.spellings import spelling_key
from fedmoo_app.data.tables.typed_table import declared_gaps

_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
ENDINGS = tuple(_READERS)
_NO_ANSWER = re.compile(
    r"\W*(missing|unknown|refus|declin|(do ?n.t|do not|not) know|no (answer|response)|dk\b|n/?a\b"
    r"|not (available|measured|recorded|stated)"
    r"|.*\b(not (applicable|answered|asked)|inapplicable))",
    re.IGNORECASE,
)
_OPEN_END = re.compile(r"\b(or|and) (more|older|over|above|higher)\b|\d\s*\+", re.IGNORECASE)
_TOPS_OF_SCALES = (7, 10, 100)
# A scale often has labels only at its ends and in its middle.
_MOST_ANCHORS = 3
_FIRST_UNICODE_STATA = 118


def catalogs(path: Path) -> list[Path]:
    """SAS keeps value labels in a file of their own, which has this one's name or "formats"."""
    if path.suffix.lower() not in (".sas7bdat", ".xpt"):
        return []
    names = (f"{path.stem.lower()}.sas7bcat", "formats.sas7bcat")
    return [file for name in names for file in visible(path.parent) if file.name.lower() == name]


def body(path: Path, sought: Sought) -> Body:
    if path.suffix.lower() not in _READERS:
        raise FedmooError(f"{path} is an archive; unpack it first")
    with reading(path):
        limits.check_file_size(path, limits.TEXT_FILE_BYTES)
        try:
            columns, about, labels = _read(path, sought.keys.encoding or sought.keys.usual_encoding)
        except UnicodeError:
            raise FedmooError(
                f"{path} is not in UTF-8; set its encoding, such as encoding=cp1252"
            ) from None
    texts, pointed = [], set()
    for position, (name, values) in enumerate(columns.items()):
        is_target = normalise_name(name) in sought.optional
        own = {code: text for code, text in labels.get(name, {}).items() if text.strip()}
        gaps = about.missing_ranges.get(name, [])
        own = {code: text for code, text in own.items() if not _is_declared_gap(code, gaps)}
        words = declared_gaps(sought.keys.missing_values, normalise_name(name))
        blanks = _named_by(words, own)
        answers = _answers({code: text for code, text in own.items() if code not in blanks})
        if not (sought.has_classes and answers if is_target else _are_categories(answers)):
            own = dict.fromkeys(own.keys() - answers.keys(), "")
        is_short = about.readstat_variable_types[name] == "float"
        texts.append(_cells(values, own | blanks, gaps, is_short))
        if any(isinstance(value, float) and value % 1 > 0 for value in values):
            pointed.add(position)
    rows: Iterator[Row] = enumerate(map(list, zip(*texts, strict=True)), 1)
    header = Header(list(columns), 1, rows_above=1)
    return Body(path, "", header, rows, sought, pointed, has_only_samples=True)


def _read(path: Path, encoding: str) -> tuple[dict[str, Any], Any, dict[str, Mapping[Any, str]]]:
    """The columns, the library's description of them, and their value labels."""
    try:
        import pyreadstat
    except ImportError:
        raise FedmooError(
            f"{path} needs pyreadstat, which a light installation lacks: pip install pyreadstat"
        ) from None
    reader = _READERS[path.suffix.lower()]
    read = getattr(pyreadstat, reader)
    keys: dict[str, Any] = {"output_format": "dict"}
    # Unicode is certain, but an older file may name no code page, or a wrong one.
    if encoding and reader != "read_por" and not _says_unicode(path, reader, read):
        keys["encoding"] = encoding
    about = read(str(path), metadataonly=True, **keys)[1]
    limits.check_table_size(path, about.number_rows or 1, about.number_columns)
    if reader == "read_dta":
        formats = set(filter(None, about.original_variable_types.values()))
        keys["extra_date_formats"] = [each for each in formats if each.startswith(("%td", "%d"))]
    # SPSS's codes are asked for as they are, since only then does the library list them.
    keys |= {"user_missing": True} if reader == "read_sav" else {}
    columns, about = read(str(path), **keys)
    labels = about.variable_value_labels
    for catalog in catalogs(path)[:1]:
        known = pyreadstat.read_sas7bcat(str(catalog), output_format="dict")[1].value_labels
        # Versions of the library differ in whether a format's name ends in its width.
        known = {_without_width(name): each for name, each in known.items()}
        pairs = about.variable_to_label.items()
        labels = {name: known.get(_without_width(each), {}) for name, each in pairs}
    return columns, about, labels


def _without_width(name: str) -> str:
    return name.rstrip("0123456789.").upper()


def _says_unicode(path: Path, reader: str, read: Any) -> bool:
    if reader == "read_dta":
        with path.open("rb") as file:
            release = re.search(b"<release>([0-9]+)", file.read(64))
        return release is not None and int(release[1]) >= _FIRST_UNICODE_STATA
    with suppress(Exception):  # the library's errors have no common type
        return bool(
            read(str(path), metadataonly=True, output_format="dict")[1].file_encoding == "UTF-8"
        )
    return False


def _is_declared_gap(value: Any, gaps: list[Mapping[str, Any]]) -> bool:
    """An SPSS file declares single codes and ranges. Stata's and SAS's arrive as NaN or None."""
    if value is None or value != value:
        return True
    is_text = isinstance(value, str)
    is_comparable = is_text or isinstance(value, int | float)
    return is_comparable and any(
        is_text == isinstance(gap["lo"], str) and gap["lo"] <= value <= gap["hi"] for gap in gaps
    )


def _named_by(words: tuple[str, ...], labels: Mapping[Any, str]) -> dict[Any, str]:
    """Empty labels for the codes that `missing-values` names, by their number or their label."""
    keys = set(map(spelling_key, words))
    return {
        code: ""
        for code, text in labels.items()
        if keys & {spelling_key(cell_text(code)), spelling_key(text)}
    }


def _answers(labels: Mapping[Any, str]) -> dict[Any, str]:
    """Where only negative codes have labels, those give the reasons for gaps."""
    answers = {code: text for code, text in labels.items() if not _is_no_answer(code, text)}
    are_reasons = all(
        not isinstance(code, str) and code < 0 and not re.search("[0-9]", text)
        for code, text in answers.items()
    )
    return {} if are_reasons else answers


def _is_no_answer(code: Any, label: str) -> bool:
    """Many files label such a code, as 99 "Refused", without declaring it."""
    is_usual_code = re.fullmatch("-?9+[6-9]", cell_text(code)) and not re.search("[0-9]", label)
    return bool(is_usual_code or _NO_ANSWER.match(label))


def _are_categories(answers: Mapping[Any, str]) -> bool:
    """By the labels alone, so that every file and every site with that codebook agrees."""
    codes = sorted(code for code in answers if not isinstance(code, str))
    if not codes:
        return len(answers) > 1
    top, is_sparse = codes[-1], 2 * len(codes) <= codes[-1] - codes[0] + 1
    ends_a_scale = top in _TOPS_OF_SCALES and "other" not in answers[top].casefold()
    if is_sparse and codes[0] in (0, 1) and (ends_a_scale or _OPEN_END.search(answers[top])):
        return False
    has_neighbours = any(high - low <= 1 for low, high in itertools.pairwise(codes))
    return has_neighbours or len(codes) > _MOST_ANCHORS


def _cells(
    values: Any, labels: Mapping[Any, str], gaps: list[Mapping[str, Any]], is_short: bool
) -> Iterator[str]:
    for value in values:
        if _is_declared_gap(value, gaps):
            yield ""
        elif value in labels:
            yield cell_text(labels[value])
        else:
            # In four bytes, the 0.1 that was typed became 0.10000000149.
            is_rounded = is_short and isinstance(value, float)
            yield cell_text(float(str(np.float32(value))) if is_rounded else value)
