"""Table files of any format: one alone, or a folder with a training and a test split."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import COMPRESSED, bare_name
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content, Inputs, Table
from fedmoo_app.data.label_map import LabelMap
from fedmoo_app.data.readers import (
    Source,
    delimited,
    json_lines,
    parquet,
    split_among_words,
    split_of,
    statistical,
    text_records,
    visible,
    workbook,
)
from fedmoo_app.data.readers.cells import normalise_name
from fedmoo_app.data.readers.header import Header, Sought
from fedmoo_app.data.readers.named_images import ImageFiles
from fedmoo_app.data.readers.tables import Columns, check_dropped
from fedmoo_app.data.readers.text_files import TextFile
from fedmoo_app.data.readers.text_table import Body
from fedmoo_app.data.tables.targets import (
    labelled_rows,
    private_targets,
    table_labels,
    table_targets,
)
from fedmoo_app.records.schema import MARKED_KINDS

_ENDINGS = (".csv", ".tsv", ".parquet")
# In a folder, these may as well be a readme, a codebook or a copy.
_LOOSE_ENDINGS = (".txt", ".tab", ".psv", ".dat", ".data", ".train", ".test", *workbook.ENDINGS)
_TYPED_ENDINGS = (*json_lines.ENDINGS, *statistical.ENDINGS)


def is_table(path: Path, *, loosely: bool = False) -> bool:
    if path.suffix.lower() in _ENDINGS:
        return path.is_file()
    is_packed = path.suffix.lower() in COMPRESSED and _ending(path) not in (".tar", ".parquet")
    is_known = _ending(path) in _LOOSE_ENDINGS + _TYPED_ENDINGS
    return loosely and (is_packed or is_known) and path.is_file()


def tables_in(folder: Path, columns: Columns, loosely: bool) -> list[Path]:
    unknown = _TYPED_ENDINGS if columns.options.conventions.plain_layout else ()
    files = (file for file in visible(folder) if file.suffix.lower() not in unknown)
    return [file for file in files if is_table(file, loosely=loosely)]


def read_table(path: Path, sought: Sought) -> Table:
    if _ending(path) == ".parquet":
        return parquet.read_table(path)
    return _body(path, sought, limits.TEXT_FILE_BYTES).whole()


def read_parts(path: Path, sought: Sought) -> Iterator[Table]:
    """A bounded number of rows at a time, so the file may be larger than memory."""
    if _ending(path) == ".parquet":
        return parquet.read_parts(path)
    return _body(path, sought, limits.FILE_BYTES).parts()


def has_labels(path: Path, columns: Columns) -> bool:
    try:
        # A readme would pass for plain text.
        sought = replace(columns.sought, line_column="")
        return not sought.names.isdisjoint(next(read_parts(path, sought)).header)
    except FedmooError:
        return False


def _body(path: Path, sought: Sought, most_bytes: int) -> Body:
    if _ending(path) in statistical.ENDINGS:
        return statistical.body(path, sought)
    if workbook.is_workbook(path):
        return workbook.body(path, sought)
    file = TextFile(path, sought, most_bytes)
    is_json = _ending(path) in json_lines.ENDINGS or json_lines.starts_with_object(file)
    if not is_json and sought.line_column and _ending(path) == ".txt" and not sought.columns:
        first = next(filter(str.strip, file.lines()), "")
        if sought.names.isdisjoint(map(normalise_name, re.split("[\t,;|]", first))):
            rows = ((number, [line]) for number, line in enumerate(file.lines(), 1) if line.strip())
            return Body(path, "", Header([sought.line_column], 1, file.notes, 1), rows, sought)
    return json_lines.body(file, sought) if is_json else delimited.body(file, sought)


def _ending(path: Path) -> str:
    """That of the file within, if it is compressed."""
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name).suffix.lower()


def source(path: Path, columns: Columns) -> Source:
    root, images = path.resolve(), ImageFiles.beside(path, columns.options)
    files = [root, *statistical.catalogs(path)]
    reader = partial(read, {"train": [path]}, columns, images)
    return Source(bare_name(path), root, files, reader, more_files=images.consulted)


def find(path: Path, columns: Columns, loosely: bool = False) -> Source | None:
    root = path.resolve()
    if is_table(path, loosely=True):
        return source(path, columns)
    inner = [] if columns.options.conventions.plain_layout else visible(root)
    for folders in ([root], [root / "data"], [f for f in inner if split_of(f.name)]):
        tables = [file for folder in folders for file in tables_in(folder, columns, loosely)]
        if "train" in (splits := by_split(tables, root)):
            files = [each for file in tables for each in (file, *statistical.catalogs(file))]
            return Source(path.name, root, files, partial(read, splits, columns, None))
    return None


def find_lone(path: Path, columns: Columns) -> Source | None:
    """A folder that holds one table, under any name."""
    if not (files := tables_in(path, columns, False)):
        if found := find(path, columns, loosely=True):
            return found
        files = tables_in(path, columns, True)
        labelled = [file for file in files if has_labels(file, columns)]
        files = labelled or [file for file in files if file.suffix.lower() not in (".txt", ".json")]
    if len(files) > 1:
        raise FedmooError(
            f"{path} holds the tables {listed([file.name for file in files])}. Name one of them, "
            'call two of them train and test, or set partition="site" if each is a site\'s'
        )
    return source(files[0], columns) if files else None


def by_split(tables: list[Path], root: Path) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in tables:
        of_folder = next(filter(None, map(split_of, file.relative_to(root).parts[:-1])), "")
        splits.setdefault(of_folder or _split_of(file, tables), []).append(file)
    return splits


def _split_of(file: Path, tables: list[Path]) -> str:
    # The UCI repository names its splits adult.data and adult.test.
    if _ending(file) == ".data" and file.with_name(file.name.replace(".data", ".test")) in tables:
        return "train"
    if split := split_of(_ending(file)[1:]):
        return split
    prefixes = (split for split in ("train", "test") if file.stem.lower().startswith(split))
    return split_among_words(file.stem) or next(prefixes, "")


def read(splits: dict[str, list[Path]], columns: Columns, images: ImageFiles | None) -> Content:
    used = splits["train"] + splits.get("test", [])
    train, sought = _shards(splits["train"], columns.sought), columns.sought
    if "test" in splits and _ending(splits["train"][0]) in json_lines.ENDINGS:
        inputs = (name for name in train[0].header if name not in columns.label_names)
        sparse = [name for name in inputs if (train[0].column(name) == "").any()]
        sought = replace(sought, sparse=list(dict.fromkeys([*sought.sparse, *sparse])))
    test = _shards(splits.get("test", []), sought)
    content = content_of(train, test, columns, images)
    if unused := [file.name for group in splits.values() for file in group if file not in used]:
        content.notes.append(f"tables left out: {listed(unused)}")
    return content


def content_of(
    train: list[Table], test: list[Table], columns: Columns, images: ImageFiles | None = None
) -> Content:
    """The labelled samples of tables: their rows, or the images or texts in them."""
    if columns.options.target_kind in MARKED_KINDS:
        return text_records.content_of(train, test, columns)
    notes = [note for table in train + test for note in table.notes]
    is_private = columns.options.is_private
    # Competitions publish their test samples without labels.
    if test and all(parquet.is_unlabelled(table, columns, train[0]) for table in test):
        if is_private:
            raise FedmooError(
                f"{test[0].path} has no labels. Under privacy, label-column may not decide which "
                "rows train, so name the training file alone"
            )
        notes.append(f"{test[0].path} has no labels and is left out")
        test = []
    pieces, class_names, kind = [], None, columns.options.target_kind
    mapping, is_mapped = LabelMap.of(columns.options), True
    for number, whole in enumerate(train + test):
        table = whole if is_private else labelled_rows(whole, columns, mapping, notes)
        names, text = columns.labels_in(table), columns.texts_in(table)
        if both := {*names} & {*text}:
            raise FedmooError(f'"{min(both)}" cannot be both text-column and label-column')
        label = names[0]
        arrow = table if isinstance(table, parquet.ArrowTable) else None
        pictures = arrow.pictures() if arrow and not text else None
        unlabelled = None
        if is_private:
            labels, unlabelled = private_targets(table, columns, mapping)
        elif kind != "class":
            labels = table_targets(table, columns, mapping)
        elif arrow:
            own = arrow.class_names(label)
            if own and class_names and own != class_names:
                raise FedmooError(f"{table.path} lists other class names than the files before it")
            class_names = class_names or own
            is_mapped = not (pictures or own)
            labels = table_labels(table, label, mapping) if is_mapped else arrow.labels(label)
        else:
            labels = table_labels(table, label, mapping)
        if images and not pictures:
            pictures = images.of_samples(table, columns, notes)
        inputs: Inputs = _texts(table, text, notes) if text else pictures or table
        if text and kind == "real" and not (is_private or columns.options.conventions.lenient):
            _refuse_total(table, labels)
        piece = columns.piece(table, inputs, labels, number >= len(train))
        pieces.append(replace(piece, unlabelled=unlabelled))
    non_features = frozenset[str]().union(*map(columns.non_features, train + test))
    if inputs is not table:
        check_dropped(train, columns.options.drop_columns)
    if text and (others := [n for n in train[0].header if n not in {*text, *non_features}]):
        notes.append(f"beside text-column, these columns are left out: {listed(others)}")
    if kind == "class":
        distinct = {str(each) for piece in pieces for each in set(piece.labels.tolist())}
        notes += mapping.notes(distinct) * is_mapped
    joined = ",".join(text)
    return Content(pieces, class_names, notes, non_features, names, joined, is_mapped=is_mapped)


def _refuse_total(table: Table, targets: np.ndarray) -> None:
    """A table of features has a check of its own."""
    *rows, last = targets
    if rows[5:] and np.any(
        np.isclose(last, sum(rows), 1e-3, 0) & (abs(last) > 5 * abs(np.array(rows)).max(axis=0))
    ):
        place = table.place(len(rows))
        raise FedmooError(f"the target in {place} is the sum of those above; remove the totals row")


def _texts(table: Table, names: tuple[str, ...], notes: list[str]) -> np.ndarray:
    """N texts, or N x K from several columns."""
    columns = [_text_column(table, name, notes) for name in names]
    return np.column_stack(columns) if names[1:] else columns[0]


def _text_column(table: Table, column: str, notes: list[str]) -> np.ndarray:
    texts = table.column(column)
    empty = np.flatnonzero(texts == "")
    if len(empty) == len(texts):
        raise FedmooError(f'the text-column "{column}" of {table.path} is empty')
    if len(empty):
        notes.append(f"{len(empty):,} texts are empty, the first in {table.place(empty[0])}")
    return texts


def _shards(files: list[Path], sought: Sought) -> list[Table]:
    names = listed([file.name for file in files])
    if len({file.suffix.lower() for file in files}) > 1:
        raise FedmooError(f"{files[0].parent} has one split in two formats: {names}; keep one")
    if len({re.sub(r"-\d+-of-\d+.*|\d+", "", file.stem) for file in files}) > 1:
        remedy = "join them, or number them as shards"
        raise FedmooError(f"{files[0].parent} has several files for one split: {names}; {remedy}")
    matches = (re.match(r"(.+)-\d+-of-(\d+)", file.name) for file in files)
    for (name, due), found in Counter(match.groups() for match in matches if match).items():
        if found != int(due):
            raise FedmooError(f"{files[0].parent} has {found} of the {int(due)} {name} shards")
    return [read_table(file, sought) for file in files]
