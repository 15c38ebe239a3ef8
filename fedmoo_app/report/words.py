"""Lists and amounts as they stand in a sentence."""

from collections.abc import Sequence

from fedmoo_app.base.text import score_text
from fedmoo_app.report.metric import Interval, Metric
from fedmoo_app.report.page import Score

# Among the sentences of an answer, it starts a new paragraph.
BREAK = ""


def joined(items: Sequence[str], most: int = 8) -> str:
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1:,} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if items[1:] else "".join(items)


def quoted(names: Sequence[str]) -> str:
    return joined([f"“{name}”" for name in names])


def amount(value: float) -> str:
    """A small one is not shown as 0."""
    return f"{value:.2g}" if value < 0.1 else f"{value:,.{1 if value < 100 else 0}f}"


def digits(metric: Metric, value: float, interval: Interval | None) -> str:
    return score_text(value, interval) if interval else metric.text(value)


def with_interval(metric: Metric, value: float, interval: Interval | None) -> Score:
    ends = " to ".join(digits(metric, end, interval) for end in interval or ())
    return Score(value, digits(metric, value, interval), ends)
