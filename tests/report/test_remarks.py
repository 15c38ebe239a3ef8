"""What a run warns of or notes is in its summary and its report, and its verdicts agree."""

import html
import json
from pathlib import Path

import numpy as np
import pytest

from fedmoo_app.records.results import Results
from fedmoo_app.records.run_folder import Summary
from fedmoo_app.report.baselines import gain_parts, gain_sentences
from fedmoo_app.report.compose import compose
from fedmoo_app.report.render.markdown import as_markdown
from fedmoo_app.report.seeds import Repeats
from fedmoo_app.report.stored import Run, read_run
from fedmoo_app.report.summary import summary_page

DROPPED = "dropped 7 of 300 rows"
VERDICTS = {
    "gain": "a clear gain for client 13",
    "loss": "a clear loss for client 13",
    "unclear gain": "better for client 13 (0.80 against 0.78 alone), but with so few test samples",
    "same": "about the same for client 13",
    "untested gain": "better for client 13 (0.8000 against 0.7000 alone). These scores have no",
    "untested loss": "worse for client 13 (0.8000 against 0.7000 alone). These scores have no",
}


def save_table(path, seed=0, columns=("a", "b")):
    rng = np.random.default_rng(seed)
    rows = [",".join([*columns, "label"])]
    for number in range(300):
        values = rng.normal(3 * (number % 3), size=len(columns))
        rows.append(",".join([*map("{:.3f}".format, values), "xyz"[number % 3] * (number >= 7)]))
    path.write_text("\n".join(rows))
    return str(path)


def kept(summary):
    """The texts of its summary and of its report."""
    folder = Path(summary["folder"])
    stored = json.loads((folder / "summary.json").read_text())
    page = html.unescape((folder / "report.html").read_text())
    return " ".join([*stored["warnings"], *stored["notes"]]), page


@pytest.fixture
def without_charts(monkeypatch):
    def write(folder):
        page = as_markdown(compose([read_run(folder.path)]))
        (folder.path / "report.html").write_text(page.replace("\\", ""))
        return ""

    monkeypatch.setattr("fedmoo_app.runs.execute._write_report", write)


def test_dropped_rows_and_a_lost_class_are_kept_also_after_a_resume(fit, tmp_path):
    keys = {"dataset": save_table(tmp_path / "a.csv"), "partition": "labels:x/y/z"}
    keys |= {"num_partitions": 3, "n_ac": 2, "n_sc": 2, "output_dir": tmp_path / "run"}
    first = fit(**keys, num_server_rounds=1)
    assert first["log"].count("few or no samples") == 1
    for texts in (kept(first), kept(fit(**keys, num_server_rounds=2, resume=True))):
        assert all(DROPPED in text and "cannot learn class" in text for text in texts)


def test_a_simulation_on_flower_keeps_its_notes(make_grid, on_grid, tmp_path):
    config = {"dataset": save_table(tmp_path / "a.csv"), "num-partitions": 2, "n-ac": 2, "n-sc": 2}
    summary = on_grid(make_grid([{}]), config | {"num-server-rounds": 1}).summary
    assert all(DROPPED in text for text in kept(summary))


def test_columns_that_an_earlier_model_lacks_are_noted(fit, tmp_path, without_charts):
    first = fit(dataset=save_table(tmp_path / "a.csv"), num_server_rounds=1)
    wider = save_table(tmp_path / "b.csv", columns=("a", "b", "extra"))
    for _ in range(2):
        summary = fit(dataset=wider, init_from=first["folder"], num_server_rounds=1)
        assert all("has no use for extra" in text for text in kept(summary))


def test_a_private_run_stores_the_same_notes_whatever_its_data(fit, tmp_path, without_charts):
    dirty, clean = Path(save_table(tmp_path / "a.csv")), tmp_path / "b.csv"
    clean.write_text(dirty.read_text().replace(",\n", ",x\n"))
    keys = {"privacy": "sample", "epsilon": 8, "schema_from": str(clean), "num_server_rounds": 1}
    one, other = (fit(dataset=str(each), **keys) for each in (dirty, clean))
    assert one["notes"] == other["notes"] and "not stored" in one["notes"][0]
    assert not any("dropped" in text for text in kept(one))


