"""What real sites agree on before training: client numbers, classes, features and scaling."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.notes import case_clash, tell_once
from fedmoo_app.data.dataset import check_pixel_levels, pixel_level
from fedmoo_app.data.federation import Federation, Roster
from fedmoo_app.records.site_cards import SiteCard


class Agreement(BaseModel):
    """What the server sends back to every site."""

    names: tuple[str, ...]
    class_names: tuple[str, ...]
    feature_names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, federation: Federation) -> "Agreement":
        return cls(
            names=tuple(federation.roster.names),
            class_names=federation.class_names,
            feature_names=federation.feature_names,
            mean=federation.mean.tolist(),
            std=federation.std.tolist(),
        )


def aligned(values: np.ndarray, own: Sequence[str], agreed: Sequence[str]) -> np.ndarray:
    """The last axis in the agreed order; a category that the site lacks is 0 throughout."""
    if own == agreed:
        return values
    positions = {name: position for position, name in enumerate(agreed)}
    aligned = np.zeros((*values.shape[:-1], len(agreed)), values.dtype)
    aligned[..., [positions[name] for name in own]] = values
    return aligned


def federate(cards: Sequence[SiteCard]) -> Federation:
    """Number the sites by name, unite their classes and features, and pool their scaling."""
    cards = sorted(cards, key=lambda card: card.name)
    _check_compatible(cards)
    class_names = _united([card.class_names for card in cards])
    if len(class_names) < 2:
        raise FedmooError(f"All sites hold only the class {class_names[0]!r}; two are needed.")
    label_counts = np.zeros((len(cards), len(class_names)), np.int64)
    for row, card in zip(label_counts, cards, strict=True):
        row[[class_names.index(name) for name in card.class_names]] = card.label_counts
    roster = Roster(
        names=[card.name for card in cards],
        label_counts=label_counts,
        priorities=np.array([card.priority for card in cards]),
        declared_costs=[card.costs for card in cards],
    )
    features = _united_features(cards)
    for kind, names in (("classes", class_names), ("features", features)):
        for note in case_clash(names, f"among the sites' {kind}"):
            tell_once(f"Note: {note}.")
    means, stds = np.stack(
        [aligned(np.array([card.mean, card.std]), card.feature_names, features) for card in cards],
        axis=1,
    )
    # Taken about one site's mean, so that a feature that is constant everywhere has no spread.
    mean = means[0] + np.average(means - means[0], axis=0, weights=roster.sizes)
    std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, axis=0, weights=roster.sizes))
    return Federation(
        name="sites",
        input_shape=(len(features),) if features else cards[0].input_shape,
        class_names=class_names,
        mean=mean.astype(np.float32),
        std=np.where(std > 0, std, 1).astype(np.float32),
        roster=roster,
        site_complexities=[card.complexity for card in cards],
        feature_names=features,
    )


def _check_compatible(cards: Sequence[SiteCard]) -> None:
    name, count = Counter(card.name for card in cards).most_common(1)[0]
    if count > 1:
        raise FedmooError(f"{count} sites are named {name!r}; give each its own `name`.")
    first = cards[0]
    for card in cards[1:]:
        for one, other in ((first, card), (card, first)):
            if extra := _columns(one) - _columns(other):
                raise FedmooError(
                    f"Site {other.name!r} lacks columns that {one.name!r} has: "
                    f"{', '.join(sorted(extra))}. All sites need the same columns, of one kind."
                )
        if not first.feature_names and card.input_shape != first.input_shape:
            raise FedmooError(
                f"Site {first.name!r} has samples of shape {first.input_shape}, "
                f"but {card.name!r} has {card.input_shape}."
            )
    if len(first.input_shape) == 3:
        check_pixel_levels({f"site {c.name!r}": pixel_level(c.mean, c.std) for c in cards})


def _columns(card: SiteCard) -> set[str]:
    parts = (name.partition("=") for name in card.feature_names)
    return {f"{column!r} ({'categories' if equals else 'numbers'})" for column, equals, _ in parts}


def _united_features(cards: Sequence[SiteCard]) -> tuple[str, ...]:
    """The first site's order of columns, each with every site's categories."""
    columns = dict.fromkeys(name.partition("=")[0] for name in cards[0].feature_names)
    rank = {column: number for number, column in enumerate(columns)}
    names = {name for card in cards for name in card.feature_names}
    return tuple(sorted(names, key=lambda name: (rank[name.partition("=")[0]], name)))


def _united(lists: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """A site's own order if it holds every class, else sorted, numbers by value."""
    everything = {name for names in lists for name in names}
    for names in lists:
        if len(names) == len(everything):
            return names
    return tuple(sorted(everything, key=lambda n: (int(n) if n.isdecimal() else np.inf, n)))
