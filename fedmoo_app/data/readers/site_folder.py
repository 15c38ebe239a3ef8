"""A folder with one dataset for each site, as a folder or a file of any supported format."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.notes import case_clash
from fedmoo_app.data.content import Content
from fedmoo_app.data.labels import label_names, numbered_if_possible
from fedmoo_app.data.readers import Source, split_of, visible
from fedmoo_app.data.readers.table_files import is_table
from fedmoo_app.data.targets import check_same_order


def find(path: Path, source_of: Callable[[Path], Source], has_classes: bool) -> Source:
    entries = [e for e in visible(path) if e.is_dir() or is_table(e) or e.suffix.lower() == ".npz"]
    names = [entry.name if entry.is_dir() else entry.stem for entry in entries]
    if not entries or any(split_of(name) == "train" for name in names):
        raise FedmooError(
            f'partition="site" needs a folder with a folder or file for each site, which {path} '
            'is not. For a table with a column of sites, set partition="site:COLUMN"'
        )
    limits.check_clients(path, len(names))
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise FedmooError(f'{path} has {count} entries for the site "{name}"')
    sources = dict(zip(names, map(source_of, entries), strict=True))
    files = [file for source in sources.values() for file in source.files]
    # Sources name their links' targets, which stay the same when two links swap.
    files += [path.resolve() / entry.name for entry in entries]
    return Source(path.name, path.resolve(), files, lambda: _read(sources, has_classes))


def _read(sources: dict[str, Source], has_classes: bool) -> Content:
    pieces, notes = [], []
    non_features: frozenset[str] = frozenset()
    contents = {site: source.read() for site, source in sources.items()}
    first = next(iter(contents.values()))
    for site, content in contents.items():
        check_same_order(first.target_names, content.target_names, f"site {site}")
        notes += [f"site {site}: {note}" for note in content.notes]
        non_features |= content.non_features
        targets = [piece.labels for piece in content.pieces]
        if has_classes:
            # Sites may number their classes differently, so only the names can be compared.
            targets = list(map(numbered_if_possible, label_names(content)))
        for piece, labels in zip(content.pieces, targets, strict=True):
            sites = np.full(len(labels), site)
            pieces.append(replace(piece, labels=labels, sites=sites, owner=site))
    if has_classes:
        classes = {str(label) for piece in pieces for label in set(piece.labels.tolist())}
        notes += case_clash(sorted(classes), "among the sites' classes")
    return replace(first, pieces=pieces, class_names=None, notes=notes, non_features=non_features)