def test_a_real_sites_notes_stay_there(make_grid, on_grid, tmp_path, without_charts, caplog):
    nodes = [{"data-path": save_table(tmp_path / f"own{n}.csv", n)} for n in range(2)]
    config = {"sites": "2", "n-ac": 2, "n-sc": 2, "num-server-rounds": 1}
    summary = on_grid(make_grid(nodes), config).summary
    assert DROPPED in caplog.text and not any(DROPPED in text for text in kept(summary))


def summary_of(federated=0.8, alone=0.7, interval=(0.78, 0.82), metric="accuracy", **fields):
    intervals = {metric: interval} if interval else {}
    own = {"test": {metric: federated}, "intervals": intervals, "test_samples": 500}
    baseline = {"alone": {metric: alone}}
    baselines = {"federated": own["test"], "federated_intervals": intervals, **baseline}
    given = {"n_ac": 2, "n_sc": 2, "parameters": 1, "rounds": 1, "stop_reason": "rounds"}
    given |= {"cost": dict.fromkeys(("modelled_bits", "train_bytes", "total_bytes"), 1)}
    given |= {"clients": {"13": own}, "baselines": baselines | {"clients": {"13": baseline}}}
    return Summary(format=1, metric=metric, **given | own | {"config": {}} | fields)


def setting_of(*summaries: Results):
    return Repeats("runs", [Run(f"run{n}", each, None, []) for n, each in enumerate(summaries)])


def test_a_report_has_every_warning_however_many():
    warnings = [f"Warning number {number}." for number in range(20)]
    text = as_markdown(compose(setting_of(summary_of(warnings=warnings)).runs))
    assert all(text.count(each) == 1 for each in warnings)


@pytest.mark.parametrize(
    ("scores", "overall", "of_client"),
    [
        ({}, "federating helped", "gain"),
        ({"alone": 0.9}, "federating did not help", "loss"),
        ({"alone": 0.78}, "federating made no clear difference", "unclear gain"),
        ({"alone": 0.8001}, "federating made no clear difference", "same"),
        ({"metric": "r2", "interval": None}, "federating scored better, by a", "untested gain"),
        (
            {"metric": "error", "interval": None, "higher_is_better": False},
            "federating scored worse, by a",
            "untested loss",
        ),
    ],
)
def test_the_terminal_and_the_report_give_one_verdict(scores, overall, of_client):
    summary = summary_of(**scores)
    setting = setting_of(summary)
    parts = summary_page(setting.first).sections[0].parts[1:]
    (printed,) = (part.paragraphs for part in parts if part.heading == "alone")
    assert printed == list(filter(None, gain_sentences(setting)))
    assert printed[-1].startswith(f"Overall, {overall}")
    assert VERDICTS[of_client] in " ".join(printed)
    assert next(gain_parts(setting)).rows[0][4] == of_client


@pytest.mark.parametrize(
    ("partition", "score", "title"),
    [
        ("iid", 0.8, "with seed 1"),
        ("dirichlet:0.5", 0.8, "with seed 1"),
        ("site:ward", 0.7, "as means over 2 seeds"),
    ],
)
def test_a_client_is_averaged_only_over_seeds_that_give_it_the_same_data(partition, score, title):
    seeds = [
        summary_of(own, config={"partition": partition, "seed": seed})
        for seed, own in ((2, 0.6), (1, 0.8))
    ]
    table, told = next(gain_parts(setting_of(*seeds))), " ".join(gain_sentences(setting_of(*seeds)))
    assert table.rows[0][1].value == pytest.approx(score) and table.title.endswith(title)
    assert ("of seed 1 alone" in told) == (score == 0.8)
    assert "together, the accuracy is 0.70" in told
