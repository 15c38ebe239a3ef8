"""Makes one dataset of what a reader found. Only training samples shape the preprocessing."""

import re
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.data import features, pictures
from fedmoo_app.data.content import Content, Picture, Piece, Table
from fedmoo_app.data.dataset import (
    Dataset,
    check_images_share_a_unit,
    held_out,
    labelled_samples,
    make_dataset,
    rows_by,
)
from fedmoo_app.data.labels import label_vector


def assemble(name: str, content: Content) -> Dataset:
    pieces, notes = content.pieces, list(content.notes)
    arrays = [piece.inputs for piece in pieces if isinstance(piece.inputs, np.ndarray)]
    if arrays and pieces[0].sites is None:  # spares large arrays a copy
        x_test, y_test = (arrays[1], pieces[1].labels) if len(pieces) > 1 else (None, None)
        dataset = make_dataset(
            name,
            arrays[0],
            pieces[0].labels,
            x_test,
            y_test,
            content.class_names,
            allow_one_class=True,
        )
        return replace(dataset, notes=tuple(notes))

    vectors = [label_vector("the labels", piece.labels) for piece in pieces]
    labels = np.concatenate(vectors)
    site_names, sites = _numbered_sites(name, pieces, len(labels))
    is_test = np.repeat([piece.is_test for piece in pieces], list(map(len, vectors)))
    _hold_out(labels, sites, is_test)
    if not is_test.any():
        raise FedmooError("every class has a single sample, which leaves none to test on")
    x, feature_names = _encoded(content, labels, sites, ~is_test, notes)
    dataset = make_dataset(
        name,
        x[~is_test],
        labels[~is_test],
        x[is_test],
        labels[is_test],
        content.class_names,
        allow_one_class=True,
    )
    if untrained := sorted(set(range(dataset.num_classes)) - set(np.unique(dataset.y_train))):
        first = dataset.class_names[untrained[0]]
        notes.append(f'{len(untrained):,} classes, such as "{first}", occur only in the test split')
    dataset = replace(dataset, feature_names=feature_names, notes=tuple(notes))
    if not site_names:
        return dataset
    return replace(
        dataset, site_names=site_names, site_train=sites[~is_test], site_test=sites[is_test]
    )


def _numbered_sites(
    name: str, pieces: list[Piece], samples: int
) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """Sites in natural order, so that site 10 follows site 9, and each sample's site."""
    known = [piece.sites for piece in pieces if piece.sites is not None]
    if not known:
        return (), np.zeros(samples, np.int64)
    names, codes = np.unique(np.concatenate(known), return_inverse=True)
    limits.check_clients(name, len(names))
    padded = [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), each) for each in names]
    order = np.argsort(padded, kind="stable")
    return tuple(map(str, names[order])), np.argsort(order)[codes].astype(np.int64)


def _hold_out(labels: np.ndarray, sites: np.ndarray, is_test: NDArray[np.bool_]) -> None:
    """Mark a fifth of each site that brought no test samples."""
    for members in rows_by(sites):
        if not is_test[members].any():
            is_test[members] = held_out(np.unique(labels[members], return_inverse=True)[1])


def _encoded(
    content: Content,
    labels: np.ndarray,
    sites: NDArray[np.int64],
    is_train: NDArray[np.bool_],
    notes: list[str],
) -> tuple[np.ndarray, tuple[str, ...]]:
    inputs = [piece.inputs for piece in content.pieces]
    kinds = sorted({_kind(each) for each in inputs})
    if len(kinds) > 1:
        raise FedmooError(f"it mixes {' and '.join(kinds)}; all parts need one kind of data")
    if kinds == ["images"]:
        every = [picture for each in cast(list[list[Picture]], inputs) for picture in each]
        return pictures.stack_for_training(every, is_train, notes), ()
    if kinds == ["tables"]:
        tables = cast(list[Table], inputs)
        names = features.choose_features(
            tables, content.non_features, labels, sites, is_train, notes
        )
        return features.encode(tables, names, notes), names
    return _joined_arrays(content.pieces), ()


def _kind(inputs: object) -> str:
    if isinstance(inputs, np.ndarray):
        return "arrays"
    return "images" if isinstance(inputs, list) else "tables"


def _joined_arrays(pieces: list[Piece]) -> np.ndarray:
    arrays: list[np.ndarray] = []
    by_source = {}
    for piece in pieces:
        site = "" if piece.sites is None else piece.sites[0]
        try:
            x, _ = labelled_samples(
                "test" if piece.is_test else "train", cast(np.ndarray, piece.inputs), piece.labels
            )
        except FedmooError as error:
            raise FedmooError(f"site {site}: {error}") from error
        if arrays and (x.shape[1:], x.dtype) != (arrays[0].shape[1:], arrays[0].dtype):
            raise FedmooError(
                f"site {site} has {x.dtype} samples of shape {x.shape[1:]}, "
                f"but the first site has {arrays[0].dtype} of shape {arrays[0].shape[1:]}"
            )
        arrays.append(x)
        by_source[f"site {site}'s {'x_test' if piece.is_test else 'x_train'}"] = x
    check_images_share_a_unit(by_source)
    return np.concatenate(arrays)
