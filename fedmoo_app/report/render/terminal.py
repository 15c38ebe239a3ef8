"""A page as lines of plain text. It has no charts, and needs no library."""

import itertools
import textwrap
from collections.abc import Iterator

from fedmoo_app.base.text import plain
from fedmoo_app.report.page import (
    Bullets,
    Chart,
    Facts,
    Notice,
    Page,
    Paragraph,
    Part,
    Table,
    Topic,
    noted_text,
)

# A heading this short stands in a column beside its paragraphs.
_LABEL_WIDTH = 8
# A longer cell pushes the rest of its own row aside, and not that of all rows.
_WIDEST_COLUMN = 40


def as_lines(page: Page, width: int = 0) -> list[str]:
    """Paragraphs are wrapped to `width`. Without one, each is a single line, as a log needs."""
    lines = [plain(page.title)]
    for section in page.sections:
        lines += ["", *[plain(section.title)] * bool(section.title)]
        lines += (line for part in section.parts for line in _part(part, width))
    # One blank line at most, and none at either end.
    runs = itertools.groupby(lines, bool)
    text = "\n".join("\n".join(own) if is_text else "" for is_text, own in runs)
    return text.strip("\n").split("\n")


def _part(part: Part, width: int) -> Iterator[str]:
    match part:
        case Paragraph(text):
            yield from _wrapped(text, width)
        case Notice(text, kind):
            yield from _wrapped(f"{kind.capitalize()}: {text}", width)
        case Topic(heading, paragraphs):
            label = plain(heading)
            if len(label) > _LABEL_WIDTH:
                yield from _wrapped(heading, width)
                label = ""
            for paragraph in paragraphs:
                yield from _wrapped(paragraph, width, f"  {label:<{_LABEL_WIDTH}} ")
                label = ""
        case Bullets(items):
            for item in items:
                yield from _wrapped(item, width, "  - ")
        case Facts():
            yield from _part(part.as_bullets(), width)
        case Table() if part.rows:
            yield from ("", *_wrapped(part.title, width), *_rows(part.without_empty_columns()), "")
        case Table() | Chart():
            pass


def _wrapped(text: str, width: int, lead: str = "") -> list[str]:
    if not width:
        return [lead + plain(text)]
    # A key or a path must stay whole, so that it can be copied.
    return textwrap.wrap(
        plain(text),
        width,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _rows(table: Table) -> Iterator[str]:
    styles = table.columns.values()
    texts = [table.columns, *(map(noted_text, row, styles) for row in table.rows)]
    rows = [list(map(plain, row)) for row in texts]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, styles, strict=True)
        padded = (text.rjust(room) if style else text.ljust(room) for text, room, style in cells)
        yield "  " + "  ".join(padded).rstrip()
