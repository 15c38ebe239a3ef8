"""Notices that a site's data change during a run. What it notes of them never leaves the site."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedmoo_app.base import locations
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.data.clients.federation import DataSettings
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.loading import locate_dataset, names_function
from fedmoo_app.data.readers import visible
from fedmoo_app.records.site_config import SiteConfig

CHANGED = "have changed since the run began; restore them, or start a new run"


class DataWatch:
    """`notes` are what it has noted in this run. It adds to them, and the caller keeps them.

    Under privacy it compares the files' bytes. A digest of the samples would depend on the run's
    keys, by which a server could ask about single rows. A private site's card says too little to
    show a change, so its digest also goes to disk under the name of the `run`.
    """

    def __init__(
        self, config: SiteConfig, settings: DataSettings, run: str, notes: dict[str, str]
    ) -> None:
        self.notes, self._config = notes, config
        self._is_private = is_private = bool(settings.privacy)
        self._by_function = names_function(settings.dataset)
        key = hashlib.sha256(ascii((config.name, run)).encode()).hexdigest()[:24]
        self._file = locations.home() / "data-digests" / key if is_private and run else None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around the loading, since the files may change just then."""
        has_begun = bool(self.notes)
        self.check_files()
        try:
            yield
        except SettingError as error:
            # The same keys have read these data before.
            if has_begun and not self._is_private and error.args[0] == "data-path":
                raise self._error() from None
            raise
        self.check_files()

    def check_samples(self, dataset: Dataset) -> None:
        if dataset.is_lazy:
            # A function's samples may be random.
            self._compare("count", str(len(dataset.y_train) + len(dataset.y_test)))
        elif not self._is_private:
            groups = dataset.group_train.tobytes() + dataset.group_test.tobytes()
            self._compare("samples", _digest([dataset.fingerprint, dataset.feature_names, groups]))

    def check_files(self) -> None:
        if not (self._is_private or self._by_function):
            return
        try:
            files = dict(self._files())
            stamps = _digest(_stamp(name, path) for name, path in files.items())
            if stamps != self.notes.get("stamps"):
                self._compare("files", _digest(_content(*each) for each in files.items()))
                self.notes["stamps"] = stamps
        except (OSError, SettingError):
            if "files" in self.notes:
                raise self._error() from None
            # Loading says what is wrong.
            return
        if self._file:
            self._compare_with_disk(self._file)

    def _compare_with_disk(self, file: Path) -> None:
        try:
            self._compare("files", file.read_text("ascii", "replace"))
        except OSError:
            # Without a disk, only a restart hides a change.
            with contextlib.suppress(FedmooError):
                write_atomically(file, self.notes["files"].encode())

    def _compare(self, what: str, digest: str) -> None:
        if self.notes.setdefault(what, digest) != digest:
            raise self._error()

    def _error(self) -> FedmooError:
        return FedmooError(f"the data of site {self._config.name!r} {CHANGED}")

    def _files(self) -> Iterator[tuple[str, Path]]:
        """By their names within `data-path`, which may itself move."""
        name = self._config.data_path
        if names_function(name) or not (root := locate_dataset(name)):
            return
        if self._by_function and root.is_dir():
            # The function may download into it, or keep a cache there.
            return
        waiting, seen = [root], set[Path]()
        while waiting:
            if not (path := waiting.pop()).is_dir():
                yield str(path.relative_to(root)), path
            elif (target := path.resolve()) not in seen:
                seen.add(target)
                waiting += filter(Path.exists, visible(path))


def _stamp(name: str, path: Path) -> tuple[object, ...]:
    status = path.stat()
    return name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _content(name: str, path: Path) -> tuple[str, str]:
    with path.open("rb") as file:
        return name, hashlib.file_digest(file, "sha256").hexdigest()


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
    return digest.hexdigest()
