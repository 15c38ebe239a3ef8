"""Makes one dataset of what a reader found. Only training samples shape the preprocessing."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.building import build_dataset
from fedmoo_app.data.clients.outside import own_side
from fedmoo_app.data.content import Content, Piece, Table
from fedmoo_app.data.dataset import Dataset, features_of
from fedmoo_app.data.encoding import fit_transform, holds_tables
from fedmoo_app.data.groups import check_group_count, refused
from fedmoo_app.data.holding_out import held_out
from fedmoo_app.data.inputs import as_array
from fedmoo_app.data.label_map import with_label_map
from fedmoo_app.data.labels import (
    check_named_directly,
    check_two_classes,
    class_notes,
    encode_labels,
    joined,
    label_role,
    label_vector,
)
from fedmoo_app.data.lazy import LazySamples
from fedmoo_app.data.options import CLASSIFYING, ReadOptions
from fedmoo_app.data.readers.cells import ranked
from fedmoo_app.data.readers.tables import Columns, check_dropped
from fedmoo_app.data.readers.text_records import as_records
from fedmoo_app.data.tables.as_typed import as_typed
from fedmoo_app.data.tables.columns import Rows, read_columns
from fedmoo_app.data.tables.gaps import complete_rows
from fedmoo_app.data.tables.private import PrivateTable
from fedmoo_app.data.tables.subjects import (
    Subjects,
    further_identifiers,
    seen_in_training,
    subjects_of,
)
from fedmoo_app.data.tables.typed_table import TypedTable
from fedmoo_app.data.tags import tag_numbers, tags_among
from fedmoo_app.data.targets import precision_notes, target_array
from fedmoo_app.records.schema import MARKED_KINDS


def make_dataset(
    name: str,
    x_train: ArrayLike,
    y_train: ArrayLike,
    x_test: ArrayLike | None = None,
    y_test: ArrayLike | None = None,
    class_names: Sequence[str] | np.ndarray | None = None,
    *,
    allow_one_class: bool = False,
    options: ReadOptions = CLASSIFYING,
    clients: ArrayLike | None = None,
) -> Dataset:
    """From arrays. Without a test split, a fixed fifth is held out, of each client's if any."""
    if (x_test is None) != (y_test is None):
        raise FedmooError("x_test and y_test must be given together, or both left out")
    train = as_array("x_train", x_train), as_array("y_train", y_train)
    test = None if x_test is None or y_test is None else (x_test, y_test)
    content = Content.of_arrays(
        *train,
        as_array("x_test", test[0]) if test else None,
        as_array("y_test", test[1]) if test else None,
        class_names,
    )
    if clients is not None:
        content = content.with_sites({"clients": np.asarray(clients)})
    dataset = assemble(name, content, options)
    if dataset.class_names and not allow_one_class:
        check_two_classes(dataset.y_train, dataset.class_names)
    return dataset


def assemble(name: str, content: Content, options: ReadOptions = CLASSIFYING) -> Dataset:
    content = own_side(content, options)
    if options.is_private and options.target_kind == "class":
        check_named_directly(content)
    if options.target_kind in MARKED_KINDS:
        content = as_records(content, Columns(options=options))
    content = as_typed(with_label_map(content, options), options)
    if holds_tables(content):
        check_dropped([cast(Table, piece.inputs) for piece in content.pieces], options.drop_columns)
        if options.table.missing == "drop" and not options.is_private:
            content = _without_gaps(name, content, options)
    notes, has_classes = list(content.notes), options.target_kind == "class"
    content, y, site_names, sites, subjects, is_test = _laid_out(name, content, options, notes)
    if has_classes and content.class_names is None:
        notes += class_notes(y)
    notes += precision_notes(y)
    encoded = fit_transform(content, options, y if has_classes else None, sites, is_test, notes)
    tag_names: tuple[str, ...] = ()
    if options.target_kind == "tag":
        y = tag_numbers(y.tolist(), tag_names := tags_among(y, notes))
    y_train, y_test = y[~is_test], y[is_test]
    class_names: tuple[str, ...] = ()
    if has_classes:
        y_train, y_test, class_names = encode_labels(
            y_train, y_test, content.class_names, True, options.is_private
        )
        if untrained := sorted(set(range(len(class_names))) - set(np.unique(y_train))):
            first = class_names[untrained[0]]
            notes.append(
                f'{len(untrained):,} classes, such as "{first}", occur only in the test split'
            )
    dataset = build_dataset(
        name,
        encoded.splits,
        (y_train, y_test),
        encoded.kind,
        options,
        class_names=class_names,
        feature_names=encoded.feature_names,
        gap_codes=encoded.gap_codes,
        text_column=content.text_column,
        is_pair=encoded.is_pair,
        tag_names=tag_names,
        target_names=() if has_classes else content.target_names,
    )
    dataset = replace(dataset, notes=tuple(notes), guess=encoded.guess, columns=encoded.columns)
    has_label_column = content.has_label_key or content.pieces[0].table is not None
    dataset = replace(dataset, has_label_column=has_label_column)
    if options.is_private:
        dataset = _with_unused_rows(dataset, content.pieces, encoded.private, is_test)
    if subjects.column:
        dataset = _with_subjects(dataset, content, subjects, is_test)
    if options.group_columns:
        dataset = _with_groups(dataset, content.pieces, options.group_columns, is_test)
    if not site_names:
        return dataset
    return replace(
        dataset, site_names=site_names, site_train=sites[~is_test], site_test=sites[is_test]
    )


