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
                    axes.fill_between(x, *curve.band, color=colour, alpha=0.15, linewidth=0)
                entries.append((drawing.line(axes, x, curve.scores, colour), curve.name))
        drawing.score_axis(by_round, y_label, metric)
        drawing.rounds_axis(by_round)
        totals = [curve.megabytes[-1] for curve in curves]
        drawing.traffic_axis(by_bytes, may_be_log=max(totals) > 5 * min(totals))
        drawing.legend(figure, entries)

    return Chart(metric.stem, caption, draw, 3 + drawing.legend_height([c.name for c in named]))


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
    return Chart("agents", caption, draw, 3 + drawing.legend_height(labels or [""]))


def _spread(axes: Axes, values: ByClient) -> list[tuple[Any, str]]:
    by_round: dict[int, list[float]] = {}
    for own in values.values():
        for number, value in own.items():
            by_round.setdefault(number, []).append(value)
    rounds = sorted(by_round)
    levels = [np.percentile(by_round[number], (0, 10, 50, 90, 100)) for number in rounds]
    lowest, low, median, high, highest = np.transpose(levels)
    x = drawing.floats(rounds)
    # One round has no width to fill.
    shade = axes.fill_between if len(x) > 1 else axes.vlines
    style: dict[str, Any] = {"color": BLUE, "linewidth": 0 if len(x) > 1 else 14}
    return [
        (shade(x, lowest, highest, alpha=0.12, **style), "all clients"),
        (shade(x, low, high, alpha=0.3, **style), "the middle 80%"),
        (drawing.line(axes, x, median, BLUE), "median"),
    ]
