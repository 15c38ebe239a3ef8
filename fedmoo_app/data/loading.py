"""Finds and loads the dataset that the `dataset` and `data-dir` settings name."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError, SettingError, is_out_of_memory
from fedmoo_app.base.files import COMPRESSED
from fedmoo_app.base.notes import tell_once
from fedmoo_app.base.text import plain
from fedmoo_app.data.assembly import assemble
from fedmoo_app.data.cache import load_cached
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.labels import check_two_classes
from fedmoo_app.data.model_names import ModelName
from fedmoo_app.data.options import CLASSIFYING, ReadOptions
from fedmoo_app.data.readers import (
    Source,
    builtin,
    hub,
    idx,
    image_folder,
    image_tables,
    npz,
    site_folder,
    split_of,
    table_files,
    visible,
)
from fedmoo_app.data.readers.tables import Columns

if TYPE_CHECKING:
    from fedmoo_app.data.readers.own import Memo

_FORMATS = (
    "an .npz file, a table, or a folder with images and their table, with a folder for each class, "
    'with train and test tables or with IDX files. A folder of sites needs partition="site"'
)
_EXAMPLE = "digits"


class _ContentError(SettingError):
    """The data were found but cannot be used, so an example of another dataset would mislead."""

    def __str__(self) -> str:
        key, name, problem, _ = self.args
        return f"{problem}." if plain(name) in problem else f'{key}="{name}": {problem}.'


def names_function(name: str, data_dir: str = "") -> bool:
    """A file of that very name goes first."""
    is_reference = re.fullmatch(r"(?!hf:)[^\W\d][\w.]*:[^\W\d]\w*", name)
    return bool(is_reference) and not any(map(os.path.exists, (name, str(_root(data_dir) / name))))


def locate_dataset(name: str, data_dir: str = "") -> Path | None:
    """The absolute path that `name` stands for; None for a name, or for a function."""
    if builtin.canonical_name(name) or name.startswith(hub.PREFIX):
        return None
    if names_function(name, data_dir):
        return None
    names = ", ".join(builtin.NAMES)
    if not name.strip():
        raise SettingError("dataset", name, f"must be a path or one of {names}", _EXAMPLE)
    path = locations.expanded(name)
    places = list(dict.fromkeys([path.absolute(), _root(data_dir) / path]))
    for place in places:
        if os.path.exists(place):  # noqa: PTH110 - Path.exists raises on unreadable folders
            return place.resolve() if place.name == ".." else place
    problem = f"is not one of {names}, and there is no {' or '.join(map(str, places))}"
    raise SettingError("dataset", name, problem, _EXAMPLE)


def load_dataset(
    name: str,
    data_dir: str = "",
    *,
    label_column: str = "label",
    site_column: str = "",
    site_folders: bool = False,
    allow_one_class: bool = False,
    options: ReadOptions = CLASSIFYING,
    memo: "Memo | None" = None,
) -> Dataset:
    """Load a built-in name or a path; after the first time it is mapped from the cache.

    Samples get a site from a table's `site_column`, or with `site_folders` from the entry of the
    folder that they lie in, from an .npz file's client arrays, or from a function's dict. Such a
    function gets `data_dir` as its `path`. Whatever was left out or resized is logged as a warning.
    """
    try:
        columns = Columns(label_column, site_column, options)
        if names_function(name, data_dir):
            # Imported only here, as it needs torch.
            from fedmoo_app.data.readers import own

            content = own.read(own.called(name, data_dir), columns, site_folders, memo)
            dataset = assemble(name, content, options)
        else:
            source = _with_tokenizer(find_source(name, data_dir, columns, site_folders), options)
            dataset = load_cached(source, (label_column, site_column, site_folders), options)
        if options.table.image_column and dataset.columns:
            raise FedmooError(
                "image-column is set, but its tables name no images within the folder"
            )
        whose = "the test clients of " * options.reads_test_clients
        for note in dataset.notes:
            tell_once(f"Note on {whose}{dataset.name}: {note}.")
        if dataset.class_names and not allow_one_class:
            check_two_classes(dataset.y_train, dataset.class_names)
        if (site_column or site_folders) and not dataset.site_names:
            raise FedmooError("has no columns or site folders, so its samples have no site")
    except SettingError:
        raise
    except (FedmooError, OSError, MemoryError) as error:
        problem = str(error)
        if is_out_of_memory(error):
            problem = f"does not fit in this machine's memory ({problem or 'none is left'})"
        raise _ContentError("dataset", name, plain(problem), _EXAMPLE) from error
    return dataset


def find_source(name: str, data_dir: str, columns: Columns, site_folders: bool = False) -> Source:
    if known := builtin.canonical_name(name):
        return builtin.source(known, _root(data_dir).resolve())
    path = locate_dataset(name, data_dir)
    if path is None:
        return hub.source(name, columns)
    if site_folders:
        return npz.find(path, True, columns.options) or site_folder.find(
            path, lambda entry: _source_at(entry, columns), columns
        )
    return _source_at(path, columns)


def _with_tokenizer(source: Source, options: ReadOptions) -> Source:
    """So that the cache notices when a model's folder, or its revision on the hub, changes."""
    name = ModelName.parse(options.pretrained)
    if not (name and name.library == "hf"):
        return source
    with name.loading():
        files = visible(name.folder) if name.folder else [name.cached_file(asks_hub=True)]
    return replace(source, files=[*source.files, *filter(None, files)])


def _source_at(path: Path, columns: Columns) -> Source:
    if source := npz.find(path, False, columns.options) or idx.find(path):
        return source
    source = table_files.find(path, columns)
    # Beside a train folder with a folder for each class, a train.csv is not the data.
    prefers_folders = source is None or any(
        sub.is_dir() and split_of(sub.name) for sub in visible(path)
    )
    files: list[Path] = []
    if path.is_dir():
        # Tables of splits need no access to the folders beside them.
        with suppress(*() if prefers_folders else (OSError,)):
            files = list(image_folder.files_under(path.resolve()))
    if listed := image_tables.find(path, files, columns):
        return listed
    if prefers_folders:
        source = image_folder.find(path, files) or source or table_files.find_lone(path, columns)
    if source:
        return source
    if any(map(image_folder.is_image, visible(path))):
        raise FedmooError(
            f"{path} holds images, but needs a folder of them for each class, or a table "
            "with their file names and labels"
        )
    if image_folder.is_image(path):
        raise FedmooError(f"{path} is one image; give a folder with a folder for each class")
    if path.suffix.lower() == ".numbers":
        raise FedmooError(f"{path} is a Numbers document; export it as CSV or for Excel")
    if path.suffix.lower() in (*COMPRESSED, ".tar", ".tgz"):
        raise FedmooError(f"{path} is an archive; unpack it first")
    if path.is_file() and table_files.has_labels(path, columns):
        return table_files.source(path, columns)
    raise FedmooError(f"{path} is not {_FORMATS}")


def _root(data_dir: str) -> Path:
    return locations.expanded(data_dir).absolute() if data_dir else locations.home() / "data"
