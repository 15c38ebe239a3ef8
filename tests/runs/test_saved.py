import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from harness import run_locally
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.cli.main import app
from fedmoo_app.settings import parse_settings

COLOURS = {"blue": (20, 40, 220), "green": (30, 200, 30), "red": (230, 20, 20)}


def train(folder, **config):
    config |= {"num-partitions": 2, "n-ac": 2, "n-sc": 2, "num-server-rounds": 15, "model": "mlp"}
    return run_locally(parse_settings({**config, "output-dir": str(folder)}), lambda line: None)


def paint(folder, names, size=(6, 4), count=10):
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            colour = tuple(value + number for value in COLOURS.get(name, (0, 0, 0)))
            Image.new("RGB", size, colour).save(folder / name / f"{number}.png")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    paint(root / "data", COLOURS)
    train(root / "run", dataset=str(root / "data"))
    return root / "run"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    rows = [f"{n % 5},{['fin', 'paw'][n % 2]},{['fish', 'cat'][n % 2]}" for n in range(40)]
    (root / "t.csv").write_text("\n".join(["age,limb,animal", *rows]))
    train(
        root / "run",
        dataset=str(root / "t.csv"),
        **{"label-column": "animal", "keep-columns": "limb"},
    )
    return root / "run"


def test_evaluation_repeats_the_runs_own_test_scores(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(60, 3, 5, 4), dtype=np.uint8), np.arange(60) % 3
    np.savez(tmp_path / "d.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    expected = train(tmp_path / "run", dataset=str(tmp_path / "d.npz"))["test"]
    result = fedmoo_app.load_model(tmp_path / "run").evaluate(tmp_path / "d.npz")
    assert (result["scored"], result["samples"]) == ("test", 20)
    for score in ("accuracy", "f1", "loss"):
        assert result[score] == pytest.approx(expected[score], rel=1e-4)


def test_predictions_from_paths_and_arrays(images, tmp_path):
    model = fedmoo_app.load_model(images)
    paint(tmp_path, ["red", "blue"], size=(50, 70), count=1)
    red, blue = tmp_path / "red/0.png", str(tmp_path / "blue/0.png")
    assert model.class_names == tuple(COLOURS)
    assert model.predict([red, blue]) == ["red", "blue"] and model.predict(blue) == ["blue"]
    pixels = np.asarray(Image.open(red))
    for samples in (pixels, pixels[None].transpose(0, 3, 1, 2), pixels.astype(float)):
        torch.testing.assert_close(model.preprocess(samples), model.preprocess(red))
    assert model.module(model.preprocess(red)).argmax() == 2
    with pytest.raises(FedmooError, match="same unit"):
        model.predict(pixels / 255)


def test_classes_are_matched_by_name(images, tmp_path):
    model = fedmoo_app.load_model(images)
    paint(tmp_path, ["red"], size=(9, 9), count=1)
    result = model.evaluate(tmp_path)
    assert (result["scored"], result["classes"]) == ("all", {"red": {"samples": 1, "accuracy": 1}})
    paint(tmp_path, ["black"])
    with pytest.raises(FedmooError, match="does not know: black"):
        model.evaluate(tmp_path)


def test_tables_are_read_by_the_runs_columns(table, images, tmp_path):
    model, file = fedmoo_app.load_model(table), tmp_path / "new.csv"
    file.write_text("Limb;extra;Age\npaw;x;2,0\nfin;y;1\n")
    assert model.predict(file) == ["cat", "fish"] and model.predict([2, 0, 1]) == ["cat"]
    with pytest.raises(FedmooError, match=r"takes images .* not a table"):
        fedmoo_app.load_model(images).predict(file)
    file.write_text("age,extra\n1,x\n")
    with pytest.raises(FedmooError, match="lacks columns that the model needs: limb"):
        model.predict(file)


def test_the_command(table, tmp_path):
    file = tmp_path / "new.csv"
    file.write_text("animal,limb,age\ncat,paw,1\ncat,fin,2\n")
    arguments = ["evaluate", str(table), str(file)]
    text = CliRunner().invoke(app, arguments).stdout
    assert "Scored all 2 samples" in text and "Accuracy 0.5" not in text
    assert "right for 1 of them, which is an accuracy of 0.5000 (0.0945 to 0.9055)" in text
    assert "        cat  fish\n  cat     1     1\n  fish    0     0" in text
    assert json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["accuracy"] == 0.5


def test_a_factory_in_a_file_is_imported_only_when_named_again(tmp_path, monkeypatch):
    source = "import torch\ndef build(shape, classes): return torch.nn.Linear(shape[0], classes)"
    (tmp_path / "saved_factory.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    description = {
        **{"format": 1, "model": "saved_factory:build", "input_shape": [2]},
        **{"class_names": ["a", "b"], "mean": [5, 0], "std": [1, 1]},
    }
    state = {"weight": torch.eye(2), "bias": torch.zeros(2)}
    save_file(state, tmp_path / "model.safetensors", {"fedmoo": json.dumps(description)})
    with pytest.raises(FedmooError, match="--model 'saved_factory:build'"):
        fedmoo_app.load_model(tmp_path)
    assert "saved_factory" not in sys.modules
    model = fedmoo_app.load_model(tmp_path, model="saved_factory:build")
    assert model.predict([[4, 1], [7, 1]]) == ["b", "a"]
    with pytest.raises(FedmooError, match="do not fit the model 'mlp'"):
        fedmoo_app.load_model(tmp_path, model="mlp")


def test_absent_and_damaged_files(table, tmp_path):
    with pytest.raises(FedmooError, match="there is no"):
        fedmoo_app.load_model(tmp_path)
    file = tmp_path / "model.safetensors"
    shutil.copy(table / file.name, file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(FedmooError, match="damaged"):
        fedmoo_app.load_model(tmp_path)


def test_open_images_give_what_their_files_give(images, tmp_path):
    model = fedmoo_app.load_model(images)
    Image.new("RGB", (9, 7), COLOURS["red"]).convert("P").save(tmp_path / "palette.gif")
    Image.new("RGBA", (5, 8), (*COLOURS["blue"], 200)).save(tmp_path / "clear.png")
    files = sorted(tmp_path.iterdir())
    opened = [Image.open(file) for file in files]
    assert torch.equal(model.preprocess(opened), model.preprocess(files))
    assert model.predict(opened[1]) == ["red"]
    assert model.predict(tmp_path.glob("*.gif")) == ["red"]
    with pytest.raises(FedmooError, match="is a folder; give a list"):
        model.predict(tmp_path)


def test_columns_in_memory_are_matched_by_name(table):
    model, columns = fedmoo_app.load_model(table), {"Limb": ["paw", "fin"], "AGE": [2, 1]}
    assert model.feature_names == ("age", "limb=fin", "limb=paw")
    for samples in (columns, pa.table(columns)):
        assert torch.equal(model.preprocess(samples), model.preprocess([[2, 0, 1], [1, 1, 0]]))
    with pytest.raises(FedmooError, match="lacks columns that the model needs: limb"):
        model.predict({"age": [1]})
    with pytest.raises(FedmooError, match="do not make a table"):
        model.predict({"age": 1, "limb": "paw"})


def test_evaluation_knows_the_runs_label_column(table):
    assert fedmoo_app.load_model(table).evaluate(table.parent / "t.csv")["accuracy"] == 1


def test_a_folder_of_runs_is_reported_as_its_runs(table, tmp_path):
    for name in ("one", "other"):
        shutil.copytree(table, tmp_path / name)
    page = tmp_path / "page.html"
    assert CliRunner().invoke(app, ["report", str(tmp_path), "--output", str(page)]).exit_code == 0
    assert ">one<" in page.read_text() and ">other<" in page.read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run t.csv", "Example: dataset=t.csv"),
        ("run --dataset t.csv", "Example: dataset=t.csv"),
        ("plan --dataset=t.csv", "Example: dataset=t.csv"),
        ("evaluate t.csv run", "t.csv is neither a run's folder"),
        ("evaluate run t.csv label-column=animal", "--label-column outcome"),
        ("evaluate run dataset=t.csv", "not KEY=VALUE"),
    ],
)
def test_slips_on_the_command_line_are_explained(table, monkeypatch, command, message):
    monkeypatch.chdir(table.parent)
    error = CliRunner().invoke(app, command.split()).exception
    assert isinstance(error, FedmooError) and message in str(error)


def test_sites_that_are_not_scored_are_named(table, tmp_path):
    (tmp_path / "north").mkdir()
    for name in ("north/train.csv", "north/test.csv", "south.csv"):
        shutil.copy(table.with_name("t.csv"), tmp_path / name)
    scores = fedmoo_app.load_model(table).evaluate(tmp_path, site_folders=True)
    assert scores["samples"] == 40
    assert scores["notes"] == ["sites without a test split are not scored: south"]


def test_grey_images_reach_a_model_that_flattens_with_view(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(40, 6, 6), dtype=np.uint8)
    np.savez(tmp_path / "grey.npz", x=x, y=np.arange(40) % 2)
    train(tmp_path / "run", dataset=str(tmp_path / "grey.npz"))
    batch = fedmoo_app.load_model(tmp_path / "run").preprocess(x)
    assert torch.nn.Conv2d(1, 3, 3)(batch).view(40, -1).shape == (40, 48)
