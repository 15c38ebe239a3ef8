"""A table's rows as a language model's passages, or as words with their tags."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content, Piece, Table
from fedmoo_app.data.label_map import LabelMap
from fedmoo_app.data.marked_text import Message, Passage
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.data.readers.parquet import ArrowTable
from fedmoo_app.data.readers.tables import CHAT_COLUMNS, Columns, check_dropped, names_among
from fedmoo_app.data.readers.text_table import cell_text
from fedmoo_app.data.text import is_text

_ROLES = ("system", "developer", "user", "assistant", "tool")
# As ShareGPT's and Gemini's files name them.
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
# An item of a list as Python or NumPy prints it, with or without a comma after it.
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d++"""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM})[,\s]*)*\]")

# A row's sample and target, from its text cells and its label cell.
_Parse = Callable[[Sequence[Any], Any], tuple[Any, Any]]


class _RecordError(FedmooError):
    """What is wrong with one row, in words that follow its place."""


class _GapError(_RecordError):
    """Something is absent from it, so `missing=drop` leaves it out."""


def content_of(train: list[Table], test: list[Table], columns: Columns) -> Content:
    notes = [note for table in train + test for note in table.notes]
    texts, label = _columns_in(train[0], columns)
    check_dropped(train, columns.options.drop_columns)
    if label and test and not any(label in table.header for table in test):
        if columns.options.is_private:
            raise FedmooError(f'{test[0].path} has no column "{label}"')
        notes.append(f'{test[0].path} has no column "{label}" and is left out')
        test = []
    is_chat = not label and _holds_chats(train[0], texts, columns.options.is_private)
    pieces = []
    for number, whole in enumerate(train + test):
        if absent := [name for name in (*texts, label) if name and name not in whole.header]:
            raise FedmooError(f'{whole.path} has no column "{absent[0]}", as {train[0].path} has')
        table, x, y, unused = _records(whole, texts, label, is_chat, columns, notes)
        pieces.append(replace(columns.piece(table, x, y, number >= len(train)), unlabelled=unused))
    used = {*texts, label, normalise_name(columns.site)}
    used |= names_among(train[0], columns.options.drop_columns)
    if others := [name for name in train[0].header if name not in used]:
        notes.append(f"these columns are left out: {listed(others)}")
    targets = (label,) if label else texts * is_chat
    non_features = frozenset(used - {*texts})
    return Content(pieces, None, notes, non_features, targets, ",".join(texts), is_mapped=True)


def as_records(content: Content, columns: Columns) -> Content:
    """Arrays of texts, and of their answers or tags, become what a table's rows do."""
    if known := content.prepared:
        if not known.tag_names:
            return content
        named = (
            replace(each, labels=_objects(_tag_names(row, known.tag_names) for row in each.labels))
            for each in content.pieces
        )
        return replace(content, pieces=list(named))
    if all(piece.table is not None for piece in content.pieces):
        return content
    notes = list(content.notes)
    pieces = [p if p.table is not None else _of_arrays(p, columns, notes) for p in content.pieces]
    return replace(content, pieces=pieces, notes=notes, target_names=("label",), is_mapped=True)


def _tag_names(numbers: np.ndarray, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[number] for number in numbers[numbers >= 0])


def _of_arrays(piece: Piece, columns: Columns, notes: list[str]) -> Piece:
    import pyarrow as pa

    x, y = piece.inputs, piece.labels
    if not (isinstance(x, np.ndarray) and is_text(x) and len(x) == len(y)):
        raise FedmooError(
            "this task needs a table, or arrays with a text and a target for each row"
        )
    arrow = pa.table({"text": x.tolist(), "label": y.tolist()})
    whole = ArrowTable("the arrays", arrow)
    table, x, y, unused = _records(whole, ("text",), "label", False, columns, notes)
    kept = table.positions - 1
    sites, groups = (None if each is None else each[kept] for each in (piece.sites, piece.groups))
    return replace(piece, inputs=x, labels=y, sites=sites, groups=groups, unlabelled=unused)


