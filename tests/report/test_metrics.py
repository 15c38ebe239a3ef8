"""Reports of tasks whose main metric is not the accuracy, made by rewriting stored records."""

import base64
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from fedmoo_app.cli.main import app
from fedmoo_app.cli.report import report
from fedmoo_app.report.compose import compose
from fedmoo_app.report.metric import Metric
from fedmoo_app.report.page import Table
from fedmoo_app.report.render.markdown import as_markdown
from fedmoo_app.report.stored import read_source
from fedmoo_app.report.sweeps import sweep_tables

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "release" / "b08c6fd"
R2, RMSE = Metric("r2"), Metric("rmse", higher_is_better=False)
MARKUP = Metric("<b>a|*b*</b> $\\frac{1$")


def rescored(value, metric, score):
    """Each accuracy becomes `score` of it, under the metric's name."""
    if isinstance(value, list):
        return [rescored(each, metric, score) for each in value]
    if not isinstance(value, dict):
        return value
    new = {key: rescored(each, metric, score) for key, each in value.items()}
    if "accuracy" in new:
        accuracy = new.pop("accuracy")
        if new.pop("f1", None) is None:
            new["score"] = score(accuracy)
        else:
            new |= {"mae": 1e-7, "mae:price": 2.0, metric.name: score(accuracy)}
    return new


def said(metric):
    return {"metric": metric.name, "higher_is_better": metric.higher_is_better}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def run_of(folder, metric, score):
    shutil.copytree(STORED / "runs" / "table", folder)
    summary, roster = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("summary", "clients")
    )
    summary = rescored(summary | {"plan": None}, metric, score) | said(metric)
    write(folder / "summary.json", [summary | {"worst_client_accuracy": score(0)}])
    write(folder / "rounds.jsonl", rescored(lines(folder / "rounds.jsonl"), metric, score))
    sizes = [each | {"label_counts": [sum(each["label_counts"])]} for each in roster["clients"]]
    write(folder / "clients.json", [roster | said(metric) | {"class_names": [], "clients": sizes}])
    return folder


def points_of(metric, score):
    changes = said(metric) | {"format": 2, "classes": 0, "complexity": None}
    return [each | changes for each in rescored(lines(STORED / "points.jsonl"), metric, score)]


def tables(*paths):
    sections = compose([read_source(path) for path in paths]).sections
    return [part for section in sections for part in section.parts if isinstance(part, Table)]


def shown(folder, *sources):
    """The page without its pictures, and the text in those."""
    report(list(sources), folder / "page.html")
    page = (folder / "page.html").read_text(encoding="utf-8")
    pictures = map(base64.b64decode, re.findall(r"base64,([^\"]+)", page))
    drawn = {text.strip() for svg in pictures for text in ElementTree.fromstring(svg).itertext()}
    return re.sub(r"base64,[^\"]+", "", page), drawn


def printed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_a_regression_shows_its_own_scores_and_sizes_in_place_of_classes(tmp_path):
    page, drawn = shown(tmp_path, run_of(tmp_path / "run", RMSE, lambda _: 250_000.0))
    assert "<dt>test rmse</dt><dd>250,000.0</dd>" in page
    assert "<dt>test mae</dt><dd>1.000e-07</dd>" in page and "<td>mae:price</td>" in page
    assert "Client sizes" in page and {"rmse", "validation rmse"} <= drawn
    assert not re.search(r"(?<!target-)accuracy|Accuracy|F1|classes|Label mix", page + str(drawn))


def test_a_very_negative_score_does_not_flatten_the_others(tmp_path):
    folder = run_of(tmp_path / "run", R2, lambda accuracy: accuracy)
    rounds = lines(folder / "rounds.jsonl")
    next(iter(rounds[-1]["clients"].values()))["validation"]["r2"] = -300
    write(folder / "rounds.jsonl", rounds)
    assert {"-100", "-10", "-1", "0", "1"} <= shown(tmp_path, folder)[1]


def test_a_killed_run_takes_its_metric_from_the_list_of_clients(tmp_path):
    folder = run_of(tmp_path / "run", R2, lambda _: -0.5)
    (folder / "summary.json").unlink()
    rounds = tables(folder)[0]
    assert rounds.rows[-1][list(rounds.columns).index("test r2")] == -0.5


def test_the_loss_may_be_the_main_metric(tmp_path):
    for table in tables(run_of(tmp_path / "run", Metric("loss", False), lambda _: 3.0)):
        assert {len(row) for row in table.rows} == {len(table.columns)}


def test_scores_may_all_be_null(tmp_path):
    sweep = write(tmp_path / "sweep.jsonl", points_of(RMSE, lambda _: None))
    page, _ = shown(tmp_path, run_of(tmp_path / "run", R2, lambda _: None), sweep)
    assert not re.search(r"\b(None|nan)\b", page)
    assert "the best is unknown" in printed("table", sweep, "--min-accuracy", 1)


