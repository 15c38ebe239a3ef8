"""Removes the influence of `excluded-clients` from a simulation's schema and test split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.building import rescaled
from fedmoo_app.data.clients.partitions import Shard
from fedmoo_app.data.conforming import conformed
from fedmoo_app.data.dataset import Dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.tables.features import column_of
from fedmoo_app.data.tables.label_copies import columns_with_copies, refuse_needed_copies


def without_clients(
    dataset: Dataset,
    shards: Sequence[Shard],
    excluded: Sequence[int],
    options: ReadOptions,
    keeps_schema: bool,
) -> Dataset:
    """Their test samples are unused. The scaling and the categories are those of the others."""
    unused = np.union1d(dataset.unused_test, np.concatenate([shards[n].test for n in excluded]))
    if len(unused) == len(dataset.y_test):
        raise FedmooError(f"All test samples of {dataset.name} belong to excluded-clients.")
    dataset = replace(dataset, unused_test=unused)
    if options.is_private:
        return dataset
    is_kept = np.ones(len(dataset.y_train), bool)
    if dataset.site_names:
        is_kept = ~np.isin(dataset.site_train, excluded)
    for number in excluded:
        is_kept[shards[number].train] = is_kept[shards[number].validation] = False
    dataset = _with_copies_marked(dataset, is_kept, options, keeps_schema)
    if keeps_schema:
        return dataset
    schema, x = rescaled(dataset, is_kept, options), dataset.x_train
    if dataset.columns and isinstance(x, np.ndarray):
        columns, uses = {each.name for each in dataset.columns}, np.count_nonzero(x[is_kept], 0)
        kept = [n for n, name in enumerate(schema.feature_names) if name in columns or uses[n]]
        copies = {each.name for each in dataset.columns if each.repeats_label and each.reason}
        kept = [n for n in kept if column_of(schema.feature_names[n]) not in copies]
        if not kept:
            raise FedmooError(
                f"{dataset.name} has no column to learn from: without excluded-clients, "
                f"{listed(sorted(copies))} repeats the label. To use it, set keep-columns."
            )
        schema = schema.with_features(kept)
    return conformed(dataset, schema)


def _with_copies_marked(
    dataset: Dataset, is_kept: np.ndarray, options: ReadOptions, keeps_schema: bool
) -> Dataset:
    """The excluded rows may have hidden that a column repeats the label in all the others."""
    columns = columns_with_copies(dataset, np.flatnonzero(is_kept), options.keep_columns)
    if keeps_schema:
        refuse_needed_copies(columns, set(map(column_of, dataset.feature_names)))
    return replace(dataset, columns=columns)
