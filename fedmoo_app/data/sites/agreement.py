"""What real sites agree on before training: client numbers, classes, features and scaling."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.clients.federation import Federation, Outside, Roster
from fedmoo_app.data.conforming import column_kinds, text_form
from fedmoo_app.data.encoding import aligned
from fedmoo_app.data.inputs import check_pixel_levels, pixel_level
from fedmoo_app.data.readers.cells import MISSING
from fedmoo_app.data.sites.disagreements import (
    STRICT,
    Tolerance,
    disagreements,
    outside_disagreements,
)
from fedmoo_app.data.sites.unit_differences import Measures
from fedmoo_app.data.tables.features import column_of, feature_name
from fedmoo_app.data.tables.gap_codes import united_codes
from fedmoo_app.data.tables.label_copies import copy_warning
from fedmoo_app.data.tables.respelling import respelt_cards
from fedmoo_app.data.tables.subjects import not_for_new_subjects
from fedmoo_app.data.tags import in_tag_order
from fedmoo_app.data.targets import check_same_order
from fedmoo_app.records.conventions import USUAL_CONVENTIONS, Conventions
from fedmoo_app.records.schema import UNSCALED_KINDS, Schema, described
from fedmoo_app.records.site_cards import SiteCard

# Placeholders for a private run's classes, which reveal nothing about any data.
PRESUMED_CLASSES = ("0", "1")
_FEW_UNNAMED = 0.05


class Agreement(BaseModel):
    """What the server sends back to every site."""

    names: tuple[str, ...]
    data: Schema

    @classmethod
    def of(cls, federation: Federation) -> "Agreement":
        return cls(names=tuple(federation.roster.addresses), data=federation.schema)


def federate(
    cards: Sequence[SiteCard],
    inherited: Schema | None = None,
    late: Sequence[str] = (),
    tolerance: Tolerance = STRICT,
    conventions: Conventions = USUAL_CONVENTIONS,
) -> Federation:
    """Number the sites by name, unite their classes and features, and pool their scaling.

    An `inherited` schema stands in for all that; each site has checked that its data fit it.
    So have those named in `late`, which come last, in that order, and have no say in the schema.
    Excluded sites add only their classes. Sites that plainly disagree beyond the `tolerance` are
    refused.
    """
    places = {name: place for place, name in enumerate(late)}
    cards = sorted(cards, key=lambda card: (places.get(card.name, -1), card.name))
    _check_names(cards)
    given = cards
    if not conventions.literal_values:
        cards = respelt_cards(cards, inherited, late)
    copies = {name: card for card in reversed(cards) for name in card.label_copies}
    # A column that one site leaves out is used by none.
    copies |= {n: c for c in reversed(cards) for n in c.label_copies if n not in column_kinds(c)}
    warnings = [
        copy_warning(name, name in column_kinds(card), f" at site {card.name!r}")
        for name, card in copies.items()
    ]
    first = [card for card in cards if card.name not in places]
    pooled = first if conventions.unfiltered_schema else not_excluded(first, tolerance)
    schema = inherited or _pooled(first, pooled, warnings)
    numbers = {name: number for number, name in enumerate(schema.class_names)}
    has_statistics = all(card.has_statistics for card in cards)
    are_withheld = not has_statistics or any(
        len(c.label_counts) < len(c.class_names) for c in cards
    )
    label_counts = np.zeros((len(cards), 1 if are_withheld else len(numbers) or 1), np.int64)
    for row, card in zip(label_counts, cards, strict=True):
        if card.target_kind != schema.target_kind or not numbers.keys() >= set(card.class_names):
            raise FedmooError(f"Site {card.name!r} has other targets than the run.")
        if are_withheld:
            row[0] = card.size
        elif card.label_counts:
            row[[numbers[name] for name in card.class_names] or [0]] = card.label_counts
    holds = label_counts
    if are_withheld:
        holds = np.array([np.isin(schema.class_names, card.class_names) for card in cards])
    roster = Roster(
        names=[card.name for card in cards],
        label_counts=label_counts,
        priorities=np.array([card.priority for card in cards]),
        declared_costs=[card.costs for card in cards],
        unnamed=[card.unnamed for card in cards],
        withholding=frozenset(n for n, card in enumerate(cards) if card.scores != "all"),
    )
    unnamed = sum(card.unnamed for card in cards) / sum(card.size for card in cards)
    if unnamed > _FEW_UNNAMED:
        warnings.append(
            f"{unnamed:.0%} of the training samples are in classes that have too few rows at their "
            "site to be named. Unless another site names its class, a sample neither trains nor "
            "scores. Lower min-category-rows in the sites' node configs, or set schema-from."
        )
    if has_statistics:
        inputs = (
            _measures_of(cards, schema.feature_names) if _are_comparable(cards, schema) else None
        )
        targets = None if schema.class_names else _target_measures(cards)
        refuses = not conventions.lenient
        warnings += disagreements(roster.names, schema, holds, inputs, targets, tolerance, refuses)
    if lone := [card for card in cards if card.is_one_subject]:
        whose = (
            "Each site's"
            if len(lone) == len(cards)
            else f"Site {listed([repr(c.name) for c in lone], 5)}: its"
        )
        warnings.append(not_for_new_subjects(whose, lone[0].subject_column))
    return Federation(
        "sites",
        schema,
        roster,
        site_complexities=[card.complexity for card in cards],
        target_moments=[(card.target_mean, card.target_std) for card in cards],
        cards=given,
        late=len(places),
        base_digests=[card.base_digest for card in cards],
        warnings=warnings,
        subject_columns=frozenset(card.subject_column for card in cards),
        rows_per_subject=float(
            np.average([c.rows_per_subject for c in cards], weights=roster.sizes)
        ),
    )


def with_test_sites(
    federation: Federation, cards: Sequence[SiteCard], tolerance: Tolerance
) -> Federation:
    """Their cards serve only to warn of other units, and to bound the bytes of their scores."""
    cards, schema = sorted(cards, key=lambda card: card.name), federation.schema
    every, warnings = [*federation.cards, *cards], []
    _check_names(every)
    if all(card.has_statistics for card in every) and _are_comparable(every, schema):
        inputs, names = _measures_of(every, schema.feature_names), [card.name for card in every]
        warnings = outside_disagreements(names, len(cards), schema, inputs, tolerance)
    rows = [card.size + sum(card.held_out or (card.size,)) for card in cards]
    outside = Outside(rows, float(np.average([c.rows_per_subject for c in cards], weights=rows)))
    return federation.with_outside([card.name for card in cards], outside, warnings)


def not_excluded(cards: Sequence[SiteCard], tolerance: Tolerance) -> Sequence[SiteCard]:
    """All of them if all are excluded, which is refused later."""
    return [cards[n] for n in tolerance.compared([card.name for card in cards])] or cards


def classes_to_compare(
    cards: Sequence[SiteCard], tolerance: Tolerance
) -> dict[str, tuple[tuple[str, ...], ...]]:
    """For each site with classes too rare to name: the sets of classes that the others name.

    Only that site can tell whether its labels are another coding of them.
    """
    compared = not_excluded(cards, tolerance)
    names = {card.name for card in compared}
    return {
        card.name: tuple(sorted({c.class_names for c in compared if c.name != card.name}))
        for card in cards
        if card.unnamed and (card.name in names or not card.class_names)
    }


def united_layout(cards: Sequence[SiteCard], warnings: list[str]) -> Schema:
    """The sites' joint schema before a private run has statistics. Its classes are placeholders."""
    _check_names(cards)
    cards = sorted(cards, key=lambda card: card.name)
    _check_compatible(cards)
    features = _united_features(cards, warnings)
    shape = (len(features),) if features else cards[0].input_shape
    return cards[0].changed(
        input_shape=shape,
        mean=[0] * shape[0],
        std=[1] * shape[0],
        feature_names=features,
        class_names=PRESUMED_CLASSES if cards[0].target_kind == "class" else (),
    )


