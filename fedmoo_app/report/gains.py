"""Whether each client gained over training alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fedmoo_app.records.results import ClientBaselines, ClientScores, Results
from fedmoo_app.report.chance import Difference, difference
from fedmoo_app.report.metric import Metric
from fedmoo_app.report.page import Cell, Part, Score, Table, Text
from fedmoo_app.report.repeats import Repeats, interval_of, mean
from fedmoo_app.report.words import Interval, counted, digits, joined, with_interval

_MOST_NAMED = 5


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
        return difference(self.metric, self.federated, self.alone, self.interval, self.samples)

    def text(self, value: float) -> str:
        return digits(self.metric, value, self.interval)


def gain_sentences(setting: Repeats) -> Iterator[str]:
    finals, holder = setting.finals, setting.holder
    if not finals:
        yield "That is not known, as the run did not finish."
        return
    clients = _clients(setting)
    gains = [(each, gain) for each in clients if (gain := each.gain)]
    if not gains:
        if setting.first.config.get("baselines"):
            yield f"That is not known: no {holder} has a test score from training alone."
        else:
            yield "That was not measured. A run with baselines=true would answer it."
        if clients[1:]:
            worst = clients[0]
            yield (
                f"The model serves {_names([worst], holder)} worst, with a test "
                f"{setting.metric.label} of {worst.text(worst.federated)}."
            )
        return
    yield from _verdicts(gains, holder)
    yield from _overall(setting, clients)
    everyone = len(setting.first.roster.clients) if setting.first.roster else len(clients)
    if left := max(0, everyone - len(gains)):
        yield f"There is no comparison for the other {counted(left, holder)}."


def _verdicts(gains: Sequence[tuple[Comparison, Difference]], holder: str) -> Iterator[str]:
    by_verdict: dict[str, list[Comparison]] = {}
    for client, gain in gains:
        by_verdict.setdefault(gain.verdict, []).append(client)

    def told(certainty: str) -> str:
        return ", and ".join(
            f"{way} for {_names(own, holder)}{_against(own)}"
            for outcome, way in (("gain", "better"), ("loss", "worse"))
            if (own := by_verdict.get(f"{certainty} {outcome}"))
        )

    for verdict in ("gain", "loss"):
        if own := by_verdict.get(verdict):
            yield f"Federating is a clear {verdict} for {_names(own, holder)}{_against(own)}."
    if unclear := told("unclear"):
        if not {"gain", "loss"} & by_verdict.keys():
            yield f"No {holder} clearly gained or lost."
        yield (
            f"The federated model scored {unclear}, but that is unclear: the test samples are too "
            "few to tell it from chance."
        )
    if untested := told("untested"):
        yield (
            f"The federated model scored {untested}. These scores have no intervals, so a small "
            "difference may be chance."
        )
    if same := by_verdict.get("same"):
        yield f"It made no difference for {_names(same, holder)}."


def _names(clients: Sequence[Comparison], holder: str) -> str:
    if len(clients) > _MOST_NAMED:
        return counted(len(clients), holder)
    names = [each.name for each in clients]
    # A bare number would not say what it counts.
    return f"{holder}{'s' * (len(names) > 1)} " * names[0].isdigit() + joined(names)


def _against(clients: Sequence[Comparison]) -> str:
    only = clients[0]
    if clients[1:] or only.alone is None:
        return ""
    return f" ({only.text(only.federated)} against {only.text(only.alone)} alone)"


def _overall(setting: Repeats, clients: Sequence[Comparison]) -> Iterator[str]:
    finals, metric = setting.finals, setting.metric
    # A simulation's own score also covers the test samples of clients that took no part.
    if any(
        final.test_samples != sum(each.test_samples or 0 for each in final.clients.values())
        for final in finals
    ):
        return
    baselines = [final.baselines for final in finals if final.baselines]
    whole = _compared("all", metric, finals, baselines)
    if not (whole and clients[1:] and whole.alone is not None and (gain := whole.gain)):
        return
    outcome = "gain" if gain.advantage > 0 else "loss"
    verdict = {
        "clear": f"a clear {outcome}",
        "unclear": f"a {outcome} that may be chance",
        "untested": f"a {outcome}",
    }[gain.certainty]
    yield (
        f"Over all {setting.holder}s, the {metric.label} is {whole.text(whole.federated)} against "
        f"{whole.text(whole.alone)} alone{f', {verdict}' if gain.advantage else ''}."
    )
    if whole.pooled is not None:
        yield f"With all data in one place it would be {whole.text(whole.pooled)}."


def _compared(
    name: str,
    metric: Metric,
    seeds: Sequence[ClientScores | Results],
    baselines: Sequence[ClientBaselines],
) -> Comparison | None:
    if (federated := mean(metric.of(each.test) for each in seeds)) is None:
        return None
    samples = mean(each.test_samples for each in seeds)
    return Comparison(
        name,
        metric,
        None if samples is None else round(samples),
        interval_of(seeds, metric.name),
        federated,
        mean(metric.of(each.alone) for each in baselines),
        mean(metric.of(each.pooled) for each in baselines),
    )


def _clients(setting: Repeats) -> list[Comparison]:
    """Those who lose most, or else are served worst, come first: a long table is cut short."""
    finals, metric, found = setting.finals, setting.metric, []
    baselines = [final.baselines.clients for final in finals if final.baselines]
    for name in dict.fromkeys(name for final in finals for name in final.clients):
        seeds = [final.clients[name] for final in finals if name in final.clients]
        if own := _compared(
            name, metric, seeds, [each[name] for each in baselines if name in each]
        ):
            found.append(own)
    found.sort(key=lambda each: -metric.badness(each.federated))
    return sorted(found, key=lambda each: gain.advantage if (gain := each.gain) else math.inf)


def gain_parts(setting: Repeats) -> Iterator[Part]:
    if not (clients := _clients(setting)):
        return
    metric, holder, rows = setting.metric, setting.holder, list[list[Cell]]()
    for each in clients:
        others = [None if v is None else Score(v, each.text(v)) for v in (each.alone, each.pooled)]
        federated = with_interval(metric, each.federated, each.interval)
        verdict = gain.verdict if (gain := each.gain) else None
        rows.append([each.name, federated, *others, verdict, each.samples])
    columns = {holder: "", **dict.fromkeys(("federated", "alone", "pooled"), metric.style)}
    columns |= {"verdict": "", "n": ","}
    title = f"{metric.title} on each {holder}'s own test samples"
    title += "" if metric.higher_is_better else ", where lower is better"
    title += f", as means over {len(setting.runs)} seeds" if setting.runs[1:] else ""
    yield Table("gains", title, columns, rows)
    notes = ["n counts the test samples."] if any(each.samples for each in clients) else []
    if any(each.interval for each in clients):
        notes.append("The range under a score is its 95% interval.")
    if any(each.alone is not None for each in clients):
        notes.append(f"The verdict is against alone, a model trained on that {holder}'s data only.")
    if any(each.pooled is not None for each in clients):
        notes.append("Pooled is a model trained on all data in one place.")
    if notes:
        yield Text(" ".join(notes))
