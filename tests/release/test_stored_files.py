"""What the release stored opens whole."""

import json
import shutil

import numpy as np
import pytest

import fedmoo_app

pytestmark = pytest.mark.slow

FINISHED = ["images", "table", "sites", "sites-budget"]
INTERRUPTED = ["divfl", "oort", "frozen"]
MODELS = [*(f"runs/{name}" for name in FINISHED + INTERRUPTED), "models/lenet.safetensors"]
QUESTION = {
    "label-column": "outcome",
    "num-partitions": 8,
    "num-server-rounds": 10,
    "plan-goal": "keep:0.9",
    "device": "cpu",
}


def read(path):
    return json.loads(path.read_bytes())


def own_model(path):
    return "release_code:frozen" if path == "runs/frozen" else ""


@pytest.fixture
def points(stored):
    return list(map(json.loads, (stored / "points.jsonl").read_bytes().splitlines()))


@pytest.mark.parametrize("path", MODELS)
def test_a_model_predicts_what_it_did(stored, path):
    answer = read(stored / "answers.json")[path]
    data = stored / answer["data"]
    samples = np.load(data)["x_test"] if data.suffix == ".npz" else data
    model = fedmoo_app.load_model(stored / path, model=own_model(path))

    assert list(model.class_names) == answer["class_names"]
    assert list(model.feature_names) == answer["feature_names"]
    np.testing.assert_allclose(model.probabilities(samples), answer["probabilities"], atol=1e-5)
    best = np.argmax(answer["probabilities"], axis=1)
    assert model.predict(samples) == [answer["class_names"][each] for each in best]
    by_module = model.module(model.preprocess(samples)).softmax(dim=1).detach()
    np.testing.assert_allclose(by_module.numpy(), answer["probabilities"], atol=1e-5)


@pytest.mark.parametrize("path", MODELS)
def test_evaluate_scores_a_model_as_it_did(stored, fedmoo, differences, path):
    answer = read(stored / "answers.json")[path]
    arguments = ["evaluate", stored / path, stored / answer["data"], "--model", own_model(path)]
    scores = json.loads(fedmoo(*arguments, "--json"))
    assert differences(answer["evaluation"], scores, ignore={"data"}) == []
    assert f"{answer['evaluation']['accuracy']:.4f}" in fedmoo(*arguments)


@pytest.mark.parametrize("name", FINISHED + INTERRUPTED)
def test_a_report_shows_a_runs_figures(stored, folder, report, name):
    run = folder(stored / "runs" / name)
    summary, text = run.summary, report(run.path)

    figures = [f"{record['train_loss']:.4f}" for record in run.rounds]
    figures += [f"{summary['parameters']:,}", *run.json("clients.json")["class_names"]]
    if name in FINISHED:
        plan = summary["plan"]
        figures += [f"{summary['test'][score]:.4f}" for score in ("accuracy", "f1", "loss")]
        figures += [f"{summary['worst_client_accuracy']:.4f}", *summary["clients"]]
        figures += [f"{plan['chosen']['predicted_loss']:.3f}", plan["reason"]]
    else:
        figures.append("interrupted")
    assert [figure for figure in figures if figure not in text] == []


def test_a_report_compares_the_runs(stored, folder, report):
    names = ["divfl", "images", "sites"]
    text = report(*(stored / "runs" / name for name in names))
    scores = [folder(stored / "runs" / name).summary["test"]["accuracy"] for name in names[1:]]
    assert [each for each in [*names, *map("{:.4f}".format, scores)] if each not in text] == []


def test_a_report_shows_a_plan(stored, report):
    plan, text = read(stored / "plan.json"), report(stored / "plan.json")
    figures = [plan["reason"], *(f"{point['predicted_loss']:.3f}" for point in plan["front"])]
    assert [figure for figure in figures if figure not in text] == []


def mean_accuracies(points):
    seeds = {}
    for point in points:
        setting = (point["n_ac"], point["n_sc"], point["settings"]["lambda"])
        seeds.setdefault(setting, []).append(point["test"]["accuracy"])
    return [f"{np.mean(scores):.4f}" for scores in seeds.values()]


def test_a_report_shows_design_points(stored, points, report):
    text = report(stored / "points.jsonl")
    assert [figure for figure in mean_accuracies(points) if figure not in text] == []


def test_table_shows_design_points(stored, points, fedmoo):
    text = fedmoo("table", stored / "points.jsonl", "--min-accuracy", 0.01)
    assert [figure for figure in mean_accuracies(points) if figure not in text] == []
    assert "largest lambda" in text


def test_a_sweep_finds_all_of_its_points_done(stored, points, fedmoo, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("A point's id has changed."))
    output = shutil.copy(stored / "points.jsonl", tmp_path / "points.jsonl")
    text = fedmoo("sweep", stored / "sweep.toml", "--output", output)
    assert f"{len(points)} points, {len(points)} already" in text
    assert output.read_bytes() == (stored / "points.jsonl").read_bytes()


def test_a_surrogate_plans_the_same_counts(stored, fedmoo, differences):
    paths = {"dataset": stored / "data/visits.csv", "surrogate": stored / "surrogate.json"}
    old = read(stored / "surrogate-plan.json")
    new = json.loads(fedmoo("plan", "--json", config=QUESTION | paths))
    assert old["chosen"] != read(stored / "plan.json")["chosen"]
    # Complexity scores come from t-SNE, which magnifies the differences between CPU types.
    ignore = {"complexity", "warnings", "notes", "reason"}
    assert differences(old, new, ignore, tolerance=1e-3) == []


def test_design_points_score_a_regressor_as_they_did(stored, fedmoo, differences):
    old = read(stored / "surrogate.json")["evaluation"]
    old["scores"] = [score for score in old["scores"] if score["regressor"] == "linear"]
    arguments = ["surrogate", "evaluate", stored / "points.jsonl", "--regressor", "linear"]
    # These two rank predictions, and the last bits break their ties.
    ignore = {"rank_correlation", "regret"}
    assert differences(old, json.loads(fedmoo(*arguments, "--json")), ignore) == []
