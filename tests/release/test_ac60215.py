"""What release ac60215 stored opens whole and resumes, with the privacy that it had spent."""

import csv
import json
import shutil
import tomllib
from pathlib import Path

import dp_accounting as dp
import numpy as np
import pytest
from safetensors.numpy import load_file

import fedmoo_app

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "ac60215"
ANSWERS = json.loads((STORED / "answers.json").read_bytes())
HALF_FINISHED = [name for name, answer in ANSWERS.items() if "resumed" in answer]
PRIVATE = [name for name in HALF_FINISHED if "privacy" in ANSWERS[name]["config"]]
REPEATABLE = sorted(path.stem for path in (STORED / "unbroken").iterdir())
# Drawing a page takes longer than resuming a run.
LIKE_OTHER_PAGES = {"lattice", "own-head", "masked", "client", "sample", "sample-schema"}
LIKE_OTHER_PAGES |= {"sample-rare-class", "sites-rare-class"}
GUARANTEE = ("unit", "epsilon", "delta", "noise_multiplier", "sampling_rate", "steps", "private")
PRIVACY_FILES = {
    "east": "home/privacy/east-6bdb262b.json",
    "north": "home/north-privacy.json",
    "south": "home/privacy/south-2daa8d4a.json",
}


def read(path):
    return json.loads(Path(path).read_bytes())


def guarantee(summary):
    return {key: summary["privacy"][key] for key in GUARANTEE}


def before(name):
    return read(STORED / "runs" / name / "summary.json")


