"""A folder of images for each class, with or without train, val and test folders above them."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content, Picture, Piece
from fedmoo_app.data.labels import numbered_if_possible
from fedmoo_app.data.readers import Source, is_visible, split_among_words, split_of, visible

_ENDINGS = "avif bmp gif jfif jpeg jpg pbm pgm png ppm tif tiff webp"
ENDINGS = frozenset(f".{ending}" for ending in _ENDINGS.split())


def is_image(path: Path) -> bool:
    return path.suffix.lower() in ENDINGS


def find(path: Path, files: list[Path]) -> Source | None:
    root = path.resolve()
    if not any(is_image(file) and file.parent != root for file in files):
        return None
    return Source(path.name, root, files, lambda: _read(root, files))


def files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In order of name, through links, but never round a loop of them."""
    real = folder.resolve()
    if real in ancestors:
        return
    with os.scandir(folder) as scan:
        entries = sorted((each for each in scan if is_visible(each.name)), key=lambda e: e.name)
    for entry in entries:
        if entry.is_dir():
            yield from files_under(folder / entry.name, ancestors | {real})
        else:
            yield folder / entry.name


def _read(root: Path, files: list[Path]) -> Content:
    images = [file for file in files if is_image(file)]
    depth = len(root.parts)
    # Unpacking an archive often leaves the data one folder further down.
    while len({file.parts[depth] for file in images}) == 1 and all(
        len(file.parts) > depth + 2 for file in images
    ):
        depth += 1
    root = Path(*images[0].parts[:depth])
    notes = []
    strays = [file for file in files if not is_image(file) and len(file.parts) > depth + 1]
    if strays:
        endings = listed(list(Counter(file.suffix or file.name for file in strays)))
        notes.append(f"{len(strays):,} files that are not images were left out ({endings})")
    splits = enumerate(_splits(root, images, notes))
    return Content([_piece(*split, number > 0, notes) for number, split in splits], notes=notes)


def _splits(root: Path, images: list[Path], notes: list[str]) -> list[tuple[Path, list[Path]]]:
    """The training folder with its images, then the test folder if there is one."""
    depth = len(root.parts)
    folders: dict[str, list[Path]] = {}
    for file in images:
        if len(file.parts) > depth + 1:
            folders.setdefault(file.parts[depth], []).append(file)
    inner = {name: _unwrapped(root / name, members) for name, members in folders.items()}
    deepest = {name: max(len(file.parts) for file in folders[name]) for name in folders}
    labelled = [name for name in folders if deepest[name] > len(inner[name].parts) + 1]
    named = {split_of(name): name for name in folders if split_of(name)}
    if "train" not in named:
        # "freight_train" may be a class, so a longer name counts only beside another split's.
        named = {split_among_words(name): name for name in labelled}
        if "train" not in named or not set(map(split_among_words, folders)) & {"test", "val"}:
            return [(root, images)]
    if named["train"] not in labelled:
        if set(named) == {"train"}:  # the vehicle
            return [(root, images)]
        raise FedmooError(f"{inner[named['train']]} needs a folder of images for each class")
    tests = [named[split] for split in ("test", "val") if named.get(split) in labelled]
    used = [named["train"], *tests[:1]]
    if unused := [name for name in folders if name not in used]:
        testing = f"{used[1]} is the test split" if used[1:] else "no labelled test split is there"
        notes.append(f"folders left out: {listed(unused)}; {testing}")
    return [(inner[name], folders[name]) for name in used]


def _unwrapped(folder: Path, images: list[Path]) -> Path:
    """An archive of one split often unpacks as train/train."""
    depth = len(folder.parts)
    is_wrapper = all(file.parts[depth] == folder.name for file in images)
    return folder / folder.name if is_wrapper else folder


def _piece(folder: Path, images: list[Path], is_test: bool, notes: list[str]) -> Piece:
    depth = len(folder.parts)
    if loose := [file for file in images if len(file.parts) == depth + 1]:
        notes.append(f"{len(loose):,} images outside the class folders of {folder} were left out")
        images = [file for file in images if len(file.parts) > depth + 1]
    _check_classes_are_not_sites(folder, images)
    classes = [file.parts[depth] for file in images]
    filled = set(classes)
    if empty := [sub.name for sub in visible(folder) if sub.is_dir() and sub.name not in filled]:
        notes.append(f"folders without images in {folder} are not classes: {listed(empty)}")
    # macOS stores accents as separate characters.
    labels = np.array([unicodedata.normalize("NFC", name) for name in classes])
    pictures = [Picture(str(file), file) for file in images]
    return Piece(pictures, numbered_if_possible(labels), is_test)


def _check_classes_are_not_sites(folder: Path, images: list[Path]) -> None:
    depth = len(folder.parts)
    nested = [file.parts for file in images if len(file.parts) > depth + 2]
    if 2 * len(nested) <= len(images):
        return
    for level in (depth + 1, -2):
        inner = Counter(name for _, name in {(parts[depth], parts[level]) for parts in nested})
        if len(inner) > 1 and max(inner.values()) > 1:
            raise FedmooError(
                f"the folders in {folder} share the subfolders {listed(sorted(inner))}, so it is "
                'unclear which are the classes. Set partition="site" if the outer ones are sites, '
                "or name them train and test if they are splits; else move the images up into "
                "their class folders"
            )
