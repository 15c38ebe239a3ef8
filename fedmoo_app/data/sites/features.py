"""One list of features for sites whose tables disclose different things."""

from collections.abc import Sequence

import numpy as np

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.text import listed
from fedmoo_app.data.conforming import column_kinds
from fedmoo_app.data.encoding import aligned
from fedmoo_app.data.readers.cells import MISSING
from fedmoo_app.data.sites.unit_differences import Measures
from fedmoo_app.data.tables.features import column_of, feature_name
from fedmoo_app.records.site_cards import SiteCard


def united_features(cards: Sequence[SiteCard], warnings: list[str]) -> tuple[str, ...]:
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


def measures_of(cards: Sequence[SiteCard], features: Sequence[str]) -> Measures:
    """A gap is no value, so a site counts for a column by the share of it that is filled."""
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
