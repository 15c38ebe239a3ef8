import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from table_files import federation, loaded, site, write
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app.base.errors import FedmooError
from fedmoo_app.cli.main import app
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.records.conventions import Conventions
from fedmoo_app.runs.inspection import inspect

COUNT = 20
LABELS = ["dark", "light"] * (COUNT // 2)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def images(pattern, shades=(0, 200)):
    for number in range(COUNT):
        path = Path(pattern.format(number, half=number * 2 // COUNT, label=LABELS[number]))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shades[number % 2]).save(path)


def listing(name, pattern, **more):
    cells = [pattern.format(number, label=LABELS[number]) for number in range(COUNT)]
    return write(name, {"scan": cells, "age": [3, 4, 4, 3] * 5, "label": LABELS, **more})


def assert_right(data):
    assert data.class_names == ("dark", "light")
    for x, y in ((data.x_train, data.y_train), (data.x_test, data.y_test)):
        assert (x[:, 0, 0, 0] == 200 * y).all()


@pytest.mark.parametrize(
    ("files", "table", "cells", "names"),
    [
        ("images/s{}.png", "t.csv", "images/s{}.png", ("d", "d/t.csv")),
        ("images/s{}.png", "t.parquet", "s{}.png", ("d", "d/t.parquet")),
        ("s{}.png", "train.csv", "./S{}.PNG", ("d", "d/train.csv")),
        ("images/s{}.png", "t.csv", r"C:\study\images\s{}.png", ("d", "d/t.csv")),
        ("images_{half}/s{}.png", "t.csv", "s{}.png", ("d",)),
        ("north{half}/s{}.png", "t.csv", "s{}.png", ("d",)),
        ("images/{}.png", "t.csv", "{}", ("d",)),
        ("images/s{}.png", "notes/t.csv", "../images/s{}.png", ("d",)),
    ],
)
def test_each_row_gets_its_own_image(files, table, cells, names):
    images("d/" + files.replace("{}", "{0}"))
    listing(f"d/{table}", cells)
    for name in names:
        assert_right(loaded(name))
        assert_right(site(name)[0].dataset)


@pytest.mark.parametrize("table", ["d/{}.csv", "d/{}/metadata.csv", "d/data/{}/metadata.csv"])
def test_each_split_has_its_own_images_under_the_same_names(table):
    for split, shades in (("train", (0, 200)), ("test", (1, 201))):
        images(("d/data/" if "/data/" in table else "d/") + split + "/{}.png", shades)
        listing(table.format(split), "{}.png")
    data = loaded("d")
    assert (set(data.x_train.flat), set(data.x_test.flat)) == ({0, 200}, {1, 201})


def test_sites_come_from_a_column_or_from_folders():
    for name in ("north", "south"):
        images(f"d/{name}/images/{{}}.png")
        listing(f"d/{name}/t.csv", "{}.png", ward=["a"] * 10 + ["b"] * 10)
    assert federation("d/north", partition="site:ward").roster.names == ["a", "b"]
    assert_right(loaded("d", partition="site"))
    sites = inspect("d", {"partition": "site"})["sites"]
    assert [each["disclosed"]["input_kind"] for each in sites] == ["image", "image"]


def test_class_folders_yield_only_to_a_table_that_labels_most_images():
    images("d/{label}/{0}.png")
    write("d/mistakes.csv", {"file": ["0.png", "1.png"], "label": ["x", "y"]})
    assert_right(loaded("d"))
    write("d/mistakes.csv", {"file": [f"{n}.png" for n in range(COUNT)], "label": ["x", "y"] * 10})
    assert loaded("d").class_names == ("x", "y")
    assert_right(load_dataset("d", options=ReadOptions(conventions=Conventions(plain_layout=True))))
    with pytest.raises(FedmooError, match="no key may decide which images train"):
        load_dataset("d", options=ReadOptions(is_private=True))


def test_the_other_columns_can_be_the_inputs_instead():
    listing("d/t.csv", "s{}.png")
    assert "age" in loaded("d/t.csv").feature_names
    images("d/images/s{}.png")
    assert_right(loaded("d/t.csv"))
    assert loaded("d", drop_columns="scan").feature_names == ("age",)
    older = load_dataset("d/t.csv", options=ReadOptions(conventions=Conventions(plain_layout=True)))
    assert "age" in older.feature_names
    images("d/images/s{}.png", (7, 9))
    assert set(loaded("d/t.csv").x_train.flat) == {7, 9}


@pytest.mark.parametrize(
    ("cell", "keys", "message"),
    [
        ("lost.png", {}, '"lost.png" in column "scan", line 21 .* names no image within'),
        ("", {}, "line 21 .* names no image"),
        ("s0.png", {}, '2 rows .* set subject-column="scan"'),
        ("twice.png", {}, "may mean .*twice.png"),
        ("s19.png", {"image_column": "photo"}, 'no image-column "photo"'),
        ("s19.png", {"image_column": "scan", "drop_columns": "scan"}, "in drop-columns"),
        ("s19.png", {"image_column": "scan", "text_column": "age"}, "an image or a text"),
        ("s19.png", {"label_column": "finding"}, 'no column "finding"'),
    ],
)
def test_refusals_name_their_cause(cell, keys, message):
    images("d/images_{half}/s{0}.png")
    for half in (0, 1):
        Image.new("L", (8, 8)).save(f"d/images_{half}/twice.png")
    listing("d/t.csv", "", scan=[*(f"s{n}.png" for n in range(COUNT - 1)), cell])
    with pytest.raises(FedmooError, match=message):
        loaded("d", **keys)


@pytest.mark.parametrize("cells", ["../outside/s{}.png", "ROOT/outside/s{}.png", "../outside/s{}"])
@pytest.mark.parametrize("name", ["d", "d/t.csv"])
def test_no_path_leads_out_of_the_folder(tmp_path, cells, name):
    images("outside/s{}.png")
    listing("d/t.csv", cells.replace("ROOT", str(tmp_path)))
    with pytest.raises(FedmooError, match="names no image within"):
        loaded(name, image_column="scan")


def test_a_server_cannot_turn_ids_into_the_images_near_a_sites_table():
    images("d/photos/p{}.png")
    path = listing("d/t.csv", "p{}")
    for run in ({"image-column": "scan"}, {"input-kind": "image"}):
        with pytest.raises(FedmooError, match="cannot be read"):
            site(path, run)
    assert_right(site(path, image_column="scan")[0].dataset)
    assert_right(loaded(path, image_column="scan"))


def test_a_model_remembers_its_column():
    images("d/images/s{}.png")
    images("d/masks/m{}.png", (9, 9))
    path = listing("d/t.csv", "s{}.png", mask=[f"m{n}.png" for n in range(COUNT)])
    with pytest.raises(FedmooError, match='choose one, as in image-column="scan"'):
        loaded("d")
    few = {"num_partitions": 2, "n_ac": 2, "n_sc": 2, "num_server_rounds": 15, "model": "mlp"}
    fedmoo_app.run(dataset="d", image_column="scan", output_dir="run", log=lambda _: None, **few)
    model = fedmoo_app.load_model("run")
    assert model.predict(path) == LABELS
    assert model.evaluate("d")["accuracy"] == model.evaluate(path)["accuracy"] == 1
    order = np.arange(300) % COUNT
    Path("d/new.jsonl").write_text("".join(json.dumps({"id": f"s{n}"}) + "\n" for n in order))
    result = CliRunner().invoke(app, ["predict", "run", "d/new.jsonl", "image-column=id"])
    rows = [(row["id"], row["prediction"]) for row in csv.DictReader(result.stdout.splitlines())]
    assert rows == [(f"s{n}", LABELS[n]) for n in order]
