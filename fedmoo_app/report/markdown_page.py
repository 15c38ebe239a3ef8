"""A page as Markdown, for pasting. It has no charts."""

import html

from fedmoo_app.base.text import plain
from fedmoo_app.report.markdown import escaped, table
from fedmoo_app.report.page import (
    Answer,
    Cell,
    Chart,
    Facts,
    Page,
    Part,
    Score,
    Table,
    Text,
    cell_text,
)

MARK = "<!-- fedmoo report -->\n"


def as_markdown(page: Page) -> str:
    blocks = [f"# {escaped(page.title)}"]
    for section in page.sections:
        if not (parts := [text for part in section.parts if (text := _part(part))]):
            continue
        if section.folded:
            summary = f"<details><summary>{html.escape(plain(section.title))}</summary>"
            blocks += [summary, *parts, "</details>"]
        else:
            blocks += [f"## {escaped(section.title)}", *parts]
    return MARK + "\n" + "\n\n".join(blocks) + "\n"


def _part(part: Part) -> str:
    match part:
        case Text(text, alarm):
            return "> " * alarm + escaped(text)
        case Answer(question, paragraphs):
            return f"**{escaped(question)}** " + "\n\n".join(map(escaped, paragraphs))
        case Facts(values):
            return "\n".join(f"- {escaped(key)}: {_cell(each)}" for key, each in values.items())
        case Chart():
            return ""
        case Table():
            return _table(part.for_page()) if part.rows else ""


def _table(shown: Table) -> str:
    rows = [list(map(_cell, row, shown.columns.values())) for row in shown.rows]
    return f"{escaped(shown.title)}\n\n{table(list(map(escaped, shown.columns)), rows)}"


def _cell(cell: Cell, style: str = "") -> str:
    note = f" ({cell.note})" if isinstance(cell, Score) and cell.note else ""
    return escaped(cell_text(cell, style) + note)