def _with_unused_rows(
    dataset: Dataset, pieces: list[Piece], table: PrivateTable | None, is_test: NDArray[np.bool_]
) -> Dataset:
    masks = [
        np.zeros(len(p.labels), bool) if p.unlabelled is None else p.unlabelled for p in pieces
    ]
    unused = np.concatenate(masks) | (table.incomplete if table else False)
    note = f"{unused.sum():,} of {len(unused):,} rows are not used, for a gap or a bad label"
    return replace(
        dataset,
        unused_train=np.flatnonzero(unused[~is_test]),
        unused_test=np.flatnonzero(unused[is_test]),
        cells=table.cells[~is_test] if table and len(table.cells) else None,
        notes=(*dataset.notes, *[note] * bool(unused.any())),
    )


def _with_subjects(
    dataset: Dataset, content: Content, subjects: Subjects, is_test: NDArray[np.bool_]
) -> Dataset:
    dataset = replace(dataset, subject_column=subjects.column)
    if subjects.are_clients:
        return dataset
    keys, seen = subjects.keys, seen_in_training(content, subjects, is_test)
    count = len(np.unique(keys))
    notes = [f'no split parts the rows of one of the {count:,} subjects in "{subjects.column}"']
    if len(seen):
        notes.append(f"{len(seen):,} test rows are left out, as their subjects also train")
    return replace(
        dataset,
        subject_train=keys[~is_test],
        subject_test=keys[is_test],
        unused_test=np.union1d(dataset.unused_test, seen),
        notes=(*dataset.notes, *notes),
    )


def _with_groups(
    dataset: Dataset, pieces: list[Piece], columns: tuple[str, ...], is_test: NDArray[np.bool_]
) -> Dataset:
    known = [piece.groups for piece in pieces if piece.groups is not None]
    if len(known) < len(pieces):
        raise refused(columns[0], "needs a table, or an .npz file with an array of that name")
    keys, notes = np.concatenate(known), list(dataset.notes)
    for column, own in zip(columns, keys.T, strict=True):
        check_group_count(column, int(np.count_nonzero(np.unique(own))))
        if gaps := int((own == 0).sum()):
            notes.append(f'{gaps:,} samples have no "{column}", and count for no group')
    return replace(
        dataset,
        group_columns=columns,
        group_train=keys[~is_test],
        group_test=keys[is_test],
        notes=tuple(notes),
    )


class _Layout(NamedTuple):
    """`content` has its identifiers among the columns that are no features."""

    content: Content
    y: np.ndarray
    site_names: tuple[str, ...]
    sites: NDArray[np.int64]
    subjects: Subjects
    is_test: NDArray[np.bool_]


def _laid_out(name: str, content: Content, options: ReadOptions, notes: list[str]) -> _Layout:
    pieces = content.pieces
    vectors = [_targets(piece, options) for piece in pieces]
    if len(shapes := {each.shape[1:] for each in vectors}) > 1:
        raise FedmooError(f"its parts' targets differ in shape: {min(shapes)} and {max(shapes)}")
    y = joined(vectors)
    site_names, sites = _numbered_sites(name, pieces, len(y))
    subjects = subjects_of(content, sites, options)
    if holds_tables(content) and (names := further_identifiers(content, subjects, options)):
        notes.append(f"columns left out, as they identify subjects: {listed(names)}")
        content = replace(content, non_features=content.non_features | set(names))
    is_test = held_out(pieces, y, sites, subjects, options)
    return _Layout(content, y, site_names, sites, subjects, is_test)


def _without_gaps(name: str, content: Content, options: ReadOptions) -> Content:
    """As if the files had never had those rows. Gaps in a column that is left out do no harm."""
    pieces, notes = content.pieces, list(content.notes)
    # Dropping rows may change which columns are of use, and those may have further gaps.
    while True:
        laid, _, names, sites, _, is_test = _laid_out(
            name, replace(content, pieces=pieces), options, []
        )
        tables = [cast(TypedTable, piece.inputs) for piece in pieces]
        rows = Rows(tables, None, sites, ~is_test, content.target_names)
        used = features_of(read_columns(rows, laid.non_features, options, []))
        kept = [complete_rows(piece, used, notes) for piece in pieces]
        if all(each.all() for each in kept):
            return replace(content, pieces=pieces, notes=notes)
        pieces = [piece.only(each) for piece, each in zip(pieces, kept, strict=True)]
        left = set(_numbered_sites(name, pieces, 0)[0])
        if lost := [site for site in names if site not in left]:
            notes.append(f"missing=drop leaves no row of these sites: {listed(lost)}")


def _targets(piece: Piece, options: ReadOptions) -> np.ndarray:
    split, role = "test" if piece.is_test else "train", label_role(piece)
    if options.target_kind == "class":
        y = label_vector(role, piece.labels)
    elif options.target_kind in MARKED_KINDS or (
        isinstance(piece.inputs, LazySamples) and not piece.labels.size
    ):
        y = piece.labels
    else:
        y = target_array(role, piece.labels, options.target_kind, options.masks_labels)
    if isinstance(piece.inputs, np.ndarray):
        samples = len(as_array(f"x_{split}", piece.inputs))
        if samples != len(y):
            raise FedmooError(
                f"{piece.whose}x_{split} has {samples} samples, but y_{split} has {len(y)} labels"
            )
    return y


def _numbered_sites(
    name: str, pieces: list[Piece], samples: int
) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """Sites in natural order, so that site 10 follows site 9, and each sample's site."""
    known = [piece.sites for piece in pieces if piece.sites is not None]
    if not known:
        return (), np.zeros(samples, np.int64)
    names, codes = ranked(joined(known))
    limits.check_clients(name, len(names))
    padded = [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), each) for each in names]
    order = np.array(sorted(range(len(padded)), key=padded.__getitem__))
    return tuple(map(str, names[order])), np.argsort(order)[codes].astype(np.int64)
