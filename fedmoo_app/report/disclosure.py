"""What left the sites, or would have in a simulation, and the privacy guarantee that covers it."""

from collections.abc import Iterator, Sequence

from fedmoo_app.base.text import counted
from fedmoo_app.data.readers.cells import MISSING
from fedmoo_app.records.schema import UNSCALED_KINDS
from fedmoo_app.records.site_cards import SiteCard
from fedmoo_app.report.page import Cell, Facts, Paragraph, Part, Section, Table
from fedmoo_app.report.stored import Run
from fedmoo_app.report.words import BREAK, joined, quoted
from fedmoo_app.tasks.metrics.ranking import MOST_COLUMNS

COLUMN_TERMS = {
    "withheld": "columns whose values stay on the site",
    "unused": "columns that are not used, and of which no category is named",
    "empty": "columns with too few values to describe",
    "cleared": "columns that the site itself lists in category-columns",
}
_MOST_LISTED = 200
_MASKED = (
    "The run used secure aggregation, so a server that follows the protocol saw only sums of three "
    "or more updates. If fewer than half of the clients that began a round colluded with the "
    "server, it still learned no more than a sum of two or more other clients' updates. Epsilon "
    "does not rely on secure aggregation."
)


def disclosure_sentences(run: Run) -> Iterator[str]:
    if not (run.has_sites or run.roster or run.summary):
        yield "That is not known, because the run's folder does not say who took part."
        return
    sample = "row" if run.input_kind == "table" else "sample"
    described = joined(list(_described(run)))
    if run.has_sites:
        yield f"The {sample}s themselves stayed on the sites."
        yield f"Before training, the sites sent {described}."
        yield from _on_columns(run.cards)
        # A round that was cut short has no line, though updates may have been sent in it.
        sent = "sent" if run.rounds else "may have sent"
    else:
        yield "Nothing did, because the run was a simulation with all the data in one place."
        yield f"Real sites would keep their {sample}s, and send {described}."
        sent = "would send"
    yield BREAK
    if run.is_only_described:
        yield from _of_the_study(run, "sent" if run.has_sites else "would send")
        return
    yield f"During training they {sent} their model updates. {_protection(run, sample)}"
    own = run.summary and run.summary.privacy
    if own and own.noised_scores:
        yield f"For evaluation, they sent noised counts of their test {sample}s."
    if run.config.get("privacy") and not _has_exact_scores(run):
        yield f"They {sent} no exact scores."
    elif _sends_ranks(run):
        yield (
            f"For evaluation, they {sent} the model's output for each held-out {sample} and its "
            f"true class, without saying which {sample} it is."
        )
    else:
        yield f"For evaluation, they {sent} totals over their held-out {sample}s."
    yield from _of_the_study(run, sent)
    criteria = f"{run.config.get('criteria')},{run.config.get('constraints')}".lower()
    if "parity:" in criteria or "opportunity:" in criteria:
        yield (
            f"For fairness, they {sent} each group's counts of {sample}s and of positive "
            "predictions, under a hash of the group's name."
        )


def _of_the_study(run: Run, sent: str) -> Iterator[str]:
    if not (summary := run.summary):
        return
    if summary.data_table:
        yield (
            f"For the table of the data, they {sent} each column's counts, and its quantiles as "
            "means of at least five values."
        )
    if summary.importance:
        yield f"They also {sent} how much their held-out loss rises when a column is permuted."
    if summary.outside_test:
        yield f"The test clients {sent} no update, and evaluated the model on all their samples."


def _has_exact_scores(run: Run) -> bool:
    """A run without the key is of a release whose scores were all exact."""
    if run.config.get("eval-clients") == 0:
        return False
    if run.cards and "exact-scores" in run.config:
        return any(card.scores in ("all", "test") for card in run.cards)
    return bool(run.config.get("exact-scores", True))


def _has_noised_schema(run: Run) -> bool:
    own = run.summary and run.summary.privacy
    is_inherited = run.config.get("schema-from") or run.config.get("init-from")
    return bool(own and own.statistics_noise_multiplier and not is_inherited)


