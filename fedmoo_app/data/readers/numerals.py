"""Numbers as spreadsheets write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, $12, (3), 15%."""

import math
import re

_CURRENCIES = "$€£¥₹"
_GAPS = re.compile("(?<=[0-9])[ '\u2019\u00a0\u202f\u2009](?=[0-9]{3}(?![0-9]))")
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


def parse_numeral(text: str) -> tuple[float, float, str]:
    """The value if the decimal mark is a point, if it is a comma (NaN for none), and the unit."""
    text = _GAPS.sub("", text.replace("\u2212", "-"))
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