def _are_comparable(cards: Sequence[SiteCard], schema: Schema) -> bool:
    return all(
        schema.feature_names if c.feature_names else c.input_shape == schema.input_shape
        for c in cards
    )


def _check_names(cards: Sequence[SiteCard]) -> None:
    name, count = Counter(card.name for card in cards).most_common(1)[0]
    if count > 1:
        raise FedmooError(f"{count} sites are named {name!r}; give each its own `name`.")


def _pooled(every: Sequence[SiteCard], cards: Sequence[SiteCard], warnings: list[str]) -> Schema:
    """The classes of `every` site, and all else from `cards`."""
    _check_compatible(every)
    class_names = _united([card.class_names for card in every])
    if cards[0].target_kind == "class" and len(class_names) < 2:
        if any(card.unnamed for card in cards):
            raise FedmooError(
                "The sites name fewer than two classes, as the others have fewer rows at each than "
                "its min-category-rows. Lower that in their node configs, or set schema-from."
            )
        raise FedmooError(f"All sites hold only the class {class_names[0]!r}; two are needed.")
    features = _united_features(cards, warnings)
    mean, std = _pooled_moments(_measures_of(cards, features))
    if cards[0].input_kind in UNSCALED_KINDS:
        std[:] = 1
    targets: dict[str, Any] = {}
    if cards[0].tag_names:
        targets = {"tag_names": in_tag_order(tag for card in every for tag in card.tag_names)}
    elif cards[0].target_mean:
        moments = _pooled_moments(_target_measures(cards))
        targets = {"target_mean": moments[0].tolist(), "target_std": moments[1].tolist()}
    return cards[0].changed(
        input_shape=(len(features),) if features else cards[0].input_shape,
        mean=mean.astype(np.float32).tolist(),
        std=np.where(std > 0, std, 1).astype(np.float32).tolist(),
        feature_names=features,
        gap_codes=united_codes(cards),
        vocabulary=max(card.vocabulary for card in every),
        class_names=class_names,
        target_levels=max(card.target_levels for card in every),
        **targets,
    )


