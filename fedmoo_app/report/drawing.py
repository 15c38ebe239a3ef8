"""The look that all charts share, and their way to a file."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from fedmoo_app.base.text import plain
from fedmoo_app.report.metric import Metric
from fedmoo_app.report.page import Chart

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
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    # Text stays text, so that the browser finds glyphs for any script.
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


def rendered(chart: Chart, *kinds: str, width: float = WIDE) -> list[bytes]:
    """The chart as "svg", "png" or "pdf". The user's matplotlib settings play no part."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(width, chart.height), layout="constrained")
        chart.draw(figure)
        files = [io.BytesIO() for _ in kinds]
        for file, kind in zip(files, kinds, strict=True):
            figure.savefig(file, format=kind, dpi=160, metadata=_UNDATED.get(kind))
    return [file.getvalue() for file in files]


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
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def traffic_axis(axes: Axes, may_be_log: bool = True) -> None:
    axes.set_xlabel("traffic (MB)")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(_in_full))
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
        axes.yaxis.set_major_formatter(FuncFormatter(_in_full))


def _in_full(value: float, position: object) -> str:
    return f"{value:,.0f}" if 1e5 <= value < 1e9 else f"{value:,g}"


def log_if_wide(axes: Axes, which: str) -> None:
    """A logarithmic scale where the data drawn so far span more than a factor of 30."""
    low, high = axes.dataLim.intervalx if which == "x" else axes.dataLim.intervaly
    if 0 < 30 * low < high:
        axes.set(**{f"{which}scale": "log"})
        axis = axes.xaxis if which == "x" else axes.yaxis
        axis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axis.set_minor_locator(NullLocator())
        # The usual labels are mathtext.
        axis.set_major_formatter(FuncFormatter(_in_full))
