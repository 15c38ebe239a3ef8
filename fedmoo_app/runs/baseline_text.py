"""The closing lines that say whether federating helped."""

from collections.abc import Iterator, Mapping

from fedmoo_app.base.score_lines import Interval, chance_margin, spelt
from fedmoo_app.base.text import score_text
from fedmoo_app.records.results import Results, Scores

# A metric's federated score, and a baseline's.
Pairs = dict[str, tuple[float, float]]


def baseline_lines(results: Results) -> Iterator[str]:
    if not (baselines := results.baselines):
        return
    parts = []
    if pairs := _pairs(results, baselines.federated, baselines.alone):
        intervals = baselines.federated_intervals
        parts.append(f"{_verdict(results, pairs, intervals)}: {_compared(pairs, intervals)}")
    leads = [
        _lead(results, results.metric, pair)
        for name, own in baselines.clients.items()
        if name in results.clients
        and (pair := _pairs(results, results.clients[name].test, own.alone).get(results.metric))
    ]
    if leads:
        parts.append(
            f"federated {results.metric} is better at {sum(lead > 0 for lead in leads)} of "
            f"{len(leads)} clients, worse at {sum(lead < 0 for lead in leads)}"
        )
    for number, part in enumerate(parts or ["no scores"]):
        yield f"  {'' if number else 'alone':<8} {part}"
    if pairs := _pairs(results, results.test, baselines.pooled):
        yield f"  pooled   {_compared(pairs, results.intervals or {}, 'pooled')}"


def _pairs(results: Results, federated: Scores | None, baseline: Scores | None) -> Pairs:
    """With two classes the AUC too, since accuracy says little where one of them is rare."""
    one, other = (each.plain() if each else {} for each in (federated, baseline))
    names = [results.metric, *["auc"] * (results.positive_class is not None)]
    return {n: (one[n], other[n]) for n in names if None not in (one.get(n), other.get(n))}


def _lead(results: Results, metric: str, pair: tuple[float, float]) -> float:
    is_rising = results.higher_is_better or metric != results.metric
    return pair[0] - pair[1] if is_rising else pair[1] - pair[0]


def _verdict(results: Results, pairs: Pairs, intervals: Mapping[str, Interval]) -> str:
    leads = [
        _lead(results, name, pair)
        for name, pair in pairs.items()
        if name not in intervals or abs(pair[0] - pair[1]) > chance_margin(pair[0], intervals[name])
    ]
    if not any(leads):
        return "federating made no clear difference"
    if min(leads) < 0 < max(leads):
        return "federating helped in one score and hurt in the other"
    return "federating helped" if max(leads) > 0 else "federating did not help"


def _compared(pairs: Pairs, intervals: Mapping[str, Interval], baseline: str = "alone") -> str:
    texts = {n: [score_text(each, intervals.get(n)) for each in pair] for n, pair in pairs.items()}
    return ", ".join(
        f"{spelt(name)} {one} federated and {other} {baseline}"
        for name, (one, other) in texts.items()
    )
