"""How lists, amounts and scores are written in a sentence."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

from fedmoo_app.base.text import counted, score_text
from fedmoo_app.report.metric import Interval, Metric
from fedmoo_app.report.page import Score

# Among the sentences of an answer, it starts a new paragraph.
BREAK = ""


def paragraphs(sentences: Iterable[str]) -> tuple[str, ...]:
    pieces = groupby(sentences, lambda sentence: sentence == BREAK)
    return tuple(" ".join(own) for is_break, own in pieces if not is_break)


def joined(items: Sequence[str], most: int = 8) -> str:
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1:,} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if items[1:] else "".join(items)


def quoted(names: Sequence[str]) -> str:
    return joined([f"“{name}”" for name in names])


def amount(value: float) -> str:
    """A small one is not shown as 0."""
    return f"{value:.2g}" if value < 0.1 else f"{value:,.{1 if value < 100 else 0}f}"


def traffic_text(megabytes: float) -> str:
    if megabytes < 0.001:
        return counted(round(1e6 * megabytes), "byte")
    if megabytes < 1:
        return f"{amount(1000 * megabytes)} kB"
    return f"{amount(megabytes)} MB" if megabytes < 1000 else f"{amount(megabytes / 1000)} GB"


def money_text(value: float) -> str:
    return f"{value:,.2f}" if value >= 0.1 else amount(value)


def duration_text(seconds: float) -> str:
    for unit, length in (("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(round(seconds), "second") if seconds >= 1 else "under a second"


def digits(metric: Metric, value: float, interval: Interval | None) -> str:
    return score_text(value, interval) if interval else metric.text(value)


def with_interval(metric: Metric, value: float, interval: Interval | None) -> Score:
    ends = " to ".join(digits(metric, end, interval) for end in interval or ())
    return Score(value, digits(metric, value, interval), ends)


def bounded(value: float, interval: Interval | None) -> str:
    """A score, followed by its interval in brackets if it has one."""
    if interval is None:
        return score_text(value)
    value_text, low, high = (score_text(each, interval) for each in (value, *interval))
    return f"{value_text} ({low} to {high})"


def is_known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)
