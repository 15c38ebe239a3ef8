"""Refuses sites whose units or label codings plainly differ, and warns where that is in doubt.

It needs only what sites disclose, so a simulation gets the same checks as real sites.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.dataset import Dataset, rows_by
from fedmoo_app.data.inputs import moments
from fedmoo_app.data.readers.cells import MISSING, listed_names
from fedmoo_app.data.sites.label_codings import are_plainly_codings, look_different
from fedmoo_app.data.sites.unit_differences import Measures, UnitCheck
from fedmoo_app.data.tables.gap_codes import is_code
from fedmoo_app.data.tables.identifiers import TELLING_ROWS
from fedmoo_app.data.tables.spellings import matched
from fedmoo_app.records.schema import UNSCALED_KINDS, Schema

_MOST_FINDINGS, _MOST_UNNAMED = 5, 100
_BINARY_CODINGS = ((0, 1), (1, 2), (-1, 1))


class DisagreementError(FedmooError):
    """The sites' data plainly differ in a way that would spoil the model."""


@dataclass(frozen=True)
class Tolerance:
    """The keys that say which differences between sites do not count."""

    accept_differences: str = ""
    label_column: str = "label"
    excluded_clients: str = ""

    def accepts(self, name: str) -> bool:
        # Compared as text, since a column's name may itself hold a comma.
        accepted = f",{','.join(listed_names(self.accept_differences))},"
        return ",all," in accepted or f",{','.join(listed_names(name))}," in accepted

    def compared(self, sites: Sequence[str]) -> np.ndarray:
        excluded = set(matched(map(str.strip, self.excluded_clients.split(",")), sites))
        return np.flatnonzero([name not in excluded for name in sites])


STRICT = Tolerance()


class _Finding(NamedTuple):
    # The name by which accept-differences accepts it.
    key: str
    text: str
    is_plain: bool = False


def disagreements(
    sites: Sequence[str],
    schema: Schema,
    label_counts: np.ndarray,
    inputs: Measures | None,
    targets: Measures | None,
    tolerance: Tolerance,
    refuses: bool,
) -> list[str]:
    """Returns the warnings. Unless it `refuses`, plain differences are among them."""
    kept = tolerance.compared(sites)
    if len(kept) < 2:
        return []
    names, label_counts = np.array(sites, object)[kept], label_counts[kept]
    inputs, targets = (each and each[kept] for each in (inputs, targets))
    found = list(_on_labels(names, schema, label_counts, inputs, tolerance.label_column))
    if found and found[0].is_plain:
        # Under two codings, the class counts cannot tell why the inputs differ.
        label_counts = label_counts[:, :0]
    if inputs and (columns := input_columns(schema)):
        is_whole = not schema.feature_names and schema.input_shape[0] > _MOST_UNNAMED
        found += _on_units(names, _as_one(inputs) if is_whole else inputs, columns, label_counts)
    if targets and not tolerance.accepts(tolerance.label_column):
        found += _on_units(names, targets, _target_columns(schema, tolerance), label_counts)
    found = [each for each in found if not tolerance.accepts(each.key)]
    if refuses and (plain := [each for each in found if each.is_plain]):
        keys = [tolerance.accept_differences.strip(), *(each.key for each in plain)]
        accepted = ",".join(dict.fromkeys(filter(None, keys))) if len(plain) <= 10 else "all"
        raise DisagreementError(
            f"{' '.join(_first_few(plain))} If the difference is real, set "
            f'accept-differences="{accepted}".'
        )
    return _first_few(found)


def simulated_disagreements(
    dataset: Dataset, tolerance: Tolerance = STRICT, refuses: bool = True
) -> list[str]:
    """Compares the sites that a simulation's dataset came from."""
    if len(dataset.site_names) < 2:
        return []
    schema, x, y = dataset.schema, dataset.x_train, dataset.y_train
    groups = [dataset.usable("train", rows) for rows in rows_by(dataset.site_train)]
    inputs = _measured(x, groups) if isinstance(x, np.ndarray) and input_columns(schema) else None
    has_targets = _target_columns(schema, tolerance) and y.size
    targets = _measured(y.reshape(len(y), -1), groups) if has_targets else None
    counts = np.stack([dataset.label_counts(rows) for rows in groups])
    return disagreements(dataset.site_names, schema, counts, inputs, targets, tolerance, refuses)


