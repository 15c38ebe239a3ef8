"""A page as one HTML file. It has no script, and its policy forbids every request."""

import base64
import html

from fedmoo_app.base.text import plain
from fedmoo_app.report.drawing import rendered
from fedmoo_app.report.metric import number_format
from fedmoo_app.report.page import Cell, Chart, Facts, Page, Part, Table, Text

HEAD = '<!doctype html>\n<html lang="en">\n<head>\n<meta name="generator" content="fedmoo">\n'
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_ROWS_OPEN = 12
_MOST_ROWS, _MOST_COLUMNS, _MOST_CELLS = 2000, 110, 30_000
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2430; background: #fff;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1, h2, p, dd, figcaption, nav { overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin-bottom: .2rem; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #d9dde3; }
nav a { color: #2166ac; margin-right: 1rem; text-decoration: none; display: inline-block; }
.alarm { background: #fff4e5; border-left: 4px solid #e08214; padding: .5rem .8rem; }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(13rem, 1fr)); gap: .6rem; }
dl div { background: #f3f5f8; border-radius: 6px; padding: .5rem .9rem; }
dt, figcaption { color: #566070; font-size: .88rem; }
dd { margin: 0; font-size: 1.25rem; font-weight: 600; }
figure { margin: 1.2rem 0; break-inside: avoid; }
img { width: 100%; }
details { margin: .6rem 0; }
summary { cursor: pointer; color: #2166ac; }
details div { overflow: auto; max-height: 32rem; }
table { border-collapse: collapse; font-size: .88rem; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #e8eaed; text-align: left; }
th { position: sticky; top: 0; background: #fff; vertical-align: bottom; }
.n { text-align: right; }
"""


def as_html(page: Page) -> str:
    links = "".join(
        f'<a href="#part-{number}">{_text(section.title)}</a> '
        for number, section in enumerate(page.sections)
    )
    sections = [
        f'<section id="part-{number}">\n<h2>{_text(section.title)}</h2>\n'
        + "\n".join(map(_part, section.parts))
        + "\n</section>\n"
        for number, section in enumerate(page.sections)
    ]
    return (
        f'{HEAD}<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<link rel="icon" href="data:,">\n'
        f"<title>{_text(page.title)}</title>\n<style>{_CSS}</style>\n</head>\n<body>\n"
        f"<h1>{_text(page.title)}</h1>\n<nav>{links if sections[1:] else ''}</nav>\n"
        f"{''.join(sections)}</body>\n</html>\n"
    )


def _text(text: str) -> str:
    return html.escape(plain(text))


def _part(part: Part) -> str:
    match part:
        case Text(text, alarm):
            return ('<p class="alarm">' if alarm else "<p>") + f"{_text(text)}</p>"
        case Facts(values):
            pairs = (f"<dt>{_text(key)}</dt><dd>{_text(each)}</dd>" for key, each in values.items())
            return f"<dl>{''.join(f'<div>{pair}</div>' for pair in pairs)}</dl>"
        case Chart():
            picture = base64.b64encode(rendered(part, "svg")[0]).decode()
            return (
                f'<figure><img alt="Chart: {_text(part.name.replace("-", " "))}" '
                f'src="data:image/svg+xml;base64,{picture}">'
                f"<figcaption>{_text(part.caption)}</figcaption></figure>"
            )
        case Table():
            return _table(part.without_empty_columns()) if part.rows else ""


def _table(table: Table) -> str:
    columns = list(table.columns.items())[:_MOST_COLUMNS]
    shown = table.rows[: min(_MOST_ROWS, _MOST_CELLS // len(columns))]
    head = "".join(f"<th{_alignment(style)}>{_text(name)}</th>" for name, style in columns)
    rows = "".join(
        "<tr>"
        + "".join(
            f"<td{_alignment(style)}>{_cell(cell, style)}</td>"
            for cell, (_, style) in zip(row, columns, strict=False)
        )
        + "</tr>\n"
        for row in shown
    )
    size = f" ({len(shown):,} rows)" if len(shown) > _MOST_ROWS_OPEN else ""
    if (len(shown), len(columns)) != (len(table.rows), len(table.columns)):
        size = " (cut short; fedmoo report --figures saves all of it)"
    return (
        f"<details{'' if size else ' open'}><summary>{_text(table.title)}{size}</summary>"
        f"<div><table>\n<tr>{head}</tr>\n{rows}</table></div></details>"
    )


def _alignment(style: str) -> str:
    return ' class="n"' if style else ""


def _cell(cell: Cell, style: str) -> str:
    if cell is None:
        return ""
    if isinstance(cell, str):
        return _text(cell)
    is_huge = isinstance(cell, float) and abs(cell) > 1e12
    return format(cell, ".3g" if is_huge else number_format(cell, style))
