"""Labels and categories that differ only in case, spaces or a closing full stop are one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from fedmoo_app.base.text import listed
from fedmoo_app.data.readers.cells import category_of

# So many letters that each come in both cases are an alphabet, and no slips of typing.
_LETTERS_OF_AN_ALPHABET = 10
# Full-width letters, and characters without a width. NFKC would also make 102 of ten squared.
PLAIN_LETTERS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | dict.fromkeys(
    (0xAD, 0x200B, 0x2060, 0xFEFF)
)


def spelling_key(name: str) -> str:
    """The same for all spellings of a name. A space between digits counts: "1 2" is not "12"."""
    words = " ".join(unicodedata.normalize("NFC", name.translate(PLAIN_LETTERS)).casefold().split())
    key = re.sub(r"(?<!\d) | (?!\d)", "", words)
    return category_of(key.rstrip(".") or key)


def matched(names: Iterable[str], known: Collection[str]) -> list[str]:
    """Each name as `known` spells it. One that fits none of them, or several, stays as it is."""
    keys = {name: spelling_key(name) for name in known}
    counts = Counter(keys.values())
    by_key = {key: name for name, key in keys.items() if counts[key] == 1}
    return [name if name in keys else by_key.get(spelling_key(name), name) for name in names]


def usual_spellings(counts: Mapping[str, float], fixed: Collection[str] = ()) -> dict[str, str]:
    """For each name its most frequent spelling, unless one of the `fixed` names is a spelling."""
    letters = [name for name in counts if len(name) == 1 and name.isupper()]
    if sum(name.lower() in counts for name in letters) >= _LETTERS_OF_AN_ALPHABET:
        fixed = {*fixed, *(name for name in counts if len(name) == 1)}
    usual: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name.endswith("."), name)):
        usual.setdefault(spelling_key(name), name)
    taken = set(map(spelling_key, fixed))
    return {
        name: given if (key := spelling_key(name)) in taken else usual[key]
        for name, given in zip(counts, matched(counts, fixed), strict=True)
    }


def merged_counts(counts: Mapping[str, float], fixed: Collection[str] = ()) -> dict[str, float]:
    """The total of each name, under its usual spelling."""
    totals: dict[str, float] = {}
    for name, usual in usual_spellings(counts, fixed).items():
        totals[usual] = totals.get(usual, 0) + counts[name]
    return totals


def spelling_notes(usual: Mapping[str, str], where: str, remedy: str = "") -> list[str]:
    pairs = [f'"{name}" as "{own}"' for name, own in usual.items() if name != own]
    note = f"other spellings {where} are read as the usual one: {listed(pairs, 4)}{remedy}"
    return [note] if pairs else []
