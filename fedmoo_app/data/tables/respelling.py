"""Brings sites and datasets to the spellings and gap codes of the schema that they share."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedmoo_app.data.dataset import Dataset, Stored
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.readers.cells import MISSING
from fedmoo_app.data.tables.features import feature_name
from fedmoo_app.data.tables.gap_codes import are_among, codes_of
from fedmoo_app.data.tables.spellings import matched, spelling_key, usual_spellings
from fedmoo_app.records.schema import Schema
from fedmoo_app.records.site_cards import SiteCard


def respelt_cards(
    cards: Sequence[SiteCard], inherited: Schema | None, late: Collection[str]
) -> list[SiteCard]:
    """With the spelling of `inherited`, or else of the most rows. `late` sites have no say."""
    weights = [card.name not in late for card in cards]
    classes = _agreed(
        [
            {n: weight * rows for n, rows in zip(c.class_names, c.label_counts, strict=False)}
            for c, weight in zip(cards, weights, strict=True)
        ],
        inherited.class_names if inherited else (),
    )
    by_card = [
        _by_column(zip(c.feature_names, weight * c.size * np.array(c.mean), strict=False))
        for c, weight in zip(cards, weights, strict=True)
    ]
    fixed = _by_column((name, 0) for name in (inherited.feature_names if inherited else ()))
    features = {
        feature_name(column, name): feature_name(column, usual)
        for column in {column for own in by_card for column in own}
        for name, usual in _agreed([own[column] for own in by_card], fixed[column]).items()
    }
    return [
        card.model_copy(
            update={
                "class_names": _renamed(card.class_names, classes),
                "feature_names": _renamed(card.feature_names, features),
            }
        )
        for card in cards
    ]


def respelt(dataset: Dataset, schema: Schema, options: ReadOptions) -> Dataset:
    """With the schema's names for its classes, and gaps for the codes that the schema has."""
    if options.conventions.literal_values:
        return dataset
    if dataset.columns and dataset.feature_names == schema.feature_names:
        x_train, x_test = (_without_codes(x, schema) for x in (dataset.x_train, dataset.x_test))
        dataset = replace(dataset, x_train=x_train, x_test=x_test)
    names = matched(dataset.class_names, schema.class_names)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    # Other data have merged their spellings already, so what they tell apart stays apart.
    if tuple(names) == dataset.class_names or (
        len(numbers) < len(names) and not options.is_private
    ):
        return dataset
    merged = np.array([numbers[name] for name in names])
    return replace(
        dataset,
        schema=dataset.schema.changed(class_names=tuple(numbers)),
        y_train=merged[dataset.y_train],
        y_test=merged[dataset.y_test],
    )


def _without_codes(x: Stored, schema: Schema) -> Stored:
    assert isinstance(x, np.ndarray)
    codes, given = codes_of(schema), x
    positions = {name: position for position, name in enumerate(schema.feature_names)}
    for name in codes.keys() & positions.keys():
        if "=" not in name and (rows := are_among(x[:, positions[name]], codes[name])).any():
            x = x.copy() if x is given else x
            x[rows, positions[name]] = np.nan
            if (indicator := positions.get(feature_name(name, MISSING))) is not None:
                x[rows, indicator] = 1
    return x


def _agreed(by_site: Sequence[Mapping[str, float]], fixed: Collection[str]) -> dict[str, str]:
    """Names that one site tells apart stay apart."""
    totals: dict[str, float] = defaultdict(float)
    apart = set(fixed)
    for counts in by_site:
        keys = Counter(map(spelling_key, counts))
        apart |= {name for name in counts if keys[spelling_key(name)] > 1}
        for name, count in counts.items():
            totals[name] += count
    return usual_spellings(totals, apart)


def _by_column(features: Iterable[tuple[str, float]]) -> dict[str, dict[str, float]]:
    categories: dict[str, dict[str, float]] = defaultdict(dict)
    for feature, rows in features:
        column, equals, category = feature.partition("=")
        if equals:
            categories[column][category] = rows
    return categories


def _renamed(names: Sequence[str], usual: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(usual.get(name, name) for name in names)
