"""What a site may disclose about its data."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.data.conforming import conformed
from fedmoo_app.data.dataset import Dataset, rows_by
from fedmoo_app.data.readers.cells import MISSING
from fedmoo_app.data.tables.features import column_of, feature_name
from fedmoo_app.data.tables.label_copies import copies_among
from fedmoo_app.data.tags import OUTSIDE, common_tags


def disclosed(dataset: Dataset, std: list[float], least_rows: int, fills: bool) -> dict[str, Any]:
    """The fields of its card. A category needs `least_rows`, and so does a mean among gaps.

    A site that `fills` no gaps cannot follow the others in a column that it has no values of.
    """
    x, names = dataset.x_train, dataset.feature_names
    fields: dict[str, Any] = dataset.schema.schema_fields() | {"std": std, "column_terms": {}}
    if tags := dataset.schema.tag_names:
        fields["tag_names"] = common_tags(dataset.y_train, tags, least_rows)
    if not (names and isinstance(x, np.ndarray)):
        return fields
    terms, fields["label_copies"] = fields["column_terms"], tuple(copies_among(dataset.columns))
    terms |= {c.name: c.role for c in dataset.columns if c.role not in ("numbers", "categories")}
    # A smaller site may take the same column for a count.
    if dataset.subject_column and dataset.subject_column not in map(column_of, names):
        terms[dataset.subject_column] = "withheld"
    numeric = {c.name for c in dataset.columns if c.role == "numbers"}
    numeric |= {name for name in names if "=" not in name}
    kept = set()
    for position, name in enumerate(names):
        values = x[:, position]
        rows = (values == values).sum() if name in numeric else np.count_nonzero(values)
        is_enough = rows >= least_rows or (name in numeric and rows == len(values))
        if is_enough and name != feature_name(column_of(name), MISSING):
            kept |= {name, feature_name(column_of(name), MISSING)}
    for column in set(map(column_of, names)) - set(map(column_of, kept)):
        terms[column] = "empty" if column in numeric else "unused"
    if not fills:
        terms |= {column: "withheld" for column, term in terms.items() if term == "empty"}
    positions = [position for position, name in enumerate(names) if name in kept]
    if not positions:
        raise FedmooError(
            f"it has nothing to disclose: every category has fewer than {least_rows} rows "
            "(min-category-rows)"
        )
    fields |= {key: [fields[key][n] for n in positions] for key in ("feature_names", "mean", "std")}
    fields["gap_codes"] = [own for own in fields["gap_codes"] if own.rpartition("=")[0] in kept]
    return fields | {"input_shape": (len(positions),), "column_terms": dict(sorted(terms.items()))}


def layout_of(dataset: Dataset) -> dict[str, Any]:
    """The fields of a private site's card: kinds, shapes and names of columns, and no value."""
    schema = dataset.schema
    width, targets = schema.input_shape[0], len(schema.target_mean)
    fields = schema.schema_fields() | {"mean": [0] * width, "std": [1] * width, "class_names": ()}
    fields |= {"target_mean": [0] * targets, "target_std": [1] * targets, "target_levels": 0}
    fields |= {"tag_names": (OUTSIDE,)} if schema.tag_names else {}
    fields["vocabulary"] = schema.vocabulary if schema.input_kind == "text" else 0
    terms = {each.name: each.role for each in dataset.columns if each.role != "numbers"}
    return fields | {"column_terms": dict(sorted(terms.items()))}


def without_rare_classes(dataset: Dataset, least_rows: int) -> Dataset:
    """In a simulation, a class is named if some site has `least_rows` of it."""
    if not (least_rows and dataset.class_names):
        return dataset
    sites = rows_by(dataset.site_train) if dataset.site_names else [dataset.usable("train")]
    most = np.max([dataset.label_counts(rows) for rows in sites], axis=0)
    names = tuple(itertools.compress(dataset.class_names, most >= least_rows))
    if len(names) < 2:
        raise SettingError("min-category-rows", least_rows, "leaves fewer than two classes", 0)
    return conformed(dataset, dataset.schema.changed(class_names=names))


def without_rare_groups(dataset: Dataset, least_rows: int) -> Dataset:
    """Takes their samples out of all groups, so that no count singles out a few people."""
    if not dataset.group_columns:
        return dataset
    train, test = np.array(dataset.group_train), np.array(dataset.group_test)
    for column in range(len(dataset.group_columns)):
        keys, rows = np.unique(train[:, column], return_counts=True)
        for own in (train[:, column], test[:, column]):
            own[~np.isin(own, keys[rows >= least_rows])] = 0
    return replace(dataset, group_train=train, group_test=test)
