"""The page model: what a report or a command's output says, apart from how it is rendered.

Every string is plain text, and each renderer in `render/` escapes it for its own format.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# In place of a number format, for scores that may be of any size.
ANY_SIZE = "any size"
# For traffic, which a plan may bring far below a megabyte. Programs read these columns, so they
# have no thousands separators.
MEGABYTES = "megabytes"
_MOST_ROWS, _MOST_COLUMNS, _MOST_CELLS = 2000, 110, 30_000


@dataclass(frozen=True)
class Score:
    """A number whose digits are chosen already. `note`, such as its interval, is shown with it."""

    value: float
    text: str
    note: str = ""
    # The ends of an interval that a spreadsheet needs too.
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Spread:
    """A mean over seeds, with the sample standard deviation if there are several."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        if not values:
            return None
        return cls(statistics.fmean(values), statistics.stdev(values) if values[1:] else None)


Cell = str | int | float | Score | Spread | None


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Notice:
    text: str
    kind: Literal["warning", "note"] = "warning"


@dataclass(frozen=True)
class Topic:
    """Paragraphs under a small heading, such as a question and its answer."""

    heading: str
    paragraphs: Sequence[str]


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Facts:
    """Headline figures, each under its name."""

    values: Mapping[str, str | Score]

    def as_bullets(self) -> Bullets:
        return Bullets([f"{name}: {noted_text(value)}" for name, value in self.values.items()])


@dataclass(frozen=True)
class Chart:
    """`name` is its file's stem; `height` is in inches."""

    name: str
    caption: str
    draw: Callable[["Figure"], None]
    height: float = 3.2


@dataclass(frozen=True)
class Table:
    """`name` is its file's stem. `columns` maps each heading to its number format, or to ""."""

    name: str
    title: str
    columns: dict[str, str]
    rows: Sequence[Sequence[Cell]]
    # Whether it is also saved as LaTeX.
    for_paper: bool = False

    def without_empty_columns(self) -> "Table":
        used = [any(row[i] is not None for row in self.rows) for i in range(len(self.columns))]
        columns = dict(each for each, keep in zip(self.columns.items(), used, strict=True) if keep)
        rows = [[cell for cell, keep in zip(row, used, strict=True) if keep] for row in self.rows]
        return replace(self, columns=columns, rows=rows)

    def abridged(self) -> "Table":
        """As much as a browser shows with ease. The title says if that is not all."""
        whole = self.without_empty_columns()
        columns = dict(list(whole.columns.items())[:_MOST_COLUMNS])
        rows = whole.rows[: min(_MOST_ROWS, _MOST_CELLS // max(1, len(columns)))]
        if (len(rows), len(columns)) == (len(whole.rows), len(whole.columns)):
            return whole
        title = f"{self.title} (shortened; fedmoo report --figures saves the whole table)"
        return Table(self.name, title, columns, [row[: len(columns)] for row in rows])


Part = Paragraph | Notice | Topic | Bullets | Facts | Chart | Table


@dataclass(frozen=True)
class Section:
    """A `folded` one is closed until the reader opens it, where the format allows that."""

    title: str
    parts: Sequence[Part]
    folded: bool = True


@dataclass(frozen=True)
class Page:
    title: str
    sections: Sequence[Section]

    @classmethod
    def of(cls, *parts: Part) -> "Page":
        """A page without headings, such as a command prints."""
        return cls("", [Section("", parts, folded=False)])

    def abridged(self) -> "Page":
        sections = [
            replace(each, parts=[p.abridged() if isinstance(p, Table) else p for p in each.parts])
            for each in self.sections
        ]
        return Page(self.title, sections)


def cell_text(cell: Cell, style: str = "") -> str:
    match cell:
        case None:
            return ""
        case str():
            return cell
        case Score():
            return cell.text
        case Spread(mean, deviation):
            own = _cell_format(mean, style)
            return f"{mean:{own}}" + ("" if deviation is None else f" ± {deviation:{own}}")
        case _:
            return format(cell, _cell_format(cell, style))


def noted_text(cell: Cell, style: str = "") -> str:
    """With a score's note in brackets, for the formats that cannot set it below."""
    note = f" ({cell.note})" if isinstance(cell, Score) and cell.note else ""
    return cell_text(cell, style) + note


def _cell_format(value: float, style: str) -> str:
    is_huge = isinstance(value, float) and abs(value) > 1e12
    return ".3g" if is_huge else number_format(value, style)


def number_format(value: float, style: str) -> str:
    if style == MEGABYTES:
        return f".{2 - math.floor(math.log10(value))}f" if 0 < value < 1 else ".1f"
    if style != ANY_SIZE:
        return style
    if value == 0 or 0.01 <= abs(value) < 1000:
        return ".4f"
    return ",.1f" if 1000 <= abs(value) < 1e9 else ".3e"
