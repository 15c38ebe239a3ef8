"""Names the sites whose units or labels differ from the others'.

It needs only what sites disclose, so a simulation gets the same checks as real sites.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fedmoo_app.base.text import listed
from fedmoo_app.data.dataset import Dataset, rows_by
from fedmoo_app.data.identifiers import TELLING_ROWS
from fedmoo_app.data.inputs import UNIT_RATIO, moments
from fedmoo_app.records.schema import Schema

# Degrees Fahrenheit and pounds are not much more than this above Celsius and kilograms.
_SMALLEST_FACTOR = 1.7
_MOST_WARNINGS, _MOST_UNNAMED = 5, 100


@dataclass(frozen=True)
class Measures:
    """Sites x features, or sites x targets: how many values there are, and their moments."""

    count: np.ndarray
    mean: np.ndarray
    std: np.ndarray


def disagreements(
    sites: Sequence[str],
    schema: Schema,
    label_counts: np.ndarray,
    inputs: Measures | None,
    targets: Measures | None,
) -> list[str]:
    found: list[str] = []
    for measures, names in ((inputs, _input_names(schema)), (targets, _target_names(schema))):
        for position, name in names.items() if measures else ():
            assert measures is not None
            known = np.flatnonzero(measures.count[:, position] >= TELLING_ROWS)
            mean, std = measures.mean[known, position], measures.std[known, position]
            found += _on_units(name, np.array(sites, object)[known], mean, std)
    if len(found) > _MOST_WARNINGS:
        rest = len(found) - _MOST_WARNINGS + 1
        found[_MOST_WARNINGS - 1 :] = [f"The sites differ as widely in {rest:,} more columns."]
    return [*_on_labels(sites, schema.class_names, label_counts > 0), *found]


def simulated_disagreements(dataset: Dataset) -> list[str]:
    """Among the sites that a dataset came from."""
    if len(dataset.site_names) < 2:
        return []
    schema, x, y = dataset.schema, dataset.x_train, dataset.y_train
    groups = rows_by(dataset.site_train)
    inputs = _measured(x, groups) if isinstance(x, np.ndarray) and _input_names(schema) else None
    targets = _measured(y.reshape(len(y), -1), groups) if _target_names(schema) and y.size else None
    counts = np.stack([dataset.label_counts(rows) for rows in groups])
    return disagreements(dataset.site_names, schema, counts, inputs, targets)


def _measured(x: np.ndarray, groups: list[np.ndarray]) -> Measures:
    values = np.zeros((3, len(groups), x.shape[-1]))
    for site, rows in enumerate(groups):
        if len(rows) >= TELLING_ROWS:
            own = x[rows]
            values[0, site] = (own == own).sum(axis=0) if x.ndim == 2 else len(rows)
            values[1:, site] = moments(own)
    return Measures(*values)


def _input_names(schema: Schema) -> dict[int, str]:
    """Pixels have a check of their own."""
    if schema.input_kind == "table" and schema.feature_names:
        named = enumerate(schema.feature_names)
        return {position: f'Column "{name}"' for position, name in named if "=" not in name}
    word = {"table": "Feature", "signal": "Channel"}.get(schema.input_kind)
    count = schema.input_shape[0] if word and schema.input_shape[0] <= _MOST_UNNAMED else 0
    return {position: f"{word} {position}" for position in range(count)}


def _target_names(schema: Schema) -> dict[int, str]:
    if schema.target_kind != "real" or len(schema.target_shape) > 1:
        return {}
    names = [f'"{name}"' for name in schema.target_names] or range(schema.target_size)
    return {position: f"Target {name}" for position, name in enumerate(names)}


def _on_units(name: str, sites: np.ndarray, mean: np.ndarray, std: np.ndarray) -> Iterator[str]:
    """Another unit opens a gap among the sites, where other people only shift them."""
    size = np.hypot(mean, std)
    order = [site for site in np.argsort(size, kind="stable") if std[site] > 0]

    def at(group: Sequence[int]) -> str:
        typical = np.median([mean[s] if abs(mean[s]) > std[s] else size[s] for s in group])
        return f"{_rounded(typical)} at {_sites(sites[sorted(group)].tolist())}"

    steps = [(size[b] / size[a], n) for n, (a, b) in enumerate(pairwise(order), 1)]
    if steps:
        factor, cut = max(steps)
        low, high = order[cut - 1], order[cut]
        is_apart = abs(mean[high] - mean[low]) > 1.5 * (std[low] + std[high])
        is_alike = 1 / 2.5 < std[high] / std[low] / factor < 2.5
        if factor > UNIT_RATIO or (factor > _SMALLEST_FACTOR and is_apart and is_alike):
            few, many = sorted((order[:cut], order[cut:]), key=len)
            yield f"{name} is around {at(few)}, but {at(many)}. Check that all use one unit."
    zero = sites[size == 0].tolist()
    if zero and order and np.median(mean[order] - 3 * std[order]) > 1:
        yield (
            f"{name} is 0 throughout at {_sites(zero)}, but around {at(order)}. If 0 means "
            "unmeasured, empty those cells, or list the column in drop-columns."
        )


def _on_labels(sites: Sequence[str], classes: Sequence[str], has: np.ndarray) -> Iterator[str]:
    """Where no site has every class, and sites share none or all have the same number."""
    sizes = has.sum(axis=1)
    if not classes or sizes.max() < 2 or sizes.max() == has.any(axis=0).sum():
        return
    # Imported only here, as it is slow to import and seldom needed.
    from scipy.sparse import bmat, csgraph, csr_array

    links = csr_array(has[:, has.any(axis=0)])
    parts = csgraph.connected_components(bmat([[None, links], [links.T, None]]), directed=False)[0]
    if parts == 1 and (sizes.min() < sizes.max() or has.any(axis=0).sum() > 2 * sizes.max()):
        return
    by_classes: dict[tuple[int, ...], list[str]] = {}
    for site, row in zip(sites, has, strict=True):
        by_classes.setdefault(tuple(np.flatnonzero(row)), []).append(site)
    groups = [
        f"{listed([classes[number] for number in numbers], 6)} at {_sites(names)}"
        for numbers, names in list(by_classes.items())[:_MOST_WARNINGS]
    ]
    yield (
        f"The sites' labels differ: {'; '.join(groups)}. They count as {len(classes):,} classes. "
        "If they are codings of the same ones, match them with label-map, as in "
        "label-map=0:well/1:ill."
    )


def _sites(names: list[str]) -> str:
    return f"site{'s' * (len(names) > 1)} {listed([repr(name) for name in names], 6)}"


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"
