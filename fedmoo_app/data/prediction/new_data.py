"""Samples to predict for, of any supported form, a bounded number at a time."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Picture, Table
from fedmoo_app.data.lazy import Raw
from fedmoo_app.data.loading import locate_dataset, names_function
from fedmoo_app.data.prediction.preprocessing import Preprocessing, Reading
from fedmoo_app.data.prediction.scoring_data import own_samples, scoring_data
from fedmoo_app.data.readers import idx, image_folder, npz, table_files, visible
from fedmoo_app.data.readers.named_images import ImageFiles
from fedmoo_app.data.readers.tables import named_in
from fedmoo_app.data.tables.features import column_of
from fedmoo_app.data.tables.identifiers import is_named_identifier

# Each sample's id columns by their spelling, and the unscaled samples.
Part = tuple[dict[str, list[str]], Raw]

_AT_ONCE = 256


def new_data(
    name: str, data_dir: str, preprocessing: Preprocessing, id_columns: str, notes: list[str]
) -> Iterator[Part]:
    """In the order of the file. Where the samples have no ids, they get their row's number."""
    count = 0
    for ids, raw in _parts(name, data_dir, preprocessing, id_columns, notes):
        yield ids or {"row": list(map(str, range(count + 1, count + len(raw) + 1)))}, raw
        count += len(raw)
        notes[:] = dict.fromkeys(notes)


def _parts(
    name: str, data_dir: str, preprocessing: Preprocessing, id_columns: str, notes: list[str]
) -> Iterator[Part]:
    path = locate_dataset(name, data_dir)
    is_array = path is not None and path.suffix.lower() in (".npz", ".npy")
    if path and path.is_file() and not (is_array or image_folder.is_image(path)):
        return _of_table(path, preprocessing, id_columns, notes)
    if id_columns:
        raise FedmooError(f"--id-columns needs a table, which {name} is not")
    if names_function(name, data_dir):
        # Imported only here, as it needs torch.
        from fedmoo_app.data.readers.own import called

        parts = own_samples(called(name, data_dir), preprocessing, _AT_ONCE, notes)
        return (({}, raw) for raw in parts)
    if path is None or idx.find(path):
        found = scoring_data(name, data_dir, preprocessing.label_column, False, preprocessing)
        notes += [f"of the samples of {name}, its test split is taken"] * found.has_test
        return (({}, raw) for raw in found.samples(_AT_ONCE))
    if is_array:
        return (({}, preprocessing.raw(x, notes)) for x in npz.sample_parts(path, notes))
    return _of_images(path, preprocessing, notes)


def _of_images(path: Path, preprocessing: Preprocessing, notes: list[str]) -> Iterator[Part]:
    root = path if path.is_dir() else path.parent
    files = image_folder.files_under(path) if path.is_dir() else [path]
    images = list(filter(image_folder.is_image, files))
    if not images:
        inside = listed([entry.name for entry in visible(path)]) or "nothing"
        raise FedmooError(f"{path} holds no images, but {inside}; name one table or .npz file")
    for start in range(0, len(images), _AT_ONCE):
        some = images[start : start + _AT_ONCE]
        raw = preprocessing.raw([Picture(str(file), file) for file in some], notes)
        yield {"file": [file.relative_to(root).as_posix() for file in some]}, raw


def _of_table(
    path: Path, preprocessing: Preprocessing, id_columns: str, notes: list[str]
) -> Iterator[Part]:
    reading, names = Reading(preprocessing, notes), None
    tables = table_files.read_parts(path, replace(preprocessing.sought, keeps_empty_rows=True))
    images = ImageFiles(path.parent.resolve(), True)
    is_of_images = preprocessing.schema.input_kind == "image"
    # Each part waits for the next, so that a short file is refused before any row is answered.
    waiting: list[Part] = []
    for table in _in_small_parts(tables) if is_of_images else tables:
        yield from waiting
        if names is None:
            names = _id_columns(table, preprocessing, id_columns)
            notes += table.notes
        raw = reading.add(preprocessing.inputs_in(table, images))
        # A column without a name is in those parts alone where it has values.
        blank = [""] * len(table)
        ids = {
            spelling: table.column(name).tolist() if name in table.header else blank
            for name, spelling in names.items()
        }
        waiting = [(ids, raw)]
    reading.finish()
    yield from waiting


def _in_small_parts(tables: Iterator[Table]) -> Iterator[Table]:
    """A row that names an image is far smaller than that image."""
    for table in tables:
        parts = np.arange(len(table)) // _AT_ONCE
        yield from (table.only(parts == part) for part in range(parts[-1] + 1))


def _id_columns(table: Table, preprocessing: Preprocessing, given: str) -> dict[str, str]:
    """By default all that the model does not read, but for the labels."""
    if given.strip():
        names = list(named_in(table, given, "--id-columns to some of them"))
    else:
        sought = preprocessing.sought
        read = {*sought.names, *sought.optional, *map(column_of, preprocessing.feature_names)}
        names = []
        for name, spelling in table.spellings.items():
            if name not in read or is_named_identifier(name, spelling):
                with suppress(FedmooError):  # a column of images or lists
                    table.column(name)
                    names.append(name)
    return {name: table.spellings[name] or name for name in names}
