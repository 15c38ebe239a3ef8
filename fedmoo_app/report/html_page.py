"""A page as one HTML file. It has no script, and its policy forbids every request."""

import base64
import html
import re

from fedmoo_app.base.text import plain
from fedmoo_app.report.charts import NARROW, WIDE, rendered
from fedmoo_app.report.page import (
    Answer,
    Cell,
    Chart,
    Facts,
    Page,
    Part,
    Score,
    Section,
    Table,
    Text,
    cell_text,
)

HEAD = '<!doctype html>\n<html lang="en">\n<head>\n<meta name="generator" content="fedmoo">\n'
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# Where a narrow column should break a name such as processed.cleveland.
_JOINT = re.compile(r"(?<=[^\W\d_]{2}[._,])(?=[^\W\d_]{2})")
_MOST_ROWS_OPEN, _MOST_ROWS_UNSCROLLED = 12, 100
# Below this, a wide chart's text would be under 10 pixels.
_SMALL_SCREEN = "screen and (max-width: 50rem)"
_CSS = f"""
@media {_SMALL_SCREEN} {{ img {{ max-width: 28rem; }} }}"""
_CSS += """
body { font: 16px/1.5 system-ui, sans-serif; color: #1d2430; background: #fff;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1, h2, h3, p, dt, dd, figcaption, summary { overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; line-height: 1.25; }
h2 { font-size: 1.2rem; margin: 2rem 0 .6rem; }
h3 { font-size: 1rem; margin: 1.1rem 0 0; }
h2, h3, summary { break-after: avoid; }
p { max-width: 46rem; box-sizing: border-box; }
section > p { margin: .6rem 0; }
section > h3 + p { margin-top: .1rem; }
.alarm { background: #fff4e5; border-left: 4px solid #e08214; padding: .5rem .8rem; }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(9.5rem, 1fr)); gap: .6rem; }
dl div { background: #f3f5f8; border-radius: 6px; padding: .5rem .7rem; break-inside: avoid; }
dt, figcaption { color: #566070; font-size: .88rem; }
dd { margin: 0; font-size: 1.25rem; font-weight: 600; }
small { display: block; color: #566070; font-size: .75rem; font-weight: 400; }
figure { margin: 1.2rem 0; break-inside: avoid; }
img { width: 100%; }
details { margin: .6rem 0; }
summary { cursor: pointer; color: #2166ac; }
summary h2 { display: inline; font-size: 1.05rem; }
body > details { margin: 0; padding: .6rem 0; border-top: 1px solid #d9dde3; }
section + details { margin-top: 2rem; }
/* A shadow at the right edge, until the table is scrolled to its end. */
.table { overflow: auto; background:
  linear-gradient(to left, #fff 50%, #fff0) right / 2.5rem 100% no-repeat local,
  linear-gradient(to left, #1d243055, #fff0) right / .9rem 100% no-repeat scroll; }
.long { max-height: 40rem; }
table { border-collapse: collapse; font-size: .88rem; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #e8eaed; text-align: left; }
th { vertical-align: bottom; }
.long th { position: sticky; top: 0; background: #fff; }
td { vertical-align: top; }
.n { text-align: right; }
td.n { white-space: nowrap; }
@media (max-width: 30rem) {
  body { margin-top: 1rem; }
  table { font-size: .78rem; }
  th, td small { font-size: .68rem; }
  th, td { padding: .2rem; }
  td:is(:first-child, :last-child):not(.n) { overflow-wrap: anywhere; min-width: 4.8rem; }
  tr td:first-child:nth-last-child(2):not(.n) { min-width: 8rem; }
}
@media print {
  body { font-size: 10pt; }
  details::details-content { content-visibility: visible; }
  summary { list-style: none; color: inherit; }
  .table { overflow: visible; max-height: none; background: none; }
  table { font-size: 8pt; }
  th, td { padding: .1rem .3rem; overflow-wrap: anywhere; }
  .long th { position: static; }
  td.n { white-space: normal; }
}
"""


def as_html(page: Page) -> str:
    return (
        f'{HEAD}<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<link rel="icon" href="data:,">\n'
        f"<title>{_text(page.title)}</title>\n<style>{_CSS}</style>\n</head>\n<body>\n"
        f"<h1>{_text(page.title)}</h1>\n"
        f"{''.join(map(_section, page.sections))}</body>\n</html>\n"
    )


def _section(section: Section) -> str:
    heading = f"<h2>{_text(section.title)}</h2>"
    # Whoever unfolds a section should not be met by another fold.
    unfolded = [section.folded and place == 0 for place in range(len(section.parts))]
    parts = "\n".join(map(_part, section.parts, unfolded))
    if section.folded:
        return f"<details><summary>{heading}</summary>\n{parts}\n</details>\n"
    return f"<section>{heading}\n{parts}\n</section>\n"


def _text(text: str) -> str:
    return html.escape(plain(text))


def _part(part: Part, unfolded: bool) -> str:
    match part:
        case Text(text, alarm):
            return ('<p class="alarm">' if alarm else "<p>") + f"{_text(text)}</p>"
        case Answer(question, paragraphs):
            return f"<h3>{_text(question)}</h3>" + "".join(f"<p>{_text(p)}</p>" for p in paragraphs)
        case Facts(values):
            pairs = (f"<dt>{_text(key)}</dt><dd>{_cell(each)}</dd>" for key, each in values.items())
            return f"<dl>{''.join(f'<div>{pair}</div>' for pair in pairs)}</dl>"
        case Chart():
            return (
                f'<figure><picture><source media="{_SMALL_SCREEN}" srcset="{_svg(part, NARROW)}">'
                f'<img alt="Chart: {_text(part.name.replace("-", " "))}" src="{_svg(part, WIDE)}">'
                f"</picture><figcaption>{_text(part.caption)}</figcaption></figure>"
            )
        case Table():
            return _table(part.for_page(), unfolded) if part.rows else ""


def _svg(chart: Chart, width: float) -> str:
    picture = rendered(chart, "svg", width=width)[0]
    return f"data:image/svg+xml;base64,{base64.b64encode(picture).decode()}"


def _table(table: Table, unfolded: bool) -> str:
    columns = table.columns
    head = "".join(f"<th{_alignment(style)}>{_text(name)}</th>" for name, style in columns.items())
    rows = "".join(
        "<tr>"
        + "".join(
            f"<td{_alignment(style)}>{_cell(cell, style)}</td>"
            for cell, style in zip(row, columns.values(), strict=True)
        )
        + "</tr>\n"
        for row in table.rows
    )
    size = f" ({len(table.rows):,} rows)" if len(table.rows) > _MOST_ROWS_OPEN else ""
    state = " open" if unfolded or not size else ""
    kind = "table long" if len(table.rows) > _MOST_ROWS_UNSCROLLED else "table"
    return (
        f"<details{state}><summary>{_text(table.title)}{size}</summary>"
        f'<div class="{kind}"><table>\n<thead><tr>{head}</tr></thead>\n{rows}</table></div>'
        "</details>"
    )


def _alignment(style: str) -> str:
    return ' class="n"' if style else ""


def _cell(cell: Cell, style: str = "") -> str:
    note = f" <small>{_text(cell.note)}</small>" if isinstance(cell, Score) and cell.note else ""
    return _JOINT.sub("<wbr>", _text(cell_text(cell, style))) + note
