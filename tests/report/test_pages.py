import base64
import csv
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app import DivergenceError, FedmooError, SettingError
from fedmoo_app.base.log import one_plain_line, silent
from fedmoo_app.cli import main as cli
from fedmoo_app.cli.report import _forecasts, report
from fedmoo_app.report.compose import compose
from fedmoo_app.report.page import Chart, Table
from fedmoo_app.report.stored import Sweep, read_source
from fedmoo_app.surrogate.paper.points import CORPUS

pytestmark = pytest.mark.slow

SMALL = {"model": "mlp", "n-ac": 4, "n-sc": 2, "num-server-rounds": 4, "device": "cpu"}
NAMES = ["<b>R&D</b>", r"$\frac{1$", "=1+1", "_東京"]


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A planned run whose sites, classes and folder have names with markup in them."""
    folder, rng = tmp_path_factory.mktemp("named"), np.random.default_rng(0)
    with (folder / "data.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["x", "site", "label"])
        writer.writerows([i % 4 + rng.normal(), NAMES[i // 100], NAMES[i % 4]] for i in range(400))
    path = folder / "<i>run"
    config = {"dataset": folder / "data.csv", "partition": "site:site", "output-dir": path}
    fedmoo_app.run(SMALL | config, n_ac="auto", eval_every=2, log=silent)
    return path


def stored(folder, name):
    return json.loads((folder / name).read_text())


def parts(kind, *sources):
    sources = [each if isinstance(each, Sweep) else read_source(each) for each in sources]
    found = [part for section in compose(sources).sections for part in section.parts]
    return {part.name: part for part in found if isinstance(part, kind)}


def column(table, heading):
    return [row[list(table.columns).index(heading)] for row in table.rows]


def chart_texts(page):
    pictures = map(base64.b64decode, re.findall(r'src="[^"]*base64,([^"]+)', page))
    return [{text.strip() for text in ElementTree.fromstring(svg).itertext()} for svg in pictures]


def test_a_run_gets_a_page_in_which_names_are_plain_text(named):
    page = (named / "report.html").read_text(encoding="utf-8")
    assert f">{stored(named, 'summary.json')['test']['accuracy']:.4f}</td>" in page
    assert "&lt;b&gt;R&amp;D" in page and "Run &lt;i&gt;run" in page
    assert not re.search(r"<b>|<i>|<script|https?:", page)
    opening, calibration, importance, _, clients, selection, mix, front = chart_texts(page)
    assert "observed share" in calibration and "rise of the held-out loss" in importance
    assert {"traffic (MB)", "test accuracy"} <= opening and "round" not in opening
    assert set(NAMES) <= clients & selection & mix
    assert {"measured", "predicted front"} <= front


def test_figures_and_tables_are_saved_with_the_runs_numbers(named, tmp_path):
    report([named], tmp_path / "page.html", tmp_path)
    assert (tmp_path / "selection.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "label-mix.pdf").read_bytes().startswith(b"%PDF")
    with (tmp_path / "clients.csv").open(encoding="utf-8") as file:
        rows = {row["client"]: row for row in csv.DictReader(file)}
    assert set(rows) == {*NAMES, "'=1+1"} - {"=1+1"}
    assert sum(int(row["times selected"]) for row in rows.values()) == 4 * 2
    scores = stored(named, "summary.json")["clients"]["=1+1"]
    assert float(rows["'=1+1"]["test accuracy"]) == scores["test"]["accuracy"]
    mix = parts(Table, named)["label-mix"]
    assert [sum(row[2:]) for row in mix.rows] == [int(r["training samples"]) for r in rows.values()]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_every_chart_within_the_screen_and_requests_nothing(named, tmp_path):
    page = (named / "report.html").read_text(encoding="utf-8")
    # A frame cannot be printed, so the second copy has the rules for print at all times.
    (tmp_path / "print.html").write_text(page.replace("@media print", "@media all"), "utf-8")
    (tmp_path / "open.html").write_text(page.replace("<details>", "<details open>"), "utf-8")
    frames = [("open", 1000), ("open", 375), ("print", 700), ("folded", 1000)]
    shutil.copy(named / "report.html", tmp_path / "folded.html")
    # The page allows no script, so one in a frame around it does the looking.
    (tmp_path / "frame.html").write_text(
        "".join(f'<iframe src="{name}.html" width="{width}"></iframe>' for name, width in frames)
        + "<script>onload = () => { document.body.textContent = JSON.stringify("
        "Array.from(frames, ({document: page, innerWidth}) => ({"
        "legible: [...page.images].filter(image => image.checkVisibility()"
        " && image.naturalWidth > 0 && image.width / image.naturalWidth > 0.7).length,"
        "links: [...new Set([...page.querySelectorAll('[src], [href], [srcset]')].map(each =>"
        " (each.srcset || each.src || each.href).slice(0, 5)))],"
        "markup: page.querySelectorAll('b, i, script').length,"
        "overflows: page.documentElement.scrollWidth > innerWidth}))) }</script>"
    )
    command = [
        *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"),
        (tmp_path / "frame.html").as_uri(),
    ]
    output = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=600)
    seen = json.loads(re.search(r"<body>(.*)</body>", output, re.DOTALL)[1])
    assert [frame.pop("legible") for frame in seen] == [8, 8, 8, 1]
    assert seen == [{"links": ["data:"], "markup": 0, "overflows": False}] * 4


def test_a_diverged_run_says_so(tmp_path):
    with pytest.raises(DivergenceError):
        fedmoo_app.run(SMALL, learning_rate=1e6, criteria="", output_dir=tmp_path, log=silent)
    assert "The run diverged after" in (tmp_path / "report.html").read_text()


def test_an_interrupted_run_without_validation_data_says_so(tmp_path):
    def interrupt(line):
        if line.startswith("round 2"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedmoo_app.run(SMALL, validation_fraction=0, output_dir=tmp_path, log=interrupt)
    page = (tmp_path / "report.html").read_text()
    assert "was interrupted after 2 rounds" in page and "No round was evaluated" in page
    assert "training loss" in chart_texts(page)[0]


def test_a_killed_run_is_drawn_from_its_whole_lines(named, tmp_path):
    (tmp_path / "rounds.jsonl").write_bytes((named / "rounds.jsonl").read_bytes()[:-20])
    report([tmp_path], tmp_path / "report.html")
    assert "There is no summary after 3 rounds" in (tmp_path / "report.html").read_text()


def test_a_failure_to_draw_does_not_fail_the_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fedmoo_app.report.compose", None)
    lines = []
    summary = fedmoo_app.run(SMALL, output_dir=tmp_path, log=lines.append)
    assert stored(tmp_path, "summary.json")["weights_sha256"] == summary["weights_sha256"]
    assert lines[-1].startswith("Warning: the run is saved, but its report is not")


def test_runs_side_by_side_show_what_differs_and_their_lambda_front(named, tmp_path):
    other = shutil.copytree(named, tmp_path / named.name)
    summary = stored(named, "summary.json")
    summary["config"]["lambda"], summary["objective"] = 0.7, summary["objective"] + 1
    (other / "summary.json").write_text(json.dumps(summary))
    tables = parts(Table, named, other)
    assert column(tables["runs"], "run") == ["<i>run (1)", "<i>run (2)"]
    assert column(tables["runs"], "lambda") == [0.1, 0.7] and "seed" not in tables["runs"].columns
    assert column(tables["lambda-front"], "status") == ["on the front", "dominated"]
    report([named, other], tmp_path / "report.html")
    assert {"λ=0.1", "λ=0.7"} <= chart_texts((tmp_path / "report.html").read_text("utf-8"))[2]


def test_a_plan_is_overlaid_only_with_runs_that_answer_it(named, tmp_path):
    summary = stored(named, "summary.json")
    (tmp_path / "plan.json").write_text(json.dumps(summary["plan"]))
    point = read_source(named).as_point() | {"curve": []}
    for rounds, expected in ((4, summary["test"]["loss"]), (5, None)):
        tables = parts(Table, tmp_path / "plan.json", Sweep("own", [point | {"rounds": rounds}]))
        assert column(tables["plan"], "measured loss")[-1] == expected


def test_a_sweep_over_counts_is_compared_with_the_surrogate(tmp_path):
    lines = [line for file in CORPUS.glob("*.jsonl") for line in file.read_text().splitlines()]
    points = [point for point in map(json.loads, lines) if point["dataset"] == "usps"][:12]
    (tmp_path / "usps.jsonl").write_text("\n".join(map(json.dumps, points)))
    forecasts = _forecasts(read_source(tmp_path / "usps.jsonl"))
    assert [each.actual for each in forecasts] == [point["loss"] for point in points]
    assert np.corrcoef([each[-2:] for each in forecasts], rowvar=False)[0, 1] > 0.5
    report([tmp_path / "usps.jsonl"], tmp_path / "report.html")
    assert "predicted test loss" in chart_texts((tmp_path / "report.html").read_text("utf-8"))[-1]
    assert set(parts(Chart, tmp_path / "usps.jsonl")) == {
        "score-by-traffic",
        "final-accuracy",
        "accuracy",
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", "hello", "is not a run's folder"),
        ("plan.json", '{"format": 4, "front": []}', "has format 4"),
        ("empty.jsonl", "", "holds no design points"),
        ("thin.jsonl", '{"format": 1, "id": "a", "settings": {}}', r"point 1, is damaged \(n_ac"),
        ("rounds.jsonl", "{\n", "line 1, is damaged"),
    ],
)
def test_bad_input_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(FedmooError, match=message):
        report([tmp_path / name], tmp_path / "report.html")


def test_only_a_report_is_overwritten(named):
    with pytest.raises(FedmooError, match="is not a fedmoo report"):
        report([named], named / "summary.json")
    assert stored(named, "summary.json")["rounds"] == 4


def test_the_terminal_gets_no_control_characters(monkeypatch, capsys):
    lines = []
    one_plain_line(lines.append)("client a\x1b[2J\nb\u202e")
    assert lines == [r"client a\x1b[2J\nb\u202e"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["fedmoo", "report", "absent\x1b[2J"])
    with pytest.raises(SystemExit):
        cli.main()
    assert r"absent\x1b[2J" in capsys.readouterr().err


def test_tensorboard_is_refused_before_training_without_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(SettingError, match=r"\.\[tensorboard\]"):
        fedmoo_app.run(SMALL, tensorboard=True, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_each_round_once_across_a_resume(tmp_path):
    from tensorboard.backend.event_processing import event_accumulator as events

    config = SMALL | {"tensorboard": True, "output-dir": tmp_path}
    fedmoo_app.run(config, num_server_rounds=2, log=silent)
    summary = fedmoo_app.run(config, resume=True, log=silent)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [each.step for each in logged.Scalars("train/loss")] == [1, 2, 3, 4]
    assert logged.Scalars("test/accuracy")[-1].value == pytest.approx(summary["test"]["accuracy"])


def test_a_planned_runs_report_has_the_prediction_beside_the_measurement(tmp_path):
    config = {"plan-scope": "all", "budget-mb": 0.05, "compute-limit": 0.03}
    summary = fedmoo_app.run(config, output_dir=tmp_path, log=len)
    page = (tmp_path / "report.html").read_text()
    table = page[page.index("Predicted and measured") :].partition("</table>")[0]
    for score in (summary["plan"]["chosen"]["predicted_accuracy"], summary["test"]["accuracy"]):
        assert f"{score:.3f}" in table


DRAWN_ELSEWHERE = """
import multiprocessing, sys
from pathlib import Path
from fedmoo_app.report import drawing_process as module

module.usable_cores = lambda: 3
with module.drawing_process():
    (process,) = multiprocessing.active_children()
    if sys.argv[2] == "killed":
        process.kill()
        module._html = lambda folder, mapper: "drawn here"
    sys.stdout.buffer.write(module.run_report(Path(sys.argv[1])).encode())
assert "matplotlib" not in sys.modules and not multiprocessing.active_children()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there is the process forked")
def test_a_process_of_its_own_draws_the_same_report_and_its_loss_is_made_up_for(named):
    def drawn(fate):
        return subprocess.check_output([sys.executable, "-c", DRAWN_ELSEWHERE, named, fate])

    assert drawn("spared") == (named / "report.html").read_bytes()
    assert drawn("killed") == b"drawn here"