def test_a_metrics_name_stays_text(tmp_path):
    page, drawn = shown(tmp_path, run_of(tmp_path / "run", MARKUP, abs))
    assert "<b>" not in page and "&lt;b&gt;a|" in page and MARKUP.name in drawn
    text = as_markdown(sweep_tables(points_of(MARKUP, abs), 0))
    assert r"test \<b\>a\|\*b\*\</b\> \$\\frac{1\$" in text and "<b>" not in text
    assert "test c_index" in as_markdown(sweep_tables(points_of(Metric("c_index"), abs)))


def test_runs_of_different_metrics_are_compared_apart(tmp_path):
    folders = [run_of(tmp_path / name, R2, abs) for name in "ab"]
    classified, regressed = tables(folders[0], STORED / "runs" / "images", folders[1])[:2]
    assert [row[0] for row in classified.rows] == ["images"] and "test r2" not in classified.columns
    assert [row[0] for row in regressed.rows] == ["a", "b"] and "test r2" in regressed.columns


def test_a_sweep_is_split_by_metric(tmp_path):
    old = lines(STORED / "points.jsonl")
    sweep = write(tmp_path / "mixed.jsonl", [*points_of(R2, lambda _: -7.0), *old])
    first, second = (table for table in tables(sweep) if table.name == "results")
    assert {"dataset", "test accuracy"} <= first.columns.keys() and "test r2" not in first.columns
    assert {row[list(second.columns).index("test r2")].mean for row in second.rows} == {-7}
    page, drawn = shown(tmp_path, sweep)
    assert "Results of mixed: r2" in page and {"final test r2", "final test accuracy"} <= drawn
    # Only the curves' own `score` can have put a tick there.
    assert "\N{MINUS SIGN}7.0" in drawn
    before, after = printed("table", sweep).split("Main metric: r2")
    assert "r2" not in before and "accuracy" not in after and "-7.0000" in after


@pytest.mark.parametrize(
    ("metric", "limit", "answer"),
    [
        (RMSE, 250, "keeps validation rmse at 250 or less is 0.2 (200.0000)"),
        (RMSE, 50, "No lambda keeps validation rmse at 50; the best is 100.0000"),
        (R2, -250, "keeps validation r2 at -250 or more is 0.2 (-200.0000)"),
    ],
)
def test_the_limit_follows_the_metrics_direction(tmp_path, metric, limit, answer):
    points, sign = points_of(metric, abs)[:1] * 3, -1 if metric.higher_is_better else 1
    points = [
        point
        | {"settings": point["settings"] | {"lambda": step / 10}}
        | {"validation": {metric.name: sign * 100 * step}}
        for step, point in enumerate(points, start=1)
    ]
    assert answer in printed("table", write(tmp_path / "a.jsonl", points), "--min-accuracy", limit)


def test_a_key_that_older_records_lack_counts_as_its_default(tmp_path):
    older = lines(STORED / "points.jsonl")[0]
    older["settings"] = {"seed": 0, "lambda": 0.1}
    newer = [
        older | {"seed": seed, "settings": {"lambda": 0.1, "codec": "float32", "patience": rounds}}
        for seed, rounds in ((1, 0), (1, 5))
    ]
    sweep = write(tmp_path / "a.jsonl", [older | {"seed": 0}, *newer])
    rows = [row.replace(" ", "").split("|")[1:3] for row in printed("table", sweep).splitlines()]
    assert [rows[0], *rows[2:4]] == [["patience", "seeds"], ["0", "2"], ["5", "1"]]
    folders = [run_of(tmp_path / name, R2, abs) for name in "ab"]
    (summary,) = lines(folders[0] / "summary.json")
    del summary["config"]["codec"]
    write(folders[0] / "summary.json", [summary])
    page, _ = shown(tmp_path, sweep, *folders)
    assert "3 runs of 2 settings" in page and "codec" not in page


def test_a_plan_without_predictions_shows_its_counts_and_reason(tmp_path):
    chosen = {"n_ac": 20, "n_sc": 5, "cost_percent": 25.0, "megabytes": 1234.5}
    chosen |= {"predicted_loss": None, "predicted_accuracy": None}
    plan = {"format": 2, "chosen": chosen, "dataset": "<i>houses", "reason": "No evidence."}
    plan |= {"warnings": ["Careful."], "notes": ["A note."]}
    page, drawn = shown(tmp_path, write(tmp_path / "plan.json", [plan]))
    texts = ("<h1>Plan for &lt;i&gt;houses", "<dd>20<", "<dd>5<", "1.2 GB", "Careful.")
    assert all(text in page for text in texts) and "No evidence. A note." in page and not drawn
