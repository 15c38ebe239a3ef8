"""The federated model compared with its baselines, and whether a difference may be due to chance.

`finals` are the results of one run, or of the seeds of one setting.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fedmoo_app.base.text import counted
from fedmoo_app.records.results import ClientBaselines, ClientScores, Results
from fedmoo_app.report.metric import ACCURACY, AUC, Interval, Metric
from fedmoo_app.report.page import Cell, Paragraph, Part, Score, Table
from fedmoo_app.report.scores import final_score
from fedmoo_app.report.seeds import Repeats, interval_of, mean
from fedmoo_app.report.words import BREAK, digits, joined, with_interval
from fedmoo_app.tasks.metrics.intervals import wilson

Certainty = Literal["clear", "unclear", "untested"]
_FEWEST_SAMPLES = 10
_MOST_NAMED = 5


@dataclass(frozen=True)
class Difference:
    """`advantage` is above 0 where the first score is the better, whichever way the metric runs."""

    advantage: float
    certainty: Certainty

    @property
    def verdict(self) -> str:
        if not self.advantage:
            return "same"
        outcome = "gain" if self.advantage > 0 else "loss"
        return outcome if self.certainty == "clear" else f"{self.certainty} {outcome}"


def difference(
    metric: Metric, score: float, other: float, interval: Interval | None, samples: int | None
) -> Difference:
    is_same = math.isclose(score, other, rel_tol=1e-9)
    advantage = 0.0 if is_same else metric.badness(other) - metric.badness(score)
    if samples is not None and samples < _FEWEST_SAMPLES:
        return Difference(advantage, "unclear")
    if interval is None or interval[0] == interval[1]:
        return Difference(advantage, "untested")
    # The other score is taken to be as uncertain, and independent. That errs towards chance,
    # because two models tend to miss the same samples.
    margin = math.sqrt(2) * max(score - interval[0], interval[1] - score)
    return Difference(advantage, "clear" if abs(advantage) > margin else "unclear")


@dataclass(frozen=True)
class Comparison:
    """Three models' main scores on the same test samples, as means over seeds."""

    name: str
    metric: Metric
    samples: int | None
    interval: Interval | None
    federated: float
    alone: float | None
    pooled: float | None

    @property
    def gain(self) -> Difference | None:
        if self.alone is None:
            return None
        # A verdict must not rest on digits that are too uncertain to show.
        alone = self.federated if self.text(self.alone) == self.text(self.federated) else self.alone
        return difference(self.metric, self.federated, alone, self.interval, self.samples)

    @property
    def against_alone(self) -> str:
        alone = "" if self.alone is None else f" against {self.text(self.alone)} alone"
        return self.text(self.federated) + alone

    def text(self, value: float) -> str:
        if self.interval is None and self.samples and self.metric == AUC:
            # About as uncertain as a share of the same samples.
            return digits(self.metric, value, wilson(self.federated, self.samples))
        return digits(self.metric, value, self.interval)


def compared_metrics(finals: Sequence[Results], main: Metric) -> list[Metric]:
    """Accuracy says little where one of two classes is rare."""
    has_two_classes = any(final.positive_class is not None for final in finals)
    return list(dict.fromkeys([main, *[AUC] * has_two_classes]))


def compared_on(
    name: str,
    metric: Metric,
    seeds: Sequence[ClientScores | Results],
    baselines: Sequence[ClientBaselines],
) -> Comparison | None:
    if (federated := mean(metric.of(each.test) for each in seeds)) is None:
        return None
    samples = mean(each.test_samples for each in seeds)
    interval = interval_of(seeds, metric.name)
    if interval is None and samples and metric == ACCURACY and 0 <= federated <= 1:
        # Sweeps and large federations store no interval for each client.
        interval = wilson(federated, samples)
    return Comparison(
        name,
        metric,
        None if samples is None else round(samples),
        interval,
        federated,
        mean(metric.of(each.alone) for each in baselines),
        mean(metric.of(each.pooled) for each in baselines),
    )


def all_clients(finals: Sequence[Results], main: Metric) -> list[Comparison]:
    """One for each of the compared metrics that has a score alone."""
    baselines = [final.baselines for final in finals if final.baselines]
    # Not the run's own score, which also covers the samples of clients that took no part.
    seeds = [ClientScores(test=b.federated, intervals=b.federated_intervals) for b in baselines]
    found = (compared_on("", each, seeds, baselines) for each in compared_metrics(finals, main))
    return [each for each in found if each and each.gain]


def overall_verdict(wholes: Sequence[Comparison]) -> str:
    """Whether federating helped, by the comparisons of `all_clients`."""
    verdicts = {gain.verdict for each in wholes if (gain := each.gain)}
    if {"gain", "loss"} <= verdicts:
        return "federating helped in one score and hurt in the other"
    if verdicts & {"gain", "loss"}:
        return "federating helped" if "gain" in verdicts else "federating did not help"
    if len(untested := verdicts & {"untested gain", "untested loss"}) == 1:
        way = "better" if "untested gain" in untested else "worse"
        return f"federating scored {way}, by a margin that was not tested against chance"
    return "federating made no clear difference"


