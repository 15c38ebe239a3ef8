"""Scores as a person reads them, at the end of a run and in `fedmoo evaluate`."""

import math
from collections.abc import Iterator, Mapping, Sequence

from fedmoo_app.base.text import score_text

Interval = tuple[float, float]

_SPELLINGS = {
    "f1": "F1",
    "auc": "AUC",
    "average_precision": "average precision",
    "balanced_accuracy": "balanced accuracy",
}
# These have lines of their own, after that of all other scores.
_GROUPS = (("auc", "average_precision"), ("balanced_accuracy", "sensitivity", "specificity"))


def spelt(metric: str) -> str:
    return _SPELLINGS.get(metric, metric)


def bounded(value: float, interval: Interval | None) -> str:
    if interval is None:
        return score_text(value)
    value_text, low, high = (score_text(each, interval) for each in (value, *interval))
    return f"{value_text} ({low} to {high})"


def score_lines(
    scores: Mapping[str, float | None], intervals: Mapping[str, Interval], metric: str
) -> Iterator[str]:
    """The main metric first, and the loss last in its line. Scores without a value are left out."""
    texts = {
        name: f"{spelt(name)} {bounded(value, intervals.get(name))}"
        for name, value in scores.items()
        if value is not None
    }
    if (f1 := scores.get("f1")) is not None:
        # It has no interval of its own, and rests on the same counts.
        texts["f1"] = f"F1 {score_text(f1, intervals.get('accuracy'))}"
    later = [[texts.pop(n) for n in group if n in texts and n != metric] for group in _GROUPS]
    first = [texts[name] for name in sorted(texts, key=lambda n: (n != metric, n == "loss"))]
    yield from (", ".join(line) for line in (first, *later) if line)


def threshold_text(positive_class: str, threshold: float) -> str:
    return f"{positive_class!r} is predicted above a probability of {threshold:.4g}"


def confusion_lines(confusion: Sequence[Sequence[int]], names: Sequence[str]) -> Iterator[str]:
    rows = [["", *names], *([n, *map(str, row)] for n, row in zip(names, confusion, strict=True))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def chance_margin(score: float, interval: Interval) -> float:
    """How far another score may lie by chance, if it is as uncertain, and independent.

    That errs towards chance, as two models tend to miss the same samples.
    """
    return math.sqrt(2) * max(score - interval[0], interval[1] - score)
