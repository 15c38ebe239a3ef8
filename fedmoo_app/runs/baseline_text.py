"""The closing lines that say whether federating helped. The verdicts are the report's."""

from collections import Counter
from collections.abc import Iterable, Iterator

from fedmoo_app.records.results import Results
from fedmoo_app.report.baselines import (
    Comparison,
    all_clients,
    compared_metrics,
    compared_on,
    each_client,
    overall_verdict,
)
from fedmoo_app.report.metric import Metric


def baseline_lines(results: Results) -> Iterator[str]:
    if not (baselines := results.baselines):
        return
    metric = Metric(results.metric, results.higher_is_better)
    parts = ["only one client took part, so nothing was federated"]
    if results.n_ac > 1:
        parts = list(_against_alone(results, metric))
    for number, part in enumerate(parts or ["no scores"]):
        yield f"  {'' if number else 'alone':<8} {part}"
    wholes = (
        compared_on("", m, [results], [baselines]) for m in compared_metrics([results], metric)
    )
    if pooled := _compared(filter(None, wholes), "pooled"):
        yield f"  pooled   {pooled}"


def _against_alone(results: Results, metric: Metric) -> Iterator[str]:
    if wholes := all_clients([results], metric):
        yield f"{overall_verdict(wholes)}: {_compared(wholes, 'alone')}"
    verdicts = Counter(
        gain.verdict for each in each_client([results], metric) if (gain := each.gain)
    )
    if verdicts:
        counts = (f"{verdict} at {count:,}" for verdict, count in verdicts.most_common())
        yield f"{metric.label} by client: {', '.join(counts)}"


def _compared(wholes: Iterable[Comparison], baseline: str) -> str:
    return ", ".join(
        f"{each.metric.label} {each.text(each.federated)} federated and "
        f"{each.text(other)} {baseline}"
        for each in wholes
        if (other := getattr(each, baseline)) is not None
    )