def _protection(run: Run, sample: str) -> str:
    is_masked, own = run.config.get("secure-aggregation"), run.summary and run.summary.privacy
    masks = "The updates are masked, so the server sees only their sum"
    if own and own.private and own.unit == "sample":
        also = ", and masked, so the server sees only their sum" * bool(is_masked)
        return f"The updates are noised to protect each {sample}{also}."
    seen = masks if is_masked else "The updates are neither masked nor noised"
    if own and own.private:
        return f"{seen}, and the server adds noise that protects each client in the model."
    return f"{seen}, {'which' if is_masked else 'and'} can reveal single {sample}s."


def _sends_ranks(run: Run) -> bool:
    """The AUC is computed from single samples' outputs, which releases without it did not send."""
    scores = [line.test or line.validation for line in run.rounds]
    scores += [run.summary.test] if run.summary else []
    if any("auc" in each.model_dump() for each in scores if each):
        return True
    roster = run.roster
    is_older = run.has_sites and not (roster and roster.input_kind)
    is_few = not roster or len(roster.class_names) <= MOST_COLUMNS
    return run.has_classes and is_few and not is_older


def _on_columns(cards: Sequence[SiteCard]) -> Iterator[str]:
    if withheld := _columns_on_terms(cards, "withheld"):
        where = "the sites that withheld them" if _disagree(cards) else "the sites"
        yield f"The values of {quoted(withheld)} stayed on {where}."
    if cleared := [
        name for name in _columns_on_terms(cards, "cleared") if name in _categories(cards)
    ]:
        yield f"Values of {quoted(cleared)} were sent as categories, because a site allowed it."


def _described(run: Run) -> Iterator[str]:
    cards, kind = run.cards, run.input_kind
    if run.config.get("privacy") and run.config.get("schema-from"):
        yield "sample counts"
        return
    if _has_noised_schema(run):
        is_trusted = run.config.get("privacy") == "client"
        statistics = (
            "statistics, to which the server adds noise," if is_trusted else "noised statistics"
        )
        yield from ("sample counts", "the layout of their data", f"{statistics} of its values")
        return
    if kind == "table" and not cards:
        yield from ("column names", "any categories with their counts")
    elif columns := _columns(cards):
        yield f"the names of {counted(len(columns), 'column')}"
        if categories := _categories(cards):
            count = sum(map(len, categories.values()))
            yield counted(count, "category with its count", "categories with their counts")
        if _with_gaps(cards):
            yield "counts of missing values"
    else:
        yield "the shape of their data" + (
            "" if kind else " (of a table, its columns and categories)"
        )
    if run.has_classes and run.config.get("privacy"):
        yield "class names"
    yield "class counts" if run.has_classes and not run.config.get("privacy") else "sample counts"
    if any(card.tag_names for card in cards):
        yield "the names of their tags"
    has_marks = any(card.has_marks for card in cards)
    if scaled := _scaled(kind, run.has_classes or has_marks):
        yield f"the average and spread of each {scaled}"
    if any(card.complexity for card in cards):
        yield "a few scores of how hard their data are to learn"


def _scaled(kind: str, has_classes: bool) -> str:
    unit = {"table": "column of numbers", "": "feature"}.get(kind, "channel")
    inputs = [] if kind in UNSCALED_KINDS else [unit]
    return joined(inputs + ([] if has_classes else ["target"]))


def _columns(cards: Sequence[SiteCard]) -> list[str]:
    features = (name.partition("=")[0] for card in cards for name in card.feature_names)
    others = (name for card in cards for name in (card.text_column, *(card.column_terms or ())))
    return [name for name in dict.fromkeys([*features, *others]) if name]


def _categories(cards: Sequence[SiteCard]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for card in cards for name in card.feature_names):
        column, is_category, value = name.partition("=")
        if is_category and value != MISSING:
            found.setdefault(column, []).append(value)
    return found


def _with_gaps(cards: Sequence[SiteCard]) -> list[str]:
    names = (name.partition("=") for card in cards for name in card.feature_names)
    return list(dict.fromkeys(column for column, _, value in names if value == MISSING))


