"""One page in each of the three formats, and the templates' way to where a report is written."""

import csv
import io
import shutil
import subprocess
import sys
import zipfile
from html.parser import HTMLParser
from pathlib import Path
from typing import get_args

import pytest
from flwr.cli.build import build_fab_from_disk
from markdown_it import MarkdownIt

from fedmoo_app.launch.staging import stage_app
from fedmoo_app.report.files import save_figures, save_html, save_markdown
from fedmoo_app.report.page import (
    Bullets,
    Chart,
    Facts,
    Notice,
    Page,
    Paragraph,
    Part,
    Score,
    Section,
    Spread,
    Table,
    Topic,
)
from fedmoo_app.report.render.html import TEMPLATES, as_html
from fedmoo_app.report.render.markdown import as_markdown
from fedmoo_app.report.render.terminal import as_lines
from fedmoo_app.settings import parse_settings

ROOT = Path(__file__).parents[2]
SHIPPED = {f"fedmoo_app/report/render/templates/{each.name}" for each in TEMPLATES.iterdir()}
SCORES = Table(
    "scores",
    "Scores",
    {"site": "", "samples": ",", "unused": ",", "accuracy": ".2f"},
    [["north", 1200, None, Spread.of([0.7, 0.9])], ["s", 7, None, Spread.of([0.5])]],
)


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags += [tag] * (tag != "wbr")

    def handle_data(self, data):
        self.text += data


def page_of(text):
    """Every kind of part but the chart, with `text` in 14 places."""
    parts = [Paragraph(text), Notice(text), Topic(text, [text, text]), Bullets([text])]
    parts += [Facts({text: Score(1, text, text)}), Table("t", text, {text: ""}, [[text]])]
    assert {*map(type, parts), Chart} == set(get_args(Part))
    return Page(text, [Section(text, parts, folded=False)])


def in_a_browser(page):
    return Parsed(as_html(page).partition("<body>")[2])


def in_a_viewer(page):
    return Parsed(MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown(page)))


@pytest.mark.parametrize(
    "text",
    [
        *("<b>R&amp;D</b>", '" onload="x', "{{ 7 * 7 }}", "*a* _b_ `c` ~~d~~ [e](f) a|b"),
        *("# ward", "- ward", "+ ward", "12. ward", "1) ward", "---", "> a", "<=a@b.org>"),
    ],
)
def test_a_users_text_stays_text_in_every_format(text):
    for shown in (in_a_browser, in_a_viewer):
        assert shown(page_of(text)).tags == shown(page_of("ward")).tags
        assert shown(page_of(text)).text.count(text) == 14
    assert "\n".join(as_lines(page_of(text))).count(text) == 14


def test_control_characters_are_spelled_out_in_every_format():
    page = page_of("a\x1b[2J\nb\u202e")
    for text in (in_a_browser(page).text, in_a_viewer(page).text, "\n".join(as_lines(page))):
        assert text.count(r"a\x1b[2J\nb\u202e") == 14


def test_the_terminal_aligns_labels_and_columns_and_wraps_only_if_asked():
    topics = Topic("test", ["One.", "Two."]), Topic("A long heading", ["Three."])
    page = Page.of(Notice("Set min-category-rows lower.", "note"), *topics, SCORES)
    assert as_lines(page) == [
        "Note: Set min-category-rows lower.",
        "  test     One.",
        "           Two.",
        "A long heading",
        "           Three.",
        "",
        "Scores",
        "  site   samples     accuracy",
        "  north    1,200  0.80 ± 0.14",
        "  s            7         0.50",
    ]
    assert as_lines(page, 20)[:3] == ["Note: Set", "min-category-rows", "lower."]


def test_a_spread_is_one_cell_on_a_page_and_two_in_a_csv_file(tmp_path):
    page = Page.of(SCORES)
    assert '<td class="n">0.80 ± 0.14</td>' in as_html(page)
    assert "| north | 1,200   | 0.80 ± 0.14 |" in as_markdown(page)
    (path,) = save_figures(page, tmp_path)
    header, north, south = csv.reader(path.read_text().splitlines())
    assert header == ["site", "samples", "accuracy", "accuracy SD"]
    assert list(map(float, north[1:])) == pytest.approx([1200, 0.8, 0.02**0.5])
    assert south == ["s", "7", "0.5", ""]


@pytest.mark.parametrize("save", [save_html, save_markdown])
def test_a_long_table_is_shortened_in_a_report_and_not_when_printed(save, tmp_path):
    page = Page.of(Table("long", "Long", {"client": ""}, [[f"c{n}"] for n in range(2001)]))
    for _ in range(2):
        save(page, tmp_path / "report")
    text = (tmp_path / "report").read_text()
    assert "c1999" in text and "c2000" not in text and "shortened" in text
    assert "c2000" in as_markdown(page) and as_lines(page)[-1] == "  c2000"


def test_pages_for_the_terminal_need_neither_jinja_nor_matplotlib():
    modules = ("cli.main", "report.disclosure", "report.summary", "report.sweeps")
    code = "".join(f"import fedmoo_app.{each}; " for each in (*modules, "report.render.markdown"))
    code += "import sys; print(*{'jinja2', 'matplotlib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize("is_staged", [False, True])
def test_flowers_bundle_can_write_a_report(tmp_path, is_staged):
    app = tmp_path / "app"
    if is_staged:
        stage_app(parse_settings({}), app)
    else:
        left_out = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "fedmoo_app", app / "fedmoo_app", ignore=left_out)
        shutil.copy(ROOT / "pyproject.toml", app)
    bundle = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(app)))
    assert set(bundle.namelist()) > SHIPPED
    bundle.extractall(tmp_path / "server")
    code = (
        "from fedmoo_app.report import page; from fedmoo_app.report.render import html; "
        "print(html.TEMPLATES); print(html.as_html(page.Page('Run', [])), end='')"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code], text=True, cwd=tmp_path / "server"
    )
    folder, _, text = printed.partition("\n")
    assert Path(folder).is_relative_to(tmp_path) and text == as_html(Page("Run", []))
    assert "font: 16px" in text


def test_the_wheel_has_the_templates():
    from hatchling.builders import wheel

    files = wheel.WheelBuilder(str(ROOT)).recurse_included_files()
    assert {Path(each.distribution_path).as_posix() for each in files} > SHIPPED
