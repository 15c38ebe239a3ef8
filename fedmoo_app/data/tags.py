"""Words' tags as numbers. A sentence's row is padded with `NO_TAG`."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed

NO_TAG = -1
OUTSIDE = "O"
_MOST_TAGS = 1000


def in_tag_order(names: Iterable[str]) -> tuple[str, ...]:
    """O, and then the tags of each kind of entity."""
    return tuple(sorted(set(names), key=lambda n: (n != OUTSIDE, n.partition("-")[2], len(n), n)))


def tags_among(sentences: Iterable[Sequence[str]], notes: list[str]) -> tuple[str, ...]:
    names = in_tag_order(tag for tags in sentences for tag in tags) or (OUTSIDE,)
    if len(names) > _MOST_TAGS:
        raise FedmooError(f"it has {len(names):,} different tags; the limit is {_MOST_TAGS:,}")
    if all(name.isdecimal() for name in names):
        notes.append(
            "the tags are numbers, so f1 counts words and not entities; name them, as with "
            "label-map=0:O/1:B-PER/2:I-PER"
        )
    return names


def tag_numbers(sentences: Sequence[Sequence[str]], names: Sequence[str]) -> NDArray[np.int64]:
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := {tag for tags in sentences for tag in tags} - numbers.keys():
        raise FedmooError(
            f"the model does not know the tags {listed(sorted(unknown))}. It knows {listed(names)}"
        )
    y = np.full((len(sentences), max([1, *map(len, sentences)])), NO_TAG, np.int64)
    for row, tags in zip(y, sentences, strict=True):
        row[: len(tags)] = [numbers[tag] for tag in tags]
    return y


def renumbered(y: np.ndarray, own: Sequence[str], agreed: Sequence[str]) -> np.ndarray:
    """A tag that was not agreed on becomes the first."""
    numbers = [agreed.index(name) if name in agreed else 0 for name in own]
    return np.asarray(np.array([*numbers, NO_TAG])[y])


def common_tags(y: np.ndarray, names: Sequence[str], least_rows: int) -> tuple[str, ...]:
    """Those that are in enough sentences for a site to name them."""
    common = (name for n, name in enumerate(names) if (y == n).any(axis=1).sum() >= least_rows)
    return tuple(common) or (OUTSIDE,)