def outside_disagreements(
    sites: Sequence[str], tested: int, schema: Schema, inputs: Measures, tolerance: Tolerance
) -> list[str]:
    """Warnings on the units at the last `tested` sites, which are test clients.

    They are never refused, as an outside test is there to show how the model fares on other data.
    """
    is_whole = not schema.feature_names and schema.input_shape[0] > _MOST_UNNAMED
    if schema.input_kind != "table" or is_whole:
        return []

    def found(kept: np.ndarray) -> list[_Finding]:
        names, no_classes = np.array(sites, object)[kept], np.zeros((len(kept), 0))
        return list(_on_units(names, inputs[kept], input_columns(schema), no_classes))

    def gist(finding: _Finding) -> str:
        return finding.text.partition(" at site")[0]

    kept = tolerance.compared(sites)
    training = kept[kept < len(sites) - tested]
    known = set(map(gist, found(training))) if len(training) > 1 else set()
    return _first_few(
        [
            each
            for each in found(kept)
            if any(repr(name) in each.text for name in sites[-tested:])
            and not (gist(each) in known or tolerance.accepts(each.key))
        ]
    )


def simulated_outside_disagreements(
    training: Dataset, tested: Dataset, tolerance: Tolerance
) -> list[str]:
    if training.schema.input_kind != "table" or training.is_lazy:
        return []
    parts = [_measured(np.asarray(d.x_train), rows_by(d.site_train)) for d in (training, tested)]
    inputs = Measures(
        *(np.concatenate([getattr(each, n) for each in parts]) for n in ("count", "mean", "std"))
    )
    sites = [*training.site_names, *tested.site_names]
    return outside_disagreements(sites, len(tested.site_names), training.schema, inputs, tolerance)


def _first_few(found: list[_Finding]) -> list[str]:
    texts = [each.text for each in found]
    if len(texts) > _MOST_FINDINGS:
        rest = len(texts) - _MOST_FINDINGS + 1
        texts[_MOST_FINDINGS - 1 :] = [f"The sites differ as widely in {rest:,} more columns."]
    return texts


def _measured(x: np.ndarray, groups: list[np.ndarray]) -> Measures:
    values = np.zeros((3, len(groups), x.shape[-1]))
    for site, rows in enumerate(groups):
        if len(rows):
            own = x[rows]
            values[0, site] = (own == own).sum(axis=0) if x.ndim == 2 else len(rows)
            values[1:, site] = moments(own)
    return Measures(*values)


def _as_one(inputs: Measures) -> Measures:
    whole = inputs.pooled(axis=1)
    return Measures(inputs.count[:, :1], whole.mean, whole.std)


def input_columns(schema: Schema) -> dict[int, tuple[str, str]]:
    """By position: its key, and its title in a message. Pixels have a check of their own."""
    if schema.input_kind == "table" and schema.feature_names:
        named = enumerate(schema.feature_names)
        return {position: (name, f'Column "{name}"') for position, name in named if "=" not in name}
    if schema.input_kind in (*UNSCALED_KINDS, "image"):
        return {}
    if schema.input_shape[0] > _MOST_UNNAMED:
        return {0: ("inputs", "A value of the inputs")}
    word = "Feature" if schema.input_kind == "table" else "Channel"
    return {n: (f"{word.lower()}-{n}", f"{word} {n}") for n in range(schema.input_shape[0])}


def _target_columns(schema: Schema, tolerance: Tolerance) -> dict[int, tuple[str, str]]:
    if schema.target_kind != "real" or len(schema.target_shape) > 1:
        return {}
    if schema.target_names:
        return {n: (name, f'Target "{name}"') for n, name in enumerate(schema.target_names)}
    return {n: (tolerance.label_column, f"Target {n}") for n in range(schema.target_size)}


