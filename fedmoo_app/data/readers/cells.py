"""What all table readers share: column names, missing values, and numbers as people write them."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

TEXT = np.dtypes.StringDType()
# The category of a gap, and the site of a row that names none.
MISSING = "(missing)"

GAPS = {
    *("", "?", "na", "n/a", "<na>", "nan", "null"),
    *("#n/a", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!", "#error!"),
}
# Gaps among numbers, but "-" is also the category beside "+".
DASHES_AND_DOTS = {"-", "--", "\u2013", "\u2014", ".", "..", "..."}
# R writes NA for a gap beside these.
_ANSWERS = {"TRUE", "FALSE", "YES", "MALE", "FEMALE", "POS", "NEG", "POSITIVE", "NEGATIVE"}
_PROBED_VALUES = 1000
_CURRENCIES = "$€£¥₹"
_DIGIT_SEPARATORS = re.compile("(?<=[0-9])[ '\u2019\u00a0\u202f\u2009](?=[0-9]{3}(?![0-9]))")
_DRESSED = re.compile(
    rf"([+-]?)\s*([{_CURRENCIES}]?)\s*([+-]?)([0-9.,]+(?:[eE][+-]?[0-9]+)?)\s*([{_CURRENCIES}%]?)"
)
_THOUSANDS = {".": ",", ",": "."}
_DIGITS = {
    mark: re.compile(
        rf"(?=[{mark}]?[0-9])([0-9]*|[1-9][0-9]{{0,2}}([{other}][0-9]{{3}})+)"
        rf"([{mark}][0-9]*)?([eE][+-]?[0-9]+)?"
    )
    for mark, other in _THOUSANDS.items()
}


def columns_with_gaps(features: Iterable[str]) -> tuple[str, ...]:
    ending = f"={MISSING}"
    return tuple(name.removesuffix(ending) for name in features if name.endswith(ending))


def normalise_name(text: str) -> str:
    """Header names match whatever their case, spaces, hyphens and underscores: "unit_price"."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", text).casefold()).strip("_")


def listed_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(normalise_name, text.split(",")))))


def ranked(values: np.ndarray) -> tuple[np.ndarray, NDArray[np.intp]]:
    """The distinct values in order, and each value's position there; in linear time for text."""
    if values.dtype.kind != "T":
        return np.unique(values, return_inverse=True)
    seen: dict[str, int] = {}
    codes = np.array([seen.setdefault(text, len(seen)) for text in values.tolist()], np.intp)
    distinct = sorted(seen)
    ranks = np.argsort(np.array([seen[text] for text in distinct], np.intp))
    return np.array(distinct, dtype=TEXT), ranks[codes]


def respelt(text: np.ndarray, spelling: Callable[[str], str]) -> np.ndarray:
    distinct, codes = ranked(text)
    return np.array(list(map(spelling, distinct.tolist())), dtype=TEXT)[codes]


def one_spelling(text: str) -> str:
    """Spreadsheets, pandas and parquet each spell truth values in their own case."""
    return text.lower() if text.lower() in ("true", "false") else text


def category_of(text: str) -> str:
    """One file writes the code 3 as 3.0, and another as 3."""
    return text[:-2] if re.fullmatch("-?[0-9]+[.,]0", text) else one_spelling(text)


def is_gap(text: str) -> bool:
    return text.lower() in GAPS


def is_missing(
    text: np.ndarray, has_codes: bool = False, among_numbers: bool = False
) -> NDArray[np.bool_]:
    """Where a column `has_codes`, NA beside others such as EU is one of them."""
    distinct, codes = ranked(text)
    values = distinct.tolist()
    gaps = set(filter(is_gap, values))
    if marks := DASHES_AND_DOTS.intersection(values):
        is_other = np.array([value not in gaps and value not in marks for value in values])
        others = text[is_other[codes]][:_PROBED_VALUES].tolist()
        if among_numbers or 2 * sum(map(is_numeral, others)) > len(others):
            gaps |= marks
    codes_in_capitals = (v for v in values if v not in gaps and re.fullmatch("[A-Z]{2,}", v))
    if has_codes and "NA" in gaps and any(codes_in_capitals) and _ANSWERS.isdisjoint(values):
        gaps.remove("NA")
    return np.array([value in gaps for value in values], bool)[codes]


def parse_numeral(text: str) -> tuple[float, float, str]:
    """The value with a decimal point, the value with a decimal comma, and the unit.

    A reading that is impossible is NaN. It takes 1,234.5, 1.234,5, 1 234,5, $12, (3) and 15%.
    """
    text = _DIGIT_SEPARATORS.sub("", text.replace("\u2212", "-"))
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    match = _DRESSED.fullmatch(text)
    if not match or (match[1] and match[3]) or (match[2] and match[5]):
        return math.nan, math.nan, ""
    sign, digits, unit = match[1] + match[3], match[4], match[2] + match[5]
    return _value(sign, digits, unit, "."), _value(sign, digits, unit, ","), unit


def is_numeral(text: str) -> bool:
    return not all(map(math.isnan, parse_numeral(text)[:2]))


def _value(sign: str, digits: str, unit: str, mark: str) -> float:
    if not _DIGITS[mark].fullmatch(digits):
        return math.nan
    value = float(sign + digits.replace(_THOUSANDS[mark], "").replace(mark, "."))
    if not math.isfinite(value):
        return math.nan
    # Shifting the exponent gives the same float as typing 0.07, which 7 / 100 need not.
    return float(f"{value:.15f}e-2") if unit == "%" else value
