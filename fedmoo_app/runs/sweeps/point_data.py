"""Which data a design point is of: the content of its dataset, and of the other files it reads."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.locations import expanded
from fedmoo_app.data.clients.costs import names_file
from fedmoo_app.data.clients.federation import DataSettings, load_simulated
from fedmoo_app.data.clients.partitions import site_rule
from fedmoo_app.data.loading import find_source, locate_dataset, names_function
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.runs.data_settings import data_settings
from fedmoo_app.runs.saved.model_file import model_file
from fedmoo_app.settings import Settings


class Version(NamedTuple):
    """`digest` is empty for a dataset that goes by its name alone, such as a built-in one."""

    digest: str = ""
    # When a file was last written, in seconds since the epoch.
    modified: float = 0.0


class DataVersions:
    """Looks at each dataset once, so it serves one moment."""

    def __init__(self) -> None:
        self._known: dict[object, Version] = {}

    def of(self, settings: Settings) -> Version | None:
        """None where the data cannot be read here, as when only a cluster's workers have them."""
        try:
            parts = [each for each in self._parts(settings) if each.digest]
        except (FedmooError, OSError):
            return None
        if not parts:
            return Version()
        return Version(_joined(each.digest for each in parts), max(p.modified for p in parts))

    def _parts(self, settings: Settings) -> Iterator[Version]:
        name, folder = settings.dataset, settings.data_dir
        sites = site_rule(settings.partition)
        if names_function(name, folder):
            # Nothing tells which files it reads, so its fingerprint stands for them.
            data = data_settings(settings)
            key = name, folder, sites, data.label_column, data.options
            yield self._once(key, lambda: Version(load_simulated(data).fingerprint))
        elif path := locate_dataset(name, folder):
            data, by_folder = data_settings(settings), bool(sites and not sites.column)
            columns = Columns(settings.label_column, sites.column if sites else "", data.options)
            yield self._of_dataset(name, folder, columns, by_folder)
            if path.suffix != ".npz":
                yield self._once((path, columns, by_folder, "images"), lambda: _of_images(data))
        if settings.schema_from and locate_dataset(settings.schema_from):
            columns = Columns(settings.label_column, "", data_settings(settings).options)
            yield self._of_dataset(settings.schema_from, "", columns, False)
        files = [expanded(settings.client_costs)] if names_file(settings.client_costs) else []
        files += [model_file(settings.init_from)] if settings.init_from else []
        files += [expanded(settings.surrogate)] if settings.surrogate else []
        yield from (_of_files([file], file) for file in files)

    def _of_dataset(self, name: str, folder: str, columns: Columns, by_folder: bool) -> Version:
        def version() -> Version:
            source = find_source(name, folder, columns, by_folder)
            return _of_files([file for file in source.files if file.is_file()], source.location)

        return self._once((name, folder, columns, by_folder), version)

    def _once(self, key: object, version: Callable[[], Version]) -> Version:
        if key not in self._known:
            self._known[key] = version()
        return self._known[key]


def _of_images(data: DataSettings) -> Version:
    """A table may name images that lie elsewhere, which only reading it finds."""
    # Data that cannot be loaded still have the digest of their files, and so count as changed.
    with contextlib.suppress(FedmooError):
        if (dataset := load_simulated(data)).schema.input_kind == "image":
            return Version(dataset.fingerprint)
    return Version()


def _of_files(files: Iterable[Path], root: Path) -> Version:
    """Their names within `root` count, as they name classes and sites. Where it lies does not."""
    statuses = {file: file.stat() for file in files}
    stamps = tuple((f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in statuses.items())
    return Version(_digest(stamps, root), max((s.st_mtime for s in statuses.values()), default=0))


@functools.lru_cache(maxsize=16)
def _digest(stamps: tuple[tuple[Path, int, int, int], ...], root: Path) -> str:
    """Cached, as a worker trains many points on the same files."""
    entries = []
    for path, *_ in stamps:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        entries.append(f"{Path(os.path.relpath(path, root)).as_posix()!a} {content}")
    return _joined(sorted(entries))


def _joined(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
