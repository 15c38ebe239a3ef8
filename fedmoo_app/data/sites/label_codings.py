"""Whether the sites' labels are codings of the same classes, or other classes."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from fedmoo_app.base.text import finite_number
from fedmoo_app.data.sites.unit_differences import Measures

# Words for the two answers of a test.
_NO = {"no", "n", "false", "f", "negative", "neg", "absent", "well", "healthy", "normal", "control"}
_YES = {"yes", "y", "true", "t", "positive", "pos", "present", "ill", "sick", "diseased", "disease"}
_YES |= {"abnormal", "case"}
# In deviations: by how much an input differs between sites with really different classes, and at
# most between sites whose samples cannot be told apart.
_DIFFERENT, _SAME = 0.75, 0.2

_Classes = frozenset[str]


def look_different(has: np.ndarray) -> bool:
    """No site has every class, and sites share none or all have the same number."""
    sizes, total = has.sum(axis=1), has.any(axis=0).sum()
    if sizes.max() < 2 or sizes.max() == total:
        return False
    return bool((sizes.min() == sizes.max() and total <= 2 * sizes.max()) or _parts(has).any())


def are_plainly_codings(
    classes: Sequence[str], has: np.ndarray, inputs: Measures | None, are_features: bool
) -> bool:
    """`has` is sites x classes, with a class in each row. `inputs` are the same sites'."""
    spellings = [name.casefold().strip(" .") for name in classes]
    held = [frozenset(spellings[number] for number in np.flatnonzero(row)) for row in has]
    everything = frozenset[str]().union(*held)
    if everything in held or len(everything) < 3:
        return False
    if _numbers_against_words(held) or _are_synonyms(held, everything):
        return True
    if (sides := _shifted_numbers(held, everything)) is not None:
        if inputs is None:
            return True
        # What also differs between the sites of one coding says nothing of their classes.
        usual = max(_distance(inputs[side], inputs[side].pooled()) for side in sides)
        return _distance(*(inputs[side].pooled() for side in sides)) < max(_DIFFERENT, 3 * usual)
    parts = _parts(has)
    if parts.max() != 1:
        return False
    sides = [np.flatnonzero(parts == part) for part in (0, 1)]
    first, second = (frozenset[str]().union(*(held[site] for site in side)) for side in sides)
    if first & second or not (len(first) == len(second) and first in held and second in held):
        return False
    if _is_yes_and_no(first) or _is_yes_and_no(second):
        return True
    if _abbreviate(first, second) or _abbreviate(second, first):
        return True
    # Other classes would have other inputs. Pixels' means say too little for that.
    return inputs is not None and are_features and _are_same(*(inputs[s].pooled() for s in sides))


def is_another_coding(own: Collection[str], others: Sequence[Collection[str]]) -> bool:
    """By the names alone, for a site that compares all its classes with other sites' classes."""
    held = [each for each in (own, *others) if each]
    classes = sorted({name for each in held for name in each})
    has = np.array([[name in each for name in classes] for each in held])
    return len(held) > 1 and are_plainly_codings(classes, has, None, False)


def _parts(has: np.ndarray) -> np.ndarray:
    """Numbers the groups of sites that share no class with another group."""
    # Imported only here, as it is slow to import and seldom needed.
    from scipy.sparse import bmat, csgraph, csr_array

    links = csr_array(has[:, has.any(axis=0)])
    parts = csgraph.connected_components(bmat([[None, links], [links.T, None]]), directed=False)[1]
    return np.asarray(parts[: len(has)])


def _numbers_against_words(held: list[_Classes]) -> bool:
    """Ten digits beside 26 letters are other classes, and so is stage 3a beside stage 2."""
    numbers: set[str] = set()
    words: set[str] = set()
    for classes in set(held):
        if all(finite_number(name) is not None for name in classes):
            numbers |= classes
        elif not any(re.match(r"[-+]?\d", name) for name in classes):
            words |= classes
        else:
            return False
    fewest = min(len(numbers), len(words))
    return fewest > 0 and (fewest <= 2 or len(numbers) == len(words))


def _are_synonyms(held: list[_Classes], everything: _Classes) -> bool:
    """A site that has two words for one answer tells them apart."""
    return everything <= _NO | _YES and all(
        len(classes & _NO) <= 1 and len(classes & _YES) <= 1 for classes in held
    )


def _is_yes_and_no(classes: _Classes) -> bool:
    return len(classes) == 2 and bool(classes & _NO and classes & _YES)


def _abbreviate(short: _Classes, long: _Classes) -> bool:
    pairs = zip(sorted(short), sorted(long), strict=True)
    return all(start.isalpha() and word.startswith(start) for start, word in pairs)


def _shifted_numbers(held: list[_Classes], everything: _Classes) -> list[np.ndarray] | None:
    """The sites that count from 0, and those that count from 1 or write -1 for 0."""
    from_zero = frozenset(map(str, range(len(everything) - 1)))
    other = frozenset({"-1", "1"}) if "-1" in everything else everything - {"0"}
    if from_zero | other != everything or other - from_zero - {"-1", str(len(from_zero))}:
        return None
    sides = [np.flatnonzero([each == coding for each in held]) for coding in (from_zero, other)]
    fit = all(each <= from_zero or each <= other for each in held)
    return sides if fit and all(map(len, sides)) else None


def _distance(first: Measures, second: Measures) -> float:
    """The largest difference of means in deviations, less what chance gives."""
    varies = (first.std > 0) & (second.std > 0)
    spread = np.sqrt((first.std**2 + second.std**2) / 2)
    apart = np.abs(first.mean - second.mean) / np.where(varies, spread, np.inf)
    return float(np.max(apart - 2 * _error(first, second), initial=0))


def _are_same(first: Measures, second: Measures) -> bool:
    """The samples must be enough to show a difference."""
    error = _error(first, second)
    varies = (first.std > 0) & (second.std > 0)
    stretch = np.abs(np.log(first.std[varies] / second.std[varies])) - 3 * error[varies]
    is_telling = varies.any() and error.min() < 0.35
    gap = np.abs(first.mean - second.mean)
    is_constant_apart = ~varies & (gap > first.std + second.std) & (error < 1)
    return bool(
        is_telling
        and _distance(first, second) < 2 * _SAME
        and np.median(stretch) < _SAME
        and not is_constant_apart.any()
    )


def _error(first: Measures, second: Measures) -> np.ndarray:
    return np.asarray(np.sqrt(1 / first.count.clip(1e-9) + 1 / second.count.clip(1e-9)))
