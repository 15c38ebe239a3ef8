"""One module a format. Each describes what it found as a Source, without decoding it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.content import Content

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir")
_SPLITS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


@dataclass(frozen=True)
class Source:
    """`fetch` downloads absent `files`, and `read` decodes them; it may consult `more_files`."""

    name: str
    location: Path
    files: Sequence[Path]
    read: Callable[[], Content]
    fetch: Callable[[], None] = lambda: None
    more_files: Callable[[], Sequence[Path]] = tuple


def is_visible(name: str) -> bool:
    """False for what operating systems and editors leave in folders."""
    return not name.startswith((".", "~$")) and name.lower() not in _CLUTTER


def visible(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for entry in entries if is_visible(entry.name)]


def split_of(name: str) -> str:
    """Gives "train", "val" or "test" for names such as "Training" and "test_set"; else ""."""
    word = re.sub(r"[\s_-]*(set|data|images)$", "", name.lower())
    return next((split for split, words in _SPLITS.items() if word in words), "")


def split_among_words(name: str) -> str:
    """`split_of` for names such as "seg_train" and "test_scores_train": the last word counts."""
    words = re.split("[^a-z]+", name.lower())
    return next(filter(None, map(split_of, reversed(words))), "")


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Decoders raise a dozen unrelated exception types on damaged input; report them as one."""
    try:
        yield
    except FedmooError:
        raise
    except (PermissionError, FileNotFoundError, IsADirectoryError, MemoryError) as error:
        raise FedmooError(f"{what} cannot be read ({str(error) or 'out of memory'})") from error
    except Exception as error:
        raise FedmooError(f"{what} is damaged or cut short ({error})") from error
