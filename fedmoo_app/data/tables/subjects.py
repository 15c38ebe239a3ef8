"""Finds each row's subject. A subject's rows are correlated, so no split may separate them."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import SettingError
from fedmoo_app.base.text import listed
from fedmoo_app.data.content import Content, Table
from fedmoo_app.data.dataset import Dataset, rows_by
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import is_gap, normalise_name, ranked
from fedmoo_app.data.readers.tables import names_among
from fedmoo_app.data.tables.identifiers import (
    MAYBE_COUNT,
    PERSON,
    PERSONS_ID,
    SURELY_PERSON,
    TELLING_ROWS,
    by_heading,
    is_named_identifier,
    is_numbering,
    is_record_id,
    precedence,
)
from fedmoo_app.data.tables.typed_table import TypedTable

# As in admission_type_id.
_CODE = re.compile(r"(.*_)?(type|category|class|source|status|disposition|group|label)_?id")
_LEAST_PEOPLE = 5
# Of the rows. A value that has more is a code, and no identifier.
_LARGEST_SHARE = 0.1
# The middle half of the rows has about half of an identifier's values, and a quarter of a count's.
_LEAST_SPREAD = 1 / 3
# Sites that number their own subjects share this much of their numbers, and leave few unused.
_LEAST_OVERLAP, _LEAST_DENSITY = 0.25, 0.1

Keys = NDArray[np.int64]


class Subjects(NamedTuple):
    """`keys` has a hash of each row's subject, and is empty if the rows are independent.

    It is also empty if the subjects `are_clients`, which means that each site has one subject.
    """

    column: str = ""
    keys: Keys = np.empty(0, np.int64)
    are_clients: bool = False
    # Under privacy no row may tell whether a folder's sites share their identifiers.
    only_within_sites: bool = False


def subjects_of(content: Content, sites: Keys, options: ReadOptions) -> Subjects:
    """Under privacy the heading alone decides, as no row may change how the others are split."""
    given = normalise_name(options.subject_column)
    if given == "none":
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
        # Under privacy, a run's key could otherwise split one subject into single rows.
        tables = [TypedTable(table, options.table.missing_values) for table in tables]
    if given or options.is_private:
        dropped = names_among(tables[0], options.drop_columns)
        column = given or by_heading(
            shared, content.non_features - dropped - {*content.target_names}
        )
    else:
        files = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        names = [name for name in shared if name not in content.target_names]
        column = _chosen(_candidates(tables, names, files, sites, options), names)
    if not column:
        return Subjects()
    if options.is_private and column in content.target_names:
        problem = "is also the label, which may not decide whose rows are protected together"
        raise SettingError("subject-column", column, problem, "none")
    text = np.concatenate([table.column(column) for table in tables])
    keys = _keys(text)
    if _nests(sites, keys):
        return Subjects(column, are_clients=True)
    if content.pieces[0].owner and not options.is_private and _is_per_site(text, keys, sites):
        keys = np.where(keys < 0, keys, keys + sites)
    return Subjects(column, keys, only_within_sites=options.is_private)


def further_identifiers(content: Content, subjects: Subjects, options: ReadOptions) -> list[str]:
    """Identifiers that no other rule leaves out. They are never features, even if unique."""
    table = content.pieces[0].table
    if table is None or options.conventions.literal_values:
        return []
    kept = names_among(table, options.cleared_columns)
    people = [n for n in table.header if PERSONS_ID.fullmatch(n) and not n.endswith("name")]
    if options.is_private:
        people += filter(is_record_id, table.header)
    else:
        people = [name for name in people if not MAYBE_COUNT.fullmatch(name)]
    return [
        name
        for name in table.header
        if (name == subjects.column or name in people)
        and not (name in kept or name in content.non_features)
        and not is_named_identifier(name, table.spellings[name])
    ]


def _candidates(
    tables: Sequence[Table], names: Sequence[str], files: Keys, sites: Keys, options: ReadOptions
) -> dict[str, Keys]:
    """The identifiers whose values repeat, with their keys."""
    # A row counter may start again in each file's share of each site.
    parts = files * len(sites) + sites
    found, categories = {}, names_among(tables[0], options.category_columns)
    features = categories | names_among(tables[0], options.keep_columns)
    for name in names:
        is_id = is_named_identifier(name, tables[0].spellings[name]) and not _CODE.fullmatch(name)
        is_id = is_id or is_record_id(name)
        is_person = _is_person(name)
        if not (is_id or is_person or (is_numbering(name) and name not in features)):
            continue
        text = np.concatenate([table.column(name) for table in tables])
        keys = _keys(text)
        counts = np.unique(keys[keys >= 0], return_counts=True)[1]
        repeats = len(np.unique(np.column_stack([parts, keys]), axis=0)) < len(keys)
        if PERSONS_ID.fullmatch(name):
            repeats = repeats or (counts.max(initial=0) > 1 and not _counts_rows(text, parts))
            fits = len(counts) >= TELLING_ROWS or not MAYBE_COUNT.fullmatch(name)
        elif name in categories:
            continue
        elif is_person or name == "id":
            are_coded = all(re.search("[0-9]", each) for each in set(text.tolist()) - {""})
            is_plain = SURELY_PERSON.fullmatch(name) and (are_coded or name != "subject")
            fits = len(counts) >= (
                _LEAST_PEOPLE if is_plain else TELLING_ROWS if are_coded else np.inf
            )
        else:
            is_code = counts.max(initial=0) > _LARGEST_SHARE * len(keys) and not is_record_id(name)
            fits = len(counts) >= TELLING_ROWS and not (is_code or _nests(sites, keys))
            fits = fits and (is_id or not _are_quantities(tables, name))
        if repeats and fits:
            found[name] = keys
    return found


def _chosen(candidates: dict[str, Keys], header: Sequence[str]) -> str:
    """The most specific heading wins, and among equals the column that groups the others."""
    if not candidates:
        return ""
    counts = {name: len(np.unique(keys[keys >= 0])) for name, keys in candidates.items()}

    def holding(inner: Sequence[str], names: Sequence[str]) -> list[str]:
        found = [n for n in names if all(_nests(candidates[i], candidates[n]) for i in inner)]
        return sorted(found, key=counts.__getitem__)

    first = min(map(precedence, candidates))
    best = [name for name in candidates if precedence(name) == first]
    if outer := holding(best, best):
        chosen = outer[0]
    elif any(_is_person(name) or is_record_id(name) or name == "id" for name in best):
        # There are more customers than clerks who serve them.
        chosen = max(best, key=counts.__getitem__)
    elif any(PERSONS_ID.fullmatch(name) and not precedence(name) for name in header):
        return ""  # each row is another person's
    else:
        problem = (
            f"must say which of the identifiers {listed(best)} names the subjects, since each "
            'repeats and none groups the others. With "none", all rows are independent'
        )
        raise SettingError("subject-column", "", problem, max(best, key=counts.__getitem__))
    # An "id" may number recordings, several of which are of one case.
    return chosen if _is_person(chosen) else holding([chosen], [chosen, *candidates])[0]


def _is_person(name: str) -> bool:
    return bool(PERSONS_ID.fullmatch(name) or PERSON.fullmatch(name))


def _nests(inner: Keys, outer: Keys) -> bool:
    """Whether rows that share an inner key always share the outer one."""
    order = np.argsort(inner, kind="stable")
    return not np.diff(outer[order])[np.diff(inner[order]) == 0].any()


def _are_quantities(tables: Sequence[Table], name: str) -> bool:
    """Measurements have fractions, and counts crowd around their usual value."""
    numbers = np.concatenate([table.numbers_or_nan(name) for table in tables])
    values, ranks = np.unique(numbers[np.isfinite(numbers)], return_inverse=True)
    if len(values) < TELLING_ROWS:
        return False
    low, high = np.quantile(ranks, [0.25, 0.75])
    return bool((values % 1).any() or high - low < _LEAST_SPREAD * len(values))


def _is_per_site(text: np.ndarray, keys: Keys, sites: Keys) -> bool:
    """Whether sites number their own subjects. Long codes that coincide are of one subject."""
    endings = [re.search("[0-9]{1,18}$", each) for each in set(text[keys >= 0].tolist())]
    numbers = {int(ending[0]) for ending in endings if ending}
    if not numbers or len(numbers) < _LEAST_DENSITY * max(
        len(endings), max(numbers) - min(numbers)
    ):
        return False
    sizes = [len(np.unique(keys[rows][keys[rows] >= 0])) for rows in rows_by(sites)]
    shared = sum(sizes) - len(np.unique(keys[keys >= 0]))
    return shared > _LEAST_OVERLAP * (sum(sizes) - max(sizes))


def _keys(text: np.ndarray) -> Keys:
    """P7 is p7, and 007 is 7.0. A row without a subject gets a key of its own."""
    distinct, codes = ranked(text)

    def key(value: str) -> int:
        value = re.sub(r"^0*([0-9]+)(\.0)?$", r"\1", value.casefold())
        digest = hashlib.blake2b(value.encode(errors="backslashreplace"), digest_size=8).digest()
        return int.from_bytes(digest) >> 2

    keys = np.array([-1 if is_gap(each) else key(each) for each in distinct.tolist()], np.int64)
    return np.where(keys[codes] < 0, -1 - np.arange(len(text)), keys[codes])


def _counts_rows(text: np.ndarray, parts: Keys) -> bool:
    """Whether the column counts up from 0 or 1 in each part."""
    return all(
        any(text[rows].tolist() == [str(n + start) for n in range(len(rows))] for start in (0, 1))
        for rows in rows_by(parts)
    )


def seen_in_training(content: Content, subjects: Subjects, is_test: NDArray[np.bool_]) -> Keys:
    """The test rows whose subject trains too, as it may where the data bring their own split."""
    if not len(keys := subjects.keys):
        return keys
    if subjects.only_within_sites:
        sites = ranked(np.concatenate([np.full(len(p.labels), p.owner) for p in content.pieces]))[1]
        keys = np.where(keys < 0, keys, keys + sites)
    seen = np.flatnonzero(np.isin(keys[is_test], keys[~is_test]))
    if not len(seen):
        return seen
    texts = [piece.table.column(subjects.column) for piece in content.pieces if piece.table]
    if _counts_rows(np.concatenate(texts), np.repeat(np.arange(len(texts)), [*map(len, texts)])):
        return seen[:0]
    if 2 * len(seen) > is_test.sum():
        problem = (
            f"{len(seen):,} of the {is_test.sum():,} test rows are of subjects that also train "
            f'(see column "{subjects.column}"). Join the two files, so that fedmoo splits them by '
            "subject. To test on known subjects, declare the rows independent"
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
    """Kish's design effect, assuming that a subject's rows are perfectly correlated."""
    counts = np.unique(keys, return_counts=True)[1]
    return float(counts @ counts / len(keys)) if len(keys) else 1.0
