"""The style that all charts share, and the curves that both runs and sweeps show.

Matplotlib is imported only to draw, so a page that is rendered as text does not wait for it.
"""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedmoo_app.base.text import plain
from fedmoo_app.report.metric import Metric
from fedmoo_app.report.page import Chart

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Floats = NDArray[np.float64]

COLOURS = (
    *("#2166ac", "#e08214", "#1b9e77", "#c2185b", "#7b5ea7"),
    *("#8c613c", "#41b6e6", "#9a9a00", "#f28cb1", "#333333"),
)
BLUE, ORANGE, GREEN, RED = COLOURS[:4]
GREY = "#b8bec6"
# In inches. On a phone, a wide chart would shrink until its text is unreadable.
WIDE, NARROW = 9.6, 3.8
_STACKED_HEIGHT = 2.3
_CHARACTERS_PER_INCH = 13.6
_MOST_MARKED = 30
_SVG_DPI = 72
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    # Paragraph stays text, so that the browser finds glyphs for any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "fedmoo",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#666666",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
MOST_NAMED = len(COLOURS)
TRAINING_LOSS = "training loss"
OVER_SEEDS = " Each line is a mean over seeds, and its band spans the lowest and highest seed."
# By client, then by round.
ByClient = Mapping[str, Mapping[int, float]]


def rendered(chart: Chart, *kinds: str, width: float = WIDE) -> list[bytes]:
    """The chart as "svg", "png" or "pdf". The user's matplotlib settings play no part."""
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(width, chart.height), layout="constrained")
        chart.draw(figure)
        if kinds == ("svg",):
            _lay_out_as_svg(figure)
        files = [io.BytesIO() for _ in kinds]
        for file, kind in zip(files, kinds, strict=True):
            figure.savefig(file, format=kind, dpi=160, metadata=_UNDATED.get(kind))
    return [file.getvalue() for file in files]


def _lay_out_as_svg(figure: Figure) -> None:
    """Left to itself, `savefig` would go through the whole drawing once more to lay it out."""
    from matplotlib.backends.backend_svg import FigureCanvasSVG

    FigureCanvasSVG(figure)
    figure.set_dpi(_SVG_DPI)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)


def label(name: str, longest: int = 24) -> str:
    """Long names often differ only at one end, so it is the middle that goes."""
    name, half = plain(name), longest // 2
    return name if len(name) <= longest else f"{name[:half]}…{name[1 - half :]}"


def legend_label(kind: str, name: str) -> str:
    """A bare number would not say what it counts."""
    return label(f"{kind} {name}" if name.isdigit() else name)


def panels(figure: Figure, count: int, **options: Any) -> list[Axes]:
    """Side by side, or one above the other in a narrow figure."""
    if is_narrow(figure) and count > 1:
        figure.set_figheight(_STACKED_HEIGHT * count)
        return list(figure.subplots(count, 1, **options))
    return list(figure.subplots(1, count, squeeze=False, **options)[0])


def is_narrow(figure: Figure) -> bool:
    return figure.get_figwidth() < WIDE


def floats(values: Sequence[float | None]) -> Floats:
    """None becomes NaN, which is not drawn."""
    return np.array(values, dtype=np.float64)


def line(axes: Axes, x: Floats, y: Floats, colour: str, **options: Any) -> Artist:
    """Joins the known values, and marks them where they are few."""
    known = np.isfinite(y)
    marker = "o" if known.sum() <= _MOST_MARKED else ""
    style = {"marker": marker, "markersize": 3, "linewidth": 1.4, **options}
    return axes.plot(x[known], y[known], color=colour, **style)[0]


def legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> None:
    """Below the chart, which grows to hold it."""
    if not entries:
        return
    room = int(_CHARACTERS_PER_INCH * figure.get_figwidth())
    wrapped = [textwrap.wrap(label(name, 120), room - 10) or [""] for _, name in entries]
    columns = max(1, room // (max(len(line) for lines in wrapped for line in lines) + 9))
    handles, names = [handle for handle, _ in entries], list(map("\n".join, wrapped))
    figure.legend(handles, names, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-sum(map(len, wrapped)) // columns))


def rounds_axis(axes: Axes) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def traffic_axis(axes: Axes, may_be_log: bool = True) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.set_xlabel("traffic (MB)")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(_in_full)
    if may_be_log:
        log_if_wide(axes, "x")


def score_axis(axes: Axes, title: str, metric: Metric) -> None:
    """A few very bad scores, such as an r2 of -300, must not flatten the others."""
    axes.set_ylabel(label(title, 48))
    low, high = axes.dataLim.intervaly
    if not metric.higher_is_better:
        log_if_wide(axes, "y")
    elif low < -10 and abs(high) <= 1:
        axes.set_yscale("symlog", linthresh=1)
        axes.set_ylim(1.5 * low, 1.1)
        axes.yaxis.set_major_formatter(_in_full)


def _in_full(value: float, position: object) -> str:
    return f"{value:,.0f}" if 1e5 <= value < 1e9 else f"{value:,g}"


def log_if_wide(axes: Axes, which: str) -> None:
    """A logarithmic scale where the data drawn so far span more than a factor of 30."""
    from matplotlib.ticker import LogLocator, NullLocator

    low, high = axes.dataLim.intervalx if which == "x" else axes.dataLim.intervaly
    if 0 < 30 * low < high:
        axes.set(**{f"{which}scale": "log"})
        axis = axes.xaxis if which == "x" else axes.yaxis
        axis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axis.set_minor_locator(NullLocator())
        # The usual labels are mathtext.
        axis.set_major_formatter(_in_full)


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
    rounds = floats(sorted(set.intersection(*map(set, places))))
    if not rounds.size:
        return None
    kept = [[own[number] for number in rounds] for own in places]
    sent = np.array([seed.megabytes[own] for seed, own in zip(seeds, kept, strict=True)])
    scores = np.array([seed.scores[own] for seed, own in zip(seeds, kept, strict=True)])
    band = (scores.min(axis=0), scores.max(axis=0)) if seeds[1:] else None
    return Curve(name, rounds, sent.mean(axis=0), scores.mean(axis=0), band)


def score_chart(curves: Sequence[Curve], metric: Metric, y_label: str, caption: str) -> Chart:
    """Against rounds, and against bytes."""

    def draw(figure: Figure) -> None:
        by_round, by_bytes = panels(figure, 2, sharey=True)
        _draw_curves(by_round, curves, "rounds")
        entries = _draw_curves(by_bytes, curves, "megabytes")
        score_axis(by_round, y_label, metric)
        if is_narrow(figure):
            by_bytes.set_ylabel(by_round.get_ylabel())
        rounds_axis(by_round)
        traffic_axis(by_bytes, may_be_log=_differ_in_traffic(curves))
        legend(figure, entries)

    return Chart(metric.stem, caption, draw, 3)


def traffic_chart(
    curves: Sequence[Curve], metric: Metric, y_label: str, caption: str, budget: float = 0
) -> Chart:
    """Against bytes alone. `budget` is in megabytes, and is drawn if a curve comes near it."""

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        entries = _draw_curves(axes, curves, "megabytes") * (len(curves) > 1)
        if 0 < budget < 2 * max(curve.megabytes[-1] for curve in curves):
            axes.axvline(budget, color="#666666", linestyle="--", linewidth=1)
            place = axes.get_xaxis_transform()
            style: dict[str, Any] = {
                "textcoords": "offset points",
                "ha": "right",
                "color": "#666666",
            }
            axes.annotate("budget", (budget, 0), (-4, 5), xycoords=place, **style)
        score_axis(axes, y_label, metric)
        traffic_axis(axes, may_be_log=_differ_in_traffic(curves))
        if axes.get_xscale() == "linear":
            axes.set_xlim(left=0)
        legend(figure, entries)

    return Chart("score-by-traffic", caption, draw, 2.6)


def _draw_curves(axes: Axes, curves: Sequence[Curve], x_of: str) -> list[tuple[Any, str]]:
    """The first ten are named in the legend's entries, and the others are grey."""
    for curve in curves[MOST_NAMED:]:
        line(axes, getattr(curve, x_of), curve.scores, GREY, linewidth=0.6, marker="")
    entries: list[tuple[Any, str]] = []
    for curve, colour in zip(curves, COLOURS, strict=False):
        x = getattr(curve, x_of)
        if curve.band:
            _shade(axes, x, *curve.band, colour, alpha=0.15)
        entries.append((line(axes, x, curve.scores, colour), curve.name))
    return entries


def _differ_in_traffic(curves: Sequence[Curve]) -> bool:
    totals = [curve.megabytes[-1] for curve in curves]
    return bool(max(totals) > 5 * min(totals))


def clients_chart(measures: Mapping[str, ByClient], metric: Metric, caption: str) -> Chart:
    """A panel for each measure: a line for each client, or their spread where they are many."""
    names = list(dict.fromkeys(name for values in measures.values() for name in values))
    few = len(names) <= MOST_NAMED
    labels = [legend_label("client", name) for name in names] if few else []

    def draw(figure: Figure) -> None:
        entries: dict[str, tuple[Any, str]] = {}
        for axes, title in zip(panels(figure, len(measures)), measures, strict=True):
            values = measures[title]
            if few:
                for name, text, colour in zip(names, labels, COLOURS, strict=False):
                    own = values.get(name, {})
                    x, y = floats(list(own)), floats(list(own.values()))
                    entries[name] = line(axes, x, y, colour), text
            else:
                entries = {text: (handle, text) for handle, text in _spread(axes, values)}
            rounds_axis(axes)
            if title == TRAINING_LOSS:
                axes.set_ylabel(title)
                log_if_wide(axes, "y")
            else:
                score_axis(axes, title, metric)
        legend(figure, list(entries.values()))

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
    x = floats(rounds)
    return [
        (_shade(axes, x, lowest, highest, BLUE, alpha=0.12), "all clients"),
        (_shade(axes, x, low, high, BLUE, alpha=0.3), "the middle 80%"),
        (line(axes, x, median, BLUE), "median"),
    ]


def _shade(axes: Axes, x: Floats, low: Floats, high: Floats, colour: str, alpha: float) -> Any:
    # One round has no width to fill.
    shade = axes.fill_between if len(x) > 1 else axes.vlines
    return shade(x, low, high, color=colour, alpha=alpha, linewidth=0 if len(x) > 1 else 14)
