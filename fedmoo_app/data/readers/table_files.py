"""CSV-like and parquet files: one alone, or a folder with a training and a test split."""

import re
from pathlib import Path

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content, Inputs, Table
from fedmoo_app.data.readers import Source, parquet, split_among_words, visible
from fedmoo_app.data.readers.delimited import read_delimited
from fedmoo_app.data.readers.tables import Columns, case_note, table_labels, table_targets

_ENDINGS = (".csv", ".tsv", ".parquet")
# In a folder, these are more often a readme than a table.
_LOOSE_ENDINGS = (".txt", ".tab", ".psv", ".dat", ".data")


def is_table(path: Path, *, named_by_user: bool = False) -> bool:
    endings = _ENDINGS + _LOOSE_ENDINGS if named_by_user else _ENDINGS
    return path.suffix.lower() in endings and path.is_file()


def read_table(path: Path, expected: tuple[str, ...], has_prose: bool = False) -> Table:
    if path.suffix.lower() == ".parquet":
        return parquet.read_table(path)
    return read_delimited(path, expected, has_prose)


def find(path: Path, columns: Columns) -> Source | None:
    root = path.resolve()
    if is_table(path, named_by_user=True):
        return Source(path.stem, root, [root], lambda: _read({"train": [path]}, columns))
    for folder in (root, root / "data"):
        splits: dict[str, list[Path]] = {}
        for file in filter(is_table, visible(folder)):
            splits.setdefault(_split_of(file), []).append(file)
        if "train" in splits:
            break
    else:
        return None
    files = [file for group in splits.values() for file in group]
    return Source(path.name, root, files, lambda: _read(splits, columns))


def find_lone(path: Path, columns: Columns) -> Source | None:
    """A folder that holds one table, under any name."""
    files = [file for file in visible(path) if is_table(file)]
    if len(files) > 1:
        raise FedmooError(
            f"{path} holds the tables {listed([file.name for file in files])}. Name one of them, "
            'call two of them train and test, or set partition="site" if each is a site\'s'
        )
    return find(files[0], columns) if files else None


def _split_of(file: Path) -> str:
    prefixes = (split for split in ("train", "test") if file.stem.lower().startswith(split))
    return split_among_words(file.stem) or next(prefixes, "")


def _read(splits: dict[str, list[Path]], columns: Columns) -> Content:
    used = splits["train"] + splits.get("test", [])
    _check_shards(splits["train"])
    _check_shards(splits.get("test", []))
    has_prose = bool(columns.options.text_column)
    train, test = (
        [read_table(file, columns.label_names, has_prose) for file in splits.get(split, [])]
        for split in ("train", "test")
    )
    content = content_of(train, test, columns)
    if unused := [file.name for group in splits.values() for file in group if file not in used]:
        content.notes.append(f"tables left out: {listed(unused)}")
    return content


def content_of(train: list[Table], test: list[Table], columns: Columns) -> Content:
    """The labelled samples of tables: their rows, or the images or texts in them."""
    notes = []
    # Competitions publish their test samples without labels.
    if test and all(parquet.is_unlabelled(table, columns, train[0]) for table in test):
        notes.append(f"{test[0].path} has no labels and is left out")
        test = []
    pieces, class_names, kind = [], None, columns.options.target_kind
    for number, table in enumerate(train + test):
        names, text = columns.labels_in(table), columns.text_in(table)
        label = names[0]
        if len(table) == 0:
            raise FedmooError(f"{table.path} has no rows")
        arrow = table if isinstance(table, parquet.ArrowTable) else None
        pictures = arrow.pictures() if arrow and not text else None
        if kind != "class":
            labels = table_targets(table, names, kind)
        elif arrow:
            own = arrow.class_names(label)
            if own and class_names and own != class_names:
                raise FedmooError(f"{table.path} lists other class names than the files before it")
            class_names = class_names or own
            labels = arrow.labels(label) if pictures or own else table_labels(table, label)
        else:
            labels = table_labels(table, label)
        inputs: Inputs = _texts(table, text, notes) if text else pictures or table
        pieces.append(columns.piece(table, inputs, labels, number >= len(train)))
    non_features = columns.non_features(train[0])
    if text and (others := [n for n in train[0].header if n != text and n not in non_features]):
        notes.append(f"beside text-column, these columns are left out: {listed(others)}")
    if kind == "class":
        distinct = {str(each) for piece in pieces for each in set(piece.labels.tolist())}
        notes += case_note(label, sorted(distinct))
    sites = {site for piece in pieces if piece.sites is not None for site in piece.sites.tolist()}
    notes += case_note(columns.site, sorted(sites))
    return Content(pieces, class_names, notes, non_features, names, text)


def _texts(table: Table, column: str, notes: list[str]) -> np.ndarray:
    texts = table.column(column)
    empty = np.flatnonzero(texts == "")
    if len(empty) == len(texts):
        raise FedmooError(f'the text-column "{column}" of {table.path} is empty')
    if len(empty):
        notes.append(f"{len(empty):,} texts are empty, the first in {table.place(empty[0])}")
    return texts


def _check_shards(files: list[Path]) -> None:
    if len({file.suffix.lower() for file in files}) > 1:
        names = listed([file.name for file in files])
        raise FedmooError(f"{files[0].parent} has one split in two formats: {names}; keep one")
    stems = {re.sub(r"-\d+-of-\d+.*|\d+", "", file.stem) for file in files}
    if len(stems) > 1:
        raise FedmooError(
            f"{files[0].parent} has several files for one split: "
            f"{listed([file.name for file in files])}; join them, or number them as shards"
        )
    matches = [m for file in files if (m := re.match(r"(.+)-\d+-of-(\d+)", file.name))]
    for match in matches:
        found = sum(other.groups() == match.groups() for other in matches)
        if found != int(match[2]):
            raise FedmooError(
                f"{files[0].parent} has {found} of the {int(match[2])} {match[1]} shards"
            )
