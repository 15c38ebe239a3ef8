"""Hugging Face datasets, named `hf:NAME` or `hf:NAME:CONFIG`."""

from pathlib import Path

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content, Table
from fedmoo_app.data.extras import import_extra
from fedmoo_app.data.readers import Source, split_of
from fedmoo_app.data.readers.image_folder import files_under
from fedmoo_app.data.readers.parquet import ArrowTable
from fedmoo_app.data.readers.table_files import content_of
from fedmoo_app.data.readers.tables import Columns

PREFIX = "hf:"


def source(reference: str, columns: Columns) -> Source:
    name = reference.removeprefix(PREFIX)
    name, _, config = (name, "", "") if Path(name).is_dir() else name.partition(":")
    if not name.strip():
        raise FedmooError("needs a dataset's name, as in hf:ylecun/mnist")
    folder = Path(name).resolve()
    location, files = (folder, list(files_under(folder))) if folder.is_dir() else (Path(), [])
    return Source(reference, location, files, lambda: _read(name, config, columns))


def _read(name: str, config: str, columns: Columns) -> Content:
    datasets = import_extra("hub", "datasets")
    try:
        # The library's own cache of a folder goes by modification times alone.
        mode = "force_redownload" if Path(name).is_dir() else None
        splits = datasets.load_dataset(name, config or None, download_mode=mode)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise FedmooError(f"Hugging Face could not load it ({cause})") from error
    named = {split_of(str(split)): split for split in splits}
    if "train" not in named:
        raise FedmooError(f"it has no train split, only {listed(list(map(str, splits)))}")

    def tables(split: str) -> list[Table]:
        if split not in named:
            return []
        arrow = splits[named[split]].with_format("arrow")[:]
        # Image folders and archives are unpacked into the library's cache, and named by path.
        return [ArrowTable(f"the {split} split", arrow, trust_paths=True)]

    return content_of(tables("train"), tables("test"), columns)
