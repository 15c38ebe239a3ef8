import re
from pathlib import Path

import pytest

from fedmoo_app.codecs import CODECS
from fedmoo_app.strategies.aggregators import AGGREGATORS
from fedmoo_app.strategies.augmentation import AUGMENTATIONS
from fedmoo_app.strategies.corrections import CORRECTIONS
from fedmoo_app.strategies.personalisation import PERSONALISATIONS
from fedmoo_app.strategies.selectors import SELECTORS
from fedmoo_app.strategies.terms import CRITERIA
from fedmoo_app.tabular import TABLE_MODELS
from fedmoo_app.tasks.build import TASKS
from fedmoo_app.tasks.networks.models import MODELS
from fedmoo_app.tasks.networks.trainable import TRAINABLE
from fedmoo_app.tasks.objectives import OBJECTIVES

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
REFERENCE = (ROOT / "docs" / "reference" / "configuration.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| `([a-z-]+)` \| `(.+?)` \| (.+) \|$", REFERENCE, re.MULTILINE)


@pytest.mark.parametrize(
    ("key", "methods"),
    [
        ("aggregator", AGGREGATORS),
        ("codec", CODECS),
        ("correction", CORRECTIONS),
        ("criteria", CRITERIA),
        ("personalise", PERSONALISATIONS),
        ("model", [*MODELS, *TABLE_MODELS]),
        ("objectives", OBJECTIVES),
        ("selector", SELECTORS),
        ("task", TASKS),
        ("trainable", TRAINABLE),
        ("augment", AUGMENTATIONS),
    ],
)
def test_the_reference_names_every_method(key, methods):
    (values,) = (values for name, _, values in ROWS if name == key)
    assert set(re.findall(r"`([a-z][\w-]*)", values)) - {"module", "timm", "hf", "auto"} == {
        *methods
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text(encoding="utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, link


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = re.findall(r"\]\((.+?\.md)", index.read_text(encoding="utf-8"))
    assert {index, *(index.parent / name for name in listed)} == set(index.parent.rglob("*.md"))


def test_the_pages_that_the_code_names_exist():
    named = {
        (str(file.relative_to(ROOT)), page)
        for folder in ("fedmoo_app", "benchmarks", "examples", "experiments")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".toml")
        for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8"))
    }
    assert named
    assert not [(file, page) for file, page in named if not (ROOT / page).exists()]
