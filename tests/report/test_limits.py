import html
from pathlib import Path

import pytest
from applicants import save_applicants

import fedmoo_app
from fedmoo_app.report.compose import compose
from fedmoo_app.report.fronts import Place, front_of
from fedmoo_app.report.metric import ACCURACY, Metric
from fedmoo_app.report.page import Chart, Table
from fedmoo_app.report.stored import read_run

pytestmark = pytest.mark.slow


def parts(summaries, title):
    page = compose([read_run(Path(each["folder"])) for each in summaries])
    (section,) = (each for each in page.sections if each.title == title)
    return section.parts


def test_the_front_has_what_nothing_beats_on_both():
    places = [Place(3, 0.9), Place(1, 0.7), Place(2, 0.6), Place(1, 0.5), Place(4, 0.9)]
    assert front_of(places, ACCURACY) == [Place(1, 0.7), Place(3, 0.9)]
    assert front_of(places, Metric("loss", False)) == [Place(1, 0.5)]


def test_a_report_draws_the_front_against_each_constraint(tmp_path):
    config = save_applicants(tmp_path)[0] | {"num-server-rounds": 10}
    runs = [fedmoo_app.run(config, constraints=f"parity:sex<={b},l2<=1e6") for b in (0.05, 1)]
    table, *charts = parts(runs[:1], "Constraints")
    own = runs[0]["constraints"]["parity:sex"]
    assert table.rows[0][:4] == ["parity:sex", 0.05, own["validation"], own["test"]]
    assert [type(each) for each in charts] == [Chart, Chart]
    page = Path(runs[0]["folder"], "report.html").read_text()
    assert "Chart: constraint front" in page and "each group&#39;s counts" in page
    fronts = [each for each in parts(runs, "Constraint fronts") if isinstance(each, Table)]
    assert [(row[0], row[-1]) for row in fronts[0].rows] == [
        (0.05, "on the front"),
        (1, "on the front"),
    ]


def test_a_report_shows_each_clients_own_model_beside_it_alone(fit):
    summary = fit(personalise="finetune", baselines=True, num_server_rounds=2)
    rows = {row[0]: row[1:] for row in parts([summary], "Personal models")[-1].rows}
    own = summary["personal"], summary, summary["baselines"]
    scores = (
        own[0]["clients"]["0"],
        own[1]["clients"]["0"]["test"],
        own[2]["clients"]["0"]["alone"],
    )
    assert rows["0"] == [each["accuracy"] for each in scores]
    assert "Personal models" in Path(summary["folder"], "report.html").read_text()


def test_the_opening_goes_by_the_own_models(fit):
    summary = fit(model="mlp", personalise="finetune", partition="dirichlet:0.2", baselines=True)
    opening = Path(summary["folder"], "report.html").read_text().partition("What did it cost")[0]
    own, shared = (f"{summary[key]['accuracy']:.2f}" for key in ("personal", "test"))
    assert "own model" in opening
    assert f"accuracy is {own}" in opening and f"accuracy is {shared}" not in opening


def test_a_shared_model_with_an_untrained_head_has_no_column(fit):
    summary = fit(model="mlp", personalise="head", num_server_rounds=2)
    assert {row[2] for row in parts([summary], "Personal models")[-1].rows} == {None}


@pytest.mark.parametrize("unit", ["client", "sample"])
def test_a_report_states_the_guarantee_and_what_it_leaves_out(fit, unit):
    summary = fit(model="mlp", privacy=unit, epsilon=2, n_ac=4, n_sc=2, num_server_rounds=2)
    page = html.unescape(Path(summary["folder"], "report.html").read_text())
    assert "at most 7.4 times as likely" in page and "1 in 100,000" in page
    assert all(each in page for each in summary["privacy"]["not_covered"])
    assert "baselines=true" not in page and "local training loss" not in page
