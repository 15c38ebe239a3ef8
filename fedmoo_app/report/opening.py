"""The opening of a report: its chart, its warnings, and the answers to four questions."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from fedmoo_app.base.cost import MEGABYTE
from fedmoo_app.base.text import counted
from fedmoo_app.records.results import STOPS
from fedmoo_app.report.baselines import difference, gain_parts, gain_sentences
from fedmoo_app.report.disclosure import disclosure_parts, disclosure_sentences
from fedmoo_app.report.page import Chart, Notice, Paragraph, Part, Section, Topic
from fedmoo_app.report.scores import final_score, quality_sentences, score_parts
from fedmoo_app.report.seeds import Repeats, interval_of, mean
from fedmoo_app.report.stored import Run
from fedmoo_app.report.summary import pilot_sentences, saved_round_sentences, skipped_sentences
from fedmoo_app.report.words import duration_text, joined, money_text, paragraphs, traffic_text

_MOST_LEADERS, _MOST_WARNINGS = 3, 8


def opening_section(settings: Sequence[Repeats], charts: Iterable[Chart]) -> Section:
    """Where there are several settings, it describes the best one on each dataset."""
    rankings = _rankings(settings)
    told = rankings[:_MOST_LEADERS]
    parts: list[Part] = [*charts, *_first_warnings(settings)]
    if settings[1:]:
        parts += [Paragraph(" ".join(_choice(ranking))) for ranking in told]
        if rest := len(rankings) - len(told):
            parts.append(Paragraph(f"The tables below cover {counted(rest, 'more dataset')}."))
    if any(run.summary and run.summary.personal for each in settings for run in each.runs):
        parts.append(
            Paragraph(
                "Because personalise is set, the scores are those of the clients' own models."
            )
        )
    best, noun = [ranking[0] for ranking in told], told[0][0].noun
    # The simulation that scored best must not hide that other runs were on real sites.
    on_sites = [each for each in settings if each.first.has_sites]
    disclosing = [*best, *(s for s in on_sites[:_MOST_LEADERS] if s not in best)]
    parts += [
        _answer("How good is the model?", best, quality_sentences),
        _answer(f"Did each {noun} gain over training alone?", best, gain_sentences),
        _answer("What did it cost?", best, cost_sentences),
        _answer("What left the sites?", disclosing, lambda each: disclosure_sentences(each.first)),
    ]
    return Section("In short", parts, folded=False)


def result_sections(settings: Sequence[Repeats]) -> Iterator[Section]:
    """The tables behind the answers."""
    for best, *_ in _rankings(settings)[:_MOST_LEADERS]:
        which = f": {best.label}" if settings[1:] else ""
        for title, parts in ((f"Each {best.noun}", gain_parts), ("Scores", score_parts)):
            if listed := list(parts(best)):
                yield Section(title + which, listed, folded=bool(which))
        if best.first.cards:
            yield Section(f"What each site disclosed{which}", disclosure_parts(best.first))


def described_sections(run: Run) -> Iterator[Section]:
    """What stands below the table of a run without rounds."""
    settings, told = [Repeats(run.name, [run])], paragraphs(disclosure_sentences(run))
    parts: list[Part] = [*_first_warnings(settings), Topic("What left the sites?", told)]
    yield Section("In short", parts, folded=False)
    yield from remark_sections(settings)
    if run.cards:
        yield Section("What each site disclosed", disclosure_parts(run))


def _answer(
    question: str, settings: Sequence[Repeats], sentences: Callable[[Repeats], Iterable[str]]
) -> Topic:
    is_told_apart = len({each.label for each in settings}) == len(settings)
    names: dict[tuple[str, ...], list[str]] = {}
    for each in settings:
        names.setdefault(paragraphs(sentences(each)), []).append(
            each.label if is_told_apart else each.name
        )
    if len(names) == 1:
        return Topic(question, next(iter(names)))
    return Topic(question, [f"{joined(own)}: {' '.join(text)}" for text, own in names.items()])


def _rankings(settings: Sequence[Repeats]) -> list[list[Repeats]]:
    """Settings of one metric, dataset and label, the best first."""
    comparable: dict[object, list[Repeats]] = {}
    for each in settings:
        run = each.first
        label = [run.config.get(key) or "" for key in ("label-column", "label-map")]
        comparable.setdefault((each.metric, run.data_name, *label), []).append(each)
    rankings = list(map(_ranked, comparable.values()))
    return [ranking for ranking in rankings if ranking[0].finals] or rankings


def _ranked(settings: Sequence[Repeats]) -> list[Repeats]:
    metric, split = settings[0].metric, _deciding_split(settings)
    return sorted(
        settings, key=lambda s: (metric.badness(s.score(metric.name, split)), not s.finals)
    )


def _deciding_split(settings: Sequence[Repeats]) -> str:
    """Choosing by the test score would flatter the test score of the one chosen."""
    finished = [each for each in settings if each.finals]
    is_validated = all(each.scores(each.metric.name, "validation") for each in finished)
    return "validation" if is_validated else "test"


def _choice(ranking: Sequence[Repeats]) -> Iterator[str]:
    best, metric = ranking[0], ranking[0].metric
    scores = [score for each in ranking if (score := final_score(each, metric.name))]
    if not (scores[1:] and final_score(best, metric.name)):
        yield f"On {best.first.data_name or 'this data'}, the answers are about “{best.name}”."
        return
    split = _deciding_split(ranking)
    yield (
        f"Of {len(scores):,} settings on {best.first.data_name}, the answers are about the one "
        f"with the {metric.best} {split} {metric.label}: “{best.name}”."
    )
    if split == "test":
        yield "It was chosen on the test samples, so it may do a little worse on new data."
    own, *others = scores
    theirs = min(others, key=lambda score: metric.badness(score.value))
    interval, samples = interval_of(best.finals, metric.name), best.finals[0].test_samples
    gap = difference(metric, own.value, theirs.value, interval, samples)
    doubt = {
        "clear": "",
        "unclear": ", a difference that may be due to chance",
        "untested": ", a difference that was not tested against chance",
    }[gap.certainty] * bool(gap.advantage)
    rival = "the best of the others" if others[1:] else "the other"
    yield f"On the test samples it scores {own.text} and {rival} {theirs.text}{doubt}."


def remark_sections(settings: Sequence[Repeats]) -> Iterator[Section]:
    """The warnings that the opening has no room for, and the runs' notes."""
    if rest := _remarks(settings, _warnings_of)[_MOST_WARNINGS:]:
        yield Section("More warnings", [Notice(text) for text in rest])
    if notes := _remarks(settings, lambda run: run.summary.notes if run.summary else ()):
        yield Section("Notes on the data and the model", list(map(Paragraph, notes)), folded=False)


