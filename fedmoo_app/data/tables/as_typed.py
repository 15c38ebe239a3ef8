"""Merges the spellings of labels and sites, and finds each table's codes for missing values."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np

from fedmoo_app.base.notes import case_clash
from fedmoo_app.data.content import Content, Table
from fedmoo_app.data.encoding import holds_tables
from fedmoo_app.data.label_map import LabelMap
from fedmoo_app.data.labels import label_role, label_vector
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import TEXT, ranked
from fedmoo_app.data.readers.tables import check_dropped, kept_columns
from fedmoo_app.data.tables.gap_codes import Codes, codes_in
from fedmoo_app.data.tables.spellings import spelling_notes, usual_spellings
from fedmoo_app.data.tables.typed_table import TypedTable, check_declared


def as_typed(content: Content, options: ReadOptions) -> Content:
    """Under privacy no row decides how another is spelt; the noised counts merge the labels."""
    content = _with_typed_tables(content, options) if holds_tables(content) else content
    if options.conventions.literal_values:
        return content
    pieces, notes = content.pieces, list(content.notes)
    is_test = [piece.is_test for piece in pieces]
    has_names = any(np.asarray(piece.labels).dtype.kind in "OSUT" for piece in pieces)
    is_open = content.class_names is None and not options.is_private
    if options.target_kind == "class" and has_names and is_open:
        vectors = [label_vector(label_role(piece), piece.labels) for piece in pieces]
        vectors, usual = _respelt(vectors, is_test, LabelMap.of(options).names)
        pieces = [replace(p, labels=own) for p, own in zip(pieces, vectors, strict=True)]
        notes += spelling_notes(usual, "of labels", ". To tell them apart, name each in label-map")
    if all(p.sites is not None and p.table is not None and not p.owner for p in pieces):
        vectors, usual = _respelt([cast(np.ndarray, piece.sites) for piece in pieces], is_test)
        if options.is_private:
            notes += case_clash(sorted(usual), "among the sites' names")
        else:
            pieces = [replace(p, sites=own) for p, own in zip(pieces, vectors, strict=True)]
            notes += spelling_notes(usual, "of sites")
    return replace(content, pieces=pieces, notes=notes)


def _respelt(
    vectors: Sequence[np.ndarray], is_test: Sequence[bool], fixed: Collection[str] = ()
) -> tuple[list[np.ndarray], dict[str, str]]:
    """The training rows decide which spelling is the usual one."""
    counts: Counter[str] = Counter()
    coded = [ranked(vector.astype(TEXT)) for vector in vectors]
    for (names, codes), is_held_out in zip(coded, is_test, strict=True):
        rows = np.bincount(codes) * (not is_held_out)
        counts.update(dict(zip(names.tolist(), rows.tolist(), strict=True)))
    usual = usual_spellings(counts, fixed)
    return [np.array([usual[n] for n in names], TEXT)[codes] for names, codes in coded], usual


def _with_typed_tables(content: Content, options: ReadOptions) -> Content:
    plain = [cast(Table, piece.inputs) for piece in content.pieces]
    check_declared(plain, options.table.missing_values)
    check_dropped(plain, options.keep_columns, "keep-columns")
    kept = kept_columns(plain[0], options)

    @cache
    def codes(name: str) -> Codes | None:
        # Inputs that are not scaled may be ids, and have no mean to fill in.
        if name in kept or options.input_kind not in ("auto", "table"):
            return ()
        if options.is_private:
            return None
        values = [table.written_numbers(name) for table in tables]
        train = [own for own, p in zip(values, content.pieces, strict=True) if not p.is_test]
        return codes_in(np.concatenate(train), np.concatenate(values))

    given, is_literal = options.table.missing_values, options.conventions.literal_values
    tables = [TypedTable(table, given, is_literal, codes) for table in plain]
    pieces = [replace(p, inputs=table) for p, table in zip(content.pieces, tables, strict=True)]
    return replace(content, pieces=pieces)