def each_client(finals: Sequence[Results], metric: Metric) -> list[Comparison]:
    """The largest losses come first, or else the worst scores, because a long table is cut."""
    found = []
    baselines = [final.baselines.clients for final in finals if final.baselines]
    for name in dict.fromkeys(name for final in finals for name in final.clients):
        seeds = [final.clients[name] for final in finals if name in final.clients]
        if own := compared_on(
            name, metric, seeds, [each[name] for each in baselines if name in each]
        ):
            found.append(own)
    found.sort(key=lambda each: -metric.badness(each.federated))
    return sorted(found, key=lambda each: gain.advantage if (gain := each.gain) else math.inf)


def gain_sentences(setting: Repeats) -> Iterator[str]:
    """The report's answer to whether each client gained over training alone."""
    if not setting.finals:
        yield "That is not known, because the run did not finish."
        return
    yield from alone_sentences(setting)
    if setting.finals[0].n_ac > 1:
        yield from pooled_sentences(setting)
        yield from _worst_client(setting)


def alone_sentences(setting: Repeats) -> Iterator[str]:
    """The verdicts on single clients, and then the one on all of them together."""
    noun, roster = setting.noun, setting.first.roster
    if setting.finals[0].n_ac == 1:
        yield f"Only one {noun} took part, so nothing was federated."
        return
    with_baselines = [final for final in setting.of_same_clients if final.baselines]
    metric = setting.first.client_metric
    clients = each_client(setting.of_same_clients, metric) if with_baselines else []
    gains = [(each, gain) for each in clients if (gain := each.gain)]
    told = list(_verdicts(gains, noun))
    if gains and (left := len(roster.clients if roster else clients) - len(gains)) > 0:
        told.append(f"There is no comparison for {counted(left, f'other {noun}')}.")
    told += _one_seed(setting) if gains else ()
    overall = list(_overall(setting))
    if told or overall:
        yield from (*told, BREAK, *overall)
    elif setting.first.config.get("baselines"):
        yield f"No {noun} has a test score from training alone, so there is nothing to compare."
    elif setting.first.config.get("privacy"):
        yield "That was not measured, because a private run trains no baselines."
    else:
        yield "That was not measured. Set baselines=true to measure it."


def _worst_client(setting: Repeats) -> Iterator[str]:
    """In place of the verdicts, where no client has a baseline."""
    clients, noun = each_client(setting.of_same_clients, setting.first.client_metric), setting.noun
    if not clients[1:] or any(each.gain for each in clients):
        return
    worst = clients[0]
    basis = f", measured on {counted(worst.samples, 'sample')}" if worst.samples else ""
    yield (
        f"The worst test {worst.metric.label} is {worst.text(worst.federated)}, at "
        f"{_names([worst], noun)}{basis}."
    )
    yield from _one_seed(setting)
    if scorers := _few_scorers(setting):
        enrolled = setting.finals[0].n_ac
        yield f"Only {scorers:,} of the {enrolled:,} enrolled {noun}s scored the model."


def _verdicts(gains: Sequence[tuple[Comparison, Difference]], noun: str) -> Iterator[str]:
    by_verdict: dict[str, list[Comparison]] = {}
    for client, gain in gains:
        by_verdict.setdefault(gain.verdict, []).append(client)

    def told(certainty: str) -> str:
        return ", and ".join(
            f"{way} for {_names(own, noun)}{_against(own)}"
            for outcome, way in (("gain", "better"), ("loss", "worse"))
            if (own := by_verdict.get(f"{certainty} {outcome}"))
        )

    for verdict in ("gain", "loss"):
        if own := by_verdict.get(verdict):
            yield f"Federating is a clear {verdict} for {_names(own, noun)}{_against(own)}."
    if unclear := told("unclear"):
        if not {"gain", "loss"} & by_verdict.keys():
            yield f"No {noun} clearly gained or lost."
        yield (
            f"The federated model scored {unclear}, but with so few test samples the "
            "difference may be due to chance."
        )
    if untested := told("untested"):
        yield (
            f"The federated model scored {untested}. These scores have no intervals, so a small "
            "difference may be due to chance."
        )
    if same := by_verdict.get("same"):
        yield f"The scores are about the same for {_names(same, noun)}."


def _names(clients: Sequence[Comparison], noun: str) -> str:
    if len(clients) > _MOST_NAMED:
        return counted(len(clients), noun)
    names = [each.name for each in clients]
    return f"{noun}{'s' * (len(names) > 1)} {joined(names)}"


def _against(clients: Sequence[Comparison]) -> str:
    return "" if clients[1:] else f" ({clients[0].against_alone})"


