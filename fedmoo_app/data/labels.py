"""Turns labels of any common form into class numbers 0..K-1 and class names."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedmoo_app.base import limits
from fedmoo_app.base.errors import FedmooError, NoSamplesError
from fedmoo_app.data.content import Content, Piece
from fedmoo_app.data.readers.cells import TEXT, ranked

NO_CLASS = "labels must be classes. For quantities, set task=regression"
_MOST_LIKELY_CLASSES = 20


def label_vector(role: str, values: ArrayLike) -> np.ndarray:
    """One int64 or string a sample, from a vector, a column or one-hot rows."""
    y = np.asarray(values)
    if y.ndim == 2 and 1 in y.shape:
        y = y.ravel()
    elif y.ndim == 2 and _is_one_hot(y):
        y = y.argmax(axis=1)
    if y.ndim != 1:
        raise FedmooError(
            f"{role} has shape {y.shape}, but needs one label a sample. For several, set "
            "task=multilabel, task=regression or a task of your own"
        )
    if y.dtype.kind == "O":
        _reject(role, y, np.array([v is None or v != v for v in y], dtype=bool), "is missing")
        y = _text(y) if any(isinstance(each, str) for each in y) else np.array(y.tolist())
    if y.dtype.kind in "SUT":
        y = _text(y)
        _reject(role, y, y == "", "is missing")
        return y
    if y.dtype.kind not in "buif":
        raise FedmooError(f"{role} must hold whole numbers or names, not {y.dtype}")
    if y.dtype.kind == "f":
        whole = (np.abs(y.astype(np.float64)) < 2.0**63) & (y == np.floor(y))
        _reject(role, y, ~whole, f"is not a whole number; {NO_CLASS}")
    return y.astype(np.int64)


def label_role(piece: Piece) -> str:
    """The name of the piece's labels in a message."""
    is_array = isinstance(piece.inputs, np.ndarray)
    return f"y_{'test' if piece.is_test else 'train'}" if is_array else "the labels"


