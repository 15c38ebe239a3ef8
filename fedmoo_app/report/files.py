"""A page on disk: as HTML or Markdown, or as separate figures and tables."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.base.files import write_atomically
from fedmoo_app.base.outputs import check_replaceable, replacing_own
from fedmoo_app.base.text import plain
from fedmoo_app.report.charts import rendered
from fedmoo_app.report.page import Cell, Chart, Page, Score, Spread, Table
from fedmoo_app.report.render.latex import as_latex
from fedmoo_app.report.render.markdown import as_markdown

# How every report begins, so that only a report is ever replaced.
_HTML_START = (
    '<!doctype html>\n<html lang="en">\n<head>\n<meta name="generator" content="fedmoo">\n'
)
_MARKDOWN_START = "<!-- fedmoo report -->\n"
_FORMULA_STARTS = ("=", "+", "-", "@")


def save_html(page: Page, path: Path) -> None:
    from fedmoo_app.report.render.html import as_html

    save_report(as_html(page.abridged()), path)


def save_markdown(page: Page, path: Path) -> None:
    save_report(f"{_MARKDOWN_START}\n{as_markdown(page.abridged())}\n", path)


def save_report(text: str, path: Path) -> None:
    """Replaces an earlier report, and nothing else."""
    if path.exists() and not _is_report(path):
        raise FedmooError(f"{path} exists and is not a fedmoo report; choose another --output.")
    write_atomically(path, text.encode())


def save_figures(page: Page, folder: Path, overwrite: bool = False) -> list[Path]:
    """Each chart as PNG and PDF, each table as CSV, and a table for a paper as LaTeX too.

    Nothing is saved if someone's file is in the way.
    """
    contents, seen = {}, Counter[tuple[type, str]]()
    for part in (part for section in page.sections for part in section.parts):
        if isinstance(part, Chart):
            files = dict(zip(("png", "pdf"), rendered(part, "png", "pdf"), strict=True))
        elif isinstance(part, Table) and part.rows:
            files = {"csv": _as_csv(_deviations_apart(part).without_empty_columns())}
            files |= {"tex": as_latex(part).encode()} if part.for_paper else {}
        else:
            continue
        seen[type(part), part.name] += 1
        number = seen[type(part), part.name]
        for kind, content in files.items():
            contents[folder / f"{part.name}{f'-{number}' if number > 1 else ''}.{kind}"] = content
    for path in () if overwrite else contents:
        check_replaceable(path)
    for path, content in contents.items():
        with replacing_own(path, overwrite) as file:
            file.write(content)
    return list(contents)


def _deviations_apart(table: Table) -> Table:
    """A spreadsheet needs a mean and its standard deviation, or an interval's ends, in columns."""
    columns: dict[str, Sequence[Cell]] = {}
    for heading, cells in zip(table.columns, zip(*table.rows, strict=True), strict=True):
        columns[heading] = [each.mean if isinstance(each, Spread) else each for each in cells]
        if any(isinstance(each, Spread) for each in cells):
            columns[f"{heading} SD"] = [getattr(each, "deviation", None) for each in cells]
        if any(intervals := [each.interval if isinstance(each, Score) else None for each in cells]):
            for end, name in enumerate(("low", "high")):
                columns[f"{heading} {name}"] = [each[end] if each else None for each in intervals]
    rows = list(zip(*columns.values(), strict=True))
    return Table(table.name, table.title, dict.fromkeys(columns, ""), rows)


def _as_csv(table: Table) -> bytes:
    text = io.StringIO()
    # Quoted, a name stays one cell in a spreadsheet that splits at semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_inert, row) for row in [list(table.columns), *table.rows])
    return text.getvalue().encode()


def _inert(cell: Cell) -> Cell:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    if isinstance(cell, Score):
        return cell.value
    if not isinstance(cell, str):
        return cell
    text = plain(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _is_report(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(len(_HTML_START))
        return not start or start.startswith((_HTML_START.encode(), _MARKDOWN_START.encode()))
    except OSError:
        return False
