"""Scores against rounds and against bytes, and each client's curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedmoo_app.report import drawing
from fedmoo_app.report.drawing import BLUE, COLOURS, GREY, Floats
from fedmoo_app.report.metric import Metric
from fedmoo_app.report.page import Chart

MOST_NAMED = len(COLOURS)
TRAINING_LOSS = "training loss"
OVER_SEEDS = " Lines are means over seeds, shaded from the lowest to the highest."
# By client, then by round.
ByClient = Mapping[str, Mapping[int, float]]


@dataclass(frozen=True)
class Curve:
    """`band` holds the lowest and highest score over seeds."""

    name: str
    rounds: Floats
    megabytes: Floats
    scores: Floats
    band: tuple[Floats, Floats] | None = None


def mean_curve(seeds: Sequence[Curve], name: str) -> Curve | None:
    """Over the rounds that every seed has."""
    places = [{number: place for place, number in enumerate(seed.rounds)} for seed in seeds]
    rounds = drawing.floats(sorted(set.intersection(*map(set, places))))
    if not rounds.size:
        return None
    kept = [[own[number] for number in rounds] for own in places]
    sent = np.array([seed.megabytes[own] for seed, own in zip(seeds, kept, strict=True)])
    scores = np.array([seed.scores[own] for seed, own in zip(seeds, kept, strict=True)])
    band = (scores.min(axis=0), scores.max(axis=0)) if seeds[1:] else None
    return Curve(name, rounds, sent.mean(axis=0), scores.mean(axis=0), band)


def score_chart(curves: Sequence[Curve], metric: Metric, y_label: str, caption: str) -> Chart:
    """The first ten curves are named, and the others are grey."""
    named, others = curves[:MOST_NAMED], curves[MOST_NAMED:]

    def draw(figure: Figure) -> None:
        by_round, by_bytes = drawing.panels(figure, 2, sharey=True)
        for axes, x_of in ((by_round, "rounds"), (by_bytes, "megabytes")):
            for curve in others:
                drawing.line(
                    axes, getattr(curve, x_of), curve.scores, GREY, linewidth=0.6, marker=""
                )
            entries = []
            for curve, colour in zip(named, COLOURS, strict=False):
                x = getattr(curve, x_of)
                if curve.band:
                    _shade(axes, x, *curve.band, colour, alpha=0.15)
                entries.append((drawing.line(axes, x, curve.scores, colour), curve.name))
        drawing.score_axis(by_round, y_label, metric)
        if drawing.is_narrow(figure):
            by_bytes.set_ylabel(by_round.get_ylabel())
        drawing.rounds_axis(by_round)
        totals = [curve.megabytes[-1] for curve in curves]
        drawing.traffic_axis(by_bytes, may_be_log=max(totals) > 5 * min(totals))
        drawing.legend(figure, entries)

    return Chart(metric.stem, caption, draw, 3)


def clients_chart(measures: Mapping[str, ByClient], metric: Metric, caption: str) -> Chart:
    """A panel for each measure: a line for each client, or their spread where they are many."""
    names = list(dict.fromkeys(name for values in measures.values() for name in values))
    few = len(names) <= MOST_NAMED
    labels = [drawing.legend_label("client", name) for name in names] if few else []

    def draw(figure: Figure) -> None:
        entries: dict[str, tuple[Any, str]] = {}
        for axes, title in zip(drawing.panels(figure, len(measures)), measures, strict=True):
            values = measures[title]
            if few:
                for name, text, colour in zip(names, labels, COLOURS, strict=False):
                    own = values.get(name, {})
                    x, y = drawing.floats(list(own)), drawing.floats(list(own.values()))
                    entries[name] = drawing.line(axes, x, y, colour), text
            else:
                entries = {text: (handle, text) for handle, text in _spread(axes, values)}
            drawing.rounds_axis(axes)
            if title == TRAINING_LOSS:
                axes.set_ylabel(title)
                drawing.log_if_wide(axes, "y")
            else:
                drawing.score_axis(axes, title, metric)
        drawing.legend(figure, list(entries.values()))

    # The name of its exported files, as released.
    return Chart("agents", caption, draw, 3)


def _spread(axes: Axes, values: ByClient) -> list[tuple[Any, str]]:
    by_round: dict[int, list[float]] = {}
    for own in values.values():
        for number, value in own.items():
            by_round.setdefault(number, []).append(value)
    rounds = sorted(by_round)
    levels = [np.percentile(by_round[number], (0, 10, 50, 90, 100)) for number in rounds]
    lowest, low, median, high, highest = np.transpose(levels)
    x = drawing.floats(rounds)
    return [
        (_shade(axes, x, lowest, highest, BLUE, alpha=0.12), "all clients"),
        (_shade(axes, x, low, high, BLUE, alpha=0.3), "the middle 80%"),
        (drawing.line(axes, x, median, BLUE), "median"),
    ]


def _shade(axes: Axes, x: Floats, low: Floats, high: Floats, colour: str, alpha: float) -> Any:
    # One round has no width to fill.
    shade = axes.fill_between if len(x) > 1 else axes.vlines
    return shade(x, low, high, color=colour, alpha=alpha, linewidth=0 if len(x) > 1 else 14)
