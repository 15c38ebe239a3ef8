"""What a report is made of, before it becomes HTML, pictures or CSV."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedmoo_app.report.metric import number_format

if TYPE_CHECKING:
    # A run's closing lines share the report's verdicts, and must not need matplotlib.
    from matplotlib.figure import Figure

_MOST_ROWS, _MOST_COLUMNS, _MOST_CELLS = 2000, 110, 30_000


@dataclass(frozen=True)
class Score:
    """A number whose digits are chosen already. `note`, such as its interval, stands under it."""

    value: float
    text: str
    note: str = ""


Cell = str | int | float | Score | None


@dataclass(frozen=True)
class Text:
    text: str
    alarm: bool = False


@dataclass(frozen=True)
class Answer:
    question: str
    paragraphs: Sequence[str]


@dataclass(frozen=True)
class Facts:
    """Headline figures, each under its name."""

    values: Mapping[str, str | Score]


@dataclass(frozen=True)
class Chart:
    """`name` is its file's stem; `height` is in inches."""

    name: str
    caption: str
    draw: Callable[["Figure"], None]
    height: float = 3.2


@dataclass(frozen=True)
class Table:
    """`columns` maps each heading to the format of its numbers in HTML; CSV keeps every digit."""

    name: str
    title: str
    columns: dict[str, str]
    rows: Sequence[Sequence[Cell]]

    def without_empty_columns(self) -> "Table":
        used = [any(row[i] is not None for row in self.rows) for i in range(len(self.columns))]
        columns = dict(each for each, keep in zip(self.columns.items(), used, strict=True) if keep)
        rows = [[cell for cell, keep in zip(row, used, strict=True) if keep] for row in self.rows]
        return Table(self.name, self.title, columns, rows)

    def for_page(self) -> "Table":
        """As much as a page can hold. The title says if that is not all."""
        whole = self.without_empty_columns()
        columns = dict(list(whole.columns.items())[:_MOST_COLUMNS])
        rows = whole.rows[: min(_MOST_ROWS, _MOST_CELLS // len(columns))]
        if (len(rows), len(columns)) == (len(whole.rows), len(whole.columns)):
            return whole
        title = f"{self.title} (cut short; fedmoo report --figures saves all of it)"
        return Table(self.name, title, columns, [row[: len(columns)] for row in rows])


def cell_text(cell: Cell, style: str = "") -> str:
    if cell is None:
        return ""
    if isinstance(cell, str | Score):
        return cell if isinstance(cell, str) else cell.text
    is_huge = isinstance(cell, float) and abs(cell) > 1e12
    return format(cell, ".3g" if is_huge else number_format(cell, style))


Part = Text | Answer | Facts | Chart | Table


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part]
    folded: bool = True


@dataclass(frozen=True)
class Page:
    title: str
    sections: Sequence[Section]
