"""These tests stand for programs written against a release, so they use public names only."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from typer.testing import CliRunner

from fedmoo_app.cli.main import app

HERE = Path(__file__).parent


class Folder:
    """A run folder's files, read without fedmoo."""

    def __init__(self, path):
        self.path = Path(path)

    def json(self, name):
        return json.loads((self.path / name).read_bytes())

    @property
    def summary(self):
        return self.json("summary.json")

    @property
    def rounds(self):
        return list(map(json.loads, (self.path / "rounds.jsonl").read_bytes().splitlines()))

    @property
    def weights(self):
        return load_file(self.path / "model.safetensors")

    @property
    def metadata(self):
        with safe_open(self.path / "model.safetensors", "np") as file:
            return json.loads(file.metadata()["fedmoo"])


@pytest.fixture(autouse=True)
def own_code(monkeypatch):
    monkeypatch.syspath_prepend(HERE)


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A copy of what the release wrote, shared by the tests that only read it."""
    return shutil.copytree(HERE / "b08c6fd", tmp_path_factory.mktemp("release") / "stored")


@pytest.fixture
def folder():
    return Folder


@pytest.fixture
def table(stored):
    """The run config of a very small simulation."""
    return {
        "dataset": str(stored / "data/visits.csv"),
        "label-column": "outcome",
        "num-partitions": 4,
        "n-ac": 4,
        "n-sc": 2,
        "num-server-rounds": 2,
        "device": "cpu",
    }


@pytest.fixture
def fedmoo():
    def invoke(*arguments, config=None):
        pairs = [f"{key}={value}" for key, value in (config or {}).items()]
        result = CliRunner().invoke(app, [*map(str, arguments), *pairs], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


@pytest.fixture
def report(fedmoo, tmp_path):
    """The page's words, without its markup and pictures."""

    def words(*sources):
        fedmoo("report", *sources, "--output", tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text(encoding="utf-8")
        return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.DOTALL))

    return words


@pytest.fixture
def differences():
    """Where `new` lacks or contradicts what `old` holds. It may have more keys.

    Floats differ in their last bits between CPU types; all else must be equal.
    """

    def compare(old, new, ignore=(), tolerance=1e-4, path=""):
        if isinstance(old, dict) and isinstance(new, dict):
            missing = [f"{path}/{key} is missing" for key in old if key not in new]
            pairs = [(key, old[key], new[key]) for key in old if key in new and key not in ignore]
        elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            missing, pairs = [], zip(range(len(old)), old, new, strict=True)
        else:
            expected = pytest.approx(old, tolerance, tolerance / 10) if type(old) is float else old
            return [] if new == expected else [f"{path}: {old!r} became {new!r}"]
        return missing + [
            line
            for key, before, after in pairs
            for line in compare(before, after, ignore, tolerance, f"{path}/{key}")
        ]

    return compare