def _target_measures(cards: Sequence[SiteCard]) -> Measures:
    mean, std = np.stack([np.array([c.target_mean, c.target_std]) for c in cards], axis=1)
    return Measures(np.ones_like(mean) * [[card.size] for card in cards], mean, std)


def _pooled_moments(by_site: Measures) -> tuple[np.ndarray, np.ndarray]:
    means, stds = by_site.mean, by_site.std
    sizes = np.where(by_site.count.any(axis=0), by_site.count, 1)
    # Taken about one site's mean, so that a feature that is constant everywhere has no spread.
    origin = np.take_along_axis(means, (sizes > 0).argmax(axis=0, keepdims=True), axis=0)[0]
    mean = origin + np.average(means - origin, axis=0, weights=sizes)
    return mean, np.sqrt(np.average(stds**2 + (means - mean) ** 2, axis=0, weights=sizes))


def _check_compatible(cards: Sequence[SiteCard]) -> None:
    first = cards[0]
    for card in cards[1:]:
        shared: dict[str, list[Any]] = {
            "samples of shape": [() if c.feature_names else c.input_shape for c in (first, card)],
            "inputs of the kind": [first.input_kind, card.input_kind],
            "targets of the kind": [first.target_kind, card.target_kind],
            "targets of shape": [first.target_shape, card.target_shape],
            "texts in the form of": [text_form(first), text_form(card)],
        }
        if not card.has_inputs_of(first):
            found = [described(c.inputs) or c.input_kind for c in (first, card)]
            shared = {"the inputs": found} | shared
        check_same_order(first.target_names, card.target_names, f"Site {card.name!r}")
        for what, (mine, theirs) in shared.items():
            if mine != theirs:
                raise FedmooError(
                    f"Site {first.name!r} has {what} {mine}, but {card.name!r} has {theirs}."
                )
    if first.input_kind == "image":
        check_pixel_levels({f"site {c.name!r}": pixel_level(c.mean, c.std) for c in cards})