def _columns_in(table: Table, columns: Columns) -> tuple[tuple[str, ...], str]:
    """The text columns, and the column of the answers or tags if there is one."""
    texts, takes_tags = columns.texts_in(table), columns.options.target_kind == "tag"
    taken = {
        *texts,
        normalise_name(columns.site),
        *names_among(table, columns.options.drop_columns),
    }
    given = normalise_name(columns.label)
    label = next((n for n in columns.label_names if n in table.header and n not in taken), "")
    if given == "none" or (given == "label" and texts[0] in CHAT_COLUMNS):
        label = ""
    if not label and (takes_tags or given not in ("label", "none")):
        raise FedmooError(
            f'{table.path} has no label-column "{columns.label}" beside its text; it has '
            f"{listed(table.header)}"
        )
    if takes_tags and len(texts) > 1:
        raise FedmooError("task=token-classification takes one text-column, with lists of words")
    return texts, label


def _holds_chats(table: Table, texts: Sequence[str], is_private: bool) -> bool:
    """Under privacy only the column's name may decide."""
    if texts[0] in CHAT_COLUMNS:
        return True
    return not is_private and any(map(_as_chat, _cells(table, texts[0])))


def _records(
    table: Table,
    texts: Sequence[str],
    label: str,
    is_chat: bool,
    columns: Columns,
    notes: list[str],
) -> tuple[Table, np.ndarray, np.ndarray, np.ndarray | None]:
    """The rows that are kept, their samples, their targets, and under privacy those not to use."""
    options, takes_tags = columns.options, columns.options.target_kind == "tag"
    parse: _Parse = _answered if label or is_chat else _plain
    if takes_tags:
        parse = _tagged(table, label, LabelMap.of(options))
    inputs = zip(*(_cells(table, name) for name in texts), strict=True)
    labels = _cells(table, label) if label else [None] * len(table)
    records, faults = [], {}
    for row, cells in enumerate(zip(inputs, labels, strict=True)):
        try:
            records.append(parse(*cells))
        except _RecordError as error:
            records.append(((), ()) if takes_tags else (Passage(messages=_STAND_IN), 0))
            faults[row] = error
    is_bad = np.isin(np.arange(len(table)), list(faults))
    x, y = _objects(each for each, _ in records), _objects(each for _, each in records)
    y = y if takes_tags else y.astype(np.int64)
    if options.is_private:
        return table, x, y, is_bad
    # Corpora of plain text have blank rows between their paragraphs.
    drops = options.table.missing == "drop" or (parse is _plain and options.table.missing == "fill")
    for row, fault in faults.items():
        if not (drops and isinstance(fault, _GapError)):
            remedy = ". To leave such rows out, set missing=drop" * isinstance(fault, _GapError)
            raise FedmooError(f"{table.place(row)} {fault}{remedy}")
    if is_bad.all():
        raise NoSamplesError(f"{table.path} has no complete row")
    if faults:
        first = f"{table.place(min(faults))} {faults[min(faults)]}"
        notes.append(f"dropped {len(faults):,} of {len(table):,} rows, as when {first}")
    return table.only(~is_bad), x[~is_bad], y[~is_bad], None


def new_records(table: Table, texts: Sequence[str], takes_tags: bool, is_plain: bool) -> np.ndarray:
    """Of a table to predict for."""
    rows = zip(*(_cells(table, name) for name in texts), strict=True)
    return new_samples(rows, takes_tags, is_plain, table.place)


def new_samples(
    rows: Iterable[Sequence[Any]], takes_tags: bool, is_plain: bool, place: Callable[[int], str]
) -> np.ndarray:
    """Lists of words, or prompts. A chat loses the answers that it ends with."""
    found: list[object] = []
    for row, cells in enumerate(rows):
        try:
            if takes_tags:
                found.append(_items(cells[0]))
            elif is_plain and not _as_chat(cells[0]):
                found.append(Passage(_joined(cells), is_prompt=True))
            else:
                chat = _prompt(cells)
                while chat[1:] and chat[-1]["role"] == "assistant":
                    chat.pop()
                found.append(Passage(messages=tuple(chat), is_prompt=True))
        except _RecordError as error:
            raise FedmooError(f"{place(row)} {error}") from None
    return _objects(found)


_STAND_IN = ({"role": "user", "content": "a"}, {"role": "assistant", "content": "b"})


def _plain(cells: Sequence[Any], _: object) -> tuple[Passage, int]:
    if _as_chat(cells[0]):
        raise _RecordError("is a chat among plain texts")
    if not (text := _joined(cells)):
        raise _GapError("has no text")
    return Passage(text), 0


