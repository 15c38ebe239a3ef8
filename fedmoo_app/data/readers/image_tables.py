"""A folder of images whose labels are in a table, or in one table for each split."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.readers import Source, split_among_words, table_files
from fedmoo_app.data.readers.image_folder import is_image
from fedmoo_app.data.readers.named_images import ImageFiles
from fedmoo_app.data.readers.tables import Columns

_MOST_TABLES = 50
# Folders that merely hold images, or a share of them, and so are no classes.
_CONTAINER = re.compile(r"(.*[^a-z])?(images?|imgs?|data|part|batch|fold|shard)[^a-z]*")


def find(path: Path, files: Sequence[Path], columns: Columns) -> Source | None:
    """`files` are all that the folder holds. None if no table is meant to label the images."""
    root, options = path.resolve(), columns.options
    pictures = [file for file in files if is_image(file)]
    if not pictures or options.conventions.plain_layout:
        return None
    # Tools for annotation leave a .txt or .json file beside each image.
    tables = [f for f in files if f.suffix.lower() not in (".txt", ".json") and not is_image(f)]
    tables = [file for file in tables if table_files.is_table(file, loosely=True)]
    tables = sorted(tables, key=lambda file: len(file.parts))[:_MOST_TABLES]
    images = ImageFiles(root, True, pictures)
    has_classes = _has_class_folders(root, pictures)
    tables = [file for file in tables if _names_images(file, images, columns, has_classes)]
    if not tables:
        return None
    if has_classes and options.is_private:
        raise FedmooError(
            f"both {tables[0]} and the folders' names may be the labels. Under privacy, no key may "
            "decide which images train, so name the table itself, or move it out of the folder"
        )
    splits = table_files.by_split(tables, root)
    if "train" not in splits:
        rest = splits.pop("", [])
        labelled = [
            f for f in rest if not options.is_private and table_files.has_labels(f, columns)
        ]
        splits["train"] = labelled or rest or splits.pop(min(splits))
        if len(splits["train"]) > 1:
            names = listed([str(file.relative_to(root)) for file in splits["train"]])
            raise FedmooError(
                f"the tables {names} in {path} all name images. Name one of them, call two of "
                'them train and test, or set partition="site" if each is a site\'s'
            )
    is_asked = options.table.image_column or columns.site
    if has_classes and not (is_asked or _labels_most(splits, len(pictures), columns)):
        return None
    return Source(path.name, root, files, lambda: table_files.read(splits, columns, images))


def _names_images(file: Path, images: ImageFiles, columns: Columns, has_classes: bool) -> bool:
    try:
        table = next(table_files.read_parts(file, columns.sought))
    except FedmooError:
        # Without class folders, a table that cannot be read is what keeps the images from use.
        is_split = split_among_words(file.stem) and (columns.options.is_private or not has_classes)
        if not is_split and (has_classes or not table_files.is_table(file)):
            return False
        raise
    return bool(images.columns_in(table))


def _has_class_folders(root: Path, pictures: Sequence[Path]) -> bool:
    folders = {file.parent for file in pictures}
    names = {name.lower() for folder in folders for name in folder.relative_to(root).parts}
    return sum(not (_CONTAINER.fullmatch(name) or split_among_words(name)) for name in names) > 1


def _labels_most(splits: dict[str, list[Path]], images: int, columns: Columns) -> bool:
    """A list of a few images, such as a model's mistakes, does not overrule class folders."""
    files = [file for group in splits.values() for file in group]
    parts = (part for file in files for part in table_files.read_parts(file, columns.sought))
    return table_files.has_labels(splits["train"][0], columns) and 2 * sum(map(len, parts)) > images
