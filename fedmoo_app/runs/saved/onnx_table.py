"""A table's columns as the inputs of an ONNX graph, read as `data/tables/features.py` reads them.

ONNX cannot edit a string, so each category has a regular expression for all of its spellings.
"""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmoo_app.base.text import finite_number
from fedmoo_app.data.prediction.preprocessing import FAR_DEVIATIONS, Preprocessing
from fedmoo_app.data.readers.cells import (
    DASHES_AND_DOTS,
    GAPS,
    MISSING,
    TEXT,
    is_missing,
)
from fedmoo_app.data.tables.features import named_columns
from fedmoo_app.data.tables.gap_codes import codes_of
from fedmoo_app.data.tables.spellings import PLAIN_LETTERS, spelling_key
from fedmoo_app.data.tables.typed_table import declared_gaps
from fedmoo_app.records.schema import Schema
from fedmoo_app.runs.saved.onnx_graph import Graph, Value

XGBOOST_FEATURES = "xgboost_features"
_OUTPUTS = ("prediction", "probabilities", "unusual", XGBOOST_FEATURES)
_SPACES = r"\t-\r\x1c-\x1f\x{85}\pZ"
_INVISIBLE = "".join(rf"\x{{{code:x}}}" for code, plain in PLAIN_LETTERS.items() if not plain)
_WIDE = {chr(plain): chr(code) for code, plain in PLAIN_LETTERS.items() if plain}
_FILLER = f"[{_SPACES}{_INVISIBLE}]*"
_GAP, _UNSEEN = -1, -2


@dataclass(frozen=True)
class Column:
    """`positions` has its features by category. That of its number has the category None."""

    name: str
    positions: dict[str | None, int]
    declared_gaps: tuple[str, ...]

    @property
    def is_number(self) -> bool:
        return None in self.positions

    @property
    def input(self) -> str:
        return f"Input {self.name}" if self.name in _OUTPUTS else self.name

    def described(self, schema: Schema) -> dict[str, Any]:
        """For schema.json. The example is the mean, or the most frequent category."""
        means = {name: schema.mean[position] for name, position in self.positions.items()}
        usual = max(means, key=lambda name: (name != MISSING, means[name]))
        about = {"name": self.name, "input": self.input, "missing_values": self.declared_gaps}
        if self.is_number:
            return about | {"type": "number", "example": float(f"{means[None]:.4g}")}
        return about | {"type": "category", "example": usual}


def columns_of(preprocessing: Preprocessing) -> list[Column]:
    columns, given = [], preprocessing.keys.missing_values
    for each in named_columns(preprocessing.schema):
        named = (None, each.number), (MISSING, each.gap), *each.categories.items()
        by_position = {position: name for name, position in named if position is not None}
        positions = {by_position[position]: position for position in sorted(by_position)}
        columns.append(Column(each.name, positions, declared_gaps(given, each.name)))
    return columns


def table_features(graph: Graph, preprocessing: Preprocessing) -> Value:
    """N x F unscaled float32 features, with NaN for a missing number.

    It adds an input for each column, and the output `unusual`.
    """
    columns = columns_of(preprocessing)
    inputs = {
        each.name: graph.input(each.input, np.float64 if each.is_number else object, ["N"])
        for each in columns
    }
    numeric = [each for each in columns if each.is_number]
    categorical = [each for each in columns if not each.is_number]
    blocks, gaps, unusual = [], [], []
    # The feature of each of the blocks' columns, where it has one.
    positions: list[int | None] = []
    if numeric:
        x = _side_by_side(graph, (graph.op("Unsqueeze", inputs[c.name], [1]) for c in numeric))
        x = _numbers(graph, x, numeric, preprocessing)
        gaps.append(graph.op("IsNaN", x))
        blocks += [x, graph.cast(gaps[0], np.float32)]
        positions += [each.positions.get(key) for key in (None, MISSING) for each in numeric]
        unusual.append(_far(graph, x, [each.positions[None] for each in numeric], preprocessing))
    for each in categorical:
        hot = _category(graph, inputs[each.name], each, preprocessing.conventions.literal_values)
        gaps.append(graph.op("Equal", hot, _GAP))
        unusual.append(graph.op("Equal", hot, _UNSEEN))
        hot = graph.op("Where", gaps[-1], each.positions.get(MISSING, _GAP), hot)
        blocks.append(graph.cast(graph.op("Equal", hot, [*each.positions.values()]), np.float32))
        positions += each.positions.values()
    places = {each.name: place for place, each in enumerate(numeric + categorical)}
    order = [places[each.name] for each in columns]
    flags = graph.op("Gather", _side_by_side(graph, unusual), order, axis=1)
    graph.output("unusual", flags, bool, ["N", len(columns)])
    sources = {position: source for source, position in enumerate(positions)}
    order = [sources[position] for position in range(len(preprocessing.feature_names))]
    x = graph.op("Gather", _side_by_side(graph, blocks), order, axis=1)
    if fills_gaps(preprocessing):
        return x
    cause = "A value is missing, and this model fills in none"
    return graph.refusing(x, _side_by_side(graph, gaps), cause)


def fills_gaps(preprocessing: Preprocessing) -> bool:
    return preprocessing.schema.input_kind == "table" and preprocessing.keys.missing != "refuse"


def _side_by_side(graph: Graph, blocks: Iterable[Value]) -> Value:
    return graph.op("Concat", *blocks, axis=1)