def _answered(cells: Sequence[Any], answer: object) -> tuple[Passage, int]:
    """`answer` is None where the text column holds whole chats."""
    is_chat = bool(_as_chat(cells[0]))
    if answer is None and not is_chat and _joined(cells):
        raise _RecordError('is no list of messages such as {"role": "user", "content": "Hello"}')
    chat = _prompt(cells)
    if is_chat and (reply := _as_chat(answer)):
        chat += map(_message, reply)
    elif answer is not None:
        chat.append({"role": "assistant", "content": _joined([answer])})
    if not any(each["content"].strip() for each in chat if each["role"] != "assistant"):
        raise _GapError("has no prompt")
    answers = [n for n, each in enumerate(chat) if each["role"] == "assistant"]
    if not answers or not all(chat[n]["content"].strip() for n in answers):
        raise _GapError("has no answer")
    if not answers[-1]:
        raise _GapError("has no answer to its prompt")
    return Passage(messages=tuple(chat[: answers[-1] + 1])), 1


def _prompt(cells: Sequence[Any]) -> list[Message]:
    if chat := _as_chat(cells[0]):
        return list(map(_message, chat))
    return [{"role": "user", "content": _joined(cells)}]


def _joined(cells: Sequence[Any]) -> str:
    texts = (
        json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell_text(cell)
        for cell in cells
    )
    return "\n\n".join(filter(str.strip, texts))


def _as_chat(cell: object) -> list[Mapping[str, Any]]:
    """Empty unless it is a list of messages, or the JSON or Python text of one."""
    if isinstance(cell, str) and re.match(r"\[\s*\{", cell):
        text = cell
        for parse in (json.loads, _printed_dicts):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(text)
                break
    if not (isinstance(cell, list | tuple) and all(isinstance(each, Mapping) for each in cell)):
        return []
    keys = {key for each in cell for key in each}
    return list(cell) if keys >= {"role", "content"} or keys >= {"from", "value"} else []


def _printed_dicts(text: str) -> object:
    """NumPy prints a line break where Python prints a comma."""
    return ast.literal_eval(re.sub(r"\}\n\s*\{", "}, {", text))


def _message(given: Mapping[str, Any]) -> Message:
    written = str(given.get("role") or given.get("from") or "")
    role = _OTHER_ROLES.get(written.strip().lower(), written.strip().lower())
    if role not in _ROLES:
        raise _RecordError(f'has the unknown role "{written[:40]}"; the roles are {listed(_ROLES)}')
    if given.get("tool_calls"):
        raise _RecordError("has tool_calls, which are not read; write them into the content")
    content = given.get("content", given.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise _RecordError("has a message with other content than text")
        content = "".join(cell_text(part.get("text")) for part in content)
    return {"role": role, "content": _joined([content])}


def _tagged(table: Table, label: str, mapping: LabelMap) -> _Parse:
    declared = table.class_names(label) if isinstance(table, ArrowTable) else None
    names = {str(number): name for number, name in enumerate(declared or ())}

    def parse(cells: Sequence[Any], given: object) -> tuple[object, object]:
        words, tags = _items(cells[0]), [names.get(tag, tag) for tag in _items(given)]
        if not (words and tags and all(tags)):
            raise _GapError("lacks tags" if words else "has no words")
        if len(words) != len(tags):
            raise _RecordError(f"has {len(words):,} words, but {len(tags):,} tags")
        return words, tuple((mapping and mapping.name_of(tag)) or tag for tag in tags)

    return parse


def _items(cell: object) -> tuple[str, ...]:
    """A list, the JSON or Python text of one, or else words between spaces."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, SyntaxError, RecursionError):
            text = cell
            with suppress(ValueError):
                cell = json.loads(text)
            if cell is text and _PRINTED_LIST.fullmatch(text):
                cell = list(map(ast.literal_eval, re.findall(_ITEM, text)))
    items = cell if isinstance(cell, list | tuple | np.ndarray) else cell_text(cell).split()
    return tuple(cell_text(each).strip() for each in items)


def _cells(table: Table, name: str) -> list[Any]:
    """Never None. Arrow's lists stay lists, and the other formats have them as text."""
    cells = table.values(name) if isinstance(table, ArrowTable) else table.column(name).tolist()
    return ["" if c is None else c.strip() if isinstance(c, str) else c for c in cast(Any, cells)]


def _objects(items: Iterable[object]) -> np.ndarray:
    return np.fromiter(items, object)
