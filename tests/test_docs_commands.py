"""Every `fedmoo` command of the README, the tutorial and the how-tos, in its page's order.

Data are tiny stand-ins, runs and searches are short, and Flower and Ray are left to other tests.
"""

import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny_models import (
    image_model,
    language_model,
    pictures,
    questions,
    reviews,
    tagged,
    text_model,
    write_records,
)
from typer.testing import CliRunner

from fedmoo_app.cli.main import app
from fedmoo_app.launch import ray_pool, sites_engine
from fedmoo_app.runs.sweeps.design_point import train_point
from fedmoo_app.surrogate.search import counts, whole_run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/how-to/*.md"))]
# What a page takes to have happened before.
EARLIER = {
    "README.md": ["run dataset=visits.csv label-column=outcome output-dir=RUN_FOLDER"],
    "fine-tune.md": [
        "run dataset=this-year.csv output-dir=results/last-year",
        "run dataset=photos/ model=TIMM trainable=head output-dir=results/tuned",
    ],
    "report.md": [
        "run selector=uniform output-dir=results/uniform",
        "run output-dir=results/cost-aware",
        "sweep my-grid.toml --output results/my-sweep.jsonl",
    ],
    "use-a-model.md": ["run dataset=visits.csv label-column=outcome output-dir=results/visits"],
}
# They need an installed site, a cluster or an extra, and have tests of their own.
ELSEWHERE = re.compile(r"check-s|RAY_ADDRESS|tensorboard=")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    text = "".join(body for kind, body in blocks(page) if kind in ("", "sh")).replace("\\\n", "")
    for name, value in re.findall(r'^([A-Z_]+)="?([^"\n]+)"?$', text, re.MULTILINE):
        text = text.replace(f"${name}", value)
    found = re.findall(r"^(?:\S+=\S+ )?fedmoo .+", text, re.MULTILINE)
    return [line.removeprefix("fedmoo ") for line in found if not ELSEWHERE.search(line)]


def write_table(name, header, *columns):
    Path(name).parent.mkdir(exist_ok=True)
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    Path(name).write_text("\n".join(filter(None, [header, *rows])))


def write_stand_ins():
    rng = np.random.default_rng(0)
    dose, place, sex = (
        rng.normal(size=240),
        rng.choice(list("ABC"), 240),
        rng.choice(["f", "m"], 240),
    )
    ill = (dose > 0).astype(int)
    for name in ("visits", "new-visits", "new"):
        write_table(f"{name}.csv", "dose,hospital,outcome", dose, place, ill)
    for name in ("east", "north", "south", "a", "b", "c", "this-year", "heart"):
        write_table(f"{name}.csv", "dose,hospital,label", dose, place, ill)
    write_table("applicants.csv", "income,office,sex,label", dose, place, sex, ill)
    write_table("homes.csv", "area,price", dose, 9 + dose + dose[::-1] / 2)
    write_table("reviews.csv", "text,label", *reviews(120))
    write_table("pairs.csv", "sentence1,sentence2,score", reviews(240)[0], place, dose)
    write_records(Path("entities.jsonl"), tagged(120))
    write_records(Path("prompts.jsonl"), questions(1))
    Path("top").mkdir()
    write_records(
        Path("top/train.jsonl"),
        [q | {"domain": d} for q, d in zip(questions(60), place, strict=False)],
    )
    for name in ("cleveland", "hungarian", "switzerland", "va"):
        write_table(f"heart/processed.{name}.data", "", *rng.random((13, 60)), np.arange(60) % 5)
    for number, (image, colour) in enumerate(zip(*pictures(120), strict=True)):
        for folder in (Path("photos", str(colour)), Path("new-images")):
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.png")
    y = np.arange(4000) % 10
    np.savez(
        "tiny.npz",
        x=(rng.integers(99, size=(4000, 8, 8)) + 15 * y[:, None, None]).astype("u1"),
        y=y,
    )
    grid = "[settings]\nnum-server-rounds = 2\n[grid]\nn-ac = [5, 10, 20]\nn-sc = [1, 2, 3, 5]\n"
    Path("my-grid.toml").write_text(f"format = 1\n{grid}")
    front = "[settings]\nn-ac = 4\nn-sc = 2\nnum-server-rounds = 2\n[grid]\nlambda = [0.0, 0.5]\n"
    write_table("experiments/lambda-front.toml", f"format = 1\n{front}")


def made_small(command):
    command = re.sub(r"dataset=(fashion-)?mnist", "dataset=tiny.npz", command)
    command = re.sub(r"TIMM|timm:\S+", lambda _: image_model(Path("timm").absolute()), command)
    make, folder = (language_model, "lm") if "task=language" in command else (text_model, "hf")
    command = re.sub(r"hf:\S+", lambda _: make(Path(folder).absolute()), command)
    words = shlex.split(command, comments=True)
    is_long = "num-server-rounds=300" in words
    rounds = [f"num-server-rounds={3 + is_long}"] * (words[0] in ("run", "federation"))
    return words + rounds + ["--engine", "local"] * (words[0] == "run")


class ReadyForFlowerError(Exception):
    pass


def train_here(points, cores):
    yield from ((each, train_point(each)) for each in points)


def stop_before_flower(*_):
    raise ReadyForFlowerError


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_work(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("my_methods", "my_models"):
        # Each page has its own.
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sites_engine, "local_federation", stop_before_flower)
    monkeypatch.setattr(ray_pool, "train_on_ray", train_here)
    for module in (counts, whole_run):
        monkeypatch.setattr(module, "EVOLUTION", replace(module.EVOLUTION, generations=2))
    write_stand_ins()
    for kind, body in blocks(page):
        if name := {"python": "my_models.py", "text": "new.csv"}.get(kind):
            Path(name).write_text(body)
    snippets = (body for kind, body in blocks(page) if kind == "python")
    Path("my_methods.py").write_text("\n".join(snippets))
    for command in [*EARLIER.get(page.name, []), *commands(page)]:
        command, _, output = command.partition(" > ")
        done = CliRunner().invoke(app, made_small(command))
        is_fine = done.exit_code == 0 or isinstance(done.exception, ReadyForFlowerError)
        assert is_fine, f"{command}\n{done.output[-500:]}\n{done.exception!r}"
        if output:
            Path(output).write_text(done.stdout)