def _united(lists: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """A site's own order if it holds every class, else sorted, numbers by value."""
    everything = {name for names in lists for name in names}
    for names in lists:
        if len(names) == len(everything):
            return names
    return in_natural_order(everything)


def in_natural_order(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda n: (int(n) if n.isdecimal() else np.inf, n)))


def _united_features(cards: Sequence[SiteCard], warnings: list[str]) -> tuple[str, ...]:
    """One site's order of columns, each with every site's categories.

    A column that one site withholds is used by none, unless all who disclose it chose to.
    """
    kinds = {card.name: column_kinds(card) for card in cards}
    terms = {card.name: card.column_terms or {} for card in cards}
    fullest_first = sorted(kinds.values(), key=len, reverse=True)
    rank: dict[str, int] = {}
    names = {name for card in cards for name in card.feature_names}
    for column in dict.fromkeys(column for own in fullest_first for column in own):
        users = {site: own[column] for site, own in kinds.items() if column in own}
        silent = {site: terms[site].get(column, "") for site in kinds if site not in users}
        withholding = [repr(site) for site, term in silent.items() if term == "withheld"]
        if withholding and any(terms[site].get(column) != "cleared" for site in users):
            warnings.append(
                f'No site uses column "{column}", as it is left out at site {listed(withholding)}; '
                "`fedmoo inspect` says why there."
            )
            continue
        _check_one_kind(column, users, silent)
        rank[column] = len(rank)
        names |= {feature_name(column, MISSING)} if "empty" in silent.values() else set()
    if names and not rank:
        raise FedmooError(f"The sites have no column in common. {' '.join(warnings)}")
    kept = (name for name in names if column_of(name) in rank)
    return tuple(sorted(kept, key=lambda name: (rank[column_of(name)], name)))


def _measures_of(cards: Sequence[SiteCard], features: Sequence[str]) -> Measures:
    """A site's weight for a column is the number of its values that are not missing."""
    scalings = [
        aligned(np.array([c.mean, c.std]), c.feature_names or features, features) for c in cards
    ]
    mean, std = np.stack(scalings, axis=1)
    count = np.ones_like(mean) * [[card.size] for card in cards]
    positions = {name: position for position, name in enumerate(features)}
    for site, card in enumerate(cards):
        for column, term in (card.column_terms or {}).items():
            if term == "empty" and feature_name(column, MISSING) in positions:
                mean[site, positions[feature_name(column, MISSING)]] = 1
    for name, position in positions.items():
        if (indicator := positions.get(feature_name(name, MISSING))) is not None:
            count[:, position] *= np.clip(1 - mean[:, indicator], 0, 1)
    return Measures(count, mean, std)


def _check_one_kind(column: str, users: dict[str, str], silent: dict[str, str]) -> None:
    site, kind = next(iter(users.items()))
    if lacking := [other for other, term in silent.items() if not term]:
        raise FedmooError(
            f"Site {lacking[0]!r} lacks columns that {site!r} has: {column!r} ({kind}). All sites "
            "need the same columns, but for those that they list in drop-columns."
        )
    kinds = users | {other: "categories" for other, term in silent.items() if term != "empty"}
    if differing := [other for other in kinds if kinds[other] != kind]:
        raise FedmooError(
            f"Column {column!r} holds {kind} at site {site!r}, but {kinds[differing[0]]} at "
            f"{differing[0]!r}. If the numbers are codes, set category-columns={column}."
        )