def encode_labels(
    train: np.ndarray,
    test: np.ndarray,
    class_names: Sequence[str] | np.ndarray | None,
    allow_one_class: bool = False,
    is_private: bool = False,
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Number the classes that occur in two label vectors, in the order of their labels."""
    values, codes = ranked(joined([train, test]))
    names = tuple(map(str, values)) if class_names is None else _names_of(values, class_names)
    train_codes, test_codes = np.split(codes.astype(np.int64), [len(train)])
    if len(names) > limits.CLASSES:
        raise FedmooError(
            f"the labels form {len(names):,} classes; the limit is {limits.CLASSES:,}"
            + ". If they are quantities, set task=regression" * (values.dtype.kind == "i")
        )
    if not allow_one_class:
        check_two_classes(train_codes, names)
    if len(test) and not (is_private or np.isin(test_codes, train_codes).any()):
        raise FedmooError(
            f'the training and test labels have no class in common: they start with "{train[0]}" '
            f'and "{test[0]}". {matching_hint(ranked(test)[0], ranked(train)[0])}'
        )
    return train_codes, test_codes, names


def joined(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates label vectors. If any holds names, numbers become names too."""
    has_names = any(each.dtype.kind in "UT" for each in vectors)
    return np.concatenate([each.astype(TEXT) if has_names else each for each in vectors])


def matching_hint(labels: Iterable[object], known: Iterable[object]) -> str:
    """Advice on `label-map`, with the full value if only case or punctuation differs."""

    def bare(label: object) -> str:
        return str(label).strip(".!'\" ").casefold()

    names = {bare(name): name for name in known}
    pairs = [f"{label}:{names[bare(label)]}" for label in labels if bare(label) in names]
    if 0 < len(pairs) <= _MOST_LIKELY_CLASSES:
        return f'To match them, set label-map="{"/".join(pairs)}"'
    return "If they mean the same, match them with label-map, as in label-map=0:well/1:ill"


def class_notes(labels: np.ndarray) -> list[str]:
    """Warns of labels that may be quantities. Class numbers tend to be consecutive and balanced."""
    if labels.dtype.kind != "i":
        return []
    values, counts = np.unique(labels, return_counts=True)
    if len(values) <= _MOST_LIKELY_CLASSES:
        return []
    is_numbering = values[0] in (0, 1) and np.ptp(values) == len(values) - 1
    if is_numbering and counts.min() == counts.max() > 1:
        return []
    return [
        f"the labels are {len(values):,} whole numbers from {values[0]} to {values[-1]}, and each "
        "is taken as a class; if they are quantities, set task=regression"
    ]


def check_named_directly(content: Content) -> None:
    """Under privacy, where no label may decide which of `class_names` another stands for."""
    if content.class_names is None:
        return
    names = _text(np.asarray(content.class_names).ravel())
    labels = joined([label_vector("the labels", piece.labels) for piece in content.pieces])
    known = set(map(str, range(len(names))))
    if labels.dtype.kind == "T":
        known = {*names.tolist(), *(() if np.strings.isdecimal(names).any() else known)}
    if unknown := set(map(str, ranked(labels)[0].tolist())) - known:
        raise FedmooError(
            f'the label "{min(unknown)}" is not in class_names; under privacy, labels must be '
            f"those names, or their positions from 0 to {len(names) - 1}"
        )


def label_names(content: Content) -> list[np.ndarray]:
    """The class name of every sample, piece by piece."""
    vectors = [label_vector("the labels", piece.labels) for piece in content.pieces]
    labels = joined(vectors)
    if len(labels) == 0:
        raise NoSamplesError("it holds no samples")
    codes, _, names = encode_labels(labels, labels[:0], content.class_names, allow_one_class=True)
    return np.split(np.array(names, dtype=TEXT)[codes], np.cumsum(list(map(len, vectors)))[:-1])


def numbered_if_possible(names: np.ndarray) -> np.ndarray:
    """Names that all spell whole numbers become numbers, so that class 10 follows class 9."""
    if all(re.fullmatch("0|-?[1-9][0-9]{0,17}", name) for name in set(names.tolist())):
        return names.astype(np.int64)
    return names


def check_two_classes(labels: np.ndarray, class_names: Sequence[str]) -> None:
    if labels.min() == labels.max():
        raise FedmooError(
            f'all training samples are of one class, "{class_names[labels[0]]}"; two are needed'
        )


def _names_of(values: np.ndarray, class_names: Sequence[str] | np.ndarray) -> tuple[str, ...]:
    names = _text(np.asarray(class_names).ravel())
    unknown = sorted(set(map(str, values.tolist())) - set(names.tolist()))
    if values.dtype.kind == "T" and not unknown:
        names = values
    elif values.dtype.kind == "T" and not np.strings.isdecimal(values).all():
        raise FedmooError(f'the label "{unknown[0]}" is not in class_names')
    else:
        numbers = values.astype(np.int64)
        if numbers.min() >= 0 and numbers.max() < len(names):
            names = names[numbers]
        elif len(names) == len(numbers):
            names = names[numbers.argsort().argsort()]
        else:
            raise FedmooError(
                f"{len(names)} class names do not fit {len(numbers)} different labels "
                f"from {numbers.min()} to {numbers.max()}"
            )
    distinct, counts = np.unique(names, return_counts=True)
    if counts.max() > 1:
        raise FedmooError(f'several classes are named "{distinct[counts.argmax()]}"; rename them')
    return tuple(map(str, names))


def _text(values: np.ndarray) -> np.ndarray:
    """Not of one width, as a single long label would then take that room in every row."""
    items = (v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist())
    return np.array([str(item).strip() for item in items], dtype=TEXT)


def _is_one_hot(y: np.ndarray) -> bool:
    if y.dtype.kind not in "buif" or y.size == 0:
        return False
    return bool(((y == 0) | (y == 1)).all() and (y.sum(axis=1) == 1).all())


def _reject(role: str, y: np.ndarray, bad: np.ndarray, problem: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise FedmooError(f'the label "{y[row]}" in row {row} of {role} {problem}')