def _on_units(
    sites: np.ndarray,
    measures: Measures,
    columns: dict[int, tuple[str, str]],
    label_counts: np.ndarray,
) -> Iterator[_Finding]:
    check = UnitCheck(measures, {n: key for n, (key, _) in columns.items()}, label_counts)
    for position, (key, title) in columns.items():
        own = measures[:, np.array(position)]
        if coded := _on_binary_coding(sites, own, key, title):
            yield coded
        elif gap := check.gap(position):
            few, many = (_around(sites, own, side) for side in sorted(gap[:2], key=len))
            remedy = "Check that all use one unit."
            if gap.is_plain:
                remedy = "Convert the values so that all sites use one unit."
            yield _Finding(key, f"{title} is around {few}, but {many}. {remedy}", gap.is_plain)
        is_telling = own.count >= TELLING_ROWS
        zero = sites[is_telling & (own.mean == 0) & (own.std == 0)].tolist()
        others = np.flatnonzero(is_telling & (own.std > 0))
        if zero and len(others) and np.median(own.mean[others] - 3 * own.std[others]) > 1:
            yield _Finding(
                key,
                f"{title} is 0 throughout at {_sites(zero)}, but around "
                f"{_around(sites, own, others)}. If 0 means unmeasured, empty those cells, or list "
                "the column in drop-columns.",
            )
        constant = (own.count > 2.5) & (own.std == 0) & (len(others) > 0)
        for code in filter(is_code, np.unique(own.mean[constant])):
            if (abs(code - own.mean[others]) > 5 * own.std[others]).all():
                coding = sites[constant & (own.mean == code)].tolist()
                yield _Finding(
                    key,
                    f"{title} is {code:.7g} throughout at {_sites(coding)}, but around "
                    f"{_around(sites, own, others)}. If that means unmeasured, set "
                    f"missing-values={key}:{code:.7g}.",
                    is_plain=True,
                )


def _on_binary_coding(sites: np.ndarray, own: Measures, key: str, title: str) -> _Finding | None:
    """A column of only the values a and b has the variance (mean - a) * (b - mean)."""
    varies, groups, shares = own.std > 0, {}, []
    for low, high in _BINARY_CODINGS:
        fits = varies & (abs((own.mean - low) * (high - own.mean) - own.std**2) < 1e-5)
        if own.count[fits].sum() >= TELLING_ROWS:
            groups[f"{low}/{high}"] = fits
            shares.append((own[fits].pooled().mean[0] - low) / (high - low))
    others = varies & ~np.any([*groups.values()], axis=0)
    if len(groups) < 2 or (own.count[others] >= TELLING_ROWS).any():
        return None
    places = ", but ".join(f"{n} at {_sites(sites[fits].tolist())}" for n, fits in groups.items())
    # Grades from 0 to 2 may be low at one site and high at another, but hardly in equal shares.
    is_plain = bool(np.ptp(shares) < 0.2 or {"sex", "gender"} & {*key.split("_")})
    advice = "Recode it" if is_plain else "If these are codings of the same answers, recode it"
    return _Finding(key, f"{title} is coded {places}. {advice} so that all sites agree.", is_plain)


def _on_labels(
    sites: np.ndarray, schema: Schema, counts: np.ndarray, inputs: Measures | None, column: str
) -> Iterator[_Finding]:
    classes = schema.class_names
    if not classes:
        return
    has = (counts > 0) & (np.array(classes) != MISSING)
    naming = np.flatnonzero(has.any(axis=1))
    if len(naming) < 2:
        return
    has, is_table = has[naming], schema.input_kind == "table"
    # A simulation does not measure pixels.
    inputs = inputs[naming] if inputs and input_columns(schema) else None
    is_plain = are_plainly_codings(classes, has, inputs, is_table)
    if not (is_plain or look_different(has)):
        return
    by_classes: dict[tuple[int, ...], list[str]] = {}
    for site, row in zip(sites[naming], has, strict=True):
        by_classes.setdefault(tuple(np.flatnonzero(row)), []).append(site)
    groups = [
        f"{listed([classes[number] for number in numbers], 6)} at {_sites(names)}"
        for numbers, names in list(by_classes.items())[:_MOST_FINDINGS]
    ]
    advice = "Match the codings" if is_plain else "If they are codings of the same ones, match them"
    yield _Finding(
        column,
        f'The sites\' labels differ in column "{column}": {"; ".join(groups)}. They count as '
        f"{len(classes):,} classes. {advice} with label-map, in the run or in a site's node "
        "config, as in label-map=0:well/1:ill.",
        is_plain,
    )


def _around(sites: np.ndarray, own: Measures, group: np.ndarray) -> str:
    mean, std = own.mean[group], own.std[group]
    typical = np.median(np.where(np.abs(mean) > std, mean, np.hypot(mean, std)))
    return f"{float(f'{typical:.3g}'):,g} at {_sites(sites[np.sort(group)].tolist())}"


def _sites(names: list[str]) -> str:
    return f"site{'s' * (len(names) > 1)} {listed([repr(name) for name in names], 6)}"
