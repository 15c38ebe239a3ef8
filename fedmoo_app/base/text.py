"""Names come from files and from other machines, and must not steer a terminal or a page."""

import unicodedata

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
