"""A table as LaTeX, for a document that loads the booktabs package."""

import re
from collections.abc import Iterable

from fedmoo_app.base.text import plain
from fedmoo_app.report.page import Cell, Table, noted_text

_ESCAPES = str.maketrans(
    {
        **{char: f"\\{char}" for char in "&%$#_{}"},
        # At the start of a row, these would belong to the line break before it.
        **{char: f"{{{char}}}" for char in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def as_latex(table: Table) -> str:
    """The tabular alone, so that the paper can give it a caption of its own."""
    table = table.without_empty_columns()
    styles = table.columns.values()
    lines = [
        f"% {plain(table.title)}",
        rf"\begin{{tabular}}{{{''.join('r' if style else 'l' for style in styles)}}}",
        r"\toprule",
        _row(map(_escaped, table.columns)),
        r"\midrule",
        *(_row(map(_cell, row, styles)) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cell(cell: Cell, style: str) -> str:
    text = _escaped(noted_text(cell, style))
    return text if isinstance(cell, str) else re.sub(r"(?<!e)-", "$-$", text)


def _escaped(text: str) -> str:
    # Two hyphens would become a dash.
    return re.sub("-(?=-)", "-{}", plain(text).translate(_ESCAPES))
