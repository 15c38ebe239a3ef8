"""The federated model beside its baselines, on the same test samples.

A run's closing lines and its report both take their verdicts from here. `finals` are the results
of one run, or of the seeds of one setting.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedmoo_app.records.results import ClientBaselines, ClientScores, Results
from fedmoo_app.report.chance import Difference, difference
from fedmoo_app.report.metric import ACCURACY, AUC, Interval, Metric
from fedmoo_app.report.repeats import interval_of, mean
from fedmoo_app.report.words import digits
from fedmoo_app.tasks.intervals import wilson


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
    """Those who lose most, or else are served worst, come first: a long table is cut short."""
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
