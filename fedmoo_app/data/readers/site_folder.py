"""A folder with one dataset for each site, as a folder or a file of any supported format."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.base.files import bare_name
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content
from fedmoo_app.data.label_map import with_label_map
from fedmoo_app.data.labels import label_names, numbered_if_possible
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers import Source, split_of, visible
from fedmoo_app.data.readers.table_files import has_labels, is_table, tables_in
from fedmoo_app.data.readers.tables import Columns
from fedmoo_app.data.targets import check_same_order


def site_entries(path: Path, columns: Columns) -> tuple[dict[str, Path], list[str]]:
    """Each site's folder or file, and the files that might have been a site's but are not."""
    entries = [e for e in visible(path) if e.is_dir() or is_table(e) or e.suffix.lower() == ".npz"]
    taken = set(map(_name, entries))
    doubtful = [file for file in tables_in(path, columns, True) if _name(file) not in taken]
    fitting = [file for file in doubtful if has_labels(file, columns)]
    # A faulty file among others of its kind is a site's, and must be named as such.
    endings = {file.suffix for file in fitting or ([] if entries else doubtful)}
    endings -= {".txt", ".json"} if entries or fitting or len(endings) > 1 else set()
    entries = sorted({*entries, *fitting, *(file for file in doubtful if file.suffix in endings)})
    names = list(map(_name, entries))
    if not entries or any(split_of(name) == "train" for name in names):
        raise FedmooError(
            f'partition="site" needs a folder with a folder or file for each site, which {path} '
            'is not. For a table with a column of sites, set partition="site:COLUMN"'
        )
    limits.check_clients(path, len(names))
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise FedmooError(f'{path} has {count} entries for the site "{name}"')
    others = sorted(file.name for file in set(doubtful) - set(entries))
    return dict(zip(names, entries, strict=True)), others


def find(path: Path, source_of: Callable[[Path], Source], columns: Columns) -> Source:
    entries, others = site_entries(path, columns)
    sources = {}
    for site, entry in entries.items():
        with _named(site):
            if entry.is_dir() and not visible(entry):
                raise FedmooError(f"{entry} is empty")
            sources[site] = source_of(entry)
    files = [file for source in sources.values() for file in source.files]
    # Sources name their links' targets, which stay the same when two links swap.
    files += [path.resolve() / name for name in (*(e.name for e in entries.values()), *others)]
    notes = [f"files left out, as no label column was found in them: {listed(others)}"]
    notes *= bool(others)
    whole = Source(path.name, path.resolve(), files, lambda: _read(sources, columns.options, notes))
    return replace(whole, more_files=lambda: [f for s in sources.values() for f in s.more_files()])


def _name(entry: Path) -> str:
    return entry.name if entry.is_dir() else bare_name(entry)


@contextmanager
def _named(site: str) -> Iterator[None]:
    try:
        yield
    except SettingError:
        raise
    except FedmooError as error:
        raise FedmooError(f'site "{site}": {error}') from error


def _read(sources: dict[str, Source], options: ReadOptions, notes: list[str]) -> Content:
    pieces, notes, contents = [], list(notes), []
    non_features: frozenset[str] = frozenset()
    has_classes = options.target_kind == "class"
    for site, source in sources.items():
        with _named(site):
            contents.append(content := with_label_map(source.read(), options))
            targets = [piece.labels for piece in content.pieces]
            if has_classes:
                # Sites may number their classes differently, so only the names can be compared.
                targets = list(map(numbered_if_possible, label_names(content)))
        check_same_order(contents[0].target_names, content.target_names, f"site {site}")
        notes += [f"site {site}: {note}" for note in content.notes]
        non_features |= content.non_features
        for piece, labels in zip(content.pieces, targets, strict=True):
            sites = np.full(len(labels), site)
            pieces.append(replace(piece, labels=labels, sites=sites, owner=site))
    whole = replace(contents[0], pieces=pieces, notes=notes, non_features=non_features)
    return replace(whole, class_names=None, is_mapped=True)