def _numbers(graph: Graph, x: Value, columns: list[Column], preprocessing: Preprocessing) -> Value:
    """As float32, with NaN for the codes that stand for a gap."""
    found = {} if preprocessing.conventions.literal_values else codes_of(preprocessing.schema)
    rows: dict[float, np.ndarray] = {}
    for place, column in enumerate(columns):
        declared = (n for n in map(finite_number, column.declared_gaps) if n is not None)
        for code in (*found.get(column.name, ()), *declared):
            with np.errstate(over="ignore"):
                spellings = code, float(np.float32(code))
            for each in spellings:
                rows.setdefault(each, np.full(len(columns), np.nan))[place] = each
    # One code at a time, so that memory does not grow with their number.
    for row in rows.values():
        x = graph.op("Where", graph.op("Equal", x, row), np.nan, x)
    x = graph.cast(x, np.float32)
    return graph.refusing(x, graph.op("IsInf", x), "A number is infinite, or too large for float32")


def _far(graph: Graph, x: Value, positions: list[int], preprocessing: Preprocessing) -> Value:
    """The 1 of a rare flag is far from its mean too, and does not count."""
    most = np.float32(FAR_DEVIATIONS if preprocessing.schema.input_kind == "table" else np.inf)
    distance = graph.op("Abs", graph.op("Sub", x, preprocessing.mean[positions]))
    is_far = graph.op("Greater", distance, most * preprocessing.std[positions])
    is_flag = graph.op("Or", *(graph.op("Equal", x, np.float32(each)) for each in (0, 1)))
    return graph.op("And", is_far, graph.op("Not", is_flag))


def _category(graph: Graph, cells: Value, column: Column, is_literal: bool) -> Value:
    """N x 1: each cell's feature, `_GAP` or `_UNSEEN`."""
    patterns, answers = zip(*_rules(column, is_literal), strict=True)
    distinct, places = graph.distinct(cells)
    distinct = graph.op("Unsqueeze", distinct, [1])
    matches = (
        graph.op("RegexFullMatch", distinct, pattern=f"[{_SPACES}]*(?:{each})[{_SPACES}]*")
        for each in patterns
    )
    first = graph.op("ArgMax", graph.cast(_side_by_side(graph, matches), np.int32), axis=1)
    return graph.op("Gather", graph.op("Gather", answers, first), places)


def _rules(column: Column, is_literal: bool) -> Iterator[tuple[str, int]]:
    """Patterns in RE2's syntax, each with its answer. The first that a cell matches decides."""
    known = {name: position for name, position in column.positions.items() if name}
    for word in column.declared_gaps:
        yield _any_spelling(spelling_key(word)), _GAP
    for name, position in known.items():
        yield _one_of(name), position
    # Whether these are gaps depends on the rest of a file, for which the categories stand in.
    others = [name for name in known if name != MISSING]
    are_codes = all(name.isdecimal() for name in others)
    marks = [
        mark
        for mark in ("NA", *sorted(DASHES_AND_DOTS))
        if is_missing(np.array([*others, mark], TEXT), True, are_codes)[-1]
    ]
    yield "NA", _GAP if "NA" in marks else _UNSEEN
    yield f"(?i:{_one_of(*sorted(GAPS))})", _GAP
    keys = {name: spelling_key(name) for name in known}
    counts = Counter(keys.values())
    for name, position in known.items():
        if counts[keys[name]] == 1 and not is_literal:
            yield _any_spelling(keys[name]), position
        elif name in ("true", "false"):
            yield f"(?i:{name})", position
        elif re.fullmatch("-?[0-9]+", name):
            yield f"{name}[.,]0", position
    yield _one_of(*marks), _GAP
    yield "(?s:.*)", _UNSEEN


def _one_of(*texts: str) -> str:
    """Accents may be characters of their own."""
    forms = dict.fromkeys(own for t in texts for own in (t, unicodedata.normalize("NFD", t)))
    escaped = (re.sub("[^A-Za-z0-9]", lambda m: rf"\x{{{ord(m[0]):x}}}", each) for each in forms)
    return f"(?:{'|'.join(escaped)})"


def _any_spelling(key: str) -> str:
    """Matches the texts with this `spelling_key`."""
    pattern = _letters(key)
    if re.fullmatch("-?[0-9]+", key):
        pattern += f"(?:{_FILLER}(?:{_letters('.0')}|{_letters(',0')}))?"
    if key.strip("."):
        pattern += f"(?:{_FILLER}{_letters('.')})*"
    return f"(?i:{_FILLER}{pattern}{_FILLER})"


def _letters(key: str) -> str:
    """Spaces may stand anywhere but between digits, where a key keeps them."""
    parts, folds = [], _long_folds()
    for match in re.finditer("|".join([*sorted(folds, key=len, reverse=True), "."]), key):
        text, before = match[0], key[: match.start()][-1:]
        if before:
            parts.append(f"[{_INVISIBLE}]*" if (before + text).isdecimal() else _FILLER)
        letters = (f"[{_SPACES}]" if c == " " else _one_of(c, _WIDE.get(c, c)) for c in text)
        plain = _FILLER.join(letters)
        parts.append(f"(?:{plain}|{_one_of(*folds[text])})" if text in folds else plain)
    return "".join(parts)


@functools.cache
def _long_folds() -> dict[str, list[str]]:
    """RE2 ignores case letter by letter, but Python folds some letters into several."""
    folds: dict[str, list[str]] = {}
    for letter in map(chr, range(0x10000)):
        if len(folded := letter.casefold()) > 1:
            folds.setdefault(folded, []).append(letter)
    return folds
