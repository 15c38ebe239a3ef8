"""Whose each row is. A subject's rows resemble each other, so no split may part them."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content, Table
from fedmoo_app.data.dataset import Dataset, rows_by
from fedmoo_app.data.identifiers import (
    PERSON,
    PERSONS_ID,
    SURELY_PERSON,
    TELLING_ROWS,
    by_heading,
    is_named_identifier,
)
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import is_gap, normalise_name, ranked
from fedmoo_app.data.readers.tables import names_among
from fedmoo_app.data.typed_table import TypedTable

# As in admission_type_id.
_CODE = re.compile(r"(.*_)?(type|category|class|source|status|disposition|group|label)_?id")
_LEAST_PEOPLE = 5
# Of the rows. A value that has more is a code, and no identifier.
_LARGEST_SHARE = 0.1

Keys = NDArray[np.int64]


class Subjects(NamedTuple):
    """`keys` has a hash of each row's subject, and is empty if rows stand alone.

    They do where the subjects `are_clients`: each site has only one.
    """

    column: str = ""
    keys: Keys = np.empty(0, np.int64)
    are_clients: bool = False


def subjects_of(content: Content, sites: Keys, options: ReadOptions) -> Subjects:
    """Under privacy the heading alone decides, as no row may change how the others are split."""
    given = normalise_name(options.subject_column)
    if given == "none" or options.has_second_rules:
        return Subjects()
    tables: list[Table] = [piece.table for piece in content.pieces if piece.table is not None]
    shared = [name for table in tables[:1] for name in table.header]
    shared = [name for name in shared if all(name in table.header for table in tables)]
    if given and (given not in shared or len(tables) < len(content.pieces)):
        problem = f"is none of the columns {listed(shared)}" if shared else "needs a table"
        raise SettingError("subject-column", options.subject_column, problem, "patient_id")
    if len(tables) < len(content.pieces):
        return Subjects()
    if not options.is_private:
        # Under privacy, a run's key could otherwise part one subject into single rows.
        tables = [TypedTable(table, options.table.missing_values) for table in tables]
    files = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    if given or options.is_private:
        column = given or by_heading(shared)
    else:
        features = [name for name in shared if name not in content.target_names]
        column = next(_repeating(tables, features, files * len(sites) + sites, options), "")
    if not column:
        return Subjects()
    if options.is_private and column in content.target_names:
        problem = "is also the label, which may not decide whose rows are protected together"
        raise SettingError("subject-column", column, problem, "none")
    keys = _keys(np.concatenate([table.column(column) for table in tables]))
    if all(np.ptp(keys[rows]) == 0 for rows in rows_by(sites)):
        return Subjects(column, are_clients=True)
    return Subjects(column, keys)


def further_identifiers(content: Content, subjects: Subjects, options: ReadOptions) -> list[str]:
    """Those that no other rule leaves out. They are no features, whether they repeat or not."""
    table = content.pieces[0].table
    if table is None or options.has_second_rules:
        return []
    kept = names_among(table, options.cleared_columns)
    return [
        name
        for name in table.header
        if (name == subjects.column or (PERSONS_ID.fullmatch(name) and not name.endswith("name")))
        and not (name in kept or name in content.non_features)
        and not is_named_identifier(name, table.spellings[name])
    ]


def _repeating(
    tables: Sequence[Table], names: Sequence[str], parts: Keys, options: ReadOptions
) -> Iterator[str]:
    """Identifiers whose values repeat: people's first, then the others, the coarsest first.

    `parts` numbers each file's share of each site, where a row counter may start again.
    """
    others, categories = [], names_among(tables[0], options.category_columns)
    for name in sorted(names, key=lambda name: not PERSONS_ID.fullmatch(name)):
        is_id = is_named_identifier(name, tables[0].spellings[name]) and not _CODE.fullmatch(name)
        if not (is_id or PERSONS_ID.fullmatch(name) or PERSON.fullmatch(name)):
            continue
        text = np.concatenate([table.column(name) for table in tables])
        keys = _keys(text)
        counts = np.unique(keys, return_counts=True)[1]
        pairs = len(np.unique(np.column_stack([parts, keys]), axis=0))
        if PERSONS_ID.fullmatch(name):
            if pairs < len(keys) or (counts.max() > 1 and not _counts_rows(text, parts)):
                yield name
        elif pairs == len(keys) or name in categories:
            continue
        elif PERSON.fullmatch(name):
            are_coded = all(re.search("[0-9]", each) for each in set(text.tolist()) - {""})
            is_plain = SURELY_PERSON.fullmatch(name) and (are_coded or name != "subject")
            if len(counts) >= (
                _LEAST_PEOPLE if is_plain else TELLING_ROWS if are_coded else np.inf
            ):
                yield name
        elif len(counts) >= (_LEAST_PEOPLE if name == "id" else TELLING_ROWS) and (
            name == "id" or counts.max() <= _LARGEST_SHARE * len(keys)
        ):
            others.append((len(counts), name))
    yield from (name for _, name in sorted(others))


def _keys(text: np.ndarray) -> Keys:
    """P7 is p7, and 007 is 7.0. A row without a subject stands alone."""
    distinct, codes = ranked(text)

    def key(value: str) -> int:
        value = re.sub(r"^0*([0-9]+)(\.0)?$", r"\1", value.casefold())
        digest = hashlib.blake2b(value.encode(errors="backslashreplace"), digest_size=8).digest()
        return int.from_bytes(digest) >> 2

    keys = np.array([-1 if is_gap(each) else key(each) for each in distinct.tolist()], np.int64)
    return np.where(keys[codes] < 0, -1 - np.arange(len(text)), keys[codes])


def _counts_rows(text: np.ndarray, parts: Keys) -> bool:
    """Whether it runs on from 0 or 1 in each part."""
    return all(
        any(text[rows].tolist() == [str(n + start) for n in range(len(rows))] for start in (0, 1))
        for rows in rows_by(parts)
    )


def seen_in_training(content: Content, subjects: Subjects, is_test: NDArray[np.bool_]) -> Keys:
    """The test rows whose subject trains too, as it may where the data bring their own split."""
    if not len(subjects.keys):
        return subjects.keys
    seen = np.flatnonzero(np.isin(subjects.keys[is_test], subjects.keys[~is_test]))
    if not len(seen):
        return seen
    texts = [piece.table.column(subjects.column) for piece in content.pieces if piece.table]
    if _counts_rows(np.concatenate(texts), np.repeat(np.arange(len(texts)), [*map(len, texts)])):
        return seen[:0]
    if 2 * len(seen) > is_test.sum():
        problem = (
            f"{len(seen):,} of the {is_test.sum():,} test rows are of subjects that also train, by "
            f'the column "{subjects.column}". Join the two files, so that fedmoo splits them by '
            "subject. To score known subjects, let every row stand alone"
        )
        raise SettingError("subject-column", subjects.column, problem, "none")
    return seen


def numbered(keys: Keys) -> tuple[Keys, Keys]:
    """Each subject's first row, and each row's subject in that order, however they are spelt."""
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(firsts), firsts.argsort().argsort()[numbers]


def usual_labels(keys: Keys, labels: Keys) -> tuple[Keys, Keys, Keys]:
    """Each subject's first row and its most frequent label, and each row's subject as a number."""
    firsts, numbers = numbered(keys)
    pairs, counts = np.unique(np.column_stack([numbers, labels]), axis=0, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs[:, 0]))]
    return firsts, pairs[np.searchsorted(pairs[:, 0], np.arange(len(firsts))), 1], numbers


def not_for_new_subjects(whose: str, column: str) -> str:
    return (
        f'{whose} rows are all of one subject in "{column}", and so are its test rows. '
        "The scores do not say how the model serves new subjects."
    )


def refuse_subjects_as_clients(dataset: Dataset, privacy: str) -> None:
    if privacy == "sample" and dataset.clients_are_subjects:
        problem = (
            f'would protect each subject in "{dataset.subject_column}", who is a whole client. '
            "To protect single rows, set subject-column=none"
        )
        raise SettingError("privacy", privacy, problem, "client")


def rows_per_subject(keys: Keys) -> float:
    """Kish's design effect, were the rows of a subject all alike."""
    counts = np.unique(keys, return_counts=True)[1]
    return float(counts @ counts / len(keys)) if len(keys) else 1.0