def _one_seed(setting: Repeats) -> Iterator[str]:
    if len(own := setting.of_same_clients) < len(setting.finals):
        yield (
            "Each seed partitions the data differently, so the results for single clients are "
            f"those of seed {own[0].config.get('seed', 0)} alone."
        )


def _overall(setting: Repeats) -> Iterator[str]:
    which = f"the {setting.finals[0].n_ac:,} enrolled" if _leaves_some_out(setting) else "all"
    if scorers := _few_scorers(setting):
        which = f"the {scorers:,} scoring"
    opening = f"For {which} {setting.noun}s together, the"
    if scorers == 1:
        opening = f"For the scoring {setting.noun}, the"
    wholes = all_clients(setting.finals, setting.metric)
    for whole in wholes:
        gain = whole.gain
        assert gain is not None
        outcome = "gain" if gain.advantage > 0 else "loss"
        verdict = {
            "clear": f", a clear {outcome}",
            "unclear": f", a {outcome} that may be due to chance",
            "untested": f", a {outcome} that was not tested against chance",
        }[gain.certainty]
        if gain.verdict == "same":
            verdict = ", about the same"
        yield f"{opening} {whole.metric.label} is {whole.against_alone}{verdict}."
        opening = "The"
    if wholes:
        yield f"Overall, {overall_verdict(wholes)}."


def _leaves_some_out(setting: Repeats) -> bool:
    roster = setting.first.roster
    return roster is not None and setting.finals[0].n_ac < len(roster.clients)


def _few_scorers(setting: Repeats) -> int:
    """How many `eval-clients` lets score, or 0 if that is the whole pool."""
    count = setting.first.config.get("eval-clients")
    return count if isinstance(count, int) and count < setting.finals[0].n_ac else 0


def pooled_sentences(setting: Repeats) -> Iterator[str]:
    finals, opening = setting.finals, "A model trained on their data pooled in one place has a test"
    basis = f", on the test samples of all {setting.noun}s" * _leaves_some_out(setting)
    for metric in compared_metrics(finals, setting.metric):
        pooled = mean(metric.of(final.baselines.pooled) for final in finals if final.baselines)
        if pooled is None:
            continue
        shown = digits(metric, pooled, interval_of(finals, metric.name))
        score = final_score(setting, metric.name)
        own = f", against {score.text} for the federated model" if score else ""
        yield f"{opening} {metric.label} of {shown}{own}{basis}."
        opening, basis = "It has a test", ""


def gain_parts(setting: Repeats) -> Iterator[Part]:
    main, *others = compared_metrics(setting.finals, setting.first.client_metric)
    noun, clients = setting.noun, each_client(setting.of_same_clients, main)
    if len(clients) == 1 and clients[0].alone is None:
        # One client's score is compared with nothing.
        clients = []
    shown = list(clients)
    if clients:
        yield _table("gains", clients, setting)
    for metric in others:
        own = each_client(setting.of_same_clients, metric)
        if any(each.alone is not None for each in own):
            shown += own
            yield _table(f"gains-{metric.name}", own, setting)
    notes = (
        ["The column n is the number of test samples."]
        if any(each.samples for each in clients)
        else []
    )
    if any(each.interval for each in clients):
        notes.append("The range under a score is its 95% interval.")
    if any(each.alone is not None for each in clients):
        notes.append(
            f"“Alone” is a model trained only on that {noun}'s data, and the verdict compares the "
            "federated model with it."
        )
    verdicts = [gain.certainty for each in shown if (gain := each.gain)]
    if "unclear" in verdicts:
        notes.append("“Unclear” means that the difference may be due to chance.")
    if "untested" in verdicts:
        notes.append("“Untested” means that the score has no interval to test the difference with.")
    if any(each.pooled is not None for each in clients):
        notes.append(f"“Pooled” is a model trained on the enrolled {noun}s' data in one place.")
    remarks = (
        note for final in setting.finals if final.baselines for note in final.baselines.notes
    )
    yield from map(Paragraph, filter(None, [" ".join(notes), *dict.fromkeys(remarks)]))


def _table(name: str, clients: Sequence[Comparison], setting: Repeats) -> Table:
    metric, noun, rows = clients[0].metric, setting.noun, list[list[Cell]]()
    for each in clients:
        others = [None if v is None else Score(v, each.text(v)) for v in (each.alone, each.pooled)]
        federated = with_interval(metric, each.federated, each.interval)
        verdict = gain.verdict if (gain := each.gain) else None
        rows.append([each.name, federated, *others, verdict, each.samples])
    columns = {noun: "", **dict.fromkeys(("federated", "alone", "pooled"), metric.style)}
    title = f"{metric.title} on each {noun}'s own test samples"
    title += "" if metric.higher_is_better else ", where lower is better"
    if (own := setting.of_same_clients)[1:]:
        title += f", as means over {len(own)} seeds"
    elif setting.finals[1:]:
        title += f", with seed {own[0].config.get('seed', 0)}"
    return Table(name, title, columns | {"verdict": "", "n": ","}, rows)
