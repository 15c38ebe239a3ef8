"""The datasets that have a name: scikit-learn's digits and five from torchvision."""

import re
import socket
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data.content import Content
from fedmoo_app.data.readers import Source, idx, reading

_STALLED_DOWNLOAD_SECONDS = 60
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# The two datasets share file names and shapes, so only their content tells them apart.
_FIRST_LABELS = {
    "mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4],
    "fashion-mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5],
}


class _Layout(NamedTuple):
    """Where a torchvision class keeps its files, under its root."""

    class_name: str
    folder: str
    files: tuple[str, ...]


_LAYOUTS = {
    "mnist": _Layout("MNIST", "MNIST/raw", idx.FILE_NAMES),
    "fashion-mnist": _Layout("FashionMNIST", "FashionMNIST/raw", idx.FILE_NAMES),
    "cifar10": _Layout(
        "CIFAR10",
        "cifar-10-batches-py",
        (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"),
    ),
    "svhn": _Layout("SVHN", "", ("train_32x32.mat", "test_32x32.mat")),
    "stl10": _Layout(
        "STL10",
        "stl10_binary",
        ("train_X.bin", "train_y.bin", "test_X.bin", "test_y.bin", "unlabeled_X.bin"),
    ),
}
NAMES = ("digits", *_LAYOUTS)


def canonical_name(name: str) -> str | None:
    """The built-in that `name` spells, whatever its case, hyphens and underscores."""
    letters = re.sub(r"[-_\s]", "", name).lower()
    return next((known for known in NAMES if known.replace("-", "") == letters), None)


def source(name: str, root: Path) -> Source:
    """The files of a canonical name under `root`, whether or not they are there yet."""
    if name == "digits":
        # The package's own file stands for the data, so a cached load skips the slow import.
        spec = find_spec("sklearn")
        package = Path(spec.origin if spec and spec.origin else "sklearn")
        return Source(name, package, [package], _read_digits)
    layout = _LAYOUTS[name]
    folder, fetch = root / layout.folder, partial(_fetch, name, root)
    if layout.files != idx.FILE_NAMES:
        files = [folder / file for file in layout.files]
        return Source(name, root, files, partial(_read_torchvision, name, root), fetch)
    folder = _idx_folder(name, root) or folder
    files = [folder / file for file in idx.SPELLINGS]
    return Source(name, folder, files, partial(_read_idx, name, folder, root), fetch)


def _read_digits() -> Content:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Content.of_arrays(digits.images.astype(np.uint8), digits.target)


def _idx_folder(name: str, root: Path) -> Path | None:
    folders = (root / _LAYOUTS[name].folder, root / name, root)
    return next(
        (each for each in folders if tuple(idx.files_in(each)) == _LAYOUTS[name].files), None
    )


def _read_idx(name: str, folder: Path, root: Path) -> Content:
    content = idx.read(folder, _FASHION_CLASSES if name == "fashion-mnist" else None)
    for other, labels in _FIRST_LABELS.items():
        if other != name and content.pieces[0].labels[: len(labels)].tolist() == labels:
            raise FedmooError(
                f"the IDX files in {folder} hold {other}; "
                f"put those of {name} into {root / name}, or change data-dir"
            )
    return content


def _torchvision_splits(name: str, root: Path, download: bool) -> list[Any]:
    from torchvision import datasets

    load = partial(getattr(datasets, _LAYOUTS[name].class_name), str(root), download=download)
    if name in ("svhn", "stl10"):
        return [load(split="train"), load(split="test")]
    return [load(train=True), load(train=False)]


def _fetch(name: str, root: Path) -> None:
    _, folder, files = _LAYOUTS[name]
    if _idx_folder(name, root) or all((root / folder / file).is_file() for file in files):
        return
    # Torchvision sets no timeout, so a firewall that drops packets would hang the run.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(timeout or _STALLED_DOWNLOAD_SECONDS)
    try:
        _torchvision_splits(name, root, download=True)
    except Exception as error:
        raise FedmooError(
            f"the download failed ({' '.join(str(error).split())}). Put {', '.join(files)} into "
            f"{root / folder}, or set data-dir to a folder that has the dataset"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)


def _read_torchvision(name: str, root: Path) -> Content:
    layout = _LAYOUTS[name]
    files = f"{', '.join(layout.files)} in {root / layout.folder}"
    with reading(f"one of {files}"):
        try:
            train, test = _torchvision_splits(name, root, download=False)
        except RuntimeError as error:
            if "corrupted" not in str(error):
                raise
            raise FedmooError(
                f"{files} do not all match their checksums; delete them to download them again"
            ) from error
    y_train, y_test = (s.targets if name == "cifar10" else s.labels for s in (train, test))
    class_names = getattr(train, "classes", None)
    return Content.of_arrays(train.data, y_train, test.data, y_test, class_names)