def assert_ends_as_unbroken(name):
    actual = load_file(f"runs/{name}/model.safetensors")
    expected = load_file(f"unbroken/{name}.safetensors")
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], 1e-4, 1e-5, err_msg=key)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """The runs find their public schema and their base model under /proc/self/cwd."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setenv("FEDMOO_HOME", str(Path("home").absolute()))


@pytest.fixture
def train(make_grid, on_grid):
    """Go on with a stored run, by the keys that it was given. Returns its summary."""

    def run(name, nodes=None, **changes):
        config = ANSWERS[name]["config"] | {"output-dir": f"runs/{name}", "resume": True}
        config |= {key.replace("_", "-"): value for key, value in changes.items()}
        if nodes := nodes or ANSWERS[name]["nodes"]:
            return on_grid(make_grid(nodes), config).summary
        return fedmoo_app.run(config)

    return run


@pytest.mark.parametrize("name", ANSWERS)
def test_a_model_predicts_what_it_did(name):
    answer, model = ANSWERS[name], fedmoo_app.load_model(f"runs/{name}")

    assert list(model.class_names) == answer["class_names"]
    assert list(model.feature_names) == answer["feature_names"]
    found = model.probabilities(answer["samples"])
    np.testing.assert_allclose(found, answer["probabilities"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [("sample", [], "probabilities"), ("personal", ["--client", "1"], "client 1")],
)
def test_the_command_predicts_what_a_model_did(fedmoo, name, options, key):
    printed = fedmoo("predict", f"runs/{name}", ANSWERS[name]["samples"], *options)
    _, *rows = csv.reader(printed.splitlines())
    found = np.array([row[-2:] for row in rows], float)
    np.testing.assert_allclose(found, ANSWERS[name][key], atol=1e-4)


@pytest.mark.parametrize("name", [name for name in ANSWERS if name not in LIKE_OTHER_PAGES])
def test_a_report_shows_a_runs_figures(folder, report, name):
    run = folder(f"runs/{name}")
    summary, text = run.summary, report(run.path)

    losses = [line["train_loss"] for line in run.rounds]
    figures = [f"{summary['parameters']:,}", *(f"{loss:.4f}" for loss in losses if loss)]
    figures += ["interrupted"] if name in HALF_FINISHED else [f"{summary['test']['loss']:.4f}"]
    if plan := summary["plan"]:
        figures.append(plan["reason"])
    if privacy := summary.get("privacy"):
        figures += [privacy["statement"], *privacy["not_covered"]]
        figures += [f"{privacy['epsilon']:.3g}"] * privacy["private"]
    assert [figure for figure in figures if figure not in text] == []


@pytest.mark.parametrize("name", HALF_FINISHED)
def test_a_half_finished_run_ends_as_it_did_under_the_release(train, folder, differences, name):
    """One that was cut in the middle of a round has paid for it, and so ends one earlier."""
    expected, summary = dict(ANSWERS[name]["resumed"]), train(name)

    if name in PRIVATE:
        expected["privacy"] = guarantee(expected)
    assert differences(expected, summary) == []
    old, new = folder(STORED / "runs" / name), folder(f"runs/{name}")
    assert [line["round"] for line in new.rounds] == list(range(1, expected["rounds"] + 1))
    # A run that started afresh would not take the same time again.
    assert new.rounds[0]["seconds"] == old.rounds[0]["seconds"]
    assert differences(old.metadata, new.metadata, ignore={"format"}) == []
    if name in REPEATABLE:
        assert_ends_as_unbroken(name)


def test_the_previous_checkpoint_gives_back_no_round_that_was_paid_for(train, differences):
    Path("runs/sample/checkpoint.safetensors").unlink()
    summary = train("sample", num_server_rounds=2)

    assert summary["rounds"] == 2
    assert differences(guarantee(before("sample")), guarantee(summary)) == []


@pytest.mark.parametrize("name", [*PRIVATE, "sample-planned"])
def test_a_private_run_that_trains_no_more_has_spent_what_it_had(train, differences, name):
    old = before(name)
    summary = train(name, num_server_rounds=old["rounds"])

    assert summary["rounds"] == old["rounds"]
    assert differences(guarantee(old), guarantee(summary)) == []
    assert summary["privacy"]["clip"] == old["privacy"]["clip"]


def test_a_finished_private_run_goes_on_only_with_a_larger_epsilon(train):
    old = before("sample-planned")["privacy"]
    summary = train("sample-planned", num_server_rounds=6)
    assert (summary["rounds"], summary["stop_reason"]) == (4, "privacy")

    summary = train("sample-planned", num_server_rounds=6, epsilon=3)
    new = summary["privacy"]
    assert (summary["rounds"], new["steps"]) == (6, 18)
    assert new["noise_multiplier"] == old["noise_multiplier"]
    step = dp.PoissonSampledDpEvent(1 / 3, dp.GaussianDpEvent(old["noise_multiplier"]))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=0.002).compose(step, 18)
    assert new["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), abs=0.005)


def test_a_site_books_a_resumed_run_once_and_keeps_its_earlier_runs(train, differences):
    train("sites-terms")

    for file in PRIVACY_FILES.values():
        old, new = read(STORED / file)["runs"], read(file)["runs"]
        *_, resumed = old.values()
        resumed["taken"] += 3
        assert list(new) == list(old)
        assert differences(old, new) == []


def test_a_site_still_counts_the_runs_that_it_granted(train):
    """However they are composed, runs of epsilon 1.5, 1 and 2 leave no room for one of 4.9."""
    fresh = {"output_dir": "runs/new", "resume": False, "epsilon": 4.9, "num_server_rounds": 1}
    with pytest.raises(fedmoo_app.FedmooError, match=r"'east'.*max-epsilon"):
        train("sites-terms", **fresh)

    Path(PRIVACY_FILES["east"]).unlink()
    east, *others = ANSWERS["sites-terms"]["nodes"]
    nodes = [east, *(node | {"max-epsilon": 20} for node in others)]
    assert train("sites-terms", nodes, **fresh)["rounds"] == 1


def test_a_site_goes_on_in_the_folder_of_its_kept_state(train):
    folders = sorted(Path("home/sites").iterdir())
    train("sites-state")

    assert sorted(Path("home/sites").iterdir()) == folders
    models = [fedmoo_app.load_model(each) for each in folders]
    assert [model.class_names for model in models] == [("ill", "well")] * 3


@pytest.mark.parametrize("number", [2, 3])
def test_a_report_shows_a_plan(report, number):
    plan, text = read(f"plan-{number}.json"), report(f"plan-{number}.json")
    figures = [plan["reason"], *(f"{each['predicted_loss']:.3f}" for each in plan.get("front", []))]
    assert plan["format"] == number
    assert [figure for figure in figures if figure not in text] == []


def test_design_points_are_shown_and_found_done(fedmoo, report, monkeypatch):
    points = list(map(json.loads, Path("points.jsonl").read_bytes().splitlines()))
    scores = [f"{point['test']['r2']:.4f}" for point in points]
    assert [point["format"] for point in points] == [2, 2]
    for text in (fedmoo("table", "points.jsonl"), report("points.jsonl")):
        assert [score for score in scores if score not in text] == []

    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("A point's id has changed."))
    assert "2 points, 2 already" in fedmoo("sweep", "sweep.toml", "--output", "points.jsonl")


def test_the_run_config_keys_keep_their_defaults():
    old, counts = read("defaults.json"), {"n-ac": 2, "n-sc": 1, "num-server-rounds": 1}
    project = tomllib.loads((STORED.parents[2] / "pyproject.toml").read_text("utf-8"))
    listed, used = project["tool"]["flwr"]["app"]["config"], fedmoo_app.run(counts)["config"]

    # The app declares `auto` for a key that a plan may set, so the run shows its default.
    assert all(listed[key] in (value, "auto") for key, value in old.items())
    assert fedmoo_app.run(listed | counts)["config"].items() >= (old | counts).items()
    assert {key: used.get(key) for key in old} == old | counts
