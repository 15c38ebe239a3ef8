"""Brings a dataset under a schema that was fixed elsewhere: by all sites, or by an earlier run."""

from dataclasses import replace
from typing import cast

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.notes import tell_once
from fedmoo_app.base.text import listed
from fedmoo_app.data.dataset import Dataset, Stored
from fedmoo_app.data.encoding import Encoder
from fedmoo_app.data.inputs import check_pixel_levels, pixel_level
from fedmoo_app.data.lazy import LazySamples, Raw
from fedmoo_app.data.readers.cells import MISSING
from fedmoo_app.data.tables.features import column_of
from fedmoo_app.data.tables.spellings import matched
from fedmoo_app.data.tags import renumbered
from fedmoo_app.data.targets import check_same_order
from fedmoo_app.records.schema import Schema

# The share of a private dataset's samples that may have a target which its schema lacks.
_MOST_STRANGERS = 0.1


def column_kinds(schema: Schema) -> dict[str, str]:
    names = set(schema.feature_names)
    columns = map(column_of, schema.feature_names)
    return {column: "numbers" if column in names else "categories" for column in columns}


def text_form(schema: Schema) -> str:
    if schema.target_kind == "token":
        return "prompts with answers" if schema.target_names else "plain text"
    return "pairs of texts" if schema.is_pair else "single texts"


def check_fits(own: Schema, fixed: Schema) -> None:
    """Raises, in words about "the data" and "its model", unless `conformed` can bridge them."""
    if unknown := sorted(set(own.class_names) - {*fixed.class_names, MISSING}):
        raise FedmooError(
            f"its model knows the classes {listed(fixed.class_names)}, but the data also have "
            f"{listed(unknown)}. To learn other classes, start from its weights alone, which "
            "`fedmoo export` writes"
        )
    if fixed.tag_names and (unknown := sorted({*own.tag_names} - {*fixed.tag_names})):
        raise FedmooError(
            f"its model knows the tags {listed(fixed.tag_names)}, but the data also have "
            f"{listed(unknown)}"
        )
    if text_form(own) != text_form(fixed) and own.input_kind == fixed.input_kind:
        raise FedmooError(f"its model takes {text_form(fixed)}, but the data have {text_form(own)}")
    if (own.target_kind, own.target_shape) != (fixed.target_kind, fixed.target_shape):
        raise FedmooError(
            f"its model has {fixed.target_kind} targets of shape {fixed.target_shape}, but the "
            f"data have {own.target_kind} targets of shape {own.target_shape}"
        )
    check_same_order(fixed.target_names, own.target_names, "the dataset")
    if own.target_levels > fixed.target_levels or own.vocabulary > fixed.vocabulary:
        raise FedmooError("the data have higher token ids or targets than its model knows")
    if not own.has_inputs_of(fixed):
        raise FedmooError(
            f"its model takes {Encoder.of(fixed)}, but the data have {Encoder.of(own)}"
        )
    if own.feature_names and fixed.feature_names:
        if absent := column_kinds(fixed).items() - column_kinds(own).items():
            columns = ", ".join(f"{column!r} ({kind})" for column, kind in sorted(absent))
            raise FedmooError(f"the data lack columns of its model: {columns}")
    elif own.input_kind != fixed.input_kind or not (
        own.input_shape == fixed.input_shape or Encoder.of(fixed).can_resize(own.input_shape)
    ):
        raise FedmooError(
            f"its model takes {fixed.input_kind} inputs of shape {fixed.input_shape}, but the "
            f"data have {own.input_kind} inputs of shape {own.input_shape}"
        )
    if own.input_kind == "image":
        schemas = {"the data": own, "its model's data": fixed}
        check_pixel_levels({name: pixel_level(s.mean, s.std) for name, s in schemas.items()})


def check_mostly_fits(dataset: Dataset, fixed: Schema) -> None:
    """Under privacy, where no single row may decide whether the data are refused."""
    own = dataset.schema.changed(vocabulary=0)
    if dataset.cells is not None:
        raise FedmooError("its model has no names for the columns of a table")
    if own.target_kind == fixed.target_kind and has_few_strangers(dataset, fixed):
        own = own.changed(class_names=fixed.class_names, tag_names=fixed.tag_names, target_levels=0)
    check_fits(own, fixed)


def has_few_strangers(dataset: Dataset, schema: Schema) -> bool:
    strangers = np.setdiff1d(_strangers(dataset, "train", schema), dataset.unused_train)
    return len(strangers) <= _MOST_STRANGERS * len(dataset.y_train)


def conformed(dataset: Dataset, schema: Schema) -> Dataset:
    """Samples with a target that the schema lacks stay, but are unused."""
    own, encoder = dataset.schema, Encoder.of(schema)

    def samples(x: Stored) -> Stored:
        if not isinstance(x, LazySamples):
            return cast(np.ndarray, encoder.conform(x, [], own.feature_names))

        def reader(items: np.ndarray, seed: int) -> tuple[Raw, np.ndarray]:
            inputs, targets = x.reader(items, seed)
            return encoder.conform(inputs, []), targets

        return replace(x, reader=reader)

    positions = {name: number for number, name in enumerate(schema.class_names)}
    numbers = np.array([positions.get(name, 0) for name in own.class_names])
    y_train, y_test = (numbers[y] if positions else y for y in (dataset.y_train, dataset.y_test))
    if schema.tag_names:
        y_train, y_test = (
            renumbered(y, own.tag_names, schema.tag_names) for y in (y_train, y_test)
        )
    return replace(
        dataset,
        schema=schema,
        x_train=samples(dataset.x_train),
        x_test=samples(dataset.x_test),
        y_train=y_train,
        y_test=y_test,
        unused_train=np.union1d(dataset.unused_train, _strangers(dataset, "train", schema)),
        unused_test=np.union1d(dataset.unused_test, _strangers(dataset, "test", schema)),
    )


def note_lost_classes(own: Dataset, conforming: Dataset) -> None:
    """Only for the terminal of whoever holds the data, since it names rare classes."""
    names = matched(own.class_names, conforming.class_names)
    if lost := sorted({*names} - {*conforming.class_names, MISSING}):
        tell_once(
            f"Note: the model lacks the rare classes {listed(lost)}, so their rows are unused."
        )
    if lost := sorted({*own.schema.tag_names} - {*conforming.schema.tag_names}):
        tell_once(f"Note: the model lacks the rare tags {listed(lost)}, so their rows are unused.")


def _strangers(dataset: Dataset, split: str, schema: Schema) -> np.ndarray:
    """The rows whose class, tag or whole-number target the schema lacks."""
    y = dataset.split(split)[1]
    if dataset.class_names:
        known = set(schema.class_names)
        return np.flatnonzero(np.array([name not in known for name in dataset.class_names])[y])
    if tags := dataset.schema.tag_names:
        unknown = [number for number, name in enumerate(tags) if name not in schema.tag_names]
        return np.flatnonzero(np.isin(y, unknown).any(axis=1))
    if schema.target_levels and y.size:
        return np.flatnonzero(y.reshape(len(y), -1).max(axis=1) >= schema.target_levels)
    return np.empty(0, np.int64)