def _first_warnings(settings: Sequence[Repeats]) -> Iterator[Notice]:
    texts = _remarks(settings, _warnings_of)
    yield from (Notice(text) for text in texts[:_MOST_WARNINGS])
    if rest := texts[_MOST_WARNINGS:]:
        more = f"{'are' if rest[1:] else 'is'} {counted(len(rest), 'more warning')}"
        yield Notice(f"There {more} below.")


def _remarks(settings: Sequence[Repeats], of_run: Callable[[Run], Iterable[str]]) -> list[str]:
    """Each text once. Of several runs, it names those that it is about."""
    runs = [run for each in settings for run in each.runs]
    # A sweep's points all go by its name, so their settings tell them apart.
    is_shared = len({run.name for run in runs}) < len(runs)
    names: dict[str, dict[str, None]] = {}
    for each in settings:
        for run in each.runs:
            for text in of_run(run):
                names.setdefault(text, {})[each.name if is_shared else run.name] = None
    return [f"{joined(list(own), 4)}: {text}" if runs[1:] else text for text, own in names.items()]


def _warnings_of(run: Run) -> Iterator[str]:
    if (summary := run.summary) is None:
        rounds = counted(len(run.rounds), "round")
        yield f"There is no summary after {rounds}, so the run is still going or was killed."
        return
    ended = f"after {counted(summary.rounds, 'round')}"
    if summary.stop_reason == "interrupted":
        # An interruption's error is at most an exit code.
        yield f"The run was interrupted {ended}."
    elif summary.stop_reason not in STOPS:
        yield f"The run {summary.stop_reason} {ended}. {summary.error}".strip()
    yield from skipped_sentences(summary)
    yield from pilot_sentences(summary)
    yield from saved_round_sentences(summary)
    for spec, own in (summary.constraints or {}).items():
        # The points of earlier releases have no warnings.
        if not (own.met or summary.warnings):
            yield f"The limit of {own.limit:g} on {spec} is not met."
    yield from summary.warnings


def cost_sentences(setting: Repeats) -> Iterator[str]:
    runs, summary = setting.runs, setting.first.summary
    rounds = round(mean(r.summary.rounds if r.summary else len(r.rounds) for r in runs) or 0)
    seconds = mean(sum(line.seconds for line in run.rounds) for run in runs)
    # A simulation's time says little of what real sites would need.
    kind = "" if setting.first.has_sites else " of simulation"
    time = f" in {duration_text(seconds)}{kind}" if seconds else ""
    verb = "exchanged" if setting.first.has_sites else "would have exchanged"
    verb += " at most" * bool(summary and summary.cost.is_upper_bound)
    who = "On average, a run" if runs[1:] else "It" if summary else "So far it"
    time += ", not counting set-up" if time else ""
    time += " and the baselines" if time and summary and summary.baselines else ""
    yield (
        f"{who} took {counted(rounds, 'round')} of training{time}. "
        f"The {setting.noun}s and the server {verb} {traffic_text(setting.megabytes)}."
    )
    costs = [run.summary.cost for run in runs if run.summary]
    if costs and all(cost.up_bytes is not None for cost in costs):
        down, up = mean(c.down_bytes for c in costs), mean(c.up_bytes for c in costs)
        down_text, up_text = (traffic_text((each or 0) / MEGABYTE) for each in (down, up))
        yield f"Of that, {down_text} were sent to the {setting.noun}s and {up_text} to the server."
    if (spend := mean(cost.spend for cost in costs if cost.priced)) is not None:
        is_drawn = str(setting.first.config.get("client-costs")).startswith("lognormal:")
        prices = "prices drawn at random" if is_drawn else f"the {setting.noun}s' own prices"
        yield f"At {prices}, this traffic costs {money_text(spend)}."
    roster = setting.first.roster
    if summary and roster and summary.n_sc < len(roster.clients):
        some = "All" if summary.n_ac == len(roster.clients) else f"{summary.n_ac:,} of"
        yield (
            f"{some} {counted(len(roster.clients), setting.noun)} were enrolled, "
            f"and each round selected {summary.n_sc:,} of them."
        )
