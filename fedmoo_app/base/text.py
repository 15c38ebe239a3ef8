"""Text from users, files and other machines. It must not steer a terminal or a page."""

import itertools
import math
import unicodedata
from collections.abc import Collection

_STEERING = {"Cc", "Cf", "Cn", "Cs", "Zl", "Zp"}
# Ordinary spelling in Persian and in Indic scripts.
_JOINERS = "\u200c\u200d"


def plain(text: str, keep: str = "") -> str:
    """Control characters, other than those in `keep`, are spelled out as in Python."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in _STEERING and char not in keep + _JOINERS
        else char
        for char in text
    )


def plain_lines(text: str) -> str:
    return plain(text, keep="\n\t")


def listed(names: Collection[str], most: int = 12) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:40] for name in itertools.islice(names, most)) + rest


def finite_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def score_text(value: float, interval: tuple[float, float] | None = None) -> str:
    """Four decimals, unless they would hide it, or its size or its interval supports fewer."""
    if interval and 0 < (margin := (interval[1] - interval[0]) / 2) < math.inf:
        decimals = -math.floor(math.log10(min(margin, 0.05) if abs(value) <= 1 else margin))
        if decimals < 4:
            return f"{value:.{max(0, decimals)}f}"
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.1f}"
    return f"{value:.3e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
