"""What left the sites, or would have if the clients of a simulation were sites."""

from collections.abc import Iterator, Sequence

from fedmoo_app.records.schema import UNSCALED_KINDS
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.report.page import Cell, Part, Table, Text
from fedmoo_app.report.stored import Run
from fedmoo_app.report.words import counted, joined

_UPDATES = "model updates, which are neither masked nor noised and can reveal samples"
_TERMS = {
    "withheld": "columns whose values stayed on the site",
    "unused": "columns that were not used",
    "cleared": "columns that the site cleared for use",
}
_MOST_LISTED = 200


def disclosure_sentences(run: Run) -> Iterator[str]:
    samples = "rows" if run.input_kind == "table" else "samples"
    scores = "counts of scores by class" if run.has_classes else "the sums behind their scores"
    described = joined(list(_described(run)))
    if not (run.has_sites or run.roster or run.summary):
        yield "That is not known, as the run's folder does not say who took part."
    elif not run.has_sites:
        yield "Nothing left this machine: the run was a simulation."
        yield f"Real sites would keep their {samples}, and send {described}."
        yield f"In training they would send {scores}, and {_UPDATES}."
    else:
        yield f"No {samples} left the sites. Before training they sent {described}."
        # A round that was cut short has no line, though updates may have been sent in it.
        sent = "sent" if run.rounds else "may have sent"
        yield f"In training they {sent} {scores}, and {_UPDATES}."
        if withheld := _columns_on_terms(run.cards, "withheld"):
            where = "on the sites that withheld them" if _disagree(run.cards) else "on the sites"
            yield f"The values of {joined([f'“{name}”' for name in withheld])} stayed {where}."


def _described(run: Run) -> Iterator[str]:
    cards, kind = run.cards, run.input_kind
    if kind == "table" and not cards:
        yield from ("column names", "categories")
    elif columns := _columns(cards):
        yield f"the names of {counted(len(columns), 'column')}"
        if categories := _categories(cards):
            yield counted(sum(map(len, categories.values())), "category", "categories")
    else:
        yield "the shape of their data" + (
            "" if kind else " (of a table, its columns and categories)"
        )
    yield "class counts" if run.has_classes else "sample counts"
    if scaled := _scaled(kind, run.has_classes):
        yield f"the mean and deviation of each {scaled}"
    if any(card.complexity for card in cards):
        yield "three scores of how hard their data are"


def _scaled(kind: str, has_classes: bool) -> str:
    inputs = [] if kind in UNSCALED_KINDS else ["feature" if kind in ("table", "") else "channel"]
    return joined(inputs + ([] if has_classes else ["target"]))


def _columns(cards: Sequence[SiteCard]) -> list[str]:
    features = (name.partition("=")[0] for card in cards for name in card.feature_names)
    others = (name for card in cards for name in (card.text_column, *(card.column_terms or ())))
    return [name for name in dict.fromkeys([*features, *others]) if name]


def _categories(cards: Sequence[SiteCard]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for card in cards for name in card.feature_names):
        column, is_category, value = name.partition("=")
        if is_category:
            found.setdefault(column, []).append(value)
    return found


def _columns_on_terms(cards: Sequence[SiteCard], terms: str) -> list[str]:
    stated = (each for card in cards for each in (card.column_terms or {}).items())
    return list(dict.fromkeys(column for column, own in stated if own == terms))


def _disagree(cards: Sequence[SiteCard]) -> bool:
    """Whether a column that one site withheld is a feature at another."""
    used = {name.partition("=")[0] for card in cards for name in card.feature_names}
    return not used.isdisjoint(_columns_on_terms(cards, "withheld"))


def disclosure_parts(run: Run) -> list[Part]:
    rows: list[list[Cell]] = [
        [card.name, what, value] for card in run.cards for what, value in _card(card) if value
    ]
    table = Table("disclosed", "Before training", {"site": "", "what": "", "which": ""}, rows)
    rest = (
        "The run's sites.json has all of it, with each site's priority and costs. Later, a site "
        "also sent its losses, whatever figure the selector or aggregator asked for, and the text "
        "of any error. Every site received the model, the other sites' names, and the united "
        "classes, categories, means and deviations."
    )
    return [table, Text(rest)]


def _card(card: SiteCard) -> Iterator[tuple[str, str]]:
    yield "column names", joined(_columns([card]), _MOST_LISTED)
    yield "shape of a sample", "" if card.feature_names else " by ".join(map(str, card.input_shape))
    categories = _categories([card]).items()
    yield (
        "categories",
        joined([f"{len(own):,} of {name}" for name, own in categories], _MOST_LISTED),
    )
    if card.class_names:
        counts = zip(card.class_names, card.label_counts, strict=True)
        yield "class counts", joined([f"{n:,} of “{name}”" for name, n in counts], _MOST_LISTED)
    else:
        yield "sample count", f"{card.label_counts[0]:,}"
    if scaled := _scaled(card.input_kind, bool(card.class_names)):
        yield "mean and deviation", f"of each {scaled}"
    yield "complexity scores", joined(list(card.complexity or ()))
    for terms, what in _TERMS.items():
        yield what, joined(_columns_on_terms([card], terms), _MOST_LISTED)
