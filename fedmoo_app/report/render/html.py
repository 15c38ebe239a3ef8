"""A page as one HTML file. It has no script, and its policy forbids every request."""

import base64
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import get_args

import jinja2
from markupsafe import Markup

from fedmoo_app.base.text import plain
from fedmoo_app.report.charts import NARROW, WIDE, rendered
from fedmoo_app.report.page import Chart, Page, Part, Score, cell_text

# The files end in .md, because Flower's bundle carries neither .html nor .css to the ServerApp.
TEMPLATES = Path(__file__).parent / "templates"
# Where a narrow column should break a name such as processed.cleveland.
_JOINT = re.compile(r"(?<=[^\W\d_]{2}[._,])(?=[^\W\d_]{2})")


_Picture = tuple[Chart, float]


def as_html(
    page: Page,
    mapper: Callable[[Callable[[_Picture], bytes], Sequence[_Picture]], Iterable[bytes]] = map,
) -> str:
    """`mapper` may draw the charts in parallel."""
    charts = [part for each in page.sections for part in each.parts if isinstance(part, Chart)]
    pictures = [(chart, width) for chart in charts for width in (NARROW, WIDE)]
    drawn = dict(zip(pictures, mapper(_drawn, pictures), strict=True))

    def svg(chart: Chart, narrow: bool = False) -> str:
        picture = drawn[chart, NARROW if narrow else WIDE]
        return f"data:image/svg+xml;base64,{base64.b64encode(picture).decode()}"

    return _template().render(page=page, svg=svg)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"cell_text": cell_text, "breakable": _breakable}
    for kind in (*get_args(Part), Score):
        environment.tests[kind.__name__] = lambda value, kind=kind: isinstance(value, kind)
    return environment.get_template("page.html.md")


def _printable(value: object) -> object:
    """Escaping leaves control characters alone, and those can reorder or hide text."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _breakable(text: str) -> Markup:
    return Markup("<wbr>").join(_JOINT.split(plain(text)))


def _drawn(picture: _Picture) -> bytes:
    chart, width = picture
    return rendered(chart, "svg", width=width)[0]