def _columns_on_terms(cards: Sequence[SiteCard], terms: str) -> list[str]:
    stated = (each for card in cards for each in (card.column_terms or {}).items())
    return list(dict.fromkeys(column for column, own in stated if own == terms))


def _disagree(cards: Sequence[SiteCard]) -> bool:
    """Whether a column that one site withheld is a feature at another."""
    used = {name.partition("=")[0] for card in cards for name in card.feature_names}
    return not used.isdisjoint(_columns_on_terms(cards, "withheld"))


def disclosure_parts(run: Run) -> list[Part]:
    rows: list[list[Cell]] = [
        [card.name, what, value]
        for card in run.cards
        for what, value in _card(card)
        if value
        if what == "sample count"
        or not (run.config.get("privacy") and run.config.get("schema-from"))
    ]
    table = Table("disclosed", "Before training", {"site": "", "what": "", "which": ""}, rows)
    rest = (
        "The run's sites.json has the full list, with each site's priority and costs. During "
        "training, a site also sent its losses and scores, any figure that the selector or the "
        "aggregator asked for, and the text of any error. Every site received the model, the other "
        "sites' names, and the classes, categories, means and deviations of all sites combined."
    )
    if run.is_only_described:
        rest = "The run's sites.json has the full list, with each site's priority and costs."
    if run.config.get("privacy"):
        rest = "The run's sites.json has this list. The section on privacy says what else was sent."
    return [table, Paragraph(rest)]


def _card(card: SiteCard) -> Iterator[tuple[str, str]]:
    yield "column names", joined(_columns([card]), _MOST_LISTED)
    shape = "" if card.feature_names or card.inputs else " by ".join(map(str, card.input_shape))
    yield "shape of a sample", shape
    typical = ", with a typical length" * card.has_statistics
    yield "inputs", joined([f"{each}{typical * bool(each.varying)}" for each in card.inputs])
    if not card.has_statistics:
        yield "sample count", f"{card.size:,}"
        return
    for column, values in _categories([card]).items():
        yield f"categories of {column}", joined([f"“{each}”" for each in values], _MOST_LISTED)
    yield "counts of missing values", joined(_with_gaps([card]), _MOST_LISTED)
    if len(card.label_counts) == len(card.class_names):
        counts = zip(card.class_names, card.label_counts, strict=True)
        yield "class counts", joined([f"{n:,} of “{name}”" for name, n in counts], _MOST_LISTED)
    else:
        yield "sample count", f"{card.label_counts[0]:,}"
    if card.held_out:
        yield "held-out samples", "{:,} for validation and {:,} for testing".format(*card.held_out)
    yield "samples in classes too rare to name", f"{card.unnamed:,}" * bool(card.unnamed)
    yield "tags", joined(list(card.tag_names), _MOST_LISTED)
    if scaled := _scaled(card.input_kind, not card.target_mean):
        yield "average and spread", f"of each {scaled}"
    yield "complexity scores", joined(list(card.complexity or ()))
    for terms, what in COLUMN_TERMS.items():
        yield what, joined(_columns_on_terms([card], terms), _MOST_LISTED)


def privacy_sections(run: Run) -> Iterator[Section]:
    parts: list[Part] = []
    if run.summary and (own := run.summary.privacy):
        figures = {
            "protects each": "subject" if own.subject_columns else own.unit,
            "epsilon": f"{own.epsilon:.3g}" if own.private else "none",
            "delta": f"{own.delta:g}",
            "noise multiplier": f"{own.noise_multiplier:.3g}",
            "sampling rate": f"{own.sampling_rate:.3g}",
            "steps": f"{own.steps:,}",
        }
        if own.statistics_noise_multiplier:
            figures["noise multiplier of the statistics"] = f"{own.statistics_noise_multiplier:.3g}"
        rows: list[list[Cell]] = [[each] for each in own.not_covered]
        table = Table("not-covered", "What the guarantee does not cover", {"not covered": ""}, rows)
        parts += [Paragraph(own.statement), Facts(figures), table]
    if run.config.get("secure-aggregation"):
        parts.append(Paragraph(_MASKED))
    if parts:
        yield Section("Privacy", parts, folded=False)
