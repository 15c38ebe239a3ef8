"""A model's predictions as CSV, written as its input is read."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TextIO

import numpy as np

from fedmoo_app.data.lazy import Raw
from fedmoo_app.data.prediction.new_data import Part
from fedmoo_app.records.base import finite_only
from fedmoo_app.runs.saved.model import SavedModel
from fedmoo_app.tasks.pretrained.token_models import NEW_TOKENS

_MOST_COLUMNS = 1000
_FORMULA = re.compile(r"[\s\x00-\x1f]*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")

Columns = dict[str, list[str]]


def write_predictions(
    model: SavedModel, parts: Iterable[Part], file: TextIO, max_new_tokens: int = NEW_TOKENS
) -> int:
    """Returns the number of rows."""
    writer, count = csv.writer(file, lineterminator="\n"), 0
    parts, again = itertools.tee(parts)
    answers = _answers(model, (raw for _, raw in again), max_new_tokens)
    for own, (ids, raw) in zip(answers, parts, strict=True):
        taken = {name.casefold() for name in own}
        if not count:
            names = (f"input_{name}" if name.casefold() in taken else name for name in ids)
            writer.writerow(map(as_text, (*names, *own)))
        texts = (map(as_text, values) for values in ids.values())
        writer.writerows(zip(*texts, *own.values(), strict=True))
        count += len(raw)
    return count


def as_text(cell: str) -> str:
    """With an apostrophe where a spreadsheet would take it for a formula."""
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell


def _answers(model: SavedModel, parts: Iterable[Raw], max_new_tokens: int) -> Iterator[Columns]:
    kind = model.preprocessing.schema.target_kind
    if kind == "token":
        texts = model._generated(parts, max_new_tokens)
        return ({"prediction": list(map(as_text, each))} for each in texts)
    if kind == "tag":
        as_json = partial(json.dumps, ensure_ascii=False)
        return ({"prediction": list(map(as_json, model._tags(raw)))} for raw in parts)
    return (_columns(model, *model._answers(raw)) for raw in parts)


def _columns(model: SavedModel, predicted: np.ndarray, chances: np.ndarray | None) -> Columns:
    schema = model.preprocessing.schema
    names: Sequence[str] = schema.class_names or schema.target_names
    rows = predicted.reshape(len(predicted), -1)
    if schema.padded_target_shape:
        # Every row needs the same columns, whatever its length.
        return {"prediction": _lists(predicted)}
    if schema.class_names and predicted.ndim == 1 and predicted.dtype.kind == "i":
        classes = list(map(as_text, names))
        columns = {"prediction": [classes[best] for best in predicted.tolist()]}
    elif rows.shape[1] == 1:
        columns = {"prediction": list(_numerals(rows[:, 0]))}
    else:
        columns = {"prediction": _lists(predicted)} | _by_name("prediction", names, predicted)
    return columns if chances is None else columns | _by_name("probability", names, chances)


def _lists(rows: np.ndarray) -> list[str]:
    return [json.dumps(finite_only(row.tolist()), separators=(",", ":")) for row in rows]


def _by_name(word: str, names: Sequence[str], values: np.ndarray) -> Columns:
    """A column for each of a sample's values; none where they have several axes."""
    values = values.reshape(len(values), 1) if values.ndim == 1 else values
    is_named = len(names) == values.shape[1]
    if values.ndim > 2 or (values.shape[1] > _MOST_COLUMNS and not is_named):
        return {}
    labels = names if is_named else range(values.shape[1])
    return {f"{word}_{label}": list(_numerals(values[:, n])) for n, label in enumerate(labels)}


def _numerals(values: np.ndarray) -> Iterator[str]:
    if values.dtype.kind != "f":
        return map(str, values.astype(np.int64).tolist())
    return (f"{value:.8g}" if math.isfinite(value) else "" for value in values.tolist())
