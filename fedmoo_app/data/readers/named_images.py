"""Image files that a table's column names. Only files within one folder can be reached."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Picture, Table
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers import is_visible, split_among_words
from fedmoo_app.data.readers.cells import is_gap, normalise_name
from fedmoo_app.data.readers.image_folder import ENDINGS, is_image
from fedmoo_app.data.readers.tables import Columns

_PROBED_ROWS, _PROBED_CELLS = 100, 100_000
# A lone table may lie in a home folder, which is too large to search.
_SEARCHED_LEVELS = 4
_USUAL_COLUMN = re.compile(r"(image|img|file|photo|picture)s?([_.]?(name|path|file|id))?|path")
_USUAL_FOLDERS = {"images", "image", "imgs", "img"}


class ImageFiles:
    """Those below `root`. With `takes_ids`, a cell may lack the ending of its file's name."""

    def __init__(self, root: Path, takes_ids: bool, files: Sequence[Path] | None = None) -> None:
        self._root, self._takes_ids, self._files = root, takes_ids, files
        self._folders: list[Path] = []
        self._used: list[Path] = []
        self._column = ""

    @classmethod
    def beside(cls, table: Path, options: ReadOptions) -> "ImageFiles":
        """Around a lone table, an id may equal a file's name by chance, so ids need a key."""
        is_asked = bool(options.table.image_column) or options.input_kind == "image"
        return cls(table.parent.resolve(), is_asked and options.takes_image_ids)

    def consulted(self) -> list[Path]:
        """The images that were taken, or else the folders in which they may yet appear."""
        return self._used or self._folders

    def of_samples(self, table: Table, columns: Columns, notes: list[str]) -> list[Picture] | None:
        """The images of a labelled table's rows, unless the other columns are the inputs."""
        options, given = columns.options, columns.options.table.image_column
        if given and options.text_column:
            raise FedmooError("a sample is an image or a text; set image-column or text-column")
        is_open = options.input_kind == "auto" and not (
            options.text_column or options.conventions.plain_layout
        )
        if not (given or is_open or options.input_kind == "image"):
            return None
        others = columns.non_features(table)
        if not (column := self._column_in(table, given, others)):
            return None
        pictures = self._pictures(table, column)
        name, count = Counter(picture.place for picture in pictures).most_common(1)[0]
        if count > 1 and not options.subject_column:
            raise FedmooError(
                f"{count} rows of {table.path} name {name}, which could then be both trained and "
                f'tested on. Keep one row for each image, or set subject-column="{column}"'
            )
        if unused := [name for name in table.header if name != column and name not in others]:
            notes.append(
                f'beside the images of column "{column}", these columns are left out: '
                f'{listed(unused)}; to learn from them instead, list "{column}" in drop-columns'
            )
        return pictures

    def of_new_rows(self, table: Table, given: str) -> list[Picture] | None:
        """For a model of images. The column that was found first holds for later parts."""
        self._column = self._column_in(table, self._column or given)
        return self._pictures(table, self._column) if self._column else None

    def columns_in(self, table: Table, excluded: frozenset[str] = frozenset()) -> list[str]:
        """Those whose first cells are images' names; failing that, names without the ending."""
        count = min(_PROBED_ROWS, _PROBED_CELLS // len(table.header) + 3)
        first, place = table.only(np.arange(len(table)) < count), _place_of(table)
        columns = {}
        for name in (name for name in table.header if name not in excluded):
            with suppress(FedmooError):  # a column of embedded images or lists
                columns[name] = [cell for cell in first.column(name).tolist() if not is_gap(cell)]

        def are_names(cells: list[str]) -> bool:
            have_endings = 2 * sum(map(_has_ending, cells)) > len(cells)
            return have_endings and any(self._matches(cell, *place) for cell in cells)

        def are_ids(cells: list[str]) -> bool:
            # An age or a class may well equal a file's number, but such values repeat.
            named = sum(bool(self._matches(cell, *place)) for cell in set(cells))
            return named > 0.8 * len(cells)

        found = [name for name, cells in columns.items() if are_names(cells)]
        return found or [name for name in columns if self._takes_ids and are_ids(columns[name])]

    def _column_in(self, table: Table, given: str, excluded: frozenset[str] = frozenset()) -> str:
        """The `given` one, or else the one that names images, if any."""
        if name := normalise_name(given):
            if name not in table.header:
                raise FedmooError(
                    f'{table.path} has no image-column "{given}"; it has {listed(table.header)}'
                )
            if name in excluded:
                raise FedmooError(f'the image-column "{given}" is also a label or in drop-columns')
            return name
        found = self.columns_in(table, excluded)
        found = list(filter(_USUAL_COLUMN.fullmatch, found)) or found
        if len(found) > 1:
            raise FedmooError(
                f"the columns {listed(found)} of {table.path} all name images; choose one, as in "
                f'image-column="{found[0]}"'
            )
        return found[0] if found else ""

    def _pictures(self, table: Table, column: str) -> list[Picture]:
        cells = table.column(column).tolist()
        place = _place_of(table)
        found = [self._matches(cell, *place) for cell in cells]
        if bad := [row for row, files in enumerate(found) if len(files) != 1]:
            cell, files = cells[bad[0]], found[bad[0]]
            problem = f"names no image within {self._root}. Give a folder that holds both the "
            problem += "table and its images, or remove the row"
            if files:
                paths = " or ".join(str(file.relative_to(self._root)) for file in files[:3])
                problem = f"may mean {paths}; write its whole path"
            others = f" ({len(bad):,} rows have this problem)" if len(bad) > 1 else ""
            raise FedmooError(
                f'"{cell[:80]}" in column "{column}", {table.place(bad[0])}, {problem}{others}'
            )
        self._used += [file for (file,) in found]
        return [Picture(str(file), file) for (file,) in found]

    def _matches(self, cell: str, folder: Path, split: str) -> list[Path]:
        """The files that a cell can mean, in a table of that `folder` and `split`."""
        parts = _parts(cell)
        if not parts or not (self._takes_ids or _has_ending(cell)):
            return []
        exact = Path(os.path.normpath(folder / cell.replace("\\", "/")))
        if is_image(exact) and os.path.isfile(exact):  # noqa: PTH113 - Path's raises on long names
            is_within = exact.is_relative_to(self._root) or exact.resolve().is_relative_to(
                self._root
            )
            return [exact] if is_within else []
        # A path of another machine ends in the file's whole path here.
        tails = (parts, *(("", *parts[start:]) for start in range(1, len(parts))))
        files = next(filter(None, map(self._by_ending.get, tails)), [])
        if len(files) < 2:
            return files
        for is_preferred in (
            lambda file: file.is_relative_to(folder),
            lambda file: split and split in map(split_among_words, self._within(file)[:-1]),
            lambda file: _USUAL_FOLDERS.intersection(self._within(file)),
        ):
            files = list(filter(is_preferred, files)) or files
        return files

    @cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[Path]]:
        """By every tail of a path, with and without its ending. A whole path starts with ""."""
        index: dict[tuple[str, ...], list[Path]] = {}
        for file in filter(is_image, self._searched() if self._files is None else self._files):
            *folders, name = "", *self._within(file)
            for spelling in (name, name.rpartition(".")[0]):
                for start in range(len(folders) + 1):
                    index.setdefault((*folders[start:], spelling), []).append(file)
        return index

    def _within(self, file: Path) -> tuple[str, ...]:
        return _parts(str(file).removeprefix(str(self._root)))

    def _searched(self) -> Iterator[Path]:
        for name, folders, files in os.walk(self._root, followlinks=True):
            self._folders.append(folder := Path(name))
            is_deepest = len(folder.parts) - len(self._root.parts) >= _SEARCHED_LEVELS
            folders[:] = [] if is_deepest else sorted(filter(is_visible, folders))
            yield from (folder / file for file in sorted(filter(is_visible, files)))


def _place_of(table: Table) -> tuple[Path, str]:
    path = Path(table.path)
    folder = path.parent.resolve()
    return folder, split_among_words(path.stem) or split_among_words(folder.name)


def _has_ending(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in ENDINGS


def _parts(path: str) -> tuple[str, ...]:
    """Tables that were written on Windows or macOS are careless of case, slashes and accents."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", path).casefold())
    return tuple(part for part in parts if part not in ("", ".", ".."))
