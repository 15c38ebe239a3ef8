"""The sentences that a report opens with, mostly for stored runs that are given chosen scores."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import fedmoo_app
from fedmoo_app import FedmooError
from fedmoo_app.cli.report import report
from fedmoo_app.report.baselines import difference
from fedmoo_app.report.compose import compose
from fedmoo_app.report.files import save_figures
from fedmoo_app.report.metric import ACCURACY, Metric
from fedmoo_app.report.page import Chart, Notice, Page, Paragraph, Table, Topic, cell_text
from fedmoo_app.report.render.html import as_html
from fedmoo_app.report.render.markdown import as_markdown
from fedmoo_app.report.stored import read_source
from fedmoo_app.report.sweeps import sweep_tables

STORED = Path(__file__).parents[1] / "release" / "b08c6fd"
# Test samples, then the scores: federated, its interval, and alone.
CLIENTS = {
    "north": (400, 0.90, (0.87, 0.93), 0.70),
    "south": (400, 0.60, (0.55, 0.65), 0.80),
    "alps": (16, 0.8125, (0.57, 0.93), 1.0),
    "coast": (100, 0.80, (0.71, 0.87), 0.78),
}


def edit(path, **changes):
    stored = json.loads(path.read_text())
    if "config" in changes:
        changes["config"] = stored["config"] | changes["config"]
    path.write_text(json.dumps(stored | changes))


def copied(folder, source="table", **changes):
    shutil.copytree(STORED / "runs" / source, folder)
    edit(folder / "summary.json", **changes)
    return folder


def scored(folder, clients=CLIENTS, metric=ACCURACY, has_intervals=True, **changes):
    def evidence(samples, score, interval, *_):
        intervals = {metric.name: interval} if has_intervals else None
        return {"test": {metric.name: score}, "test_samples": samples, "intervals": intervals}

    def baselines(alone):
        return {"alone": {metric.name: alone}, "pooled": {metric.name: 0.85}}

    fields = evidence(sum(each[0] for each in clients.values()), 0.7571, (0.73, 0.78))
    fields |= {"metric": metric.name, "higher_is_better": metric.higher_is_better, "plan": None}
    fields["clients"] = {name: evidence(*each) for name, each in clients.items()}
    fields["baselines"] = baselines(0.76) | {
        "federated": {metric.name: 0.74},
        "federated_intervals": fields["intervals"] or {},
        "clients": {name: baselines(each[-1]) for name, each in clients.items()},
    }
    return copied(folder, **fields | changes)


def page_of(*paths):
    return compose([read_source(path) for path in paths])


def parts(page, kind):
    return [part for each in page.sections for part in each.parts if isinstance(part, kind)]


def answers(*paths):
    """Quality, gain, cost and disclosure."""
    return [" ".join(answer.paragraphs) for answer in parts(page_of(*paths), Topic)]


def rows(page, name):
    (table,) = (each.abridged() for each in parts(page, Table) if each.name == name)
    return [list(map(cell_text, row, table.columns.values())) for row in table.rows]


def test_a_chart_warnings_and_answers_come_first_and_the_method_is_folded(tmp_path):
    page = page_of(copied(tmp_path / "run", warnings=["The sites disagree."]))
    chart, warning, *rest = page.sections[0].parts
    assert chart.name == "score-by-traffic"
    assert warning == Notice("The sites disagree.")
    assert list(map(type, rest)) == [Topic] * 4
    unfolded = [section.title for section in page.sections if not section.folded]
    assert unfolded == ["In short", "Each client", "Scores"]
    assert any(section.title.startswith("Plan") for section in page.sections[3:])
    assert not page_of(STORED / "plan.json").sections[0].folded


def test_a_classifier_is_told_with_its_interval_and_against_guessing(tmp_path):
    test = {"accuracy": 0.7571, "f1": 0.7012, "sensitivity": 0.999, "specificity": 0.5}
    fields = {"confusion": [[300, 300], [1, 315]], "positive_class": "ill", "threshold": 0.3}
    folder = scored(tmp_path / "run", test=test, **fields)
    clients = [{"name": name, "enrolled": True, "label_counts": [5, 5]} for name in CLIENTS]
    edit(folder / "clients.json", class_names=["well", "ill"], clients=clients)
    assert answers(folder)[0] == (
        "Its test accuracy is 0.76 on 916 samples kept out of training "
        "(95% interval 0.73 to 0.78): it is right 76% of the time. "
        "Always predicting the most common class would score 0.66. "
        "It finds over 99% of the samples of class “ill”, and wrongly flags 50% of the others."
    )
    assert rows(page_of(folder), "confusion") == [["well", "300", "300"], ["ill", "1", "315"]]
    assert "- test F1: 0.70\n" in as_markdown(page_of(folder))


def test_a_loss_is_called_a_loss_and_few_samples_leave_it_unclear(tmp_path):
    page = page_of(scored(tmp_path / "run"))
    assert rows(page, "gains") == [
        ["south", "0.60", "0.80", "0.85", "loss", "400"],
        ["alps", "0.81", "1.00", "0.85", "unclear loss", "16"],
        ["coast", "0.80", "0.78", "0.85", "unclear gain", "100"],
        ["north", "0.90", "0.70", "0.85", "gain", "400"],
    ]
    gain = answers(tmp_path / "run")[1]
    assert "clear gain for client north (0.90 against 0.70 alone)" in gain
    assert "clear loss for client south" in gain
    assert "worse for client alps (0.81 against 1.00 alone), but with so few test samples" in gain
    assert "0.74 against 0.76 alone, a loss that may be due to chance" in gain
    assert (
        "pooled in one place has a test accuracy of 0.85, against 0.76 for the federated model"
        in gain
    )
    save_figures(Page("", page.sections[:2]), tmp_path)
    with (tmp_path / "gains.csv").open() as file:
        assert list(csv.DictReader(file))[1]["federated"] == "0.8125"


def test_scores_that_are_shown_alike_are_neither_gain_nor_loss(tmp_path):
    run = scored(tmp_path / "run", {"processed.va": (60, 0.868, (0.73, 0.94), 0.872)})
    assert rows(page_of(run), "gains") == [["processed.va", "0.87", "0.87", "0.85", "same", "60"]]
    assert "about the same for client processed.va" in answers(run)[1]
    assert "<td>processed.<wbr>va</td>" in as_html(page_of(run))


def test_where_lower_is_better_the_verdicts_turn(tmp_path):
    quality, gain, *_ = answers(scored(tmp_path / "run", metric=Metric("error", False)))
    assert "lower is better" in quality
    assert "clear gain for client south" in gain and "clear loss for client north" in gain


def test_without_intervals_nothing_is_called_clear(tmp_path):
    gain = answers(scored(tmp_path / "run", metric=Metric("r2"), has_intervals=False))[1]
    assert "worse for clients south and alps" in gain
    assert "may be due to chance" in gain and "clear" not in gain


@pytest.mark.parametrize(
    ("score", "other", "interval", "samples", "verdict"),
    [
        (1.0, 0.0, (0.34, 1.0), 2, "unclear gain"),
        (1.0, 0.9, (1.0, 1.0), 20, "untested gain"),
        (0.8, 0.8, (0.7, 0.9), 50, "same"),
        (0.8, 0.92, (0.7, 0.9), 50, "unclear loss"),
        (0.8, 0.95, (0.7, 0.9), 50, "loss"),
    ],
)
def test_a_difference_must_exceed_what_both_scores_leave_open(
    score, other, interval, samples, verdict
):
    assert difference(ACCURACY, score, other, interval, samples).verdict == verdict


def test_two_classes_are_also_compared_by_auc_and_a_missing_baseline_is_explained(tmp_path):
    scores = {"accuracy": 0.95, "auc": 0.9}
    alone = {"alone": scores | {"auc": 0.6}}
    baselines = alone | {"federated": scores, "federated_intervals": {"auc": (0.85, 0.95)}}
    baselines |= {"clients": {"a": alone, "b": {}}, "notes": ["Client b has no scores alone."]}
    clients = {name: {"test": scores} for name in "ab"}
    folder = copied(tmp_path / "run", clients=clients, baselines=baselines, positive_class="ill")
    gain, page = answers(folder)[1], page_of(folder)
    assert "the same for client a" in gain and "no comparison for 5 other clients" in gain
    assert "The AUC is 0.90 against 0.60 alone, a clear gain" in gain
    assert rows(page, "gains-auc")[0] == ["a", "0.9000", "0.6000", "untested gain"]
    assert Paragraph("Client b has no scores alone.") in page.sections[1].parts


def test_ten_thousand_clients_are_counted_and_the_losers_listed_first(tmp_path):
    clients = {str(n): CLIENTS["north" if n < 9_993 else "south"] for n in range(10_000)}
    page = page_of(scored(tmp_path / "run", clients))
    gain, _ = parts(page, Topic)[1].paragraphs
    assert "clear gain for 9,993 clients" in gain and "clear loss for 7 clients" in gain
    shown = rows(page, "gains")
    assert len(shown) == 2000 and [row[4] for row in shown[:8]] == ["loss"] * 7 + ["gain"]


def test_an_older_simulation_says_what_would_answer_and_what_would_leave():
    _, gain, cost, left = answers(STORED / "runs" / "table")
    assert "baselines=true" in gain and "would have exchanged" in cost
    assert (
        left.startswith("Nothing did, because the run was a simulation")
        and "neither masked nor noised" in left
    )


def test_sites_are_told_what_they_disclosed(tmp_path):
    folder = copied(tmp_path / "run", "sites")
    first, *others = json.loads((folder / "sites.json").read_text())["sites"]
    terms = {"column_terms": {"patient": "withheld"}}
    edit(folder / "sites.json", sites=[first | terms, *others])
    left = answers(folder)[3]
    said = ("rows themselves stayed", "names of 4 columns, 3 categories with their counts")
    said += ("class counts", "average and spread", "totals over their held-out rows")
    said += ("neither masked nor noised", "“patient” stayed on the sites.")
    assert [text for text in said if text not in left] == []
    assert ["east", "categories of shift", "“day” and “night”"] in rows(
        page_of(folder), "disclosed"
    )
    (folder / "sites.json").write_text("{")
    assert "sent column names, any categories" in answers(folder)[3]


def test_runs_on_sites_are_not_hidden_behind_a_better_simulation(tmp_path):
    runs = [copied(tmp_path / name, name) for name in ("table", "sites")]
    edit(runs[0] / "summary.json", validation={"accuracy": 1.0})
    for folder in runs:
        edit(folder / "clients.json", dataset="visits")
    left = answers(*runs)[3]
    assert (
        "table: Nothing did, because the run was" in left
        and "sites: The rows themselves stayed" in left
    )


def test_sites_that_sent_single_outputs_and_gaps_are_told_so(tmp_path):
    folder = copied(tmp_path / "run", "sites", test={"accuracy": 0.9, "auc": None})
    first, *others = json.loads((folder / "sites.json").read_text())["sites"]
    names = [name.replace("=night", "=(missing)") for name in first["feature_names"]]
    changes = {"feature_names": names, "column_terms": {"shift": "cleared"}}
    edit(folder / "sites.json", sites=[first | changes, *others])
    left, table = answers(folder)[3], rows(page_of(folder), "disclosed")
    assert "sent the model's output for each held-out row and its true class" in left
    assert "Values of “shift” were sent as categories" in left and "(missing)" not in str(table)
    assert ["east", "counts of missing values", "shift"] in table


def test_runs_on_other_sites_are_not_ranked_against_each_other(tmp_path):
    runs = [copied(tmp_path / name, "sites") for name in "ab"]
    assert "Of 2 settings on sites east" in page_of(*runs).sections[0].parts[1].text
    clients = json.loads((runs[1] / "clients.json").read_text())["clients"]
    edit(runs[1] / "clients.json", clients=[clients[0] | {"name": "alps"}])
    assert page_of(*runs).sections[0].parts[2] == Paragraph(
        "On sites alps, the answers are about “b”."
    )


def test_a_clients_accuracy_has_an_interval_where_none_was_stored(tmp_path):
    page = page_of(scored(tmp_path / "run", has_intervals=False))
    assert "| alps   | 0.81 (0.57 to 0.93) | 1.00  | 0.85   | unclear loss |" in as_markdown(page)


def test_a_regression_says_how_far_off_it_is_unless_it_has_several_targets(tmp_path):
    test = {"r2": 0.5, "mae": 8.3136}
    one = copied(tmp_path / "one", metric="r2", test=test)
    several = copied(tmp_path / "several", metric="r2", test=test | {"mae:a": 1, "mae:b": 15})
    assert "off by 8.3, in the target's own unit" in answers(one)[0]
    assert "off by" not in answers(several)[0]


def test_one_client_is_no_federation(tmp_path):
    gain = answers(scored(tmp_path / "run", n_ac=1, n_sc=1))[1]
    assert gain == "Only one client took part, so nothing was federated."


def test_a_real_run_is_told_by_its_own_figures(tmp_path):
    config = {
        "dataset": STORED / "data" / "visits.csv",
        "label-column": "outcome",
        "baselines": True,
    }
    config |= {"num-partitions": 4, "n-ac": 3, "n-sc": 2, "num-server-rounds": 3}
    summary = fedmoo_app.run(config, output_dir=tmp_path, log=lambda _: None)
    quality, gain, cost, left = answers(tmp_path)
    baselines, samples = summary["baselines"], summary["test_samples"]
    assert f"accuracy is {summary['test']['accuracy']:.2f} on {samples} samples" in quality
    federated, alone, pooled = (baselines[k]["accuracy"] for k in ("federated", "alone", "pooled"))
    assert (
        f"3 enrolled clients together, the accuracy is {federated:.2f} against {alone:.2f}" in gain
    )
    assert f"in one place has a test accuracy of {pooled:.2f}" in gain
    assert {row[0]: row[2] for row in rows(page_of(tmp_path), "gains")} == {
        name: f"{own['alone']['accuracy']:.2f}" for name, own in baselines["clients"].items()
    }
    assert "3 of 4 clients were enrolled" in cost and "costs" not in cost
    assert "would send the model's output for each held-out row" in left


def test_an_unfinished_run_claims_no_result():
    quality, gain, *_ = answers(STORED / "runs" / "divfl")
    assert quality.startswith("There is no final test accuracy") and "did not finish" in gain


@pytest.mark.parametrize("is_active", [False, True])
def test_criteria_and_spend_are_shown_only_where_active(tmp_path, is_active):
    cost = {"modelled_bits": 1, "train_bytes": 1, "total_bytes": 1, "spend": 3, "priced": is_active}
    config = {"lambda": 0.2 * is_active, "criteria": "l1:0.5", "client-costs": "speeds.csv"}
    page = page_of(copied(tmp_path / "run", config=config, cost=cost, plan=None))
    point = read_source(tmp_path / "run").as_point()
    text = as_markdown(page)
    printed = as_markdown(sweep_tables([point]))
    assert ["l1:0.5" in text, "this traffic costs 3.00" in text, "spend" in printed] == [
        is_active
    ] * 3
    assert ("traffic costs" in text) == is_active


def test_a_tables_network_is_not_called_cnn(tmp_path):
    changes = {"config": {"model": "cnn"}, "plan": None}
    table, images = (copied(tmp_path / name, name, **changes) for name in ("table", "images"))
    text = as_markdown(page_of(table))
    assert "dense network with one hidden layer" in text and "cnn" not in text
    assert "The model (cnn) has" in as_markdown(page_of(images))
    (table / "model.safetensors").unlink()
    assert "cnn" not in as_markdown(page_of(table))


def test_seeds_are_a_mean_with_a_spread_and_a_failed_one_is_named(tmp_path):
    def seed(number, accuracy, mix=0.1, **changes):
        config = {"seed": number, "lambda": mix, "output-dir": str(number)}
        scores = {split: {"accuracy": accuracy} for split in ("test", "validation")}
        folder = copied(tmp_path / f"{mix}-{number}", config=config, **scores | changes)
        *earlier, last = (folder / "rounds.jsonl").read_text().splitlines(keepends=True)
        last = json.dumps(json.loads(last) | scores)
        (folder / "rounds.jsonl").write_text("".join([*earlier, last, "\n"]))
        return folder

    failed = seed(2, 0.0, stop_reason="diverged", test=None, validation=None)
    page = page_of(seed(0, 0.7), seed(1, 0.9), seed(0, 0.6, 0.5), seed(1, 0.6, 0.5), failed)
    _, warning, choice, quality, *_ = page.sections[0].parts
    assert warning.text.startswith("0.1-2: The run diverged")
    assert "the highest validation accuracy: “lambda=0.1”" in choice.text
    assert (
        "mean of 2 runs with different seeds, which gave 0.7000 to 0.9000" in quality.paragraphs[0]
    )
    assert [row[:4] for row in rows(page, "seeds")] == [
        ["lambda=0.1", "2", "0.8000", "0.1414"],
        ["lambda=0.5", "2", "0.6000", "0.0000"],
    ]
    parts(page, Chart)[1].draw(figure := Figure())
    axes = figure.axes[0]
    assert [line.get_ydata()[-1] for line in axes.lines] == pytest.approx([0.8, 0.6, 0.0])
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == 0.9


def test_one_seed_twice_is_not_two_seeds(tmp_path):
    assert "seeds" not in answers(copied(tmp_path / "a"), copied(tmp_path / "b"))[0]


def test_a_sweep_opens_with_its_best_setting():
    _, choice, quality, *_ = page_of(STORED / "points.jsonl").sections[0].parts
    assert "the answers are about" in choice.text and "seeds" in quality.paragraphs[0]


def test_markdown_keeps_users_text_as_text_and_replaces_only_a_report(tmp_path):
    folder = scored(tmp_path / "run", {"<b>a|*b*": CLIENTS["north"]}, warnings=["[x](y) <i>"])
    for _ in range(2):
        report([folder], tmp_path / "page.md")
    text = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert r"| \<b\>a\|\*b\* | 0.90 (0.87 to 0.93) | 0.70 " in text
    assert r"> \[x\](y) \<i\>" in text
    assert text.index("How good") < text.index("<details><summary>Method")
    (tmp_path / "notes.md").write_text("# Mine")
    with pytest.raises(FedmooError, match="is not a fedmoo report"):
        report([folder], tmp_path / "notes.md")


def test_few_scorers_are_not_called_everyone(tmp_path):
    def gain(name, count, **changes):
        folder = scored(tmp_path / name, n_ac=9, config={"eval-clients": count}, **changes)
        return answers(folder)[1]

    assert "For the 4 scoring clients together, the accuracy is 0.74" in gain("four", 4)
    assert "For the scoring client, the accuracy is 0.74" in gain("one", 1)
    assert "For all clients together" in gain("past", 99)
    assert "Only 4 of the 9 enrolled clients scored" in gain("plain", 4, baselines=None)


def test_a_small_runs_directions_add_up_as_shown(tmp_path):
    cost = json.loads((STORED / "runs" / "table" / "summary.json").read_text())["cost"]
    cost |= {"total_bytes": 178_594, "down_bytes": 146_578, "up_bytes": 32_016}
    folder = copied(tmp_path / "run", cost=cost, config={"saved-step": 0, "weight-average": 0})
    assert "179 kB. Of that, 147 kB were sent to the clients and 32.0 kB" in answers(folder)[2]
    assert not {"saved-step", "weight-average"} & dict(rows(page_of(folder), "settings")).keys()
