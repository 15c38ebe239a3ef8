"""A page as Markdown, for pasting. It has no charts."""

import html
import re
from collections.abc import Iterable, Sequence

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

# Neither the underscore in c_index nor the sign in parity<=0.05 is markup.
_MARKUP = re.compile(r"[\\`*>\[\]&~$]|<(?!=)|(?<![^\W_])_|_(?![^\W_])")
# At the start of a line, these would begin a heading, a list or a rule.
_BLOCK_START = re.compile(r"^(\d*)((?<=\d)[.)](?= |$)|(?<!\d)[#+-])")


def as_markdown(page: Page) -> str:
    blocks = [page.title and f"# {_escaped(page.title)}"]
    for section in page.sections:
        if not any(parts := list(map(_part, section.parts))):
            continue
        if section.folded:
            summary = f"<details><summary>{html.escape(plain(section.title))}</summary>"
            blocks += [summary, *parts, "</details>"]
        else:
            blocks += [section.title and f"## {_escaped(section.title)}", *parts]
    return "\n\n".join(filter(None, blocks))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The cells are Markdown already."""
    cells = [[plain(str(cell)).replace("|", "\\|") for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def _part(part: Part) -> str:
    match part:
        case Paragraph(text):
            return _line(text)
        case Notice(text):
            return f"> {_line(text)}"
        case Topic(heading, paragraphs):
            return f"**{_escaped(heading)}** " + "\n\n".join(map(_line, paragraphs))
        case Bullets(items):
            return "\n".join(f"- {_line(item)}" for item in items)
        case Facts():
            return _part(part.as_bullets())
        case Chart():
            return ""
        case Table():
            return _table(part.without_empty_columns()) if part.rows else ""


def _table(shown: Table) -> str:
    rows = [map(noted_text, row, shown.columns.values()) for row in shown.rows]
    text = table(list(map(_escaped, shown.columns)), [list(map(_escaped, row)) for row in rows])
    return f"{_line(shown.title)}\n\n{text}" if shown.title else text


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", plain(text))


def _line(text: str) -> str:
    return _BLOCK_START.sub(r"\1\\\2", _escaped(text).lstrip())
