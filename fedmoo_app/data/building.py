"""Describes samples and targets that are in their stored form, and makes a dataset of them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data import targets, text
from fedmoo_app.data.dataset import Dataset, Stored, read_only
from fedmoo_app.data.inputs import full_brightness, moments, torch_shape
from fedmoo_app.data.lazy import LazySamples, NamedArrays, Raw, arrays_of, spaced
from fedmoo_app.data.marked_text import language_tokenizer, word_tokenizer
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.records.schema import MARKED_KINDS, UNSCALED_KINDS, InputKind, Schema

# Lazy samples are described from a few of them.
_PROBED_SAMPLES, _PROBED_VALUES = 256, 2**24


def build_dataset(
    name: str,
    x: Sequence[Stored],
    y: Sequence[np.ndarray],
    kind: InputKind,
    options: ReadOptions,
    **names: Any,
) -> Dataset:
    """`x` and `y` have the training split, then the test split. `names` go into the schema."""
    (train, train_targets), (test, test_targets) = (
        _probed(*split, options) for split in zip(x, y, strict=True)
    )
    if (
        isinstance(train, np.ndarray)
        and isinstance(test, np.ndarray)
        and test.shape[1:] != train.shape[1:]
    ):
        raise FedmooError(
            f"training samples have shape {train.shape[1:]}, "
            f"but test samples have shape {test.shape[1:]}"
        )
    shape = (1,) if isinstance(train, NamedArrays) else torch_shape(train)
    if options.target_kind in MARKED_KINDS:
        # Sites agree on the model's limit, and need not disclose their longest text.
        tokenizer = word_tokenizer if options.target_kind == "tag" else language_tokenizer
        shape = 2, tokenizer(options.pretrained).limit
    elif options.target_kind != "class":
        names |= targets.described(train_targets, test_targets)
    if isinstance(x[0], LazySamples):
        names["vocabulary"] = x[0].vocabulary
        if x[0].inputs:
            names |= {"inputs": x[0].inputs, "padded_target_shape": x[0].padded_target_shape}
    elif kind == "tokens":
        ids = [*arrays_of(train), *arrays_of(test)]
        if ids[0].dtype.kind != "f":
            names["vocabulary"] = max(0, *(int(each.max()) for each in ids)) + 1
    elif kind == "text":
        names["vocabulary"] = text.vocabulary(options.pretrained)
    mean, std = _scaling(train, kind, options)
    schema = Schema(
        input_kind=kind,
        input_shape=shape,
        mean=mean.tolist(),
        std=std.tolist(),
        target_kind=options.target_kind,
        **names,
    )
    arrays = (*arrays_of(train), train_targets, *arrays_of(test), test_targets)
    fingerprint = _fingerprint(arrays, schema.class_names)
    x_train, x_test = (read_only(each) if isinstance(each, np.ndarray) else each for each in x)
    return Dataset(name, schema, x_train, read_only(y[0]), x_test, read_only(y[1]), fingerprint)


def rescaled(dataset: Dataset, is_kept: np.ndarray, options: ReadOptions) -> Schema:
    """Its schema, with the scaling of some of its training samples."""
    x, schema = dataset.x_train, dataset.schema
    x = x[is_kept] if isinstance(x, np.ndarray) else x.only(is_kept)
    samples, y = _probed(x, dataset.y_train[is_kept], options)
    mean, std = _scaling(samples, schema.input_kind, options)
    fields = {"mean": mean.tolist(), "std": std.tolist()}
    if schema.target_mean:
        described = targets.described(y, y)
        fields |= {key: described[key] for key in ("target_mean", "target_std")}
    return schema.changed(**fields)


def _probed(x: Stored, y: np.ndarray, options: ReadOptions) -> tuple[Raw, np.ndarray]:
    if isinstance(x, np.ndarray):
        return x, y
    size = sum(each.size for each in arrays_of(x.read(np.zeros(1, np.int64))[0])) or 1
    samples, some = x.read(spaced(len(x), min(_PROBED_SAMPLES, max(2, _PROBED_VALUES // size))))
    return samples, y if y.size else targets.target_array("the targets", some, options.target_kind)


def _scaling(x: Raw, kind: InputKind, options: ReadOptions) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(x, NamedArrays):
        return np.zeros(1), np.ones(1)
    zeros = np.zeros(x.shape[-1], np.float32)
    # A private table's scaling comes from noised statistics, and its cells may be any.
    if kind in UNSCALED_KINDS or (options.is_private and kind == "table"):
        return zeros, zeros + 1
    if kind == "image" and options.pretrained:
        return zeros, zeros + full_brightness(x)
    mean, std = (each.astype(np.float32) for each in moments(x))
    std[std == 0] = 1
    return mean, std


def _fingerprint(arrays: Sequence[np.ndarray], class_names: tuple[str, ...]) -> str:
    digest = hashlib.sha256(ascii(class_names).encode())
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
